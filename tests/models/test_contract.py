"""The contract of every staged architecture. `make test-timm` runs timm's own, longer suite.

No check depends on a model's width or depth, so the added modules are narrow, and so is the
backbone wherever pretrained weights are not needed.
"""

import copy
from unittest import mock

import pytest
import timm
import torch
from timm.layers import DropPath
from timm.models import save_for_hf
from timm.optim import create_optimizer_v2
from torch.nn import functional as F

import pestzoo
from tests.models.zoo import (
    BACKBONES,
    SMALL_BACKBONE_ARGUMENTS,
    create_small_model,
    get_small_arguments,
    get_small_module_arguments,
    patch_for_small_model,
    skip_weight_init,
)


@pytest.fixture(scope="module", params=BACKBONES)
def name(request):
    """The name of each architecture. pytest groups the tests by it, so each model is built once."""
    with patch_for_small_model(request.param):
        yield request.param


@pytest.fixture(scope="module")
def pretrained_options(name, tmp_path_factory):
    """The options that load the backbone's weights. CSPResNet's are mocked with random weights."""
    if "csp" not in name:
        return {"pretrained": True}
    torch.manual_seed(0)
    backbone = timm.create_model("cspresnet50", zero_init_last=False)
    for module in backbone.modules():
        module.momentum = None
    backbone(torch.randn(4, 3, 96, 96))  # Sets the batch norms' running statistics.
    directory = tmp_path_factory.mktemp("cspresnet50")
    save_for_hf(backbone, directory, safe_serialization=True)
    overlay = {"file": str(directory / "model.safetensors")}
    return {"pretrained": True, "pretrained_cfg_overlay": overlay}


def create_pretrained_pair(name, **options):
    """Create the pretrained model `name`, and its backbone as a separate timm model."""
    create_model = timm.create_model
    create_uninitialized_model = skip_weight_init()(create_model)
    # Only the backbone, which the model creates through timm, skips its initialization.
    with mock.patch.object(timm, "create_model", create_uninitialized_model):
        model = create_model(name, **get_small_module_arguments(name), **options)
    return model, create_uninitialized_model(BACKBONES[name], **options)


@pytest.fixture(scope="module")
def pretrained_pair(name, pretrained_options):
    """A pretrained model and its backbone. A test that modifies one must copy it first."""
    torch.manual_seed(0)
    return create_pretrained_pair(name, **pretrained_options)


def test_catalog_describes_untrained_models_as_backbone_weights():
    untrained = [info for info in pestzoo.list_models() if not info.short_name]
    infos = {info.name.partition(".")[0]: info for info in untrained}
    assert infos.keys() == {*BACKBONES, "am_msff", "gha_net"}
    for name, backbone in BACKBONES.items():
        assert f"timm/{backbone}; not trained on pests" in infos[name].weights
    assert infos["am_msff_mnv3"].parameters < 6e6


@torch.no_grad()
def test_initial_logits_equal_backbone_logits_at_any_input_size(name, pretrained_pair):
    model, backbone = copy.deepcopy(pretrained_pair)
    min_size = 32 if "convnext" in name else 1  # ConvNeXt's strided convolutions have no padding.
    for training, size in [
        (False, (64, 64)),  # The maps have the size of RGA's grids.
        (False, (max(20, min_size), 80)),
        (False, (min_size, min_size)),
        (True, (49, 99)),
    ]:
        x = torch.randn(2, 3, *size)
        expected = backbone.train(training)(x)
        torch.testing.assert_close(model.train(training)(x), expected, atol=1e-4, rtol=0)


def list_parameters_without_gradient(model, max_steps):
    """Train a copy of `model`, and name the parameters whose gradient was zero in every step."""
    model = copy.deepcopy(model)
    model.reset_classifier(3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    remaining = dict(model.named_parameters())
    for _ in range(max_steps):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(3, 3, 64, 64)), torch.arange(3)).backward()
        optimizer.step()
        remaining = {
            key: parameter for key, parameter in remaining.items() if not parameter.grad.any()
        }
        if not remaining:
            break
    return list(remaining)


def test_every_parameter_receives_gradient_within_five_steps(name, pretrained_pair):
    model, backbone = pretrained_pair
    expected = []
    if name == "am_msff_mnv3":
        # In the published weights, one block's hard sigmoid is saturated in the backbone too.
        saturated_keys = list_parameters_without_gradient(backbone, max_steps=5)
        assert all(key.startswith("blocks.2.0.se.") for key in saturated_keys)
        expected = [key.replace("blocks.2.", "stages.2.blocks_2.") for key in saturated_keys]
    assert list_parameters_without_gradient(model, max_steps=5) == expected


@pytest.mark.parametrize("in_chans", [1, 4])
@torch.no_grad()
def test_in_chans_adapts_weights_as_in_backbone(name, in_chans):
    small_arguments = SMALL_BACKBONE_ARGUMENTS.get(BACKBONES[name], {})
    state_dict = timm.create_model(BACKBONES[name], **small_arguments).state_dict()
    overlay = {"state_dict": state_dict}
    model, backbone = create_pretrained_pair(
        name, pretrained=True, pretrained_cfg_overlay=overlay, in_chans=in_chans, **small_arguments
    )
    # Stay in training mode: with untrained running statistics, the logits would be nearly 0.
    x = torch.randn(2, in_chans, 64, 64)
    torch.testing.assert_close(model(x), backbone(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "in_chans"), [("am_msff_convnext_t", 1), ("am_msff_r18", 4)]
)
@torch.no_grad()
def test_in_chans_adapts_hub_weights_as_in_backbone(architecture, in_chans):
    model, backbone = create_pretrained_pair(architecture, pretrained=True, in_chans=in_chans)
    x = torch.randn(2, in_chans, 64, 64)
    torch.testing.assert_close(model.eval()(x), backbone.eval()(x), atol=1e-4, rtol=0)


