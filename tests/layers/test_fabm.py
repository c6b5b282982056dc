"""FABM: its equations, its stripes and its arguments."""

import pytest
import torch

from pestzoo.layers import FABM
from tests import oracles


@pytest.mark.parametrize(("size", "stripes"), [((8, 4), 4), ((28, 9), 8), ((3, 5), 4)])
@pytest.mark.parametrize("score", ["max", "avg"])
@pytest.mark.parametrize(("neutral", "beta", "training"), [(True, 0.4, True), (False, 0.7, False)])
def test_fabm_matches_reference_implementation(size, stripes, score, neutral, beta, training):
    options = {"stripes": stripes, "alpha": 0.8, "beta": beta, "score": score}
    layer = oracles.randomize_weights(FABM(6, width=5, neutral=neutral, **options)).train(training)
    x = torch.randn(2, 6, *size, dtype=torch.float64, requires_grad=True)
    actual, expected = torch.cat(layer(x), 1), torch.cat(oracles.apply_fabm(x, layer, **options), 1)
    oracles.assert_same_outputs_and_gradients(actual, expected, [x, *layer.parameters()])


@pytest.mark.parametrize("size", [(28, 28), (3, 5), (1, 1), (1, 40)])
def test_fabm_initially_returns_input_as_suppressed_map(size):
    x = torch.randn(2, 16, *size)
    part, suppressed = FABM(16, 8)(x)
    assert part.shape == x.shape
    assert torch.equal(suppressed, x)


@pytest.mark.parametrize("row", range(28))
def test_fabm_assigns_each_row_to_one_stripe_of_three_or_four_rows(row):
    x = torch.ones(1, 2, 28, 16)
    x[:, :, row, 0] = 2
    factor = (FABM(2, 8, neutral=False)(x)[1] / x)[0, 0, :, -1]
    assert factor[row] == 0.5
    assert (factor == 0.5).sum() in (3, 4)


@pytest.mark.parametrize("value", [1.0, -1.0])
@pytest.mark.parametrize("score", ["max", "avg"])
@pytest.mark.parametrize("training", [True, False])
def test_fabm_suppresses_one_stripe_per_axis_on_tied_scores(value, score, training):
    x = torch.full((2, 3, 8, 8), value)
    expected = x.clone()
    # The intersection of the two stripes is attenuated only once.
    expected[:, :, :2] = expected[:, :, :, :2] = value / 2
    assert torch.equal(FABM(3, 4, score=score, neutral=False).train(training)(x)[1], expected)


def test_fabm_without_suppression_has_no_unused_parameters():
    layer, x = FABM(4, beta=0), torch.rand(2, 4, 8, 8)
    part, suppressed = layer(x)
    part.square().sum().backward()
    assert suppressed is x
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(
    "options", [{"stripes": 0}, {"stripes": 2.5}, {"beta": 2}, {"alpha": -1}, {"score": "mean"}]
)
def test_fabm_rejects_invalid_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FABM(8, **options)
