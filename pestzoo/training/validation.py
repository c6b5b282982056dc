"""Validation of a model, member by member, in float32."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from pestzoo.metrics import compute_metrics
from pestzoo.models.adapters import TimmAdapter
from pestzoo.models.features import Features
from pestzoo.training.divergence import create_divergence_error
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.plan import TrainingPlan


class Validation(NamedTuple):
    """The result of one validation.

    Attributes:
        features: The summed logits and all OOD features of the members, on the validation images.
        columns: The "val_" columns of the history.
    """

    features: Features
    columns: dict[str, Any]


class Validator:
    """Scores the sum of members' logits, and caches each member's output until it changes."""

    def __init__(self, extractor: FeatureExtractor, plan: TrainingPlan) -> None:
        self._extractor, self._plan = extractor, plan
        self._outputs: dict[TimmAdapter, Features] = {}

    def validate(
        self, members: Sequence[TimmAdapter], changed: Container[TimmAdapter], epoch: int
    ) -> Validation:
        """Validate the model that consists of `members`.

        Args:
            members: The members whose logits are summed.
            changed: Those whose weights have changed since the last call.
            epoch: The current epoch, for the error message if the loss is not finite.
        """
        extractor = self._extractor
        for member in members:
            if member in changed or member not in self._outputs:
                # Each process has its own batch norm statistics, and those of rank 0 are saved.
                extractor.context.broadcast_tensors(member.model.buffers())
                self._outputs[member] = extractor.extract(member, extractor.dataset.val_records)
        main, *partners = outputs = [self._outputs[member] for member in members]
        logits = sum((partner.logits for partner in partners), main.logits)
        ood = {name: x for output in outputs for name, x in output.ood.items()}
        columns = self.compute_columns(logits, main.targets, epoch)
        return Validation(replace(main, logits=logits, ood=ood), columns)

    def replace_logits(self, member: TimmAdapter, logits: Tensor) -> None:
        """Update the cached `logits` of a `member` of which only the classifier has changed."""
        self._outputs[member] = replace(self._outputs[member], logits=logits)

    def compute_columns(self, logits: Tensor, targets: Tensor, epoch: int) -> dict[str, Any]:
        """Return the history's "val_" columns for `logits` (N, num_classes) and `targets` (N,).

        Raises:
            DivergenceError: The loss is not finite.
        """
        loss = F.cross_entropy(logits.double(), targets).item()
        if not math.isfinite(loss):
            raise create_divergence_error(self._plan, loss, epoch)
        labels = self._extractor.dataset.labels
        true_labels = [labels[index] for index in targets.tolist()]
        predicted_labels = [labels[index] for index in logits.argmax(dim=1).tolist()]
        metrics = compute_metrics(true_labels, predicted_labels)
        scores = {"loss": loss, **metrics, "photos": len(targets)}
        return {f"val_{name}": value for name, value in scores.items()}
