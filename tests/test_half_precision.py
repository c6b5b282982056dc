"""Prediction and feature extraction in float16, which a CPU emulates where there is no GPU."""

import pytest
import torch

import pestzoo
from pestzoo.inference.backends.pytorch import PyTorchBackend
from pestzoo.inference.batching import select_batch_size
from pestzoo.models.features import extract_features
from pestzoo.uncertainty.thresholds import AbstentionThresholds
from tests.support import make_noisy_image
from tests.training.support import create_small_network

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# Colors between those of the classes, so that some are near a decision boundary.
IMAGES = [make_noisy_image((60 + seed, 190 - seed, 60), seed) for seed in range(128)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def load_pair(request, shared_run, monkeypatch):
    """A function that loads a classifier for float32 and one for float16."""

    def load_classifier(precision):
        classifier = pestzoo.load(shared_run, device=request.param)
        if (request.param, precision) != ("cuda", "float16"):
            classifier._backend._select_precision = lambda: precision
        return classifier

    def create_plain_backend(*args, is_model_shared):
        return PyTorchBackend(*args)

    monkeypatch.setattr("pestzoo.inference.backends.OneDnnBackend", create_plain_backend)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return lambda: (load_classifier("float32"), load_classifier("float16"))


def test_float16_keeps_labels_and_reasons_at_the_threshold(load_pair):
    exact, half = load_pair()
    for borderline in exact.predict(IMAGES)[50:110:15]:
        thresholds = AbstentionThresholds(borderline.confidence - 1e-5, 1e6)
        exact._backend.thresholds = half._backend.thresholds = thresholds
        expected, actual = (x.predict(IMAGES, batch_size=8) for x in (exact, half))
        assert [(x.label, x.reason) for x in actual] == [(x.label, x.reason) for x in expected]
        assert actual[:32] == expected[:32]
        error = max(abs(x.confidence - y.confidence) for x, y in zip(actual, expected, strict=True))
        assert 0 < error < 0.02


def test_image_that_overflows_float16_is_repeated_in_float32(load_pair):
    exact, half = load_pair()
    for classifier in (exact, half):
        classifier.model[0].weight.data[0, 2] = 1e4  # Only a blue image activates this channel.
        classifier.model[0].weight.data[0, :2] = 0
    images = [*IMAGES[:48], make_noisy_image((20, 20, 235)), *IMAGES[:7]]
    expected, actual = (x.predict(images, batch_size=8)[48] for x in (exact, half))
    assert actual.probabilities == pytest.approx(expected.probabilities)
    assert actual.reason == expected.reason


def test_hook_sees_each_image_once_in_float32(load_pair):
    (_, half), outputs = load_pair(), []
    half.model[0].register_forward_hook(lambda _, x, y: outputs.append(y))
    half.predict(IMAGES, batch_size=8)
    assert (len(torch.cat(outputs)), {x.dtype for x in outputs}) == (128, {torch.float32})


def test_model_that_fails_in_float16_predicts_in_float32(load_pair, monkeypatch):
    # Autocast does not promote the operands of `dot`.
    monkeypatch.setattr(torch.nn.Flatten, "forward", flatten_with_dot)
    expected, actual = (x.predict(IMAGES, batch_size=8) for x in load_pair())
    assert [x.confidence for x in actual] == pytest.approx([x.confidence for x in expected])


def flatten_with_dot(_, x):
    return x.flatten(1) + x.flatten().dot(torch.zeros(x.numel(), device=x.device))


@pytest.mark.parametrize(("setting", "expected"), [("", "float16"), ("0", "float32")])
def test_environment_variable_turns_off_float16(setting, expected, shared_run, monkeypatch):
    backend = pestzoo.load(shared_run, device="cpu", compile=True)._backend
    backend.device = torch.device("cuda")
    monkeypatch.setattr(
        "pestzoo.inference.backends.pytorch.get_fastest_precision", lambda _: "bfloat16"
    )
    monkeypatch.setenv("PESTZOO_GPU_FP16", setting)
    assert backend._select_precision() == expected


def test_extraction_repeats_a_batch_that_overflows_float16():
    (member,) = create_small_network("tiny_net", pretrained=False).members
    batches = [(scale * torch.randn(2, 3, 32, 32), torch.zeros(2).long()) for scale in (1, 1e6)]
    expected = extract_features(member, batches, 4).pooled
    with torch.autocast("cpu", torch.float16):
        actual = extract_features(member, batches, 4).pooled
    assert 0 < (actual - expected)[:2].abs().max() < 0.01
    assert actual[2:].equal(expected[2:])


@pytest.mark.parametrize(
    ("free_gigabytes", "side", "expected"),
    [(80, 224, 128), (15, 448, 32), (3, 224, 16), (1, 4096, 1)],
)
def test_gpu_batch_size_follows_the_free_memory(free_gigabytes, side, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes * 10**9, 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert select_batch_size(torch.device("cuda"), (3, side, side), max_size=8) == expected
