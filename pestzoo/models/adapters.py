"""One interface to a model's structure, so that training and inference never test its type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pestzoo._utils.errors import PestzooError
from pestzoo.models.branched import Branched
from pestzoo.models.ensemble import PARTNER_WEIGHT, Ensemble
from pestzoo.models.hub_backbone import BACKBONE
from pestzoo.models.tracing import (
    ModelTrace,
    capture_outputs,
    create_dummy_batch,
    find_last_map_module,
    is_feature_map,
    pool_layer_input,
    register_thread_hooks,
    trace_model,
)

# The depths, as fractions of the spatial layers, between which the intermediate OOD layer lies.
# Later layers discard what does not separate the classes, and earlier ones respond to the camera.
OOD_DEPTH_RANGE = (0.55, 0.8)

type MapForward = Callable[[Tensor], tuple[list[Tensor], Tensor]]


def create_adapter(model: nn.Module, input_size: Sequence[int]) -> ModelAdapter:
    """Create the adapter for a model. No forward pass runs until a property needs one.

    Args:
        model: Any image classifier, in evaluation mode.
        input_size: The shape (C, H, W) of its inputs.
    """
    if isinstance(model, Ensemble):
        return EnsembleAdapter(model, input_size)
    return create_member_adapter(model, input_size)


def create_member_adapter(
    model: nn.Module, input_size: Sequence[int], prefix: str = ""
) -> TimmAdapter:
    """Create the adapter for a single model, whose name within an ensemble is `prefix`."""
    has_branch = isinstance(model, Branched) and model.branch is not None
    return (BranchedAdapter if has_branch else TimmAdapter)(model, input_size, prefix)


class ModelAdapter(ABC):
    """What training and inference need to know of a model. `create_adapter` creates one.

    Attributes:
        model: The adapted model.
        input_size: The shape (C, H, W) of its inputs.
    """

    def __init__(self, model: nn.Module, input_size: Sequence[int]) -> None:
        self.model: Any = model
        self.input_size = input_size

    @property
    @abstractmethod
    def members(self) -> Sequence[TimmAdapter]:
        """The single models whose logits sum to this model's. The main one is first."""

    @property
    @abstractmethod
    def has_feature_map(self) -> bool:
        """Whether `forward_with_maps` is available. A plain vision transformer has no map."""

    @abstractmethod
    def forward_with_maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Run the model for attribution. Gradients must be enabled.

        Args:
            images: Normalized images (B, C, H, W).

        Returns:
            The feature maps (B, C, h, w) that the head reads, and logits (B, num_classes) that are
            differentiable with respect to them. There is one map, or two if there is a branch.
        """

    @abstractmethod
    def forward_with_last_map(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model once on normalized `images` (B, C, H, W), for distillation.

        Returns:
            The backbone's last feature map (B, D, h, w), and the logits (B, num_classes). A model
            without such a map gives its embedding as a 1×1 map, and one without timm's interface
            its logits.
        """

    @abstractmethod
    def compute_embeddings(self, images: Tensor) -> Tensor:
        """Return the classifier's input (B, D) for normalized `images` (B, C, H, W)."""

    @abstractmethod
    def combine_classifiers(self, fitted_index: int) -> None:
        """Weight the members' classifiers, after the one at `fitted_index` was fitted alone."""


