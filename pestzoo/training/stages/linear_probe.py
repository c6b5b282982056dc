"""The linear probe stage: a member's classifier is fitted to its frozen features."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from pestzoo._utils.errors import DivergenceError
from pestzoo.data.records import Record
from pestzoo.models.adapters import TimmAdapter
from pestzoo.training.logistic_regression import fit_probe_weights
from pestzoo.training.stages.base import Stage, TrainingRun

PROBE_STEPS = ("probe", "partner", "branch")
PROBE_DESCRIPTION = "a classifier on frozen features"


@dataclass(frozen=True)
class LinearProbeStage(Stage):
    """Fits the classifier of the member at `member_index`, as one history row of epoch 0."""

    member_index: int

    def describe(self, run: TrainingRun) -> str:
        return "" if self.member_index else PROBE_DESCRIPTION

    def is_complete(self, run: TrainingRun) -> bool:
        return sum(row["step"] in PROBE_STEPS for row in run.recorder.history) > self.member_index

    def train(self, run: TrainingRun) -> None:
        self._save(run, self._fit(run))

    def _fit(
        self,
        run: TrainingRun,
        map_records: Container[Record] = (),
        store_maps: Callable[[list[torch.Tensor]], None] | None = None,
    ) -> dict[str, Any]:
        """Fit the classifier and the OOD scorers, and return the new history row.

        The maps of `map_records` are passed to `store_maps`.
        """
        member, dataset = run.network.members[self.member_index], run.extractor.dataset
        records = [*dataset.train_records, *dataset.view_records]
        # Re-extract the features in float32: rounding error biases the Mahalanobis score.
        needs_float32_pass = run.plan.precision != "float32" and not member.has_default_backbone
        sample = () if needs_float32_pass else run.calibrator.probe_sample
        features = run.extractor.extract(
            member,
            records,
            sample=sample,
            map_records=map_records,
            store_maps=store_maps,
            precision=run.plan.precision,
        )
        loss = fit_probe(run, member, features.pooled, records)
        run.network.adapter.combine_classifiers(self.member_index)
        if needs_float32_pass:
            run.calibrator.update_scorers([member], changed=[member])
        else:
            run.calibrator.fit_scorers(member, features)
        step = "partner" if self.member_index else "probe"
        return {"epoch": 0, "step": step, "train_loss": loss}

    def _save(self, run: TrainingRun, row: dict[str, Any], *, is_validated: bool = False) -> None:
        """Validate, calibrate and save the members that have been fitted so far."""
        members = run.network.members[: self.member_index + 1]
        validation = run.validator.validate(members, () if is_validated else members, epoch=0)
        calibration = run.calibrator.calibrate(members, validation.features)
        run.recorder.save(row | validation.columns, calibration)


@torch.no_grad()
def fit_probe(
    run: TrainingRun, member: TimmAdapter, features: torch.Tensor, records: Sequence[Record]
) -> float:
    """Fit the classifier of a member to frozen features. A branch's columns are set to zero.

    Args:
        run: The run.
        member: The member whose classifier is overwritten.
        features: The probe's input (N, D).
        records: The record of each row.

    Returns:
        The mean cross-entropy on those rows.

    Raises:
        DivergenceError: A feature is not finite.
    """
    if not features.isfinite().all():
        raise DivergenceError("The model's features are not finite. Check its initial weights.")
    targets = torch.tensor(run.extractor.dataset.get_targets(records))
    weight, bias = run.context.run_on_main(
        fit_probe_weights, features, targets, records, member.deviation_count
    )
    member.classifier.weight.zero_()[:, : member.probe_width] = weight
    member.classifier.bias.copy_(bias)
    return F.cross_entropy(F.linear(features, weight, bias), targets).item()
