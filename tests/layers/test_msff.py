"""MSFF: its equations, its input sizes and its arguments."""

import pytest
import torch
from torch.fx.experimental.optimization import fuse

from pestzoo.layers import MSFF
from tests import oracles

CHANNELS = (3, 4, 6)


def create_random_maps(sizes, **options):
    return [torch.randn(2, c, *size, **options) for c, size in zip(CHANNELS, sizes, strict=True)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("neutral", [True, False])
@pytest.mark.parametrize("width", [None, 5])
def test_msff_matches_reference_implementation(training, neutral, width):
    layer = oracles.randomize_weights(MSFF(CHANNELS, width, neutral=neutral)).train(training)
    x = create_random_maps([(11, 8), (6, 4), (3, 2)], dtype=torch.float64, requires_grad=True)
    expected = oracles.apply_msff(x, layer, neutral, projects_coarse=width is not None)
    oracles.assert_same_outputs_and_gradients(layer(x), expected, [*x, *layer.parameters()])


@pytest.mark.parametrize("sides", [(29, 15, 8), (29, 14, 7), (1, 1, 1), (8, 8, 8)])
def test_msff_accepts_odd_sizes_and_initially_returns_coarse_map(sides):
    x = create_random_maps([(side, side) for side in sides])
    assert torch.equal(MSFF(CHANNELS)(x), x[2])
    assert MSFF(CHANNELS, neutral=False)(x).shape == x[2].shape


@pytest.mark.parametrize(
    ("channels", "width", "message"),
    [((4, 8), None, r"channels.*\(4, 8\)"), (CHANNELS, 0, "width=0")],
)
def test_msff_rejects_invalid_channel_counts(channels, width, message):
    with pytest.raises(ValueError, match=message):
        MSFF(channels, width)


def test_msff_takes_any_iterable_of_maps():
    layer, features = MSFF(CHANNELS).eval(), create_random_maps([(8, 8), (4, 4), (2, 2)])
    assert layer(dict(enumerate(features)).values()).equal(layer(features))


def test_msff_batch_norms_fuse_with_their_convolutions():
    fused = fuse(MSFF(CHANNELS).eval())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
