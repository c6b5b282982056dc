"""Multi-scale feature fusion (AM-MSFF, section 3.2), after ASFF (Liu et al., 2019)."""

from collections.abc import Sequence, Sized

import torch
from torch import Tensor, nn

from pestzoo.layers.checks import validate_channels, validate_map_count
from pestzoo.layers.convolution import create_conv_bn_relu
from pestzoo.layers.resample import resample

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("resample")
torch.fx.wrap("validate_channels")
torch.fx.wrap("validate_map_count")

COMPRESSED_CHANNELS = 8


class MSFF(nn.Module):
    """Multi-scale feature fusion: a learned per-position weighted sum of three feature maps.

    Each map has about half the resolution of the previous one. The output has the shape of the
    last, coarsest map.

    Args:
        channels: The channel counts of the fine, middle and coarse maps.
        width: The channel count at which the maps are summed. Defaults to that of the coarse map,
            as in the paper.
        neutral: Add the fused map to the coarse map, multiplied by a learned scale that is
            initialized to 0. False returns only the fused map, as in the paper.

    Raises:
        ValueError: `channels` does not have three items, or a channel count is not positive.
    """

    def __init__(
        self, channels: Sequence[int], width: int | None = None, *, neutral: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(channels, Sized) or len(channels) != 3:
            raise ValueError(
                f"MSFF's channels must have one count for each of 3 maps, got {channels}"
            )
        fine, middle, coarse = channels
        width = coarse if width is None else width
        if min(width, *channels) < 1:
            raise ValueError(
                "MSFF's channels and width must be positive, "
                f"got channels={channels}, width={width}"
            )

        self.channels = [fine, middle, coarse]
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.from_fine = create_conv_bn_relu(fine, width, 3, stride=2)
        self.from_middle = create_conv_bn_relu(middle, width, 3, stride=2)
        self.from_coarse = (
            nn.Identity() if width == coarse else create_conv_bn_relu(coarse, width, 1)
        )
        self.compress = nn.ModuleList(
            create_conv_bn_relu(width, COMPRESSED_CHANNELS, 1) for _ in channels
        )
        self.weigh = nn.Conv2d(3 * COMPRESSED_CHANNELS, 3, 1)
        self.out = create_conv_bn_relu(width, coarse, 3)
        self.scale = nn.Parameter(torch.zeros(coarse)) if neutral else None

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Fuse three feature maps.

        Args:
            maps: The fine map (B, C₁, 4H, 4W), the middle map (B, C₂, 2H, 2W) and the coarse map
                (B, C₃, H, W). The size ratios need not be exact.

        Returns:
            The fused map (B, C₃, H, W).
        """
        fine, middle, coarse = validate_map_count(maps, 3, "MSFF")
        fine = validate_channels(fine, self.channels[0], "MSFF")
        middle = validate_channels(middle, self.channels[1], "MSFF")
        coarse = validate_channels(coarse, self.channels[2], "MSFF")
        height, width = coarse.shape[2], coarse.shape[3]
        # Backbones round odd sizes differently, so a strided output can be off by one position.
        levels = [
            resample(self.from_fine(self.pool(fine)), height, width),
            resample(self.from_middle(middle), height, width),
            self.from_coarse(coarse),
        ]
        compressed = [compress(levels[i]) for i, compress in enumerate(self.compress)]
        alpha, beta, gamma = self.weigh(torch.cat(compressed, dim=1)).softmax(dim=1).chunk(3, dim=1)
        fused = self.out(alpha * levels[0] + beta * levels[1] + gamma * levels[2])  # equation 7
        if self.scale is None:
            return fused
        return coarse + self.scale.view(-1, 1, 1) * fused
