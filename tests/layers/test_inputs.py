"""The layers' documented signatures, and their behavior on unusual inputs."""

import ast
import inspect
import re

import pytest
import torch
from torch import nn

import pestzoo
from pestzoo.layers import FABM, MSFF, RGA, RGAC, RGAS, SRL, GeM
from pestzoo.layers.batch_norm import BatchNorm1d
from tests.support import ROOT

DOCUMENTED_NAMES = ("RGA", "MSFF", "GeM", "FABM", "SRL", "GroupLoss", "ClassBalancedSampler")
for_each_single_map_layer = pytest.mark.parametrize(
    "layer",
    [
        RGA(8, (2, 2)),
        RGAS(8, (2, 2)),
        RGAC(8, (2, 2)),
        FABM(8),
        SRL(8),
        GeM(),
        GeM(input_fmt="NHWC"),
    ],
    ids=lambda layer: type(layer).__name__,
)


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_documented_signature_matches_constructor(name):
    page = (ROOT / "docs/reference/layers-and-losses.md").read_text("utf-8")
    (documented,) = re.findall(rf"^`{name}(\(.*?\))`", page, re.M)
    signature = inspect.signature(getattr(pestzoo.layers, name, None) or getattr(pestzoo, name))
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    actual, expected = (
        ast.dump(ast.parse(f"def f{text}: ..."))
        for text in (documented, inspect.Signature(parameters))
    )
    assert actual == expected


@for_each_single_map_layer
def test_layer_rejects_fabm_output_tuple_with_hint(layer):
    with pytest.raises(ValueError, match=r"got a tuple of 2\. FABM returns two maps: call part, "):
        nn.Sequential(FABM(8), layer)(torch.rand(2, 8, 4, 4))


@for_each_single_map_layer
@pytest.mark.parametrize("x", [torch.rand(2, 8), [torch.rand(2, 8, 4, 4)] * 3, None])
def test_layer_rejects_anything_but_one_feature_map(layer, x):
    with pytest.raises(ValueError, match=r"takes \(B, .*\), got (\[2, 8]|a list of 3|NoneType)"):
        layer(x)


@pytest.mark.parametrize("maps", [torch.rand(3, 8, 4, 4), [torch.rand(2, 8, 4, 4)] * 2])
def test_msff_rejects_anything_but_three_maps(maps):
    with pytest.raises(ValueError, match="MSFF takes a list of 3 feature maps"):
        MSFF((8, 8, 8))(maps)


def test_msff_rejects_a_single_channel_count():
    with pytest.raises(ValueError, match=r"channels .*got 8"):
        MSFF(8)


@pytest.mark.parametrize(
    "layer",
    [RGAS(8, (2, 2)), RGAC(8, (2, 2)), FABM(8), SRL(8), GeM(channels=8)],
    ids=lambda layer: type(layer).__name__,
)
def test_layer_rejects_channels_last_input_with_hint(layer):
    with pytest.raises(ValueError, match=r"takes \(B, 8, H, W\).*channels-last"):
        layer(torch.randn(2, 5, 5, 8))


def test_msff_rejects_channels_last_input_with_hint():
    with pytest.raises(ValueError, match="channels-last"):
        MSFF((8, 8, 8))([torch.randn(2, side, side, 8) for side in (12, 6, 3)])


def test_batch_norm_uses_running_statistics_only_for_one_value():
    norm, reference, batch = BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(2, 4) + 3
    assert norm(batch).equal(reference(batch))
    assert norm(batch[:1]).equal(reference.eval()(batch[:1]))
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())
