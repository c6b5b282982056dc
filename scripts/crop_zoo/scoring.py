"""Calibration of a trained head, and its scores on each collection."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.result_files import Row
from pestzoo.data.records import Record
from pestzoo.uncertainty.calibration import Calibration, fit_calibration
from pestzoo.uncertainty.thresholds import AbstentionThresholds
from scripts.crop_zoo.experiments import OTHER_CROPS, Experiment
from scripts.crop_zoo.heads import ensure_head, select_known_records
from scripts.crop_zoo.image_collections import (
    TRAINING_COLLECTIONS,
    create_views,
    get_source_class,
    select_records,
)
from scripts.crop_zoo.taxonomy import ALL_CROPS

# The name under which a branched model's calibration stores its OOD scorer.
OOD_LAYER = "backbone_features"
# Every n-th test image of the other crops is scored.
OTHER_CROP_STRIDE = 10


class Outputs(NamedTuple):
    """A calibrated model's outputs for N images.

    Attributes:
        probabilities: The probabilities (N, num_classes).
        ood_scores: The OOD scores (N,).
        targets: The true class indices (N,), with -1 for a class that the model lacks.
    """

    probabilities: Tensor
    ood_scores: Tensor
    targets: Tensor

    @property
    def is_correct(self) -> Tensor:
        """Whether each image's top class is its true one."""
        return self.probabilities.argmax(dim=1) == self.targets

    def find_accepted(self, thresholds: AbstentionThresholds) -> Tensor:
        """Return a mask (N,) of the images on which the model does not abstain."""
        return ~torch.logical_or(*thresholds.find_rejections(self.probabilities, self.ood_scores))


class TrainedModel:
    """The head of an `experiment`, which is trained if it is missing, and its calibration."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.head = experiment, ensure_head(experiment)

    @cached_property
    def calibration(self) -> Calibration:
        """The calibration that a run would fit to the same validation images."""
        records = select_known_records(self.experiment, self.experiment.val)
        logits, ood_scores = self.head.compute_outputs(records)
        targets = torch.tensor(self.experiment.get_targets(records))
        _, perturbed_scores = self.head.compute_outputs(create_views(records))
        scorers = {OOD_LAYER: self.head.scorer}
        return fit_calibration(logits, ood_scores, targets, scorers, perturbed_scores)

    def predict(self, records: list[Record]) -> Outputs:
        """Return the outputs for `records`."""
        logits, ood_scores = self.head.compute_outputs(records)
        targets = torch.tensor(self.experiment.get_targets(records))
        return Outputs((logits / self.calibration.temperature).softmax(dim=1), ood_scores, targets)


def count_results(model: TrainedModel, thresholds: AbstentionThresholds) -> list[Row]:
    """Score the test images of `model`, as one row of counts for each class of each collection."""
    experiment, records = model.experiment, model.experiment.test
    outputs = model.predict(records)
    crops = {c.get_label(experiment.model): c.crop for c in map(get_source_class, experiment.train)}
    label_crops = [crops[label] for label in experiment.labels]
    predictions = outputs.probabilities.argmax(dim=1).tolist()
    is_accepted = outputs.find_accepted(thresholds)
    columns = {
        "images": torch.ones(len(records)),
        "known": outputs.targets >= 0,
        "correct": outputs.is_correct,
        "correct_crop": torch.tensor(
            [
                label_crops[index] == get_source_class(record).crop
                for index, record in zip(predictions, records, strict=True)
            ]
        ),
        "accepted": is_accepted,
        "accepted_correct": is_accepted & outputs.is_correct,
    }
    rows_by_class = defaultdict(list)
    for row, record in enumerate(records):
        rows_by_class[get_source_class(record)].append(row)
    return [
        {"model": experiment.model, "kind": experiment.kind, "collection": source_class.collection}
        | {"crop": source_class.crop, "condition": source_class.condition}
        | {name: int(column[rows].sum()) for name, column in columns.items()}
        for source_class, rows in sorted(rows_by_class.items())
    ]


def count_other_crop_results(model: TrainedModel, thresholds: AbstentionThresholds) -> Row:
    """Count how many of a sample of test images of the other crops `model` accepts."""
    name = model.experiment.model
    records = select_records(ALL_CROPS, TRAINING_COLLECTIONS, "test")[::OTHER_CROP_STRIDE]
    records = [record for record in records if not get_source_class(record).is_in_scope(name)]
    accepted_count = int(model.predict(records).find_accepted(thresholds).sum())
    return {"model": name, "kind": OTHER_CROPS, "images": len(records), "accepted": accepted_count}
