"""The rule for the ready crop models' default thresholds, selected on left-out collections."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

from pestzoo.uncertainty.calibration import Calibration
from pestzoo.uncertainty.operating_points import CONFIDENCE_GRID
from pestzoo.uncertainty.thresholds import DEFAULT_COVERAGE, TARGET_COVERAGES, AbstentionThresholds
from scripts.crop_zoo.experiments import iter_left_out_experiments
from scripts.crop_zoo.image_collections import select_records
from scripts.crop_zoo.scoring import Outputs, TrainedModel

SELECTION_MODELS = ("maize", "tomato")
# No left-out collection may have a larger fraction of images that are accepted and wrong.
MAX_ACCEPTED_ERROR_RATE = 0.1


class DefaultRule(NamedTuple):
    """The default thresholds of every ready crop model.

    Attributes:
        confidence: The confidence threshold.
        coverage: The target coverage whose OOD threshold applies.
    """

    confidence: float
    coverage: float

    def get_thresholds(self, calibration: Calibration) -> AbstentionThresholds:
        """Return the thresholds of the model with this `calibration`."""
        return AbstentionThresholds(
            self.confidence, calibration.thresholds[self.coverage].ood_score
        )


def predict_left_out_collections() -> list[tuple[Calibration, Outputs]]:
    """Return each left-out model's calibration, and its outputs on the collection that it lacks.

    Those are for the validation images and, for the small PlantDoc, its training images too.
    """
    results = []
    for name in SELECTION_MODELS:
        for experiment in iter_left_out_experiments(name):
            splits = ("train", "val") if experiment.held_out == "plantdoc" else ("val",)
            model, records = (
                TrainedModel(experiment),
                select_records(name, [experiment.held_out], *splits),
            )
            results.append((model.calibration, model.predict(records)))
    return results


def select_default_rule(results: Sequence[tuple[Calibration, Outputs]]) -> DefaultRule:
    """Select the rule that accepts the most correct predictions within `MAX_ACCEPTED_ERROR_RATE`.

    Args:
        results: For each collection, a model's calibration and its outputs on that collection.
    """

    def compute_rates(rule: DefaultRule, *, is_correct: bool) -> list[float]:
        masks = (
            outputs.find_accepted(rule.get_thresholds(calibration))
            & (outputs.is_correct == is_correct)
            for calibration, outputs in results
        )
        return [mask.double().mean().item() for mask in masks]

    coverages = [coverage for coverage in TARGET_COVERAGES if coverage <= DEFAULT_COVERAGE]
    rules = [
        rule
        for rule in map(DefaultRule._make, product(CONFIDENCE_GRID, coverages))
        if max(compute_rates(rule, is_correct=False)) <= MAX_ACCEPTED_ERROR_RATE
    ]
    return max(rules, key=lambda rule: fmean(compute_rates(rule, is_correct=True)))
