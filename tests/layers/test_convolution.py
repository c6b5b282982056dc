"""The CPU-optimized convolution and matrix product, compared with PyTorch's."""

from unittest import mock

import pytest
import timm
import torch
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from pestzoo.layers import convolution
from pestzoo.layers.convolution import WideConv2d
from tests import oracles


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (3, 2), (1, 1)])
@pytest.mark.parametrize("shape", [(2, 4, 7, 6), (1, 4, 1, 1)])
def test_wide_conv_matches_conv2d(shape, kernel_size, stride, memory_format):
    layer = WideConv2d(4, 5, kernel_size, stride, kernel_size // 2, bias=False, dtype=torch.float64)
    layer.to(memory_format=memory_format)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = F.conv2d(x, layer.weight, None, stride, kernel_size // 2)
    oracles.assert_same_outputs_and_gradients(layer(x), expected, [x, layer.weight])


@torch.no_grad()
def test_wide_conv_fuses_with_batch_norm():
    layer, norm = WideConv2d(4, 5, 3, 1, 1, bias=False), torch.nn.BatchNorm2d(5)
    torch.nn.init.normal_(norm.bias)
    x = torch.randn(2, 4, 7, 6)
    torch.testing.assert_close(fuse_conv_bn_eval(layer.eval(), norm.eval())(x), norm(layer(x)))


def test_wide_conv_is_captured_as_conv2d():
    layer, x = WideConv2d(4, 5, 3, 2, 1, bias=False), torch.randn(2, 4, 7, 6)
    exported = torch.export.export(layer, (x,))
    assert "conv2d" in str(exported.graph)
    for graph in (exported.module(), torch.fx.symbolic_trace(layer)):
        torch.testing.assert_close(graph(x), layer(x))


def test_wide_conv_is_used_only_by_am_msff_r50():
    def count_wide_convs(name, **backbone_args):
        model = timm.create_model(name, device="meta", **backbone_args)
        return sum(isinstance(module, WideConv2d) for module in model.modules())

    assert count_wide_convs("am_msff_r50", layers=(1, 1, 1, 1)) == 3
    assert count_wide_convs("am_msff_convnext_t", depths=(1, 1, 1, 1)) == 0


@pytest.mark.parametrize("has_fast_convolutions", [False, True])
@pytest.mark.parametrize(("width", "call_count"), [(128, 1), (500, 4)])
def test_apply_linear_matches_einsum_with_and_without_convolution(
    width, call_count, has_fast_convolutions, monkeypatch
):
    monkeypatch.setattr(convolution, "HAS_FAST_CONVOLUTIONS", has_fast_convolutions)
    x, weight = torch.randn(2, 384, 200, requires_grad=True), torch.randn(width, 384) / 20
    weight.requires_grad_()
    with mock.patch.object(F, "conv2d", wraps=F.conv2d) as conv2d_spy:
        actual = convolution.apply_linear(x.mT, weight)
    assert conv2d_spy.call_count == has_fast_convolutions * call_count
    expected, output_gradient = (
        torch.einsum("bkn,mk->bnm", x, weight),
        torch.randn(2, 200, width) / 20,
    )
    results = (
        [y, *torch.autograd.grad(y, [x, weight], output_gradient)] for y in (actual, expected)
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
