"""Resizing of feature maps."""

from timm.layers import register_notrace_function
from torch import Tensor
from torch.nn import functional as F


@register_notrace_function
def resample(x: Tensor, height: int, width: int) -> Tensor:
    """Resize a feature map so that every input position contributes to the output.

    The map is interpolated to an integer multiple of the output size and then averaged in blocks.
    Interpolation alone would skip positions, and some backends do not support adaptive pooling
    when the output size does not divide the input size.

    Args:
        x: A feature map (B, C, H, W).
        height: The output height.
        width: The output width.

    Returns:
        The resized map (B, C, height, width).
    """
    block_height = max(1, x.shape[2] // height)
    block_width = max(1, x.shape[3] // width)
    if x.shape[2] != height * block_height or x.shape[3] != width * block_width:
        size = [height * block_height, width * block_width]
        x = F.interpolate(x, size=size, mode="bilinear", align_corners=False)
    if block_height > 1 or block_width > 1:
        x = F.avg_pool2d(x, [block_height, block_width])
    return x
