"""GeM pooling: its equation, its numerical range and its export."""

import onnxruntime
import pytest
import timm
import torch
from torch import nn

from pestzoo.layers import GeM
from tests import oracles


@pytest.mark.parametrize("channels", [None, 4])
@pytest.mark.parametrize("neutral", [True, False])
def test_gem_matches_reference_implementation(channels, neutral):
    layer = oracles.randomize_weights(GeM(channels=channels, neutral=neutral))
    x = torch.randn(2, 4, 3, 5, dtype=torch.float64, requires_grad=True)
    oracles.assert_same_outputs_and_gradients(
        layer(x), oracles.apply_gem(x, layer.p, layer.blend), [x, *layer.parameters()]
    )


def test_neutral_gem_initially_equals_average_pooling():
    x = torch.randn(2, 4, 3, 3)
    torch.testing.assert_close(GeM(neutral=True, flatten=False)(x), nn.AdaptiveAvgPool2d(1)(x))


@pytest.mark.parametrize("value", [0.0, -5.0, 1e30])
def test_gem_is_finite_for_extreme_channel_values(value):
    layer, x = GeM(p=8), torch.rand(2, 3, 4, 4)
    x[:, 1] = value
    pooled = layer(x.requires_grad_())
    pooled.sum().backward()
    assert all(tensor.isfinite().all() for tensor in (pooled, x.grad, layer.p.grad))


@pytest.mark.parametrize("value", [41, 0.003])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [True, False])
def test_gem_in_half_precision_is_within_rounding_error(value, dtype, autocast):
    x = (value * (1 + torch.rand(2, 3, 4, 4) / 10)).to(dtype)
    layer = GeM() if autocast else GeM().to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        pooled = layer(x)
    assert pooled.dtype == dtype
    expected = oracles.apply_gem(x.double(), [3.0])
    torch.testing.assert_close(pooled.double(), expected, rtol=torch.finfo(dtype).eps, atol=0)


def test_gem_exponent_is_at_least_one():
    layer, x = GeM(), torch.rand(2, 3, 4, 4) + 0.1
    nn.init.constant_(layer.p, -1)
    torch.testing.assert_close(layer(x), x.mean((2, 3)))
    with pytest.raises(ValueError, match=r"\bp\b.*0\.5"):
        GeM(p=0.5)


@pytest.mark.parametrize(("flatten", "shape"), [(True, (2, 8)), (False, (2, 1, 1, 8))])
def test_gem_pools_channels_last_input(flatten, shape):
    x = torch.rand(2, 5, 3, 8)
    pooled = GeM(channels=8, flatten=flatten, input_fmt="NHWC")(x)
    torch.testing.assert_close(pooled, x.pow(3).mean(dim=(1, 2)).pow(1 / 3).view(shape))


def test_gem_exponent_is_exempt_from_timm_weight_decay():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), GeM(channels=4))
    initial_weight = model[0].weight.clone()
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=0.1, weight_decay=0.5)
    (model(torch.rand(1, 3, 2, 2)) * 0).sum().backward()
    optimizer.step()
    assert model[1].p.tolist() == [3] * 4
    torch.testing.assert_close(model[0].weight, initial_weight * 0.95)


@pytest.mark.parametrize("neutral", [True, False])
def test_gem_exports_to_onnx_with_dynamic_batch_size(neutral, tmp_path):
    layer = oracles.randomize_weights(GeM(channels=4, neutral=neutral)).float().eval()
    path, x = str(tmp_path / "gem.onnx"), torch.randn(5, 4, 6, 6)
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(layer, (x[:2],), path, dynamic_shapes=dynamic_shapes, dynamo=True)
    (pooled,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(pooled), layer(x))
