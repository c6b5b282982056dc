"""Generalized-mean pooling (Radenović et al., 2018; AM-MSFF, equation 8)."""

import torch
from torch import Tensor, nn

from pestzoo.layers.checks import validate_channels
from pestzoo.layers.precision import upcast_to_float32

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("upcast_to_float32")
torch.fx.wrap("validate_channels")


class GeM(nn.Module):
    """Generalized-mean pooling, which is the average at p = 1 and tends to the maximum as p grows.

    Args:
        p: The initial value of the learned exponent. The effective exponent is clamped to at
            least 1.
        channels: The channel count C, to learn one exponent per channel as in the paper. By
            default all channels share one exponent.
        neutral: Return average + λ(GeM − average), with a learned λ that is initialized to 0.
            Plain GeM discards negative values, which changes the features that a pretrained
            classifier expects.
        flatten: Return (B, C). False returns (B, C, 1, 1), as `nn.AdaptiveAvgPool2d(1)` does.
        eps: The minimum to which input values are clamped.
        input_fmt: "NCHW", or "NHWC" for channels-last maps (B, H, W, C), such as Swin's. With
            `flatten=False`, "NHWC" returns (B, 1, 1, C).

    Raises:
        ValueError: `p` or `input_fmt` is invalid.
    """

    def __init__(
        self,
        p: float = 3.0,
        *,
        channels: int | None = None,
        neutral: bool = False,
        flatten: bool = True,
        eps: float = 1e-6,
        input_fmt: str = "NCHW",
    ) -> None:
        super().__init__()
        if not 1 <= p < float("inf"):
            raise ValueError(f"GeM's p must be finite and at least 1, got {p}")
        if input_fmt not in ("NCHW", "NHWC"):
            raise ValueError(f"GeM's input_fmt must be 'NCHW' or 'NHWC', got {input_fmt!r}")
        self.channels, self.is_channels_last = channels or 0, input_fmt == "NHWC"
        self.pool_type = "gem"
        self.flatten = flatten
        self.eps = eps
        # timm's optimizers exempt one-dimensional parameters from weight decay, in any network.
        self.p = nn.Parameter(torch.full((channels or 1,), float(p)))
        self.blend = nn.Parameter(torch.zeros(channels or 1)) if neutral else None

    def forward(self, x: Tensor) -> Tensor:
        """Pool over the spatial axes.

        Args:
            x: A feature map (B, C, H, W), or (B, H, W, C) if `input_fmt` is "NHWC".

        Returns:
            The pooled features (B, C) in the dtype of `x`. With `flatten=False`, the spatial axes
            are kept with size 1.
        """
        # A shared exponent accepts any channel count.
        channels = self.channels if self.channels > 1 else 0
        x = validate_channels(x, channels, "GeM", self.is_channels_last)
        if self.is_channels_last:
            x = x.permute(0, 3, 1, 2)
        x_float = upcast_to_float32(x)
        p = self.p.to(x_float.dtype).clamp(min=1.0).view(-1, 1, 1)
        positive = x_float.clamp(min=self.eps)
        # Dividing by the peak keeps the mean of the powers in [1/HW, 1], which prevents overflow.
        # The peak cancels exactly, so it needs no gradient.
        peak = positive.detach().amax(dim=(2, 3), keepdim=True)
        pooled = peak * (positive / peak).pow(p).mean(dim=(2, 3), keepdim=True).pow(1 / p)
        if self.blend is not None:
            average = x_float.mean(dim=(2, 3), keepdim=True)
            pooled = average + self.blend.view(-1, 1, 1) * (pooled - average)
        pooled = pooled.to(x.dtype)
        if self.is_channels_last:
            pooled = pooled.permute(0, 2, 3, 1)
        return pooled.flatten(1) if self.flatten else pooled
