"""timm's model interface for a backbone that is partitioned into stages."""

from collections.abc import Callable
from typing import Any

import timm
from timm.layers import SelectAdaptivePool2d
from timm.models import checkpoint, group_parameters
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo.layers import GeM
from pestzoo.models._timm_compat import feature_take_indices
from pestzoo.models.backbone import Backbone, extract_submodules, remap_key


def validate_switches(wiring: str, **switches: object) -> None:
    """Validate a model's ablation switches.

    Args:
        wiring: The wiring mode, "neutral" or "paper".
        **switches: The boolean arguments, by name. A string such as "false" is rejected, because
            it would evaluate as true.

    Raises:
        ValueError: `wiring` or a switch has an invalid value.
    """
    if wiring not in ("neutral", "paper"):
        raise ValueError(f"wiring must be 'neutral' or 'paper', got {wiring!r}")
    for name, value in switches.items():
        if value not in (True, False):
            raise ValueError(f"{name} must be True or False, got {value!r}")


def reinitialize_oversized_classifier(classifier: object) -> None:
    """Reinitialize a new linear `classifier` with PyTorch's default if its weights are larger.

    timm's EfficientNets and MobileNets scale the classifier's initial weights up as the class
    count falls. With few classes, the large initial logits cause gradients that degrade the
    pretrained features.
    """
    if not isinstance(classifier, nn.Linear) or classifier.weight.is_meta:
        return
    if classifier.weight.std() > classifier.in_features**-0.5:
        classifier.reset_parameters()


def clear_label_names(model: nn.Module) -> None:
    """Remove the labels from `model.pretrained_cfg`, after its classifier has been replaced."""
    for key in ("label_names", "label_descriptions"):
        getattr(model, "pretrained_cfg", {}).pop(key, None)


def classify_positions(classifier: nn.Module, x: Tensor) -> Tensor:
    """Apply a linear classifier at each position of a feature map, as timm's ConvNeXt does.

    Args:
        classifier: A module that maps (..., C) to (..., num_classes).
        x: A feature map (B, C, H, W).

    Returns:
        The logits (B, num_classes, H, W).
    """
    return classifier(x.movedim(1, -1)).movedim(-1, 1)


