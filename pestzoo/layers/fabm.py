"""Boosting and suppression of stripes (GHA-Net, section 3.2), after FBSM (Song and Yang, 2021)."""

from typing import Any

import torch
from timm.layers import register_notrace_function
from torch import Tensor, nn

from pestzoo.layers.checks import validate_channels
from pestzoo.layers.convolution import create_conv_bn_relu

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("validate_channels")


@torch.fx.wrap
@register_notrace_function
def _score_stripes(relevance: Tensor, stripes: int, by_maximum: bool) -> tuple[Tensor, Tensor]:
    """Split the rows of `relevance` (B, 1, H, W) into stripes, and score the stripes.

    Returns:
        For each row, the softmax weight b of its stripe, and whether that stripe has the highest
        score. Both have the shape (B, 1, H, 1).
    """
    height = relevance.shape[2]
    stripe_count = min(stripes, height)
    stripe_of_row = torch.arange(height, device=relevance.device) * stripe_count // height
    stripe_mask = stripe_of_row == torch.arange(stripe_count, device=relevance.device).unsqueeze(1)
    if by_maximum:
        # Masking with zeros does not change the maximum, because relevance is non-negative.
        scores = (relevance.amax(dim=3) * stripe_mask).amax(dim=2)
    else:
        scores = (relevance.mean(dim=3) * stripe_mask).sum(dim=2) / stripe_mask.sum(dim=1)
    b = scores.softmax(dim=1).index_select(1, stripe_of_row)
    # argmax selects one stripe in a tie. Comparing with the maximum score would select them all.
    is_top = scores.argmax(dim=1, keepdim=True) == stripe_of_row
    return b[:, None, :, None], is_top[:, None, :, None]


class FABM(nn.Module):
    """Feature boosting and suppression over the horizontal and vertical stripes of a feature map.

    The layer amplifies discriminative stripes to compute a part feature. It also attenuates the
    highest-scoring stripe of each axis in the map that it passes on, so that later stages attend
    to other regions.

    Args:
        channels: The channel count C of the input.
        stripes: The number of stripes along each axis. A map with fewer rows or columns has one
            stripe per row or column.
        width: The channel count of the part feature. Defaults to `channels`.
        alpha: The strength of the boosting.
        beta: The fraction by which the top stripe of each axis is attenuated. 0 disables
            suppression.
        score: The reduction that scores a stripe, "max" or "avg". The paper mentions both.
        neutral: Multiply `beta` by a learned factor that is initialized to 0, so that the
            suppressed map initially equals the input.

    Raises:
        ValueError: An argument is outside its valid range.
    """

    def __init__(
        self,
        channels: int,
        stripes: int = 4,
        width: int | None = None,
        *,
        alpha: float = 0.5,
        beta: float = 0.5,
        score: str = "max",
        neutral: bool = True,
    ) -> None:
        super().__init__()
        width = channels if width is None else width
        if not all(isinstance(n, int) and n >= 1 for n in (channels, stripes, width)):
            raise ValueError(
                "FABM's channels, stripes and width must be positive integers, "
                f"got channels={channels}, stripes={stripes} and width={width}"
            )
        if not (alpha >= 0 and 0 <= beta <= 1):
            raise ValueError(
                f"FABM requires alpha >= 0 and 0 <= beta <= 1, got alpha={alpha} and beta={beta}"
            )
        if score not in ("max", "avg"):
            raise ValueError(f"FABM's score must be 'max' or 'avg', got {score!r}")
        self.channels, self.stripes = channels, stripes
        self.alpha, self.beta = float(alpha), float(beta)
        self.by_maximum = score == "max"
        self.grader = nn.Conv2d(channels, 1, 1, bias=False)
        # Random weights can make every score negative, and then no gradient passes the ReLU.
        nn.init.constant_(self.grader.weight, 1 / channels)
        self.part: Any = create_conv_bn_relu(channels, width, 1)
        self.suppression = nn.Parameter(torch.zeros(1)) if neutral and beta else None

    def rate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the boosting gain of each position, and find the highest-scoring stripes.

        Args:
            x: A feature map (B, C, H, W).

        Returns:
            The gain (B, 1, H, W), and a boolean mask (B, 1, H, W) that is True in the top stripe
            of each axis.
        """
        relevance = self.grader(validate_channels(x, self.channels, "FABM")).relu()
        b_row, top_row = _score_stripes(relevance, self.stripes, self.by_maximum)
        b_column, top_column = _score_stripes(relevance.mT, self.stripes, self.by_maximum)
        return 1 + self.alpha * (b_row + b_column.mT) / 2, top_row | top_column.mT

    def boost(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the part feature from the boosted input.

        Args:
            x: A feature map (B, C, H, W).

        Returns:
            The part feature (B, width, H, W), and the boolean mask (B, 1, H, W) of the top stripes.
        """
        gain, is_top = self.rate(x)
        return self.part(x * gain), is_top

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Apply boosting and suppression.

        Args:
            x: A feature map (B, C, H, W).

        Returns:
            The part feature (B, width, H, W) and the suppressed map (B, C, H, W).
        """
        part, is_top = self.boost(x)
        if self.beta == 0:
            return part, x
        attenuation = self.beta * is_top.to(x.dtype)
        if self.suppression is not None:
            attenuation = attenuation * self.suppression.to(x.dtype)
        return part, x * (1 - attenuation)

    def drop_part(self) -> None:
        """Remove the part feature's convolution, and keep only the suppression.

        This also freezes `grader`, which receives gradients only through the part feature.
        """
        self.part = nn.Identity()
        self.grader.requires_grad_(False)
