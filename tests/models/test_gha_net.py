"""GHA-Net: its wiring, its sizes and its ablation switches."""

import pytest
import timm
import torch
from timm.layers import SEModule
from torch.nn import functional as F

from pestzoo.layers import FABM, SRL
from pestzoo.models import GHANet
from pestzoo.models.backbone import MOBILENETV3_LARGE
from tests import oracles
from tests.models.zoo import create_small_model


@pytest.mark.parametrize(
    ("name", "wiring"),
    [("gha_net_r18", "neutral"), ("gha_net_r18", "paper"), ("gha_net_csp50", "neutral")],
)
@torch.no_grad()
def test_gha_net_matches_reference_wiring(name, wiring):
    model = create_small_model(name, wiring=wiring, width=16, top_k=3).double()
    images = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    x, parts = model.stages[0](images), []
    for index, (stripes, beta) in enumerate([(None, 0), (8, 0.5), (4, 0.5), (2, 0)], start=1):
        x = model.stages[index](x)
        if "csp" in name:
            se = model.attention[index]
            x = x * 2 * se.fc2(se.fc1(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
        if stripes:
            options = {"stripes": stripes, "alpha": 0.5, "beta": beta, "score": "max"}
            part, x = oracles.apply_fabm(x, model.fabm[index], **options)
            parts.append(part)
    fusion = model.fusion
    fused = fusion.mix.bias[:, None, None] + sum(
        F.adaptive_avg_pool2d(F.conv2d(part, weight), 2)
        for part, weight in zip(parts, fusion.mix.weight.chunk(3, dim=1), strict=True)
    )
    embedding = oracles.apply_srl(fused, fusion.srl, top_k=3)
    if wiring == "neutral":
        features = x + (fusion.scale * fusion.project(embedding))[:, :, None, None]
        torch.testing.assert_close(model.forward_features(images), features)
    pooled = features.mean((2, 3)) if wiring == "neutral" else embedding
    torch.testing.assert_close(model(images), model.classifier(pooled))


@pytest.mark.parametrize("fabm", [True, False])
@pytest.mark.parametrize("srl", [True, False])
@pytest.mark.parametrize("wiring", ["neutral", "paper"])
def test_gha_net_switches_select_modules_without_unused_parameters(fabm, srl, wiring):
    model = create_small_model("gha_net_r18", fabm=fabm, srl=srl, wiring=wiring, width=32, top_k=2)
    module_types = {type(module) for module in model.modules()}
    assert (FABM in module_types, SRL in module_types, SEModule in module_types) == (
        fabm,
        srl,
        False,
    )
    assert bool(model.added_parameters()) == (fabm or srl)
    x = torch.randn(2, 3, 64, 64)
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_gha_net_csp50_has_sizes_from_paper():
    model = timm.create_model("gha_net_csp50", device="meta")
    assert model.pretrained_cfg["input_size"] == (3, 448, 448)
    assert [type(block) for block in model.attention[1:]] == [SEModule] * 4
    assert model.fusion.srl.grouping.weight.shape == (64, 512)


def test_paper_wiring_does_not_load_backbone_classifier():
    model = timm.create_model("gha_net_r18", pretrained=True, wiring="paper")
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert torch.equal(model.stages[4].layer4[1].conv2.weight, backbone.layer4[1].conv2.weight)
    assert model.classifier.weight.shape == backbone.fc.weight.shape
    assert not torch.equal(model.classifier.weight, backbone.fc.weight)


@pytest.mark.parametrize(("wiring", "channels"), [("neutral", 960), ("paper", 24)])
def test_gha_net_supports_backbone_with_neck(wiring, channels):
    model = GHANet(MOBILENETV3_LARGE, wiring=wiring, width=24, global_pool="gem", num_classes=3)
    maps = model.forward_features(torch.randn(2, 3, 64, 64))
    assert maps.shape == (2, channels, 2, 2)
    model.forward_head(maps).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    "options",
    [{"wiring": "Paper"}, {"srl": "false"}, {"stripes": 4}, {"stripes": (4, 2)}, {"top_k": 0}],
)
def test_gha_net_rejects_invalid_switch(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        timm.create_model("gha_net_r18", device="meta", **options)
