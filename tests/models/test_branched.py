"""The contract of both branched models, on convolutional and transformer backbones."""

import shutil

import pytest
import timm
import torch
from timm.models import save_for_hf

from pestzoo.layers import FABM, MSFF, RGAC, RGAS, SRL, GeM
from tests.models.zoo import SMALL_RESNET
from tests.support import tiny_net

# One backbone of each family, with arguments that make it small.
BACKBONE_ARGUMENTS = {
    "resnet18": SMALL_RESNET,
    "test_efficientnet": {},
    "densenet121": {"block_config": (1, 1, 1, 1)},
    "mobilenetv4_conv_small_035": {},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "embed_dim": 24, "depths": (2, 1, 1, 1)},
    "vit_tiny_patch16_224": {"img_size": 64, "embed_dim": 48, "depth": 3},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (16, 24, 32, 48)},
}
for_each_model = pytest.mark.parametrize("name", ["am_msff", "gha_net"])


def randomize_classifier(model):
    """Randomize the classifier, whose initial zeros disable the branch, and return `model`."""
    torch.nn.init.normal_(model.classifier.weight, std=0.05)
    return model


@for_each_model
@pytest.mark.parametrize("backbone_name", BACKBONE_ARGUMENTS)
def test_model_matches_backbone_trains_and_reloads_without_backbone_source(
    name, backbone_name, tmp_path
):
    arguments = BACKBONE_ARGUMENTS[backbone_name]
    backbone = timm.create_model(backbone_name, num_classes=7, **arguments).eval()
    x = torch.randn(3, 3, 64, 64)
    save_for_hf(backbone, tmp_path / "backbone", safe_serialization=True)
    source = f"local-dir:{tmp_path}/backbone"
    model = timm.create_model(name, pretrained=True, backbone=source, width=32).eval()
    features = model.forward_features(x)
    assert (features.ndim, features.shape[1]) == (4, model.num_features)
    torch.testing.assert_close(model.forward_head(features), backbone(x), atol=1e-4, rtol=1e-4)
    assert model.pretrained_cfg["mean"] == pytest.approx(backbone.pretrained_cfg["mean"])

    randomize_classifier(model).train()(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.branch.norm.weight.grad.any()

    save_for_hf(model, tmp_path / "saved", safe_serialization=True)
    shutil.rmtree(tmp_path / "backbone")
    reloaded = timm.create_model(f"local-dir:{tmp_path}/saved", pretrained=True).eval()
    with torch.no_grad():
        logits = reloaded(x)
        torch.testing.assert_close(logits, model.eval()(x))
        torch.testing.assert_close(torch.export.export(reloaded, (x,)).module()(x), logits)


@for_each_model
@torch.no_grad()
def test_pretrained_model_loads_backbone_weights_and_preprocessing(name):
    model = timm.create_model(name, pretrained=True, backbone="resnet18.a1_in1k").eval()
    backbone, x = timm.create_model("resnet18.a1_in1k", True).eval(), torch.randn(2, 3, 96, 80)
    torch.testing.assert_close(model(x), backbone(x), atol=1e-4, rtol=0)
    expected_config = timm.data.resolve_data_config(model=backbone)
    assert timm.data.resolve_data_config(model=model) == expected_config


@for_each_model
def test_default_backbone_has_imagenet_22k_tag(name):
    model = timm.create_model(name, num_classes=2, **BACKBONE_ARGUMENTS["convnext_atto"])
    assert model.backbone.pretrained_cfg["tag"] == "fb_in22k"


@for_each_model
@torch.no_grad()
def test_forward_heads_sum_to_forward(name):
    model = timm.create_model(name, backbone="test_resnet", num_classes=4, width=32)
    randomize_classifier(model).eval()
    torch.nn.init.normal_(model.classifier.bias)
    x = torch.randn(2, 3, 64, 64)
    probe_logits, branch_logits = model.forward_heads(x)
    torch.testing.assert_close(probe_logits + branch_logits, model(x))
    assert branch_logits.any()

    model.classifier.weight[:, model.probe_width :] = 0
    torch.testing.assert_close(probe_logits, model(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert [logits.dtype for logits in model.forward_heads(x)] == [torch.float32] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet19"}, "Unknown backbone 'resnet19'"),
        ({"backbone": tiny_net.__name__}, "tiny_net cannot be a backbone"),
        ({"backbone": "test_resnet", "rga": "both"}, "rga .*'both'"),
    ],
)
def test_invalid_backbone_or_switch_raises_one_line_error(options, message):
    with pytest.raises(ValueError, match=message) as error:
        timm.create_model("am_msff", **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "options"), [("am_msff_r18", SMALL_RESNET), ("am_msff", {"backbone": "test_resnet"})]
)
@pytest.mark.parametrize(
    ("rga", "expected_types"),
    [("spatial", {RGAS}), ("channel", {RGAC}), (True, {RGAS, RGAC}), (False, set())],
)
def test_rga_switch_selects_spatial_and_channel_attention(name, options, rga, expected_types):
    model = timm.create_model(name, rga=rga, num_classes=2, **options).eval()
    assert {type(module) for module in model.modules()} & {RGAS, RGAC} == expected_types
    assert model(torch.randn(1, 3, 64, 64)).shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "switch", "module_class"),
    [
        ("gha_net", {"fabm": False}, FABM),
        ("gha_net", {"srl": False}, SRL),
        ("am_msff", {"msff": False}, MSFF),
        ("am_msff", {"pool": "max"}, GeM),
    ],
)
def test_switch_removes_module_without_unused_parameters(name, switch, module_class):
    options = {"backbone": "test_resnet", "num_classes": 2, "width": 32}
    default_model = timm.create_model(name, **options)
    model = randomize_classifier(timm.create_model(name, **options, **switch)).eval()
    assert any(isinstance(module, module_class) for module in default_model.modules())
    assert not any(isinstance(module, module_class) for module in model.modules())
    model(torch.randn(2, 3, 64, 64)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_classifier_input_includes_relative_deviations_of_last_map():
    model = timm.create_model("gha_net", backbone="test_resnet").eval()
    x = torch.randn(2, 3, 96, 96)
    last_map = model.backbone.forward_features(x)
    deviations = (last_map.var(dim=(2, 3), correction=0) + 1e-6).sqrt()
    expected = deviations / deviations.square().mean(dim=1, keepdim=True).sqrt()
    features = model.forward_head(model.forward_features(x), pre_logits=True)
    torch.testing.assert_close(features[:, 96:192], expected, atol=1e-4, rtol=0)


def test_branch_fabm_forward_equals_fabm_boost():
    fabm = timm.create_model("gha_net", backbone="test_resnet").branch.levels[1][-1]
    x = torch.randn(3, fabm.channels, 8, 6)
    torch.testing.assert_close(fabm(x), fabm.boost(x)[0], atol=1e-4, rtol=0)