class StagedModel(nn.Module):
    """Base class for models that insert modules between the stages of a timm backbone.

    A subclass assigns `attention` and `fusion`, calls `_finalize_modules`, implements
    `_forward_stages`, and stores the arguments that determine its architecture in
    `architecture_args`.

    Args:
        backbone: The timm model and its partition into stages.
        global_pool: "gem", "avg", "max", or "" for no pooling.
        neutral: Initialize GeM pooling so that it equals average pooling.
        num_classes: The number of classes, or 0 for no classifier.
        in_chans: The channel count of the input images.
        drop_rate: The dropout probability before the classifier.
        **backbone_args: Passed to `timm.create_model`.
    """

    def __init__(
        self,
        backbone: Backbone,
        *,
        global_pool: str,
        neutral: bool,
        num_classes: int = 1000,
        in_chans: int = 3,
        drop_rate: float = 0.0,
        **backbone_args: Any,
    ) -> None:
        super().__init__()
        timm_model: Any = timm.create_model(
            backbone.architecture, num_classes=num_classes, in_chans=in_chans, **backbone_args
        )
        self.backbone_prefixes = backbone.prefixes()
        self.discarded_prefixes: list[str] = []
        _validate_partition(backbone, timm_model)
        self.architecture_args: dict[str, Any] = {}
        self.num_classes = num_classes
        self.in_chans = in_chans
        self.drop_rate = float(drop_rate)
        self.neutral = neutral
        self.grad_checkpointing = False
        self.num_features = int(timm_model.num_features)
        self.head_hidden_size = int(timm_model.head_hidden_size)

        self.stages = nn.ModuleList(
            extract_submodules(timm_model, names) for names in backbone.stages
        )
        # `attention` has one entry per stage, so that it can be zipped with `stages`.
        self.attention = nn.ModuleList(nn.Identity() for _ in self.stages)
        self.fusion: nn.Module | None = None
        self.neck = extract_submodules(timm_model, backbone.neck)
        self._set_pool(global_pool)
        self.pre_logits = extract_submodules(timm_model, backbone.pre_logits)
        self.classifier = timm_model.get_submodule(backbone.classifier)
        reinitialize_oversized_classifier(self.classifier)

        self.feature_info = [
            {"num_chs": info["num_chs"], "reduction": info["reduction"]}
            for info in timm_model.feature_info
        ]
        self.stage_channels = [info["num_chs"] for info in self.feature_info]
        convolutions = [module for module in self.neck.modules() if isinstance(module, nn.Conv2d)]
        if convolutions:
            self.stage_channels[-1] = convolutions[0].in_channels
        depths = group_parameters(timm_model, timm_model.group_matcher(), reverse=True)
        self.depths = {
            remap_key(name, self.backbone_prefixes): depth for name, depth in depths.items()
        }

    def _finalize_modules(self) -> None:
        """Move added modules to the backbone's device and dtype, and complete `feature_info`."""
        self.to(next(self.stages.parameters()))
        for index, info in enumerate(self.feature_info):
            is_gated = not isinstance(self.attention[index], nn.Identity)
            info["module"] = f"attention.{index}" if is_gated else f"stages.{index}"
        if self.neck or self.fusion is not None:
            self.feature_info[-1]["module"] = "neck" if self.neck else "fusion"
        self.feature_info[-1]["num_chs"] = self.num_features

    def _replace_head(self, num_features: int) -> None:
        """Replace all modules after the stages with a new head for `num_features` channels."""
        self.discarded_prefixes = [
            timm_prefix
            for timm_prefix, staged_prefix in self.backbone_prefixes.items()
            if not staged_prefix.startswith("stages.")
        ]
        for timm_prefix in self.discarded_prefixes:
            del self.backbone_prefixes[timm_prefix]
        self.neck, self.pre_logits = nn.Sequential(), nn.Sequential()
        self.num_features = self.head_hidden_size = num_features
        self._set_pool(self.global_pool.pool_type)
        self.reset_classifier(self.num_classes)

    def _set_pool(self, pool_type: str) -> None:
        if pool_type not in ("gem", "avg", "max", ""):
            raise ValueError(f"global_pool must be 'gem', 'avg', 'max' or '', got {pool_type!r}")
        pool = (
            GeM(channels=self.num_features, neutral=self.neutral, flatten=False)
            if pool_type == "gem"
            else SelectAdaptivePool2d(pool_type=pool_type)
        )
        self.global_pool = pool.to(next(self.parameters())).train(self.training)
        self.flatten = (nn.Flatten() if pool_type else nn.Identity()).train(self.training)

    def added_parameters(self) -> set[str]:
        """Return the names of the parameters that the backbone's weights do not include."""
        prefixes = tuple(self.backbone_prefixes.values())
        return {name for name, _ in self.named_parameters() if not name.startswith(prefixes)}

    def no_weight_decay(self) -> set[str]:
        """Return the names of the pooling parameters, which are exempt from weight decay."""
        return {name for name, _ in self.global_pool.named_parameters(prefix="global_pool")}

    def group_matcher(self, coarse: bool = False) -> dict[str, str] | Callable[[str], int]:
        """Return timm's matcher that groups the parameters by depth, for layer-wise decay.

        Args:
            coarse: Use one group per stage.

        Returns:
            A pattern for the stages if `coarse`. Otherwise a function from a parameter's name to
            its depth in the backbone, in which the added modules have the depth of the head.
        """
        if coarse:
            return {"blocks": r"^stages\.(\d+)"}
        head_depth = max(self.depths.values())
        return lambda name: self.depths.get(name, head_depth)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Enable or disable gradient checkpointing of the stages and the modules between them."""
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        """Return the final linear layer, or `nn.Identity` if `num_classes` is 0."""
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier with a newly initialized one.

        Args:
            num_classes: The number of classes, or 0 for no classifier.
            global_pool: The new pooling type. None or the current type keeps the pooling module
                and its parameters.
        """
        self.num_classes = num_classes
        if global_pool not in (None, self.global_pool.pool_type):
            self._set_pool(global_pool or "")
        classifier = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()
        self.classifier = classifier.to(next(self.parameters())).train(self.training)
        clear_label_names(self)

    def _run_module(self, module: nn.Module, x: Tensor) -> Any:
        """Return `module(x)`, with gradient checkpointing if that is enabled."""
        if not self.grad_checkpointing:
            return module(x)
        # Reentrant checkpointing would detach the graph, because the images need no gradient.
        return checkpoint(module, x, use_reentrant=False)

    def _forward_stages(self, x: Tensor, stage_count: int) -> list[Tensor]:
        """Run the first `stage_count` stages on `x`, and return each one's map after attention.

        If all stages run, the last map is replaced with the output of `fusion`.
        """
        raise NotImplementedError

    def _forward_feature_maps(self, x: Tensor, stage_count: int) -> list[Tensor]:
        """Return the maps of `_forward_stages`, with `neck` applied to the last stage's map."""
        maps = self._forward_stages(x, stage_count)
        if stage_count == len(self.stages):
            maps[-1] = self.neck(maps[-1])
        return maps

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Compute the intermediate feature maps that `feature_info` lists.

        Args:
            x: Normalized images (B, in_chans, H, W).
            indices: The indices of the maps in `feature_info`, an integer n for the last n maps,
                or None for all maps.
            norm: Ignored, because there is no final normalization to apply.
            stop_early: Skip the stages after the last selected map.
            output_fmt: The layout of the maps, which must be "NCHW".
            intermediates_only: Return only the list of maps.

        Returns:
            The selected maps (B, Cᵢ, Hᵢ, Wᵢ) if `intermediates_only`. Otherwise a tuple of the
            last computed map and that list.
        """
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', got {output_fmt!r}")
        take_indices, max_index = feature_take_indices(len(self.feature_info), indices)
        maps = self._forward_feature_maps(x, max_index + 1 if stop_early else len(self.stages))
        intermediates = [maps[index] for index in take_indices]
        return intermediates if intermediates_only else (maps[-1], intermediates)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the modules that are not needed to compute the maps at `indices`.

        Args:
            indices: The indices of the maps to keep, or an integer n for the last n maps.
            prune_norm: Ignored. It is part of timm's interface.
            prune_head: Remove the pooling and the classifier even if all stages are kept.

        Returns:
            The non-negative indices of the selected maps.
        """
        take_indices, max_index = feature_take_indices(len(self.feature_info), indices)
        is_truncated = max_index + 1 < len(self.stages)
        if is_truncated:
            self._truncate_stages(max_index + 1)
        if prune_head or is_truncated:
            self.pre_logits = nn.Sequential().train(self.training)
            self.num_features = self.head_hidden_size = self.feature_info[max_index]["num_chs"]
            self.reset_classifier(0, "")
        return take_indices

    def _truncate_stages(self, stage_count: int) -> None:
        """Keep the first `stage_count` stages, and remove the rest, `fusion` and `neck`."""
        del self.stages[stage_count:]
        del self.attention[stage_count:]
        self.fusion = None
        self.neck = nn.Sequential().train(self.training)

    def forward_features(self, x: Tensor) -> Tensor:
        """Compute the last map (B, num_features, H/32, W/32) of images `x` (B, in_chans, H, W)."""
        return self._forward_feature_maps(x, len(self.stages))[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Pool and classify the output of `forward_features`.

        Args:
            x: The last feature map (B, num_features, H, W).
            pre_logits: Return the classifier's input instead of the logits.

        Returns:
            The logits (B, num_classes), or the features (B, head_hidden_size) if `pre_logits`.
            Without pooling, both have the additional axes (H, W).
        """
        x = self.flatten(self.pre_logits(self.global_pool(x)))
        if self.drop_rate:
            x = F.dropout(x, self.drop_rate, self.training)
        if pre_logits:
            return x
        is_pooled = self.global_pool.pool_type
        return self.classifier(x) if is_pooled else classify_positions(self.classifier, x)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the logits (B, num_classes) of normalized images `x` (B, in_chans, H, W)."""
        return self.forward_head(self.forward_features(x))


def _validate_partition(backbone: Backbone, timm_model: Any) -> None:
    """Raise a `ValueError` unless `backbone` covers every weight and feature map of `timm_model`.

    The forward pass would silently skip a submodule that the partition omits.
    """
    prefixes = tuple(backbone.prefixes())
    if omitted_keys := [key for key in timm_model.state_dict() if not key.startswith(prefixes)]:
        raise ValueError(
            f"The Backbone of {backbone.architecture} omits {omitted_keys[0]}. "
            "Add its module to stages, neck or pre_logits."
        )
    if not 4 <= len(backbone.stages) == len(timm_model.feature_info):
        raise ValueError(
            f"The Backbone of {backbone.architecture} requires one stage for each of its "
            f"{len(timm_model.feature_info)} feature maps, and at least 4, "
            f"got {len(backbone.stages)}"
        )
