"""SRL: its equations, its numerical range and its arguments."""

import pytest
import torch

from pestzoo.layers import SRL
from tests import oracles


@pytest.mark.parametrize("top_k", [None, 5, 100])
@pytest.mark.parametrize("reduction", [8, 2])
def test_srl_matches_reference_implementation(top_k, reduction):
    layer = oracles.randomize_weights(SRL(24, top_k=top_k, reduction=reduction))
    x = torch.randn(2, 24, 3, 4, dtype=torch.float64, requires_grad=True)
    oracles.assert_same_outputs_and_gradients(
        layer(x), oracles.apply_srl(x, layer, top_k), [x, *layer.parameters()]
    )


def test_srl_initial_group_assignment_is_not_uniform():
    _, g = oracles.apply_srl_to_image(torch.randn(64, 7, 7).relu(), SRL(64))
    assert g.shape == (64, 8)
    assert (8 * g - 1).abs().mean() > 0.2
    assert (8 * g).std(dim=0).mean() > 0.2  # The assignment also varies between nodes.


@pytest.mark.parametrize(("channels", "size"), [(32, (7, 7)), (4, (1, 1)), (1, (2, 9))])
@pytest.mark.parametrize("scale", [0.0, 1.0, 1e4])
def test_srl_is_finite_for_any_scale_and_batch_of_one(channels, size, scale):
    layer, x = SRL(channels), (scale * torch.randn(1, channels, *size)).requires_grad_()
    embedding = layer(x)
    embedding.square().sum().backward()
    assert embedding.shape == (1, channels)
    assert all(t.isfinite().all() for t in (embedding, x.grad, layer.phi.weight.grad))


def test_srl_is_finite_with_an_empty_group():
    layer = SRL(16)
    with torch.no_grad():
        layer.grouping.weight[0], layer.grouping.weight[1] = 1e3, -1e3
        layer.norm.bias.fill_(1)
    assert layer(torch.randn(2, 16, 4, 4)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1, 40, 3000])
def test_srl_in_half_precision_is_close_to_float32(dtype, scale):
    layer, x = SRL(32), scale * torch.rand(2, 32, 7, 7)
    expected = layer(x)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(layer(x).float(), expected, atol=0.15, rtol=0)
    torch.testing.assert_close(layer.to(dtype)(x.to(dtype)).float(), expected, atol=0.15, rtol=0)


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 0.5}, {"reduction": 0}])
def test_srl_rejects_invalid_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SRL(8, **options)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("fill", [torch.ones, torch.rand])
@pytest.mark.parametrize("scale", [0, 1e-7, 1e-5, 2e-4, 1e-3, 1e-2, 3000])
def test_srl_float16_gradients_are_finite_for_small_inputs(scale, fill, autocast):
    layer, x = SRL(32), (scale * fill(2, 32, 7, 7)).half().requires_grad_()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        embedding = (layer if autocast else layer.half())(x)
    embedding.backward(torch.randn_like(embedding))
    assert all(t.grad.isfinite().all() for t in (x, *layer.parameters()))
