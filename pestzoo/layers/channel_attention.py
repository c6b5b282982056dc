"""Squeeze-and-excitation (Hu et al., 2018), for GHA-Net's cross-stage junctions."""

from timm.layers import SEModule
from torch import Tensor, nn


class DoubleSigmoid(nn.Module):
    """The gate 2σ(x), which has the range (0, 2) and equals 1 at x = 0."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the gate elementwise to `x`."""
        return 2 * x.sigmoid()


def create_channel_attention(channels: int, neutral: bool) -> nn.Module:
    """Create timm's squeeze-and-excitation block.

    Args:
        channels: The channel count C of the input.
        neutral: Initialize the block as the identity, with gates in (0, 2) instead of (0, 1).

    Returns:
        A module that preserves the shape (B, C, H, W).
    """
    if not neutral:
        return SEModule(channels)
    block = SEModule(channels, gate_layer=DoubleSigmoid)
    for parameter in block.fc2.parameters():
        nn.init.zeros_(parameter)
    return block
