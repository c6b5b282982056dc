"""`am_msff` and `gha_net`: any timm backbone, with a paper's modules as a side branch."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from timm.models import generate_default_cfgs, group_parameters, register_model
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo._utils.devices import disable_autocast
from pestzoo.layers.precision import upcast_to_float32
from pestzoo.layers.resample import resample
from pestzoo.models._timm_compat import feature_take_indices
from pestzoo.models.arguments import list_module_arguments, validate_arguments
from pestzoo.models.branched_factory import IMAGENET_CFG, build_branched_model
from pestzoo.models.branches import GHABranch, MSFFBranch
from pestzoo.models.pretrained import read_trained_cfgs
from pestzoo.models.staged import classify_positions, clear_label_names
from pestzoo.models.tracing import register_thread_hooks

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("upcast_to_float32")
torch.fx.wrap("resample")

# Collects the feature maps of the current forward pass, separately for each thread.
_hooked_maps: ContextVar[list[Tensor] | None] = ContextVar("hooked_maps", default=None)


def _record_feature_map(module: nn.Module, inputs: object, output: Tensor) -> None:
    """Append `output` to `_hooked_maps`, as a forward hook, if maps are being collected."""
    if (maps := _hooked_maps.get()) is not None:
        maps.append(output)


def compute_relative_deviations(x: Tensor) -> Tensor:
    """Compute each channel's spatial standard deviation, relative to the other channels.

    Args:
        x: A feature map (B, C, H, W).

    Returns:
        The standard deviations (B, C) in at least float32, scaled so that each sample's root mean
        square is 1.
    """
    x = upcast_to_float32(x)
    variances = (x - x.mean(dim=(2, 3), keepdim=True)).square().mean(dim=(2, 3)) + 1e-6
    return (variances / variances.mean(dim=1, keepdim=True)).sqrt()


class Branched(nn.Module):
    """A timm backbone and a side branch, with one linear classifier over both.

    The classifier's input concatenates the backbone's pooled features, the per-channel standard
    deviations of its last feature map, and the branch's embedding. The deviations retain evidence
    of small objects that average pooling loses. The weights for the deviations and the embedding
    are initialized to 0, so the logits initially equal the backbone's.

    Args:
        backbone: A timm model with at least three feature maps. Its classifier is removed.
        make_branch: A function that takes the channel counts of the last three maps, and returns
            a module that embeds those maps.
        input_size: An input shape (C, H, W) that the backbone accepts.
        num_classes: The number of classes. If it equals the backbone's, the weights of the
            backbone's classifier are copied.
        global_pool: "avg" for the backbone's own pooling, or "" for none. Without pooling, the
            classifier is applied at each position, and the logits are (B, num_classes, H, W).
        drop_rate: The dropout probability before the classifier.
    """

    def __init__(
        self,
        backbone: Any,
        make_branch: Callable[[list[int]], Any],
        input_size: tuple[int, int, int],
        num_classes: int,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        depths = group_parameters(backbone, backbone.group_matcher(), reverse=True)
        self.depths = {f"backbone.{name}": depth for name, depth in depths.items()}
        backbone_classifier = backbone.get_classifier()
        backbone.reset_classifier(0)
        self.backbone, self.in_chans, self.drop_rate = backbone, input_size[0], float(drop_rate)
        self.feature_info = [
            info | {"module": f"backbone.{info['module']}"} for info in backbone.feature_info
        ]
        self.num_maps, self.last_map = len(self.feature_info), len(self.feature_info) - 1
        self.has_intermediates = hasattr(backbone, "forward_intermediates")
        if not self.has_intermediates:
            for info in self.feature_info:
                self.get_submodule(info["module"]).register_forward_hook(_record_feature_map)

        # Measure the feature shapes with one forward pass, in the backbone's device and dtype.
        reference_parameter = next(backbone.parameters())
        with torch.no_grad():
            backbone.eval()
            features, maps = self._forward_backbone(
                reference_parameter.new_zeros(1, *input_size), 3
            )
            pooled = backbone.forward_head(features, pre_logits=True)
            backbone.train()
        self.has_tokens = features.ndim != 4
        self.is_channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        self.backbone_width = pooled.shape[1]
        self.map_width = features.shape[-1 if self.is_channels_last or self.has_tokens else 1]
        if self.has_tokens and not self.backbone_width == self.map_width == maps[-1].shape[1]:
            raise ValueError(
                "The backbone's tokens, last feature map and pooled features must have the same "
                f"width, got {self.map_width}, {maps[-1].shape[1]} and {self.backbone_width}"
            )

        # Calibration and the linear probe read their features through hooks on these identities.
        self.backbone_features, self.probe_features = nn.Identity(), nn.Identity()
        self.branch = make_branch([x.shape[1] for x in maps]).to(reference_parameter)
        self.num_features = self.map_width + self.branch.num_features
        self.head_hidden_size = self.backbone_width + self.num_features
        self.reset_classifier(num_classes, global_pool)
        if isinstance(backbone_classifier, nn.Linear | nn.Conv2d):
            weight, bias = backbone_classifier.weight, backbone_classifier.bias
            if weight.shape[0] == num_classes:
                with torch.no_grad():
                    self.classifier.weight[:, : self.backbone_width] = weight.flatten(1)
                    self.classifier.bias[:] = 0 if bias is None else bias

    def added_parameters(self) -> set[str]:
        """Return the names of the branch's parameters, which the backbone's weights do not have."""
        return {name for name, _ in self.named_parameters() if name.startswith("branch.")}

    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that the backbone exempts from weight decay."""
        names: Any = getattr(self.backbone, "no_weight_decay", set)()
        return {f"backbone.{name}" for name in names}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return timm's matcher that groups the parameters by depth, for layer-wise decay.

        Args:
            coarse: Ignored. It is part of timm's interface.

        Returns:
            A function from a parameter's name to its depth in the backbone. The branch has the
            depth of the head.
        """
        head_depth = max(self.depths.values())
        return lambda name: self.depths.get(name, head_depth)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Enable or disable gradient checkpointing in the backbone."""
        self.backbone.set_grad_checkpointing(enable)

    def get_classifier(self) -> nn.Module:
        """Return the final linear layer, or `nn.Identity` if `num_classes` is 0."""
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier with a new one that initially uses only the pooled features.

        Args:
            num_classes: The number of classes, or 0 for no classifier.
            global_pool: "avg", "" for no pooling, or None to keep the current pooling.

        Raises:
            ValueError: `global_pool` has another value.
        """
        if global_pool not in (None, "avg", ""):
            raise ValueError(f"global_pool must be 'avg' or '', got {global_pool!r}")
        if global_pool is not None:
            self.global_pool = global_pool
        self.num_classes = num_classes
        classifier: Any = nn.Identity()
        if num_classes:
            classifier = nn.Linear(self.head_hidden_size, num_classes)
            nn.init.zeros_(classifier.weight[:, self.backbone_width :])
        self.classifier = classifier.to(next(self.parameters())).train(self.training)
        clear_label_names(self)

    def _forward_backbone(self, x: Tensor, map_count: int) -> tuple[Tensor, list[Tensor]]:
        """Return the backbone's `forward_features(x)`, and its last `map_count` maps as NCHW."""
        if self.has_intermediates:
            return self.backbone.forward_intermediates(x, map_count)
        features, maps = self._forward_backbone_with_hooks(x)
        return features, maps[-map_count:]

    def _forward_backbone_with_hooks(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return `forward_features(x)` and all maps of a backbone without an intermediates API."""
        maps: list[Tensor] = []
        token = _hooked_maps.set(maps)
        try:
            return self.backbone.forward_features(x), maps
        finally:
            _hooked_maps.reset(token)

    def _append_embedding(self, features: Tensor, maps: list[Tensor]) -> Tensor:
        """Run the branch on `maps`, and append its embedding to the backbone's NCHW `features`."""
        # Pool the finest map to the size of the middle map, which keeps the branch cheap.
        fine = resample(maps[-3], maps[-2].shape[2], maps[-2].shape[3])
        embedding = self.branch([fine, maps[-2], maps[-1]])
        if self.has_tokens:
            # Use the map of patch tokens, shifted so that its mean equals the pooled features.
            pooled = self.backbone.forward_head(features, pre_logits=True)
            features = maps[-1] + (pooled - maps[-1].mean(dim=(2, 3)))[:, :, None, None]
        elif self.is_channels_last:
            features = features.permute(0, 3, 1, 2)
        embedding = embedding[:, :, None, None].expand(-1, -1, features.shape[2], features.shape[3])
        return torch.cat([features, embedding.to(features.dtype)], dim=1)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Compute the backbone's intermediate feature maps, which the branch does not modify.

        Args:
            x: Normalized images (B, in_chans, H, W).
            indices: The indices of the maps in `feature_info`, an integer n for the last n maps,
                or None for all maps.
            norm: Ignored. It is part of timm's interface.
            stop_early: Ignored. With `intermediates_only`, the backbone stops early if it can.
            output_fmt: The layout of the maps, which must be "NCHW".
            intermediates_only: Return only the list of maps.

        Returns:
            The selected maps (B, Cᵢ, Hᵢ, Wᵢ) if `intermediates_only`. Otherwise a tuple of the
            output of `forward_features` and that list.
        """
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', got {output_fmt!r}")
        take_indices = feature_take_indices(self.num_maps, indices)[0]
        if intermediates_only:
            return self._extract_maps(x, take_indices)
        if self.branch is None:
            return self.forward_features(x), self._extract_maps(x, take_indices)
        features, maps = self._forward_backbone(x, self.num_maps)
        return self._append_embedding(features, maps), [maps[index] for index in take_indices]

    def _extract_maps(self, x: Tensor, indices: list[int]) -> list[Tensor]:
        """Return the backbone's feature maps at `indices`, without running the branch."""
        if self.has_intermediates:
            options = {"stop_early": True, "intermediates_only": True}
            return self.backbone.forward_intermediates(x, indices, **options)
        maps = self._forward_backbone_with_hooks(x)[1]
        return [maps[index] for index in indices]

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the modules that are not needed to compute the maps at `indices`.

        Args:
            indices: The indices of the maps to keep, or an integer n for the last n maps.
            prune_norm: Ignored. It is part of timm's interface.
            prune_head: Remove the branch and the classifier even if the last map is kept.

        Returns:
            The non-negative indices of the selected maps.
        """
        take_indices, max_index = feature_take_indices(self.num_maps, indices)
        if prune_head or max_index + 1 < self.num_maps:
            if hasattr(self.backbone, "prune_intermediate_layers"):
                self.backbone.prune_intermediate_layers(take_indices, prune_norm=True)
            self.branch, self.last_map = None, max_index
            self.num_features = self.head_hidden_size = self.feature_info[max_index]["num_chs"]
            self.backbone_width = self.num_features
            self.reset_classifier(0, "")
        return take_indices

    def forward_features(self, x: Tensor) -> Tensor:
        """Compute the backbone's last feature map and the branch's embedding.

        Args:
            x: Normalized images (B, in_chans, H, W).

        Returns:
            A map (B, num_features, h, w). Its first `map_width` channels are the backbone's last
            map, and the remaining channels repeat the embedding at every position.
        """
        if self.branch is None:
            return self._extract_maps(x, [self.last_map])[0]
        return self._append_embedding(*self._forward_backbone(x, 3))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Pool and classify the output of `forward_features`.

        Args:
            x: The feature map (B, num_features, H, W).
            pre_logits: Return the classifier's input instead of the logits.

        Returns:
            The logits (B, num_classes), or the features (B, head_hidden_size) if `pre_logits`.
            Without pooling, both have the additional axes (H, W). With neither pooling nor a
            classifier, `x` is returned unchanged.
        """
        if not self.global_pool and not self.num_classes:
            return x
        if self.branch is not None:
            x = self._compute_head_features(x)
        elif self.global_pool:
            x = x.mean(dim=(2, 3))
        x = F.dropout(x, self.drop_rate, self.training)
        if pre_logits:
            return x
        return self.classifier(x) if self.global_pool else classify_positions(self.classifier, x)

    def _compute_head_features(self, x: Tensor) -> Tensor:
        """Return the classifier's input: (B, D), or (B, D, H, W) without pooling."""
        last_map, embedding = x[:, : self.map_width], x[:, self.map_width :]
        deviations = compute_relative_deviations(last_map)
        if self.global_pool:
            features, embedding = self._apply_backbone_head(last_map), embedding.mean(dim=(2, 3))
        else:
            # The backbone's head always pools, so pass each position to it as a 1×1 map.
            positions = last_map.movedim(1, -1).reshape(-1, self.map_width, 1, 1)
            features = self._apply_backbone_head(positions)
            features = features.view(x.shape[0], x.shape[2], x.shape[3], -1).movedim(-1, 1)
            deviations = deviations[:, :, None, None].expand_as(last_map)
        probe_inputs = [self.backbone_features(features), deviations.to(features.dtype)]
        return torch.cat([self.probe_features(torch.cat(probe_inputs, dim=1)), embedding], dim=1)

    def _apply_backbone_head(self, last_map: Tensor) -> Tensor:
        """Pool the backbone's last NCHW map to the input features of its original classifier."""
        if self.has_tokens:
            return last_map.mean(dim=(2, 3))
        last_map = last_map.permute(0, 2, 3, 1) if self.is_channels_last else last_map
        return self.backbone.forward_head(last_map, pre_logits=True)

    @property
    def probe_width(self) -> int:
        """The number of leading classifier columns that take the backbone's features."""
        return self.backbone_width + self.map_width

    def forward_heads(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two terms of the logits separately, so that each can have its own loss.

        Args:
            x: Normalized images (B, C, H, W).

        Returns:
            The float32 logits (B, num_classes) from the backbone's features, which include the
            classifier's bias, and those from the branch's embedding. They sum to `forward(x)`.
        """
        # Calling the whole model runs any hooks that a user has on it or on its classifier.
        inputs: list[Tensor] = []
        with register_thread_hooks([self.classifier], lambda _, args, __: inputs.append(args[0])):
            self(x)
        features = inputs[0].float()
        weight, width = self.classifier.weight, self.probe_width
        with disable_autocast(features.device):
            probe_logits = F.linear(features[:, :width], weight[:, :width], self.classifier.bias)
            return probe_logits, F.linear(features[:, width:], weight[:, width:])

    def forward(self, x: Tensor) -> Tensor:
        """Compute the logits (B, num_classes) of normalized images `x` (B, in_chans, H, W)."""
        return self.forward_head(self.forward_features(x))


default_cfgs = generate_default_cfgs(
    {
        "am_msff.fb_in22k": IMAGENET_CFG,
        "gha_net.fb_in22k": IMAGENET_CFG,
        **read_trained_cfgs("gha_net"),
    }
)


@register_model
@validate_arguments("backbone", *list_module_arguments(MSFFBranch))
def am_msff(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create a branch of RGA, MSFF and GeM on `backbone`, any timm model with feature maps."""
    return build_branched_model(Branched, "am_msff", MSFFBranch, pretrained, **kwargs)


@register_model
@validate_arguments("backbone", *list_module_arguments(GHABranch))
def gha_net(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create a branch of FABM and SRL on `backbone`, any timm model with feature maps."""
    return build_branched_model(Branched, "gha_net", GHABranch, pretrained, **kwargs)
