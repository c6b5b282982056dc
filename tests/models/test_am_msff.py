"""AM-MSFF: its size, its wiring and its ablation switches."""

import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from pestzoo.layers import MSFF, RGA, GeM
from tests import oracles
from tests.models.zoo import create_small_model


def test_am_msff_r50_has_expected_parameter_count_and_at_most_13_gmac():
    model = timm.create_model("am_msff_r50", device="meta").eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 256, 256, device="meta"))
    assert 12e9 < counter.get_total_flops() / 2 <= 13e9
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == 106
    assert round(sum(p.numel() for p in model.fusion.parameters()) / 1e6) == 66


@pytest.mark.parametrize("wiring", ["neutral", "paper"])
def test_am_msff_matches_reference_wiring(wiring):
    model = create_small_model("am_msff_r18", wiring=wiring).double()
    x = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    maps = [model.stages[0](x)]
    for stage, attention in zip(model.stages[1:], model.attention[1:], strict=True):
        assert isinstance(attention, RGA)
        maps.append(attention(stage(maps[-1])))
    fused = oracles.apply_msff(maps[2:], model.fusion, wiring == "neutral", projects_coarse=True)
    assert (model.global_pool.blend is None) == (wiring == "paper")
    pooled = oracles.apply_gem(fused, model.global_pool.p, model.global_pool.blend)
    torch.testing.assert_close(model(x), model.classifier(pooled))


@pytest.mark.parametrize("rga", [True, False])
@pytest.mark.parametrize("msff", [True, False])
@pytest.mark.parametrize("pool", ["gem", "avg", "max"])
def test_am_msff_switches_select_modules_without_unused_parameters(rga, msff, pool):
    model = create_small_model("am_msff_r18", rga=rga, msff=msff, global_pool=pool)
    module_types = {type(module) for module in model.modules()}
    assert (RGA in module_types, MSFF in module_types, GeM in module_types) == (
        rga,
        msff,
        pool == "gem",
    )
    features = model.forward_features(torch.randn(2, 3, 64, 64))
    model.forward_head(features).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    if pool != "gem":
        expected = features.mean((2, 3)) if pool == "avg" else features.amax((2, 3))
        torch.testing.assert_close(model.forward_head(features, pre_logits=True), expected)


def test_am_msff_supports_timm_fx_feature_extractor():
    model, x = create_small_model("am_msff_r18"), torch.randn(2, 3, 72, 96)
    extractor = timm.models.create_feature_extractor(model, ["classifier"])
    torch.testing.assert_close(extractor(x)["classifier"], model(x))


@pytest.mark.parametrize(
    "options", [{"wiring": "Paper"}, {"rga": "false"}, {"global_pool": "sum"}, {"grids": (8, 8)}]
)
def test_am_msff_rejects_invalid_switch(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        timm.create_model("am_msff_r18", device="meta", **options)
