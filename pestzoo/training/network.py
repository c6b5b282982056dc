"""`Network`: a model that is ready to train, with the origin of its weights."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from pestzoo.data.preprocessing import Preprocessing
from pestzoo.models.adapters import ModelAdapter, TimmAdapter
from pestzoo.training.plan import TrainingPlan
from pestzoo.training.summaries import ModelSummary
from pestzoo.uncertainty.relative import RelativeDistance


@dataclass(frozen=True)
class Network:
    """A model with a classifier for the data's classes. `create_network` creates one.

    Attributes:
        adapter: The model and its structure.
        timm_config: The part of `config.json` from which timm rebuilds the model.
        preprocessing: The model's preprocessing.
        pretrained_names: The names of the parameters that were loaded from pretrained weights.
        base_models: The Hub repositories of those weights.
        base_licenses: The licenses of those weights.
        from_checkpoint: Whether the weights come from a checkpoint, which may have been trained on
            the same images.
        has_fitted_classifier: Whether the weights include a classifier for the data's classes.
        has_untrained_modules: Whether the model has added modules that no run has trained.
        adapted_scorer: The OOD scorer of the checkpoint that the run adapts, if it adapts one.
    """

    adapter: ModelAdapter
    timm_config: dict[str, Any]
    preprocessing: Preprocessing
    pretrained_names: frozenset[str]
    base_models: list[str]
    base_licenses: list[str]
    from_checkpoint: bool
    has_fitted_classifier: bool
    has_untrained_modules: bool
    adapted_scorer: RelativeDistance | None = None

    @property
    def model(self) -> nn.Module:
        """The whole model."""
        return self.adapter.model

    @property
    def members(self) -> Sequence[TimmAdapter]:
        """The single models whose logits sum to the model's: itself, or an ensemble's two."""
        return self.adapter.members

    @property
    def labels(self) -> list[str]:
        """The class name of each logit."""
        return self.timm_config["label_names"]

    def get_pretrained_parameters(self) -> set[nn.Parameter]:
        """Return the parameters that `pretrained_names` names."""
        return {p for name, p in self.model.named_parameters() if name in self.pretrained_names}

    def get_tuned_module(self, plan: TrainingPlan) -> nn.Module:
        """Return the module that `plan` fine-tunes: the whole model, or only its main member."""
        return self.model if plan.tuned_member_count > 1 else self.members[0].model

    def are_modules_untrained(self, row: Mapping[str, Any]) -> bool:
        """Return whether the added modules still have no effect after this `row` of the history."""
        if row["step"] == "adaptation":
            return self.has_untrained_modules
        has_branch = any(member.branch is not None for member in self.members)
        return (self.has_untrained_modules or has_branch) and row["step"] in ("probe", "partner")

    def summarize(self) -> ModelSummary:
        """Return what planning needs to know of the model."""
        return ModelSummary(
            member_flops=tuple(member.trace.flops for member in self.members),
            has_branch=self.members[0].branch is not None,
            has_pretrained_weights=bool(self.pretrained_names),
            has_fitted_classifier=self.has_fitted_classifier,
            is_adapted=self.adapted_scorer is not None,
            probe_skip_reason=self._get_probe_skip_reason(),
            conv_weight_std=self._measure_conv_weight_std(),
            supports_channels_last=all(m.trace.supports_channels_last for m in self.members),
        )

    def _get_probe_skip_reason(self) -> str:
        if not self.pretrained_names:
            return "it starts without pretrained weights"
        if not (self.from_checkpoint or getattr(self.model, "neutral", True)):
            return "its features pass through randomly initialized modules"
        if any(member.trace.classifier is None for member in self.members):
            return "its logits do not come from one linear layer with a bias"
        return ""

    def _measure_conv_weight_std(self) -> float:
        # Only a pretrained batch norm counts: those of added modules do not follow the backbone's
        # convolutions.
        pretrained = self.get_pretrained_parameters()
        norms = (module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d))
        if not any(norm.weight in pretrained for norm in norms):
            return 0.0
        stds = [x.detach().std().item() for x in pretrained if x.ndim == 4 and x.numel() > 1]
        return statistics.median(stds or [0.0])
