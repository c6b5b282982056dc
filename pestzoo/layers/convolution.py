"""The convolution block and the matrix product that the layers share, optimized for CPUs."""

import torch
from timm.layers import register_notrace_function
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo.layers.batch_norm import BatchNormSequential

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("_apply_convolution")
torch.fx.wrap("apply_linear")

# Below this weight count (32 MB in float32), `nn.Conv2d` is as fast as `WideConv2d`.
MIN_WIDE_WEIGHT_COUNT = 2**23
# With AVX-512 on AMD CPUs, oneDNN's convolutions are twice as fast as MKL's matrix products.
HAS_FAST_CONVOLUTIONS = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this multiplication count, converting a matrix product to a convolution is a net loss.
MIN_MULTIPLICATION_COUNT = 2**24
# The number of input rows that `apply_linear` passes as the kernel of one convolution.
ROWS_PER_CHUNK = 128


def _is_eager_on_cpu(x: Tensor) -> bool:
    """Return whether to use the CPU paths. A captured graph's runtime optimizes plain operators."""
    return x.is_cpu and not torch.compiler.is_compiling()


def _has_fast_convolution(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return HAS_FAST_CONVOLUTIONS and is_float32


def _multiply_by_convolution(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` as a 1×1 convolution.

    oneDNN reads `left` in place and reorders `right` on every call, so pass the larger as `left`.
    """
    feature_map = left.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(feature_map, right[:, :, None, None])[0, :, :, 0].T


@register_notrace_function
def apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear` without a bias, as a convolution where that is faster.

    Args:
        x: The input (..., in_features).
        weight: The weights (out_features, in_features).

    Returns:
        The product (..., out_features).
    """
    prefers_convolution = _is_eager_on_cpu(x) and _has_fast_convolution(x)
    if not prefers_convolution or x.numel() * len(weight) < MIN_MULTIPLICATION_COUNT:
        return F.linear(x, weight)
    rows = x.flatten(0, -2)
    if len(rows) >= len(weight):
        y = _multiply_by_convolution(rows, weight)
    else:
        chunks = rows.split(ROWS_PER_CHUNK)
        y = torch.cat([_multiply_by_convolution(weight, chunk).T for chunk in chunks])
    return y.unflatten(0, x.shape[:-1])


class NodeLinear(nn.Linear):
    """An `nn.Linear` without a bias that computes its product with `apply_linear`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, nodes: Tensor) -> Tensor:
        """Map `nodes` (..., in_features) to (..., out_features)."""
        return apply_linear(nodes, self.weight)


def _convolve_by_im2col(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Compute a padded convolution as a matrix product of `weight` and the patches of `x`."""
    kernel_size = weight.shape[2]
    padded = F.pad(x, [kernel_size // 2] * 4)
    patches = padded.unfold(2, kernel_size, stride).unfold(3, kernel_size, stride)
    # Order the patches to match the weights' memory format, so that the weights are not copied.
    if weight.is_contiguous():
        y = weight.flatten(1) @ patches.permute(1, 4, 5, 0, 2, 3).flatten(3).flatten(0, 2)
        position_shape = [x.shape[0], patches.shape[2], patches.shape[3]]
        return y.unflatten(1, position_shape).transpose(0, 1).contiguous()
    rows = patches.permute(0, 2, 3, 4, 5, 1).flatten(3)
    return apply_linear(rows, weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)


@register_notrace_function
def _apply_convolution(x: Tensor, weight: Tensor, kernel_size: int, stride: int) -> Tensor:
    if _is_eager_on_cpu(x):
        return _convolve_by_im2col(x, weight, stride)
    return F.conv2d(x, weight, None, stride, kernel_size // 2)


class WideConv2d(nn.Conv2d):
    """A square, padded convolution for weights that are much larger than the feature maps.

    PyTorch's CPU convolution reorders the weights on every call. This one multiplies them by the
    input's patches (im2col), which reads them in place.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x` (B, in_channels, H, W) to (B, out_channels, ⌈H/stride⌉, ⌈W/stride⌉)."""
        y, bias = _apply_convolution(x, self.weight, self.kernel_size[0], self.stride[0]), self.bias
        return y if bias is None else y + bias.to(y.dtype).view(-1, 1, 1)


def create_conv_bn_relu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Module:
    """Create a block of convolution, batch normalization and ReLU.

    Args:
        in_channels: The channel count of the input.
        out_channels: The channel count of the output.
        kernel_size: The odd side length of the kernel. The padding is `kernel_size // 2`.
        stride: The stride of the convolution.

    Returns:
        A module that maps (B, in_channels, H, W) to (B, out_channels, ⌈H/stride⌉, ⌈W/stride⌉).
    """
    is_wide = in_channels * out_channels * kernel_size**2 >= MIN_WIDE_WEIGHT_COUNT
    conv_class = WideConv2d if is_wide else nn.Conv2d
    return BatchNormSequential(
        conv_class(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )
