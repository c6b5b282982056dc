"""The oneDNN backend gives the plain model's outputs, also after the model is modified."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from timm.layers import Mlp
from timm.models._hub import save_for_hf
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrizations, prune

import pestzoo
from pestzoo.inference.backends.onednn import REQUIRED_OPERATORS, OneDnnMlps
from pestzoo.uncertainty.thresholds import AbstentionThresholds
from tests.models.zoo import create_perturbed_model
from tests.support import make_textured_image

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")
    or not torch.backends.mkldnn.is_available(),
    reason="not an x86 CPU with oneDNN",
)
# timm's test models, with enough weights in their MLPs for oneDNN to be used.
WIDE_MODEL_ARGUMENTS = {
    "test_convnext": {"dims": (96, 96, 128, 128), "act_layer": "gelu"},
    "test_vit": {"embed_dim": 128},
}
ONEDNN_OPERATOR = "mkldnn::_convolution_pointwise"


def create_wide_model(name, **options):
    model = create_perturbed_model(name, **WIDE_MODEL_ARGUMENTS[name] | options)
    for module in model.modules():
        if isinstance(module, Mlp):  # Large weights reach the nonlinear range of the GELU.
            nn.init.normal_(module.fc1.weight, std=0.2)
    return model


def save_wide_vit(model, directory, side):
    model.pretrained_cfg["input_size"] = (3, side, side)
    arguments = WIDE_MODEL_ARGUMENTS["test_vit"] | {"img_size": side}
    save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return directory


def list_operators(function, *arguments):
    """Return the name of each operator call that `function(*arguments)` makes."""
    with torch.profiler.profile() as profile:
        function(*arguments)
    return [event.name for event in profile.events()]


@pytest.fixture(scope="module")
def vit_checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    model = create_wide_model("test_vit", img_size=96)
    return save_wide_vit(model, tmp_path_factory.mktemp("vit"), 96)


@pytest.fixture
def classifier(vit_checkpoint):
    return pestzoo.load(vit_checkpoint, device="cpu")


@pytest.mark.parametrize("name", WIDE_MODEL_ARGUMENTS)
@pytest.mark.parametrize("batch_size", [1, 3])
@torch.no_grad()
def test_onednn_mlps_fuse_gelu_and_keep_logits(name, batch_size):
    model, images = create_wide_model(name), torch.randn(batch_size, 3, 160, 160)
    mlps, expected = OneDnnMlps(model), model(images)
    with torch.profiler.profile() as profile, mlps.enable():
        torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=1e-4)
    operators = [event.name for event in profile.events()]
    assert operators.count(ONEDNN_OPERATOR) > 2 * operators.count("aten::gelu")
    assert len(copy.deepcopy(mlps).find_layers()) == len(mlps.find_layers()) > 0
    with mlps.enable(bfloat16=True):
        assert 0 < (model(images) - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu"])
def test_onednn_mlps_skip_other_activations(activation):
    assert not OneDnnMlps(create_wide_model("test_convnext", act_layer=activation))


@pytest.mark.parametrize("missing_operator", REQUIRED_OPERATORS)
def test_backend_falls_back_to_pytorch_without_an_operator(
    missing_operator, classifier, monkeypatch
):
    images = [make_textured_image(0), make_textured_image(1)]
    expected = classifier.predict(images)
    assert OneDnnMlps(classifier.model)
    operators = {name: getattr(torch.ops.mkldnn, name) for name in REQUIRED_OPERATORS}
    del operators[missing_operator]
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    assert not OneDnnMlps(classifier.model)
    for actual, prediction in zip(classifier.predict(images), expected, strict=True):
        assert actual.probabilities == pytest.approx(prediction.probabilities, abs=1e-5)


@pytest.mark.parametrize("has_large_error", [False, True])
def test_bfloat16_keeps_labels_and_reasons_at_the_threshold(has_large_error, tmp_path, monkeypatch):
    def predict(*, bfloat16):
        monkeypatch.setenv("PESTZOO_CPU_BF16", str(int(bfloat16)))
        return classifier.predict(images)

    model = create_wide_model("test_vit", img_size=32)
    images = [make_textured_image(seed) for seed in range(96)]
    with torch.no_grad():  # Scale each logit to a standard deviation of 1 over the images.
        transform = timm.data.create_transform(32, mean=(0.5,) * 3, std=(0.5,) * 3)
        nn.init.normal_(model.patch_embed.proj.weight, std=0.1)
        for block in model.blocks:
            block.mlp.fc2.weight *= 1 if has_large_error else 0.02
        logits = model(torch.stack([transform(image) for image in images]))
        model.head.weight /= logits.std(dim=0)[:, None]
        model.head.bias[:] = (model.head.bias - logits.mean(dim=0)) / logits.std(dim=0)
    classifier = pestzoo.load(save_wide_vit(model, tmp_path, 32), device="cpu")
    for borderline in predict(bfloat16=False)[40:44]:
        classifier._backend.thresholds = AbstentionThresholds(borderline.confidence - 1e-5, 2.0)
        expected, actual = predict(bfloat16=False), predict(bfloat16=True)
        assert [(x.label, x.reason) for x in actual] == [(x.label, x.reason) for x in expected]
        assert actual[:32] == expected[:32]
        error = max(abs(x.confidence - y.confidence) for x, y in zip(actual, expected, strict=True))
        # A large bfloat16 error makes the backend return to float32 for all images.
        assert error < 1e-5 if has_large_error else 1e-5 < error < 0.05


@torch.no_grad()
def test_weights_are_reordered_only_when_the_batch_size_changes():
    model = create_wide_model("test_vit", img_size=96)
    mlps, reorder_counts = OneDnnMlps(model), []
    for batch_size in (2, 2, 1):
        with mlps.enable():
            operators = list_operators(model, torch.randn(batch_size, 3, 96, 96))
        reorder_counts.append(sum("_reorder_convolution" in name for name in operators))
    assert reorder_counts == [12, 0, 12]


def scale_output(module, inputs, output):
    return 0.5 * output if isinstance(module, nn.Linear) else None


def scale_activation_input(module, inputs):
    return (0.5 * inputs[0],) if "GELU" in type(module).__name__ else None


def patch_forward(mlp):
    """Use the output of `fc1` both before and after the activation."""

    def forward(x):
        hidden = mlp.fc1(x)
        return mlp.fc2(mlp.act(hidden) * hidden)

    return mock.patch.object(mlp, "forward", forward)


def tie_weight(mlp):
    """Use the weight of `fc1` in a layer that no GELU follows."""
    tied_layer = nn.Linear(mlp.fc1.in_features, mlp.fc1.out_features)
    tied_layer.weight = mlp.fc1.weight
    mlp.drop2 = nn.Sequential(tied_layer, nn.Linear(mlp.fc1.out_features, mlp.fc1.in_features))


HOOKS = {
    "hook": lambda mlp: mlp.fc1.register_forward_hook(scale_output),
    "cloning hook": lambda mlp: mlp.fc1.register_forward_hook(lambda _, x, y: y.clone()),
    "pre-hook": lambda mlp: mlp.act.register_forward_pre_hook(scale_activation_input),
    "global hook": lambda _: register_module_forward_hook(scale_output),
    "global pre-hook": lambda _: register_module_forward_pre_hook(scale_activation_input),
    "patched forward": patch_forward,
}
MODIFICATIONS = {
    "in place": lambda mlp: mlp.fc1.weight.mul_(-1),
    "data in place": lambda mlp: mlp.fc2.weight.data.mul_(-1),
    "one element": lambda mlp: mlp.fc2.weight.data[3, 5].fill_(50),
    "permutation": lambda mlp: mlp.fc1.weight.data.copy_(mlp.fc1.weight.flip(1)),
    "data assigned": lambda mlp: setattr(mlp.fc1.weight, "data", -mlp.fc1.weight),
    "numpy": lambda mlp: mlp.fc1.weight.detach().numpy().fill(0.1),
    "state dict": lambda mlp: mlp.load_state_dict({k: -x for k, x in mlp.state_dict().items()}),
    "parameter": lambda mlp: setattr(mlp.fc1, "weight", nn.Parameter(-mlp.fc1.weight)),
    "layer": lambda mlp: setattr(mlp, "fc1", nn.Linear(128, mlp.fc1.out_features)),
    "wrapped layer": lambda mlp: setattr(mlp, "fc1", nn.Sequential(mlp.fc1, nn.Tanh())),
    "activation": lambda mlp: setattr(mlp, "act", nn.ReLU()),
    "pruning": lambda mlp: prune.l1_unstructured(mlp.fc1, "weight", 0.7),
    "parametrization": lambda mlp: parametrizations.spectral_norm(mlp.fc1).eval(),
    "tied weight": tie_weight,
}


@pytest.mark.parametrize("change", HOOKS | MODIFICATIONS)
def test_predict_and_embed_match_the_plain_model_after_a_change(change, classifier):
    images, model = [make_textured_image(0), make_textured_image(1)], classifier.model
    batch = torch.stack([classifier.transform(image) for image in images])
    classifier.predict(images)  # This fills the cache of oneDNN kernels.
    with torch.no_grad():
        handle = (HOOKS | MODIFICATIONS)[change](model.blocks[0].mlp)
    with handle if change in HOOKS else nullcontext(), torch.no_grad():
        actual = [list(x.probabilities.values()) for x in classifier.predict(images)]
        np.testing.assert_allclose(actual, model(batch).softmax(dim=1), atol=1e-5)
        expected = model.forward_head(model.forward_features(batch), pre_logits=True)
        np.testing.assert_allclose(classifier.embed(images), expected, atol=1e-4)


def test_hook_sees_each_image_once_in_float32(classifier, monkeypatch):
    monkeypatch.setenv("PESTZOO_CPU_BF16", "1")
    images, outputs = [make_textured_image(seed) for seed in range(40)], []
    classifier.model.blocks[0].mlp.fc1.register_forward_hook(lambda _, x, y: outputs.append(y))
    classifier.predict(images)
    with torch.no_grad():
        classifier.model(torch.stack([classifier.transform(image) for image in images]))
    torch.testing.assert_close(torch.cat(outputs[:-1]), outputs[-1], atol=1e-4, rtol=1e-4)


def test_ready_model_uses_onednn_except_while_it_has_a_user_hook():
    def count_onednn_calls():
        return list_operators(classifier.predict, make_textured_image(0)).count(ONEDNN_OPERATOR)

    classifier = pestzoo.load("beans", device="cpu")
    with classifier.model.register_forward_hook(scale_output):
        assert count_onednn_calls() == 0
    assert count_onednn_calls() == 36  # ConvNeXt-T has 18 MLPs.


def test_weights_are_verified_only_after_the_model_is_accessed(classifier):
    def count_checksums():
        return list_operators(classifier.predict, make_textured_image(0)).count("aten::mv")

    (before,) = classifier.predict(make_textured_image(0))
    assert count_checksums() == 0
    classifier.model.blocks[0].mlp.fc2.weight.data.neg_()
    (after,) = classifier.predict(make_textured_image(0))
    assert after.confidence != pytest.approx(before.confidence, abs=1e-3)
    assert count_checksums() == 12
