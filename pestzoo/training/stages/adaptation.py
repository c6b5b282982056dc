"""The adaptation stage: a checkpoint's classifier and OOD scorer are extended to new images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo._utils.errors import format_truncated_list
from pestzoo._utils.logging import format_option, log_info
from pestzoo.data.records import Record
from pestzoo.models.features import Features, concatenate_features
from pestzoo.training.adaptation import fit_correction
from pestzoo.training.logistic_regression import LinearWeights
from pestzoo.training.out_of_fold import cross_validate
from pestzoo.training.stages.base import Stage, TrainingRun
from pestzoo.uncertainty.relative import RelativeDistance, extend_relative_distance


@dataclass(frozen=True)
class AdaptationStage(Stage):
    """The only stage of a run that adapts a checkpoint, whose branch and backbone do not change.

    Attributes:
        scorer: The checkpoint's OOD scorer.
        folds: The indices of each fold's training images, or none if there is a validation split.
    """

    scorer: RelativeDistance
    folds: Sequence[Sequence[int]]

    def describe(self, run: TrainingRun) -> str:
        return "its classifier, adapted on frozen features"

    def is_complete(self, run: TrainingRun) -> bool:
        return bool(run.recorder.history)

    def train(self, run: TrainingRun) -> None:
        (member,), dataset = run.network.members, run.extractor.dataset
        kept_labels = _log_kept_classes(run)
        records = [*dataset.train_records, *dataset.view_records]
        features = run.extractor.extract(member, records, sample=set(records))
        correction = run.context.run_on_main(
            self._fit_correction, features, records, range(len(records))
        )
        loss = F.cross_entropy(_apply_correction(features, correction), features.targets).item()
        row = {
            "epoch": 0,
            "step": "adaptation",
            "train_loss": loss,
            "kept_classes": len(kept_labels),
        }
        fit_scorer = partial(extend_relative_distance, self.scorer)

        if self.folds:
            views = run.calibrator.perturbed_records
            features = concatenate_features([features, run.extractor.extract(member, views)])

            def predict_fold(train_rows: list[int], val_rows: list[int]) -> Tensor:
                return _apply_correction(
                    features, self._fit_correction(features, records, train_rows)
                )[val_rows]

            logits, targets, calibration = run.context.run_on_main(
                cross_validate, features, [*records, *views], self.folds, predict_fold, fit_scorer
            )
            row |= {"folds": len(self.folds)} | run.validator.compute_columns(logits, targets, 0)

        with torch.no_grad():
            weight, bias = (x.to(run.context.device) for x in correction)
            member.classifier.weight[:, : weight.shape[1]] += weight
            member.classifier.bias.add_(bias)
        if not self.folds:
            # A view or a duplicate must not count toward the minimum size of a stored cluster.
            rows = [i for i, record in enumerate(records) if record in run.calibrator.probe_sample]
            ood = {name: x[rows] for name, x in features.ood.items()}
            sample = replace(features, targets=features.targets[rows], ood=ood)
            run.calibrator.fit_scorers(member, sample, fit_scorer)
            validation = run.validator.validate([member], changed=[member], epoch=0)
            calibration = run.calibrator.calibrate([member], validation.features)
            row |= validation.columns
        run.recorder.save(row, calibration)

    def _fit_correction(
        self, features: Features, records: Sequence[Record], rows: Sequence[int]
    ) -> LinearWeights:
        (pooled,), rows = features.ood.values(), list(rows)
        logits, targets = features.logits[rows], features.targets[rows]
        row_records = [records[row] for row in rows]
        return fit_correction(pooled[rows], logits, targets, row_records, self.scorer.centers)


def _apply_correction(features: Features, correction: LinearWeights) -> Tensor:
    (pooled,) = features.ood.values()
    return features.logits + F.linear(pooled, *correction)


def _log_kept_classes(run: TrainingRun) -> list[str]:
    """Log and return the classes of the model that have no training image."""
    trained_labels = {record.label for record in run.extractor.dataset.train_records}
    if kept_labels := [label for label in run.network.labels if label not in trained_labels]:
        log_info(
            f"Keeping {len(kept_labels)} classes that the data lacks, and that the scores below do "
            f"not cover: {format_truncated_list(kept_labels)}. To train a model of only the data's "
            f"classes, pass {format_option('drop_classes', True)}."
        )
    return kept_labels
