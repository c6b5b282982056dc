"""GHA-Net: a graph-related high-order network with feature aggregation enhancement.

docs/reference/gha-net.md lists what the paper specifies, what was inferred, and where this
implementation deviates.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from pestzoo.layers import FABM, SRL
from pestzoo.layers.channel_attention import create_channel_attention
from pestzoo.layers.resample import resample
from pestzoo.models.arguments import list_module_arguments, validate_arguments
from pestzoo.models.backbone import CSPRESNET50, RESNET18, RESNET50, Backbone
from pestzoo.models.pretrained import backbone_cfg, build
from pestzoo.models.staged import StagedModel, validate_switches

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("resample")


class PartFusion(nn.Module):
    """The fusion of the part features into one map F, and the embedding of F.

    Args:
        in_channels: The total channel count of the part features.
        width: The channel count of F and of the embedding.
        channels: The channel count of the last stage's map.
        srl: The module that embeds F. None uses average pooling.
        neutral: Add the projected embedding to the last stage's map, multiplied by a learned scale
            that is initialized to 0. False returns F, shifted so that its mean is the embedding.
    """

    def __init__(
        self, in_channels: int, width: int, channels: int, srl: SRL | None, neutral: bool
    ) -> None:
        super().__init__()
        # One convolution of the concatenated parts equals the sum of one convolution per part.
        self.mix = nn.Conv2d(in_channels, width, 1)
        self.srl = srl
        self.project = nn.Linear(width, channels) if neutral else None
        self.scale = nn.Parameter(torch.zeros(channels)) if neutral else None

    def forward(self, parts: list[Tensor], last_map: Tensor) -> Tensor:
        """Fuse and embed the part features.

        Args:
            parts: The part features (B, Cᵢ, Hᵢ, Wᵢ).
            last_map: The last stage's map (B, channels, H, W).

        Returns:
            A map that includes the embedding, (B, channels, H, W) if `neutral` and otherwise
            (B, width, H, W).
        """
        # Pooling commutes with the 1×1 convolution, and pooling first is cheaper.
        pooled = [resample(part, last_map.shape[2], last_map.shape[3]) for part in parts]
        fused = self.mix(torch.cat(pooled, dim=1))
        average = fused.mean(dim=(2, 3))
        embedding = average if self.srl is None else self.srl(fused)
        if self.project is not None and self.scale is not None:
            return last_map + (self.scale * self.project(embedding))[:, :, None, None]
        # Average pooling of this map gives the embedding, while `features_only` keeps its detail.
        return fused + (embedding - average)[:, :, None, None]


class GHANet(StagedModel):
    """GHA-Net: a backbone with FABM after the last three stages, part feature fusion, and SRL.

    Args:
        backbone: The timm model and its partition into stages.
        fabm: False omits boosting and suppression, and embeds the last stage's map.
        srl: False omits SRL, and embeds by average pooling.
        channel_attention: Add squeeze-and-excitation after each of the last four stages.
        wiring: "neutral" adds the embedding to the last stage's map with a scale that is
            initialized to 0, so that the logits initially equal the backbone's. With "paper", the
            embedding is the classifier's only input.
        width: The channel count of the part features, the fused map and the embedding.
        stripes: The number of stripes per axis in each of the three FABMs.
        stripe_score: The reduction that scores a stripe, "max" or "avg".
        top_k: The number of positions that SRL keeps. By default it keeps all.
        global_pool: "avg", "max", "gem", or "" for no pooling.
        **timm_args: `num_classes`, `in_chans`, `drop_rate`, and the backbone's arguments, such
            as `drop_path_rate`, `device` and `dtype`.

    Raises:
        ValueError: An argument has an invalid value, or `backbone` does not match its timm model.
    """

    def __init__(
        self,
        backbone: Backbone,
        *,
        fabm: bool = True,
        srl: bool = True,
        channel_attention: bool = False,
        wiring: str = "neutral",
        width: int = 512,
        stripes: Sequence[int] = (8, 4, 2),
        stripe_score: str = "max",
        top_k: int | None = None,
        global_pool: str = "avg",
        **timm_args: Any,
    ) -> None:
        validate_switches(wiring, fabm=fabm, srl=srl, channel_attention=channel_attention)
        if not isinstance(stripes, Sequence) or len(stripes) != 3:
            raise ValueError(f"stripes must have one count for each of 3 stages, got {stripes}")
        neutral = wiring == "neutral"
        super().__init__(backbone, global_pool=global_pool, neutral=neutral, **timm_args)
        self.architecture_args = {
            "fabm": fabm,
            "srl": srl,
            "channel_attention": channel_attention,
            "wiring": wiring,
            "width": width,
            "stripes": list(stripes),
            "stripe_score": stripe_score,
            "top_k": top_k,
            "global_pool": global_pool,
        }

        channels = self.stage_channels
        if channel_attention:
            for index in range(-4, 0):
                self.attention[index] = create_channel_attention(channels[index], neutral)
        self.fabm = nn.ModuleList(nn.Identity() for _ in self.stages)
        if fabm:
            # No stage follows the last FABM, so its suppression is disabled with beta=0.
            for index, beta in ((-3, 0.5), (-2, 0.5), (-1, 0.0)):
                self.fabm[index] = FABM(
                    channels[index],
                    stripes[index],
                    width,
                    beta=beta,
                    score=stripe_score,
                    neutral=neutral,
                )
        if fabm or srl:
            srl_module = SRL(width, top_k=top_k) if srl else None
            in_channels = 3 * width if fabm else channels[-1]
            self.fusion = PartFusion(in_channels, width, channels[-1], srl_module, neutral)
            if not neutral:
                self._replace_head(width)
        self._finalize_modules()

    def _forward_stages(self, x: Tensor, stage_count: int) -> list[Tensor]:
        maps: list[Tensor] = []
        parts: list[Tensor] = []
        stage_modules = zip(self.stages, self.attention, self.fabm, strict=True)
        for stage, attention, fabm in islice(stage_modules, stage_count):
            x = self._run_module(attention, self._run_module(stage, x))
            maps.append(x)
            if isinstance(fabm, FABM):
                part, x = self._run_module(fabm, x)
                parts.append(part)
        if self.fusion is not None and stage_count == len(self.stages):
            maps[-1] = self.fusion(parts or [x], x)
        return maps

    def _truncate_stages(self, stage_count: int) -> None:
        super()._truncate_stages(stage_count)
        del self.fabm[stage_count - 1 :]
        for fabm in self.fabm:
            if isinstance(fabm, FABM):
                fabm.drop_part()
        self.fabm.append(nn.Identity())


default_cfgs = generate_default_cfgs(
    {
        "gha_net_csp50.ra_in1k": backbone_cfg(CSPRESNET50, "ra_in1k", size=448),
        "gha_net_r50.tv_in1k": backbone_cfg(RESNET50, "tv_in1k", size=448),
        "gha_net_r18.a1_in1k": backbone_cfg(RESNET18, "a1_in1k", size=224),
    }
)


@register_model
@validate_arguments(*list_module_arguments(GHANet))
def gha_net_csp50(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create the paper's GHA-Net: CSPResNet-50, with channel attention after each stage."""
    defaults = {"channel_attention": True}
    return build(GHANet, "gha_net_csp50", CSPRESNET50, pretrained, **defaults | kwargs)


@register_model
@validate_arguments(*list_module_arguments(GHANet))
def gha_net_r50(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create the paper's second GHA-Net, on ResNet-50."""
    return build(GHANet, "gha_net_r50", RESNET50, pretrained, **kwargs)


@register_model
@validate_arguments(*list_module_arguments(GHANet))
def gha_net_r18(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create a fast GHA-Net on ResNet-18."""
    return build(GHANet, "gha_net_r18", RESNET18, pretrained, **kwargs)