class TimmAdapter(ModelAdapter):
    """The adapter for a single model: timm's interface if it has one, or else a trial pass."""

    def __init__(self, model: nn.Module, input_size: Sequence[int], prefix: str = "") -> None:
        super().__init__(model, input_size)
        self._prefix = prefix
        self._has_timm_head = hasattr(model, "forward_features") and hasattr(model, "forward_head")

    @property
    def members(self) -> Sequence[TimmAdapter]:
        return [self]

    @cached_property
    def trace(self) -> ModelTrace:
        """The result of the trial pass, which runs on first use."""
        return trace_model(self.model, self.input_size)

    @property
    def classifier(self) -> nn.Linear:
        """The layer that a linear probe is written to. `trace.classifier` must not be None."""
        assert self.trace.classifier is not None
        return self.trace.classifier

    @property
    def probe_layer(self) -> nn.Module | None:
        """The layer whose input a linear probe is fitted to, if there is one."""
        return self.trace.classifier

    @property
    def probe_width(self) -> int:
        """The number of leading classifier columns that belong to the probe."""
        return self.classifier.in_features

    @property
    def deviation_count(self) -> int:
        """The number of trailing probe features that are standard deviations, not averages."""
        return 0

    @property
    def branch(self) -> nn.Module | None:
        """The module that embeds a list of the backbone's feature maps, if there is one."""
        return None

    @property
    def backbone(self) -> nn.Module:
        """The module whose `pretrained_cfg` describes the pretrained weights."""
        return self.model

    @property
    def has_default_backbone(self) -> bool:
        """Whether it is a branch on the default backbone, for which the zoo has crop centers."""
        return False

    @cached_property
    def ood_layers(self) -> dict[str, nn.Module]:
        """The layers whose inputs give the OOD score, by their names in the whole model."""
        names = {module: name for name, module in self.model.named_modules(prefix=self._prefix)}
        return {names[layer]: layer for layer in self._select_ood_layers()}

    def _select_ood_layers(self) -> list[nn.Module]:
        return [*self._select_intermediate_layer(), *list(self.trace.input_widths)[-1:]]

    def _select_intermediate_layer(self) -> list[nn.Module]:
        """Return the widest pretrained layer within `OOD_DEPTH_RANGE`, as a list of at most one."""
        # The papers' layers start as the identity, with random weights inside.
        added_modules = {
            descendant
            for module in self.model.modules()
            if module is self.branch or type(module).__module__.startswith("pestzoo.layers")
            for descendant in module.modules()
        }
        widths, candidates = self.trace.input_widths, self.trace.spatial_layers - added_modules
        layers = [layer for layer in widths if layer in candidates]
        start, stop = (round(depth * len(layers)) for depth in OOD_DEPTH_RANGE)
        return sorted(layers[start:stop], key=widths.__getitem__)[-1:]

    def combine_classifiers(self, fitted_index: int) -> None:
        pass  # A single model's classifier has the weight 1.

    def compute_embeddings(self, images: Tensor) -> Tensor:
        if self._has_timm_head:
            features = self.model.forward_features(images)
            return self.model.forward_head(features, pre_logits=True).flatten(1)
        if not self.trace.input_widths:
            raise PestzooError(
                "The model has no linear layer or convolution to take features from."
            )
        layer, inputs = list(self.trace.input_widths)[-1], list[Tensor]()
        with register_thread_hooks([layer], lambda _, arguments, __: inputs.append(arguments[0])):
            self.model(images)
        return pool_layer_input(layer, inputs[-1])

    def forward_with_last_map(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if not self._has_timm_head:
            logits = self.model(images)
            return logits[:, :, None, None], logits
        features = self.model.forward_features(images)
        logits = self.model.forward_head(features)
        if isinstance(features, Tensor) and features.ndim == 4:
            return features.movedim(self._channel_dim, 1), logits
        embeddings = self.model.forward_head(features, pre_logits=True).flatten(1)
        return embeddings[:, :, None, None], logits

    @property
    def _channel_dim(self) -> int:
        """The channel axis of the result of `forward_features`."""
        return -1 if getattr(self.model, "output_fmt", "NCHW") == "NHWC" else 1

    @property
    def has_feature_map(self) -> bool:
        return self._map_forward is not None

    def forward_with_maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        assert self._map_forward is not None
        return self._map_forward(images)

    @cached_property
    def _map_forward(self) -> MapForward | None:
        with torch.inference_mode(False), torch.enable_grad():
            images = create_dummy_batch(self.model, self.input_size)
            if self._has_timm_head:
                with torch.no_grad():
                    features = self.model.forward_features(images)
                if is_feature_map(features):
                    return self._forward_through_head
                # Of a token sequence, only the patch embedding would be found, before attention.
                if getattr(features, "ndim", 4) == 3:
                    return None
            module = find_last_map_module(self.model, images)
        return None if module is None else partial(self._forward_with_hook, module)

    def _forward_through_head(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        channel_dim = self._channel_dim
        with torch.no_grad():
            feature_map = self.model.forward_features(images).movedim(channel_dim, 1)
        feature_map = feature_map.detach().requires_grad_()
        return [feature_map], self.model.forward_head(feature_map.movedim(1, channel_dim))

    def _forward_with_hook(self, module: nn.Module, images: Tensor) -> tuple[list[Tensor], Tensor]:
        outputs, logits = capture_outputs(self.model, [module], images)
        return [outputs[module]], logits


class BranchedAdapter(TimmAdapter):
    """The adapter for `Branched`, whose classifier reads a backbone and a branch."""

    @property
    def probe_layer(self) -> nn.Module:
        return self.model.probe_features

    @property
    def probe_width(self) -> int:
        return self.model.probe_width

    @property
    def deviation_count(self) -> int:
        return self.model.map_width

    @property
    def branch(self) -> nn.Module:
        return self.model.branch

    @property
    def backbone(self) -> nn.Module:
        return self.model.backbone

    @property
    def has_default_backbone(self) -> bool:
        return self.model.architecture_args["backbone"] == BACKBONE

    @cached_property
    def branch_input_numel(self) -> int:
        """The number of elements in the feature maps that the branch takes for one image."""
        maps: list[Tensor] = []
        hooks = register_thread_hooks([self.branch], lambda _, inputs, __: maps.extend(inputs[0]))
        with torch.no_grad(), hooks:
            self.model(create_dummy_batch(self.model, self.input_size))
        return sum(feature_map[0].numel() for feature_map in maps)

    def _select_ood_layers(self) -> list[nn.Module]:
        intermediate = [] if self.has_default_backbone else self._select_intermediate_layer()
        return [*intermediate, self.model.backbone_features]

    def forward_with_last_map(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.model.forward_features(images)
        return features[:, : self.model.map_width], self.model.forward_head(features)

    @property
    def has_feature_map(self) -> bool:
        return True

    def forward_with_maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        model, branch, inputs = self.model, self.model.branch, list[Tensor]()
        hooks = register_thread_hooks([branch.embed], lambda _, x, __: inputs.append(x[0]))
        with torch.no_grad(), hooks:
            last_map = model.forward_features(images)[:, : model.map_width]
        last_map, fused_map = (x.clone().requires_grad_() for x in (last_map, inputs[0]))
        embedding = branch.norm(branch.embed(fused_map))
        embedding_map = embedding[:, :, None, None].expand(-1, -1, *last_map.shape[2:])
        return [last_map, fused_map], model.forward_head(torch.cat([last_map, embedding_map], 1))


class EnsembleAdapter(ModelAdapter):
    """The adapter for `Ensemble`. Attribution uses its main member."""

    @cached_property
    def members(self) -> Sequence[TimmAdapter]:
        children = self.model.named_children()
        return [create_member_adapter(member, self.input_size, name) for name, member in children]

    @property
    def has_feature_map(self) -> bool:
        return self.members[0].has_feature_map

    def forward_with_maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        return self.members[0].forward_with_maps(images)

    def forward_with_last_map(self, images: Tensor) -> tuple[Tensor, Tensor]:
        main, partner = self.members
        last_map, logits = main.forward_with_last_map(images)
        return last_map, logits + partner.model(images)

    def compute_embeddings(self, images: Tensor) -> Tensor:
        return torch.cat([member.compute_embeddings(images) for member in self.members], dim=1)

    @torch.no_grad()
    def combine_classifiers(self, fitted_index: int) -> None:
        # The main member first gets the whole weight, which zeroes the unfitted partner's logits.
        weight = PARTNER_WEIGHT if fitted_index else 1.0
        for index, member in enumerate(self.members):
            for parameter in member.classifier.parameters():
                parameter.mul_(weight if index == fitted_index else 1 - weight)
