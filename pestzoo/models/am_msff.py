"""AM-MSFF: a pest recognition network based on attention and multi-scale feature fusion.

docs/reference/am-msff.md lists what the paper specifies, what was inferred, and where this
implementation deviates.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from pestzoo.layers import MSFF
from pestzoo.layers.rga import create_rga
from pestzoo.models.arguments import list_module_arguments, validate_arguments
from pestzoo.models.backbone import CONVNEXT_TINY, MOBILENETV3_LARGE, RESNET18, RESNET50, Backbone
from pestzoo.models.pretrained import backbone_cfg, build, read_trained_cfgs
from pestzoo.models.staged import StagedModel, validate_switches


class AMMSFF(StagedModel):
    """AM-MSFF: a backbone with RGA after each stage, MSFF over the last three stages, and GeM.

    Args:
        backbone: The timm model and its partition into stages.
        grids: The side length of the grid of each of the four RGA blocks.
        msff_width: The channel count at which MSFF sums the maps. Defaults to that of the last
            stage.
        rga: True uses spatial and channel attention, "spatial" or "channel" uses only that one,
            and False omits RGA.
        msff: False omits MSFF.
        wiring: "neutral" initializes every added module as the identity, so that the logits
            initially equal the backbone's. "paper" builds the network as the paper describes it.
        global_pool: "gem", "avg", "max", or "" for no pooling.
        **timm_args: `num_classes`, `in_chans`, `drop_rate`, and the backbone's arguments, such
            as `drop_path_rate`, `device` and `dtype`.

    Raises:
        ValueError: An argument has an invalid value, or `backbone` does not match its timm model.
    """

    def __init__(
        self,
        backbone: Backbone,
        grids: Sequence[int],
        msff_width: int | None = None,
        *,
        rga: bool | str = True,
        msff: bool = True,
        wiring: str = "neutral",
        global_pool: str = "gem",
        **timm_args: Any,
    ) -> None:
        validate_switches(wiring, msff=msff)
        if not isinstance(grids, Sequence) or len(grids) != 4:
            raise ValueError(f"grids must have one side length for each of 4 stages, got {grids}")
        neutral = wiring == "neutral"
        super().__init__(backbone, global_pool=global_pool, neutral=neutral, **timm_args)
        channels = self.stage_channels
        self.architecture_args = {
            "grids": list(grids),
            "msff_width": channels[-1] if msff_width is None else msff_width,
            "rga": rga,
            "msff": msff,
            "wiring": wiring,
            "global_pool": global_pool,
        }

        for index, side in enumerate(grids, start=-4):
            self.attention[index] = create_rga(rga, channels[index], (side, side), neutral)
        if msff:
            self.fusion = MSFF(channels[-3:], msff_width, neutral=neutral)
        self._finalize_modules()

    def _forward_stages(self, x: Tensor, stage_count: int) -> list[Tensor]:
        maps: list[Tensor] = []
        for stage, attention in islice(zip(self.stages, self.attention, strict=True), stage_count):
            x = self._run_module(attention, self._run_module(stage, x))
            maps.append(x)
        if self.fusion is not None and stage_count == len(self.stages):
            maps[-1] = self.fusion(maps[-3:])
        return maps


# The side lengths of the last four feature maps for a 224 px input, capped at 16.
SMALL_GRIDS = (16, 16, 14, 7)

default_cfgs = generate_default_cfgs(
    {
        "am_msff_r50.tv_in1k": backbone_cfg(RESNET50, "tv_in1k", size=256),
        "am_msff_r18.a1_in1k": backbone_cfg(RESNET18, "a1_in1k", size=224),
        "am_msff_mnv3.ra_in1k": backbone_cfg(MOBILENETV3_LARGE, "ra_in1k", size=224),
        "am_msff_convnext_t.fb_in22k": backbone_cfg(CONVNEXT_TINY, "fb_in22k", size=224),
        **read_trained_cfgs("am_msff_mnv3"),
    }
)


@register_model
@validate_arguments(*list_module_arguments(AMMSFF))
def am_msff_r50(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create the paper's AM-MSFF: ResNet-50, full-size grids for 256 px, and full-width MSFF."""
    defaults = {"grids": (64, 32, 16, 8)}
    return build(AMMSFF, "am_msff_r50", RESNET50, pretrained, **defaults | kwargs)


@register_model
@validate_arguments(*list_module_arguments(AMMSFF))
def am_msff_r18(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create a fast AM-MSFF on ResNet-18."""
    defaults = {"grids": SMALL_GRIDS, "msff_width": 256}
    return build(AMMSFF, "am_msff_r18", RESNET18, pretrained, **defaults | kwargs)


@register_model
@validate_arguments(*list_module_arguments(AMMSFF))
def am_msff_mnv3(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create an AM-MSFF on MobileNetV3, for phones and camera traps.

    The added modules run before the backbone's expansion to 960 channels.
    """
    defaults = {"grids": SMALL_GRIDS, "msff_width": 80}
    return build(AMMSFF, "am_msff_mnv3", MOBILENETV3_LARGE, pretrained, **defaults | kwargs)


@register_model
@validate_arguments(*list_module_arguments(AMMSFF))
def am_msff_convnext_t(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Create an AM-MSFF on ConvNeXt-T, for high accuracy.

    The backbone's weights are from ImageNet-22k, which has many insect classes.
    """
    defaults = {"grids": SMALL_GRIDS, "msff_width": 384}
    return build(AMMSFF, "am_msff_convnext_t", CONVNEXT_TINY, pretrained, **defaults | kwargs)
