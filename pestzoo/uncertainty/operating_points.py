"""Operating points: thresholds with their validation accuracy, for `target_accuracy`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option
from pestzoo.metrics import compute_wilson_interval, format_accuracy
from pestzoo.uncertainty.thresholds import AbstentionThresholds

# The candidate confidence thresholds, from 0.5 to 0.9999 in equal steps of their log odds. They are
# fixed, so a checkpoint reveals no single image's confidence.
CONFIDENCE_GRID = [round(1 / (1 + math.exp(-step / 4)), 4) for step in range(37)]


class OperatingPoint(NamedTuple):
    """A pair of thresholds, and its result on the validation images.

    Attributes:
        thresholds: The abstention thresholds.
        accepted_count: The number of validation images that they accept. It is at least 1.
        correct_count: How many of those are classified correctly.
    """

    thresholds: AbstentionThresholds
    accepted_count: int
    correct_count: int

    @property
    def accuracy_lower_bound(self) -> float:
        """The lower end of the 95% interval of the accuracy on accepted images."""
        return compute_wilson_interval(self.correct_count, self.accepted_count)[0]

    def describe(self, sample_count: int) -> str:
        """Describe the coverage and the accuracy on `sample_count` validation images."""
        accuracy = format_accuracy(self.correct_count / self.accepted_count, self.accepted_count)
        return (
            f"a confidence threshold of {self.thresholds.confidence:.2%} covers "
            f"{self.accepted_count / sample_count:.1%} of the {sample_count} validation images, "
            f"with an accuracy of {accuracy}"
        )


def measure_operating_points(
    probabilities: Tensor, ood_scores: Tensor, targets: Tensor, ood_threshold: float
) -> list[OperatingPoint]:
    """Score the validation images at each confidence threshold of `CONFIDENCE_GRID`.

    Args:
        probabilities: Their calibrated probabilities (N, C).
        ood_scores: Their OOD scores (N,).
        targets: Their class indices (N,).
        ood_threshold: The OOD threshold of every point. Validation images are in-distribution, so
            they cannot show the cost of raising it.

    Returns:
        The points, in descending order of coverage. Of several thresholds that accept the same
        images, only the lowest is kept.
    """
    is_correct = probabilities.argmax(dim=1) == targets
    points: dict[int, OperatingPoint] = {}
    for confidence in CONFIDENCE_GRID:
        thresholds = AbstentionThresholds(confidence, ood_threshold)
        is_accepted = ~torch.logical_or(*thresholds.find_rejections(probabilities, ood_scores))
        if count := int(is_accepted.sum()):
            correct_count = int(is_correct[is_accepted].sum())
            points.setdefault(count, OperatingPoint(thresholds, count, correct_count))
    return list(points.values())


def select_operating_point(
    points: Sequence[OperatingPoint], target_accuracy: float, sample_count: int
) -> OperatingPoint:
    """Select the point with the widest coverage whose `accuracy_lower_bound` reaches a target.

    Args:
        points: The candidates.
        target_accuracy: The minimum accuracy on accepted images.
        sample_count: The number of validation images, for the error message.

    Raises:
        PestzooError: No point reaches `target_accuracy`.
    """
    if eligible := [point for point in points if point.accuracy_lower_bound >= target_accuracy]:
        return max(eligible, key=lambda point: point.accepted_count)
    evidence = f"the model abstains on all {sample_count} validation images"
    if points:
        best = max(points, key=lambda point: point.accuracy_lower_bound)
        # Rounding down keeps the suggested value reachable.
        max_target = int(best.accuracy_lower_bound * 1000) / 1000
        evidence = (
            f"the highest reachable value is {max_target}, where {best.describe(sample_count)}"
        )
    raise PestzooError(
        f"{format_option('target_accuracy', target_accuracy)} cannot be reached: {evidence}. Lower "
        "the target, or train with more images."
    )
