"""RGA: its equations, its count_flops and its input sizes."""

import re

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from pestzoo.layers import RGA, RGAC, RGAS
from tests import oracles


@pytest.mark.parametrize(
    ("layer_class", "oracle"),
    [
        (RGAS, oracles.apply_rga_spatial),
        (RGAC, oracles.apply_rga_channel),
        (RGA, oracles.apply_rga),
    ],
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("neutral", "reduction"), [(True, 8), (False, 8), (True, 1)])
def test_rga_matches_reference_implementation(layer_class, oracle, training, neutral, reduction):
    layer = layer_class(24, (4, 5), neutral=neutral, reduction=reduction)
    oracles.randomize_weights(layer).train(training)
    x = torch.randn(2, 24, 4, 5, dtype=torch.float64, requires_grad=True)
    oracles.assert_same_outputs_and_gradients(
        layer(x), oracle(x, layer, neutral), [x, *layer.parameters()]
    )


@pytest.mark.parametrize("reduction", [1, 8])
def test_relation_gate_selects_product_order_with_fewer_flops(reduction):
    layer = RGAS(64, (8, 8), reduction=reduction)

    def count_flops():
        with FlopCounterMode(display=False) as counter:
            layer(torch.randn(1, 64, 8, 8))
        return counter.get_total_flops()

    selected_flops = count_flops()
    assert layer.gate.factored == (reduction == 8)
    layer.gate.factored = not layer.gate.factored
    assert selected_flops < count_flops()


def test_relation_gate_widths_follow_default_reduction():
    gate = RGAS(256, (32, 32)).gate
    assert gate.embed.linear.weight.shape == (3 * 32, 256)
    assert gate.relate.weight.shape == (128, 2048)
    assert gate.hidden.linear.weight.shape == (16, 129)


@pytest.mark.parametrize(("channels", "grid"), [(32, (7, 7)), (3, (2, 2)), (1, (1, 1))])
def test_rga_has_no_empty_parameters_for_small_shapes(channels, grid):
    layer = RGA(channels, grid, neutral=False)
    assert all(parameter.numel() for parameter in layer.parameters())
    assert layer(torch.randn(2, channels, *grid)).isfinite().all()


@pytest.mark.parametrize("size", [(8, 8), (9, 9), (4, 16), (1, 1), (37, 20)])
def test_rga_is_initially_identity_for_any_size_and_batch_of_one(size):
    x = torch.randn(1, 16, *size)
    torch.testing.assert_close(RGA(16, (8, 8)).train()(x), x)


def test_rga_resamples_input_with_same_area_but_different_shape():
    x = torch.randn(2, 16, 4, 16, dtype=torch.float64)
    halved = (x[..., ::2] + x[..., 1::2]) / 2
    resampled = F.interpolate(halved, size=(8, 8), mode="bilinear")

    spatial = oracles.randomize_weights(RGAS(16, (8, 8))).eval()
    gate = (oracles.apply_rga_spatial(resampled, spatial, True) / resampled)[:, :1]
    gate = F.interpolate((gate[:, :, ::2] + gate[:, :, 1::2]) / 2, size=(4, 16), mode="bilinear")
    torch.testing.assert_close(spatial(x), x * gate)

    channel = oracles.randomize_weights(RGAC(16, (8, 8))).eval()
    gate = (oracles.apply_rga_channel(resampled, channel, True) / resampled)[:, :, :1, :1]
    torch.testing.assert_close(channel(x), x * gate)


@pytest.mark.parametrize(("channels", "grid"), [(0, (4, 4)), (8, (4, 0)), (8, 4), (8, (4, 4, 4))])
def test_rga_rejects_invalid_channels_or_grid(channels, grid):
    with pytest.raises(ValueError, match=re.escape(f"channels={channels} and grid={grid}")):
        RGA(channels, grid)
