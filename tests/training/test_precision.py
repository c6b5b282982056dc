"""The precision of training, and float32 for validation and calibration."""

import contextlib
import re

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load
from timm.models import register_model

import pestzoo
from pestzoo._utils.devices import get_fastest_precision
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.trainer import Trainer
from tests.support import load_weights, tiny_net, train_tiny

FLOAT32_PHASES = {("validation", torch.float32), ("calibration", torch.float32)}


@pytest.fixture
def dtypes(monkeypatch):
    """The set of (phase, dtype) of the outputs of linear layers, without trial passes."""
    observed, phases = set(), []

    def record_phase(owner, method_name, get_phase):
        method = getattr(owner, method_name)

        def call_in_phase(*args, **kwargs):
            phases.append(get_phase(*args, **kwargs))
            try:
                return method(*args, **kwargs)
            finally:
                phases.pop()

        monkeypatch.setattr(owner, method_name, call_in_phase)

    def get_extraction_phase(extractor, _, records, sample=None, **__):
        if records is extractor.dataset.val_records:
            return "validation"
        return "calibration" if sample is None else "probe"

    def record_dtype(module, _, output):
        if isinstance(module, torch.nn.Linear) and phases:
            observed.add((phases[-1], output.dtype))

    record_phase(Trainer, "train_epoch", lambda *_: "training")
    record_phase(FeatureExtractor, "extract", get_extraction_phase)
    monkeypatch.delenv("PESTZOO_CPU_BF16", raising=False)
    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        yield observed


def simulate_cpu(monkeypatch, has_bfloat16):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": has_bfloat16}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_cpu_trains_in_bfloat16_only_if_it_is_native(
    has_bfloat16, dtypes, shared_images, tmp_path, monkeypatch
):
    simulate_cpu(monkeypatch, has_bfloat16)
    result = train_tiny(shared_images, tmp_path, epochs=4, device="cpu")
    expected = torch.bfloat16 if has_bfloat16 else torch.float32
    assert dtypes == {("training", expected), *FLOAT32_PHASES}
    assert {x.dtype for x in load(load_weights(tmp_path)).values()} == {torch.float32, torch.int64}
    assert result.validation["accuracy"] == pestzoo.evaluate(result, shared_images)["accuracy"] == 1


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("NVIDIA A100", (8, 0), "bfloat16"),
        ("Tesla T4", (7, 5), "float16"),
        ("NVIDIA GeForce GTX 1650", (7, 5), "float32"),
        ("Tesla P100", (6, 0), "float32"),
    ],
)
def test_fastest_gpu_precision_is_never_emulated(name, capability, expected, monkeypatch):
    def is_bf16_supported(including_emulation=True):
        return including_emulation or capability >= (8, 0)

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert get_fastest_precision(torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("launcher_precision", "option", "has_bfloat16", "expected"),
    [
        ("bf16", None, False, torch.bfloat16),
        ("bf16", "float32", True, torch.float32),
        ("no", None, True, torch.bfloat16),
    ],
)
def test_precision_priority_is_option_then_launcher_then_device(
    launcher_precision, option, has_bfloat16, expected, dtypes, shared_images, tmp_path, monkeypatch
):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher_precision)
    simulate_cpu(monkeypatch, has_bfloat16)
    train_tiny(shared_images, tmp_path, precision=option, device="cpu")
    assert dtypes == {("training", expected), *FLOAT32_PHASES}


@register_model
def float32_net(**kwargs):
    """Fails under autocast, which does not promote the operands of `dot`."""
    model = tiny_net(**kwargs)
    model[0].register_forward_hook(lambda conv, _, y: y + y[0, :, 0, 0].dot(conv.bias))
    return model


def test_model_that_fails_in_bfloat16_trains_in_float32(shared_images, tmp_path, capsys):
    train_tiny(shared_images, tmp_path, model="float32_net", precision="bfloat16", device="cpu")
    assert re.search(r"cannot run in bfloat16.*on cpu in float32", capsys.readouterr().err, re.S)


def test_probe_extracts_features_in_the_run_precision(
    dtypes, tiny_backbone, shared_images, tmp_path
):
    options = {"epochs": 0, "precision": "bfloat16", "device": "cpu", "val_fraction": 0.15}
    result = train_tiny(shared_images, tmp_path, model=tiny_backbone, **options)
    assert result.validation["accuracy"] == 1
    assert dtypes == {("probe", torch.bfloat16), *FLOAT32_PHASES}


@pytest.mark.parametrize(
    ("option", "expected"), [(None, torch.float32), ("bfloat16", torch.bfloat16)]
)
def test_strided_depthwise_model_defaults_to_float32_on_cpu(
    option, expected, dtypes, shared_images, tmp_path, monkeypatch
):
    simulate_cpu(monkeypatch, has_bfloat16=True)
    options = {"model": "test_efficientnet", "pretrained": False, "device": "cpu"}
    train_tiny(shared_images, tmp_path, precision=option, **options)
    assert dtypes == {("training", expected), *FLOAT32_PHASES}


@pytest.mark.parametrize(
    ("option", "expected"), [(None, torch.bfloat16), ("float32", torch.float32)]
)
def test_existing_accelerator_sets_the_default_precision_and_is_unchanged(
    option, expected, dtypes, shared_images, tmp_path
):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        train_tiny(shared_images, tmp_path, device="cpu", precision=option)
        assert accelerator.mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert dtypes == {("training", expected), *FLOAT32_PHASES}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", ["am_msff_r18", "gha_net_r18"])
def test_gpu_learns_in_each_precision(model, precision, shared_images, tmp_path):
    options = {"model": model, "precision": precision, "epochs": 6, "img_size": 64, "lr": 1e-3}
    result = train_tiny(shared_images, tmp_path, device="cuda", **options)
    assert pestzoo.evaluate(result, shared_images, device="cpu")["accuracy"] == 1


@pytest.mark.parametrize(("value", "expected"), [("0", "float32"), ("1", "bfloat16")])
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_environment_variable_overrides_cpu_detection(value, expected, has_bfloat16, monkeypatch):
    simulate_cpu(monkeypatch, has_bfloat16)
    monkeypatch.setenv("PESTZOO_CPU_BF16", value)
    assert get_fastest_precision(torch.device("cpu")) == expected