def test_drop_path_and_layer_decay_match_backbone(name):
    def list_drop_rates(model):
        return [module.drop_prob for module in model.modules() if isinstance(module, DropPath)]

    def get_lr_scales(model):
        groups = create_optimizer_v2(model, "sgd", lr=1, layer_decay=0.9).param_groups
        scales_by_id = {id(p): group["lr_scale"] for group in groups for p in group["params"]}
        return {key: scales_by_id[id(p)] for key, p in model.named_parameters()}

    with skip_weight_init():
        model = timm.create_model(name, drop_path_rate=0.2, **get_small_module_arguments(name))
        backbone = timm.create_model(BACKBONES[name], drop_path_rate=0.2)
    assert list_drop_rates(model) == list_drop_rates(backbone) != []
    lr_scales = get_lr_scales(model)
    assert {lr_scales.pop(key) for key in model.added_parameters()} == {1}
    assert list(lr_scales.values()) == list(get_lr_scales(backbone).values())


def test_gradient_checkpointing_saves_fewer_tensors_with_same_gradients(name, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", True)
    model, x = create_small_model(name), torch.randn(2, 3, 64, 64)

    def compute_gradients():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model(x).sum()
        return len(saved), torch.autograd.grad(loss, list(model.parameters()))

    baseline_saved_count, expected_gradients = compute_gradients()
    model.set_grad_checkpointing()
    saved_count, gradients = compute_gradients()
    torch.testing.assert_close(gradients, expected_gradients)
    assert saved_count < baseline_saved_count / 3


def test_features_only_keeps_added_modules_and_has_no_unused_parameters(name):
    model, x = create_small_model(name), torch.randn(1, 3, 64, 64)
    maps, map_count = {}, len(model.feature_info)
    for index, info in enumerate(model.feature_info):
        module = model.get_submodule(info["module"])
        module.register_forward_hook(lambda _, __, out, index=index: maps.update({index: out}))
    torch.testing.assert_close(model.forward_features(x), maps[map_count - 1])

    arguments = {"features_only": True, **get_small_arguments(name)}
    full_extractor = timm.create_model(name, **arguments)
    full_extractor.set_grad_checkpointing()
    assert full_extractor.model.grad_checkpointing
    subset = (1, map_count - 2)
    pruned_extractor = timm.create_model(name, out_indices=subset, **arguments)
    for extractor, indices in [(full_extractor, range(map_count)), (pruned_extractor, subset)]:
        assert not extractor.model.load_state_dict(model.state_dict(), strict=False).missing_keys
        features = extractor.eval()(x)
        torch.testing.assert_close(features, [maps[index] for index in indices])
        assert [level.shape[1] for level in features] == extractor.feature_info.channels()
        sum(level.sum() for level in features).backward()
        assert all(p.grad is not None for p in extractor.parameters() if p.requires_grad)


def compile_model(model, x):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True)


@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda model, x: torch.fx.symbolic_trace(model), id="fx"),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), id="export"),
        pytest.param(compile_model, id="compile", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_captured_graph_matches_eager_model(name, capture):
    model, x = create_small_model(name), torch.randn(2, 3, 72, 96)
    # The compiler reorders sums, which changes the rounding.
    tolerance = {"atol": 1e-4, "rtol": 1e-3} if capture is compile_model else {}
    torch.testing.assert_close(capture(model, x)(x), model(x), **tolerance)


@pytest.mark.slow
def test_training_step_compiles_to_one_graph(name):
    torch.compiler.reset()
    model = create_small_model(name).double().train()
    x = torch.randn(4, 3, 64, 64, dtype=torch.float64)

    def compute_loss(x):
        return pestzoo.GroupLoss()(model(x), torch.tensor([0, 1, 0, 1]))

    parameters = list(model.parameters())
    compiled_loss = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(
        torch.autograd.grad(compiled_loss, parameters),
        torch.autograd.grad(compute_loss(x), parameters),
    )


@pytest.mark.parametrize("architecture", ["am_msff_r18", "gha_net_r18"])
def test_gradients_are_finite_under_bfloat16_autocast(architecture):
    model, x = create_small_model(architecture).train(), torch.randn(4, 3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        loss = pestzoo.BalancedFocalLoss()(model(x), torch.arange(4))
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("wiring", ["neutral", "paper"])
@torch.no_grad()
def test_reloaded_model_has_same_logits_and_pre_logits(name, wiring, tmp_path):
    model, x = create_small_model(name, wiring=wiring), torch.randn(2, 3, 64, 64)
    save_for_hf(model, tmp_path, safe_serialization=True)
    reloaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert torch.equal(reloaded(x), model(x))
    reloaded.reset_classifier(0)
    assert torch.equal(reloaded(x), model.forward_head(model.forward_features(x), pre_logits=True))
