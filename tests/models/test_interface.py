"""The models' arguments, pooling and batch sizes, compared with timm's own models."""

import pytest
import timm
import torch
from timm.models import save_for_hf
from torch import nn

import pestzoo
from pestzoo import PestzooError

SWIN = "swin_tiny_patch4_window7_224"  # Swin ignores unknown arguments.


@pytest.mark.parametrize(
    ("name", "arguments", "alternative"),
    [
        ("gha_net", {"wiring": "paper"}, "gha_net_csp50"),
        ("gha_net", {"backbone": SWIN, "wiring": "paper"}, "gha_net_csp50"),
        ("gha_net.beans", {"rga": False}, "am_msff_r50"),
        ("am_msff", {"grids": [8, 8, 8, 8]}, "am_msff_r50"),
        ("am_msff_r18", {"pool": "avg"}, "am_msff"),
        ("gha_net_r18", {"backbone": "resnet34"}, "gha_net"),
        ("pest_groups", {"backbone": "resnet34"}, "am_msff"),
        ("convnext_t_dinov2_s", {"srl": False}, "gha_net"),
    ],
)
def test_argument_of_another_model_names_a_call_that_works(name, arguments, alternative):
    argument, value = list(arguments.items())[-1]
    with pytest.raises(PestzooError) as error:
        timm.create_model(name, **arguments)
    assert f"timm.create_model({alternative!r}, {argument}={value!r})" in str(error.value)
    with torch.device("meta"):
        model = timm.create_model(alternative, **{argument: value})
    assert model.architecture_args[argument] == value


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gha_net", {"strips": (1, 1, 1)}, "argument 'strips'. Did you mean 'stripes'"),
        ("gha_net", {"channels": 3}, "argument 'channels'.*it takes backbone, fabm"),
        ("am_msff_r18", {"wirring": "paper"}, "Did you mean 'wiring'"),
        ("pest_groups", {"depth": 3}, "Neither pest_groups nor its backbone takes"),
        ("am_msff", {"backbone": nn.Linear(2, 2)}, "backbone must be a timm model's name.*Linear"),
    ],
)
def test_invalid_argument_is_named_in_one_line(name, arguments, message):
    with pytest.raises(ValueError, match=rf"\A.*{message}.*\Z"):
        timm.create_model(name, **arguments)


@pytest.mark.parametrize(
    "call",
    [
        pestzoo.load,
        lambda model: pestzoo.evaluate(model, "images"),
        lambda model: pestzoo.export(model, "unwritten.onnx"),
        lambda model: pestzoo.publish(model, "farm/model"),
    ],
    ids=["load", "evaluate", "export", "publish"],
)
@pytest.mark.parametrize("model", [nn.Linear(2, 2), None], ids=["Linear", "None"])
def test_model_object_is_rejected_with_the_accepted_forms(call, model):
    with pytest.raises(PestzooError, match=f"checkpoint directory.*type {type(model).__name__}"):
        call(model)


@pytest.mark.parametrize("name", ["gha_net", "am_msff"])
@torch.no_grad()
def test_branched_logits_without_pooling_match_timm_convnext(name, tmp_path):
    reference, x = (
        timm.create_model("test_convnext", num_classes=3).eval(),
        torch.rand(2, 3, 64, 96),
    )
    save_for_hf(reference, tmp_path, safe_serialization=True)
    model = timm.create_model(name, True, backbone=f"local-dir:{tmp_path}").eval()
    for pooling, shape in ((None, (2, 3, 2, 3)), ("avg", (2, 3))):
        for classifier_model in (model, reference):
            classifier_model.reset_classifier(0, "")
            classifier_model.reset_classifier(3, pooling)
        model.classifier.weight[:, : reference.num_features] = reference.head.fc.weight.flatten(1)
        model.classifier.bias[:] = reference.head.fc.bias
        assert model(x).shape == shape
        torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gha_net", {"backbone": "test_resnet"}),
        ("gha_net", {"backbone": "mobilenetv3_small_050"}),
        ("gha_net", {"backbone": SWIN, "img_size": 64}),
        ("am_msff", {"backbone": "test_vit", "img_size": 64}),
        ("am_msff_mnv3", {}),
        ("gha_net_r18", {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_classifier_without_pooling_scores_each_position(name, arguments):
    model, x = timm.create_model(name, **arguments).eval(), torch.rand(2, 3, 64, 64)
    model.reset_classifier(0, "")
    map_size = model(x).shape[2:]
    model.reset_classifier(3)
    assert model(x).shape == (2, 3, *map_size)


def test_ensemble_reset_classifier_takes_global_pool():
    members = (timm.create_model(name) for name in ("test_resnet", "test_convnext"))
    model = pestzoo.models.Ensemble(*members).eval()
    model.reset_classifier(3, "avg")
    assert model(torch.rand(2, 3, 64, 64)).shape == (2, 3)
    with pytest.raises(ValueError, match="global_pool must be 'avg', got ''"):
        model.reset_classifier(0, "")


@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("gha_net", {"backbone": "test_resnet"}, 64),
        ("am_msff", {"backbone": "test_resnet"}, 64),
        ("gha_net", {"backbone": "test_convnext"}, 32),
        ("am_msff", {"backbone": "test_convnext"}, 32),
        ("am_msff_convnext_t", {}, 32),
    ],
    ids=str,
)
def test_model_trains_on_a_batch_of_one_where_its_backbone_does(name, arguments, size):
    model = timm.create_model(name, num_classes=3, **arguments).train()
    nn.init.normal_(model.classifier.weight)
    logits = model(torch.rand(1, 3, size, size))
    nn.functional.cross_entropy(logits, torch.tensor([1])).backward()
    assert logits.shape == (1, 3)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("argument", ["wiring", "not_an_argument"])
def test_unknown_argument_raises_type_error_as_in_timm(argument):
    with pytest.raises(TypeError, match=argument):
        timm.create_model("gha_net", backbone="test_resnet", **{argument: 1})
