"""The cross-validation stage: a probe on all images, scored and calibrated out of fold."""

from collections.abc import Sequence
from dataclasses import dataclass

from pestzoo._utils.logging import log_info
from pestzoo.models.features import concatenate_features
from pestzoo.training.calibration import select_scorer_fitter
from pestzoo.training.out_of_fold import create_probe_predictor, cross_validate
from pestzoo.training.stages.base import Stage, TrainingRun
from pestzoo.training.stages.branch import TOO_FEW_IMAGES_MESSAGE
from pestzoo.training.stages.linear_probe import PROBE_DESCRIPTION, fit_probe


@dataclass(frozen=True)
class CrossValidationStage(Stage):
    """The only stage of a run without validation images. `folds` has indices of training images."""

    folds: Sequence[Sequence[int]]

    def describe(self, run: TrainingRun) -> str:
        return PROBE_DESCRIPTION

    def is_complete(self, run: TrainingRun) -> bool:
        return bool(run.recorder.history)

    def train(self, run: TrainingRun) -> None:
        (member,) = run.network.members
        records, views = run.extractor.dataset.train_records, run.calibrator.perturbed_records
        features = run.extractor.extract(member, records, sample=set(records))
        loss = fit_probe(run, member, features.pooled, records)
        features = concatenate_features([features, run.extractor.extract(member, views)])
        logits, targets, calibration = run.context.run_on_main(
            cross_validate,
            features,
            [*records, *views],
            self.folds,
            create_probe_predictor(features, records, member.deviation_count),
            select_scorer_fitter(member),
        )
        if member.branch is not None:
            log_info(TOO_FEW_IMAGES_MESSAGE)
        row = {"epoch": 0, "step": "probe", "train_loss": loss, "folds": len(self.folds)}
        run.recorder.save(row | run.validator.compute_columns(logits, targets, 0), calibration)
