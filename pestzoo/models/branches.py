"""Small branches of the papers' modules, which embed a backbone's last three feature maps."""

from collections.abc import Sequence

import torch
from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn

from pestzoo.layers import FABM, MSFF, SRL, GeM
from pestzoo.layers.batch_norm import BatchNorm1d, BatchNormSequential, apply_module
from pestzoo.layers.convolution import create_conv_bn_relu
from pestzoo.layers.resample import resample
from pestzoo.layers.rga import create_rga
from pestzoo.models.staged import validate_switches

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("resample")

CHANNEL_DROPOUT, WIDTH = 0.15, 192
# The side lengths of the three maps for a 224 px input. The first is pooled to the second's size.
MAP_SIDES = (14, 14, 7)


class Branch(nn.Module):
    """Base class that projects three feature maps to one width, fuses them and pools the result.

    Args:
        channels: The channel counts of the three maps.
        projections: For each map, the module that projects it to `width` channels.
        fusion: The module that fuses the list of projected maps into one map. None resamples them
            to the size of the middle map and sums them.
        embed: The module that pools the fused map to (B, width).
        width: The size of the embedding.
    """

    def __init__(
        self,
        channels: Sequence[int],
        projections: Sequence[nn.Module],
        fusion: nn.Module | None,
        embed: nn.Module,
        width: int,
    ) -> None:
        super().__init__()
        self.num_features = width
        # Normalize first, because a backbone's channels differ in scale by orders of magnitude.
        self.levels = nn.ModuleList(
            BatchNormSequential(
                nn.BatchNorm2d(in_channels, affine=False), nn.Dropout2d(CHANNEL_DROPOUT), projection
            )
            for in_channels, projection in zip(channels, projections, strict=True)
        )
        self.fusion, self.embed, self.norm = fusion, embed, BatchNorm1d(width)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Embed three feature maps (B, Cᵢ, Hᵢ, Wᵢ), ordered from fine to coarse, as (B, width)."""
        projected = [level(maps[index]) for index, level in enumerate(self.levels)]
        if self.fusion is not None:
            fused = self.fusion(projected)
        else:
            fine, middle, coarse = projected
            height, width = maps[1].shape[2], maps[1].shape[3]
            fused = resample(fine, height, width) + middle + resample(coarse, height, width)
        return self.norm(self.embed(fused))


class _BoostOnlyFABM(FABM):
    """An FABM that returns only the part feature, since no later stage needs a suppressed map."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        # The gain commutes with the 1×1 convolution. Applying it afterward avoids computing a
        # gradient for the input, which has more channels.
        return self.part[2](apply_module(self.part[1], self.part[0](x) * self.rate(x)[0]))


class GHABranch(Branch):
    """A branch that applies FABM to each map, sums the part features, and embeds the sum with SRL.

    Args:
        channels: The channel counts of the three maps.
        fabm: False omits the boosting, and keeps only FABM's 1×1 convolution.
        srl: False embeds by average pooling.
        width: The channel count of the part features and of the embedding.
        stripes: The number of stripes per axis in each of the three FABMs.
    """

    def __init__(
        self,
        channels: Sequence[int],
        *,
        fabm: bool = True,
        srl: bool = True,
        width: int = WIDTH,
        stripes: Sequence[int] = (7, 4, 2),
    ) -> None:
        validate_switches("neutral", fabm=fabm, srl=srl)
        if not isinstance(stripes, Sequence) or len(stripes) != 3:
            raise ValueError(f"stripes must have one count for each of 3 maps, got {stripes}")
        projections = [
            _BoostOnlyFABM(in_channels, stripe_count, width, beta=0)
            if fabm
            else create_conv_bn_relu(in_channels, width, 1)
            for in_channels, stripe_count in zip(channels, stripes, strict=True)
        ]
        embed = SRL(width) if srl else SelectAdaptivePool2d(1, "avg", flatten=True)
        super().__init__(channels, projections, None, embed, width)
        self.args = {"fabm": fabm, "srl": srl, "width": width, "stripes": list(stripes)}


class MSFFBranch(Branch):
    """A branch that applies a 1×1 convolution and RGA to each map, followed by MSFF and GeM.

    Args:
        channels: The channel counts of the three maps.
        rga: True uses spatial and channel attention, "spatial" or "channel" uses only that one,
            and False omits RGA.
        msff: False sums the maps instead of applying MSFF.
        pool: The pooling of the fused map, "gem", "avg" or "max".
        width: The channel count of the projected maps and of the embedding.
        msff_width: The channel count at which MSFF sums the maps.
    """

    def __init__(
        self,
        channels: Sequence[int],
        *,
        rga: bool | str = True,
        msff: bool = True,
        pool: str = "gem",
        width: int = WIDTH,
        msff_width: int = 64,
    ) -> None:
        validate_switches("neutral", msff=msff)
        if pool not in ("gem", "avg", "max"):
            raise ValueError(f"pool must be 'gem', 'avg' or 'max', got {pool!r}")
        projections = [
            nn.Sequential(
                create_conv_bn_relu(in_channels, width, 1),
                create_rga(rga, width, (side, side), neutral=True),
            )
            for in_channels, side in zip(channels, MAP_SIDES, strict=True)
        ]
        fusion = MSFF([width] * 3, msff_width, neutral=False) if msff else None
        embed = GeM(channels=width) if pool == "gem" else SelectAdaptivePool2d(1, pool, True)
        super().__init__(channels, projections, fusion, embed, width)
        self.args = {
            "rga": rga,
            "msff": msff,
            "pool": pool,
            "width": width,
            "msff_width": msff_width,
        }
