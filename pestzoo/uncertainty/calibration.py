"""A checkpoint's calibration: its temperature, OOD scorers and abstention thresholds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option, log_info
from pestzoo.uncertainty.energy import EnergyScore
from pestzoo.uncertainty.mahalanobis import MahalanobisDistance
from pestzoo.uncertainty.ood import LOGITS, OodScorer
from pestzoo.uncertainty.operating_points import (
    OperatingPoint,
    measure_operating_points,
    select_operating_point,
)
from pestzoo.uncertainty.relative import RelativeDistance
from pestzoo.uncertainty.temperature import fit_temperature
from pestzoo.uncertainty.thresholds import (
    DEFAULT_COVERAGE,
    MIN_CONFIDENCE_THRESHOLD,
    AbstentionThresholds,
    fit_thresholds,
)

# The keys of a pair of thresholds and of an operating point in `config.json`.
_THRESHOLD_KEYS = ("confidence", "distance")
_POINT_KEYS = (*_THRESHOLD_KEYS, "accepted", "correct")


@dataclass(frozen=True)
class Calibration:
    """The parameters that turn a model's outputs into calibrated probabilities and `unsure`.

    `Calibration()` describes an uncalibrated model, which abstains only below a confidence of 0.5.

    Attributes:
        temperature: The divisor of the logits.
        sample_count: The number of validation images that it was fitted to.
        thresholds: The abstention thresholds by coverage, in ascending order of coverage.
        ood_scorers: The OOD scorers, by the name of the layer whose input each one reads, or under
            `LOGITS`.
        answer_share: The coverage to use if the user requests none.
        operating_points: The candidates for `target_accuracy`, or None if they were not measured.
        default_thresholds: If set, these apply instead of `answer_share` unless the user requests
            a coverage or an accuracy.
    """

    temperature: float = 1.0
    sample_count: int = 0
    thresholds: Mapping[float, AbstentionThresholds] = field(default_factory=dict)
    ood_scorers: Mapping[str, OodScorer] = field(default_factory=dict)
    answer_share: float = DEFAULT_COVERAGE
    operating_points: Sequence[OperatingPoint] | None = None
    default_thresholds: AbstentionThresholds | None = None

    @property
    def layer_names(self) -> list[str]:
        """The names of the model's layers whose inputs the OOD scorers read."""
        return [name for name in self.ood_scorers if name != LOGITS]

    def select_thresholds(
        self, answer_share: float | None, target_accuracy: float | None
    ) -> AbstentionThresholds:
        """Return the thresholds for a user's options. For a target accuracy, log their coverage.

        Args:
            answer_share: The target coverage, or None.
            target_accuracy: The minimum accuracy on accepted images, or None. If both are None,
                this calibration's default applies.

        Raises:
            PestzooError: Both are given, or one is out of range or cannot be reached.
        """
        if target_accuracy is None:
            return self.get_thresholds(answer_share)
        option = format_option("target_accuracy", target_accuracy)
        if answer_share is not None:
            raise PestzooError(
                f"Pass {format_option('answer_share', answer_share)} or {option}, not both."
            )
        if not 0 < target_accuracy < 1:
            raise PestzooError(
                f"{format_option('target_accuracy')} must be above 0 and below 1, such as 0.95, "
                f"got {target_accuracy}."
            )
        if self.operating_points is None:
            raise PestzooError(
                f"{option} needs the validation accuracy at each threshold, which this checkpoint "
                f"lacks. Use {format_option('answer_share')}, or train on your images with this "
                f"checkpoint as {format_option('model')}."
            )
        point = select_operating_point(self.operating_points, target_accuracy, self.sample_count)
        log_info(f"For {option}, {point.describe(self.sample_count)}.")
        return point.thresholds

    def get_thresholds(self, answer_share: float | None) -> AbstentionThresholds:
        """Return the thresholds for a coverage, interpolated between the stored ones.

        Args:
            answer_share: The coverage, or None for this calibration's default.

        Raises:
            PestzooError: `answer_share` is out of range, or is given for an uncalibrated model.
        """
        if not self.thresholds:
            if answer_share is not None:
                raise PestzooError(
                    f"This model has no calibration, so {format_option('answer_share')} "
                    f"({answer_share}) does not apply. Omit it."
                )
            return AbstentionThresholds(confidence=MIN_CONFIDENCE_THRESHOLD, ood_score=1.0)
        if answer_share is None and self.default_thresholds:
            return self.default_thresholds
        coverage = self.answer_share if answer_share is None else answer_share
        coverages = list(self.thresholds)
        if not coverages[0] <= coverage <= coverages[-1]:
            raise PestzooError(
                f"{format_option('answer_share')} must be from {coverages[0]} to {coverages[-1]}, "
                f"got {coverage}."
            )
        confidence, ood_score = (
            float(np.interp(coverage, coverages, column))
            for column in zip(*self.thresholds.values(), strict=True)
        )
        return AbstentionThresholds(max(confidence, MIN_CONFIDENCE_THRESHOLD), ood_score)

    def to_config(self) -> dict[str, Any]:
        """Return the `calibration` section of `config.json`, which has all but the tensors."""
        config = {
            "temperature": self.temperature,
            "photos": self.sample_count,
            "layers": self.layer_names,
            "limits": {
                str(coverage): dict(zip(_THRESHOLD_KEYS, thresholds, strict=True))
                for coverage, thresholds in self.thresholds.items()
            },
        }
        if self.default_thresholds:
            config["default"] = dict(zip(_THRESHOLD_KEYS, self.default_thresholds, strict=True))
        if self.operating_points is not None:
            config["operating_points"] = [
                dict(zip(_POINT_KEYS, (*thresholds, *counts), strict=True))
                for thresholds, *counts in self.operating_points
            ]
        if LOGITS in self.ood_scorers:
            config |= {"by_energy": True, "answer_share": self.answer_share}
        return config

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the contents of `calibration.safetensors`, with the keys `<layer>/<buffer>`."""
        return {
            f"{layer_name}/{key}": tensor
            for layer_name, scorer in self.ood_scorers.items()
            for key, tensor in scorer.to_tensors().items()
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Calibration:
        """Restore a calibration from the results of `to_config` and `to_tensors`.

        Raises:
            KeyError: An entry of `config` or `tensors` is missing.
            ValueError: The temperature, a threshold or a count is out of range.
        """
        scorers: dict[str, OodScorer] = {}
        for name in config["layers"]:
            is_relative = f"{name}/direction" in tensors
            scorer_class = RelativeDistance if is_relative else MahalanobisDistance
            scorers[name] = scorer_class.from_tensors(tensors, prefix=f"{name}/")
        if config.get("by_energy"):
            scorers = {LOGITS: EnergyScore()}
        thresholds = {
            float(coverage): _parse_thresholds(entry, coverage)
            for coverage, entry in config["limits"].items()
        }
        temperature = config["temperature"]
        if not 0 < temperature < math.inf:
            raise ValueError(f"its temperature is not a positive number: {temperature}")
        answer_share = float(config.get("answer_share", DEFAULT_COVERAGE))
        thresholds = dict(sorted(thresholds.items()))
        points = None
        if "operating_points" in config:
            points = [_parse_point(entry, config["photos"]) for entry in config["operating_points"]]
        default = None
        if "default" in config:
            default = _parse_thresholds(config["default"], "default", MIN_CONFIDENCE_THRESHOLD)
        return cls(
            temperature, config["photos"], thresholds, scorers, answer_share, points, default
        )


def _parse_thresholds(
    entry: Mapping[str, Any], name: str, min_confidence: float = 0
) -> AbstentionThresholds:
    confidence, ood_score = (float(entry[key]) for key in _THRESHOLD_KEYS)
    if not (min_confidence <= confidence <= 1 and ood_score > 0):
        raise ValueError(
            f"its limits for {name} are out of range: confidence={confidence} must be from "
            f"{min_confidence} to 1, and distance={ood_score} must be positive"
        )
    return AbstentionThresholds(confidence, ood_score)


def _parse_point(entry: Mapping[str, Any], sample_count: int) -> OperatingPoint:
    confidence, ood_score, accepted_count, correct_count = (entry[key] for key in _POINT_KEYS)
    has_valid_counts = 0 <= correct_count <= accepted_count and 1 <= accepted_count <= sample_count
    if not (has_valid_counts and MIN_CONFIDENCE_THRESHOLD <= confidence <= 1 and ood_score > 0):
        raise ValueError(f"its operating point {entry} is out of range")
    thresholds = AbstentionThresholds(confidence, ood_score)
    return OperatingPoint(thresholds, int(accepted_count), int(correct_count))


def fit_calibration(
    logits: Tensor,
    ood_scores: Tensor,
    targets: Tensor,
    ood_scorers: Mapping[str, OodScorer],
    perturbed_ood_scores: Tensor | None = None,
) -> Calibration:
    """Fit the temperature, the thresholds and the operating points to validation images.

    Args:
        logits: Their logits (N, C).
        ood_scores: Their OOD scores (N,), from `compute_ood_scores`.
        targets: Their class indices (N,).
        ood_scorers: The scorers that gave `ood_scores`, which the result keeps.
        perturbed_ood_scores: The OOD scores (M,) of perturbed validation images, which simulate
            another camera.
    """
    temperature = fit_temperature(logits, targets)
    scaled_logits = logits.double() / temperature
    thresholds = fit_thresholds(scaled_logits, ood_scores, perturbed_ood_scores)
    points = measure_operating_points(
        scaled_logits.softmax(dim=1), ood_scores, targets, thresholds[DEFAULT_COVERAGE].ood_score
    )
    return Calibration(
        temperature, len(targets), thresholds, dict(ood_scorers), operating_points=points
    )
