"""Device and precision selection, with mocks of the hardware queries."""

import contextlib
from unittest import mock

import pytest
import torch

from pestzoo import PestzooError
from pestzoo._utils.devices import can_use_cuda, get_fastest_precision, resolve_device
from pestzoo.training.distributed import select_process_device

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(*capabilities, architectures=ARCHITECTURES, name="Tesla P100"):
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: architectures,
            "get_device_capability": lambda gpu: capabilities[gpu if isinstance(gpu, int) else 0],
            "get_device_name": lambda _: name,
            "is_bf16_supported": mock.Mock(return_value=False),
            "device": contextlib.nullcontext,
        }
        for function_name, function in functions.items():
            monkeypatch.setattr(torch.cuda, function_name, function)
        monkeypatch.setattr(torch.mps, "is_available", lambda: False)

    return install_mocks


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((6, 1), ARCHITECTURES, False),
        ((7, 0), ARCHITECTURES, False),
        ((7, 5), ARCHITECTURES, True),
        ((8, 9), ARCHITECTURES, True),
        ((10, 3), ARCHITECTURES, True),
        ((12, 0), ARCHITECTURES, False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((6, 0), ["sm_90", "compute_90"], False),
        ((9, 0), ["gfx90a"], True),
    ],
)
def test_can_use_cuda_follows_binary_and_ptx_compatibility(
    capability, architectures, expected, mock_gpus
):
    mock_gpus(capability, architectures=architectures)
    assert can_use_cuda([0]) == expected


def test_resolve_device_falls_back_to_the_cpu_and_logs_the_cause(mock_gpus, caplog):
    mock_gpus((6, 0))
    assert resolve_device(None) == torch.device("cpu")
    (message,) = caplog.messages
    assert message.startswith("Using the CPU.")
    assert "no kernels for the Tesla P100 (compute capability 6.0)" in message


@pytest.mark.parametrize("name", ["cuda", "cuda:0", torch.device("cuda")])
def test_resolve_device_rejects_a_named_gpu_without_kernels(name, mock_gpus):
    mock_gpus((6, 0))
    with pytest.raises(PestzooError, match="no kernels for the Tesla P100"):
        resolve_device(name)


@pytest.mark.parametrize("capabilities", [[(6, 0)], [(6, 0), (6, 0)], [(8, 0), (6, 0)]])
@pytest.mark.parametrize("rank", ["0", "1"])
def test_all_processes_use_the_cpu_if_a_gpu_lacks_kernels(
    capabilities, rank, mock_gpus, monkeypatch
):
    mock_gpus(*capabilities)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert select_process_device(None) == torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA T600 Laptop GPU", "float32"),
        ("Quadro T1000 with Max-Q Design", "float32"),
        ("NVIDIA GeForce MX450", "float32"),
        ("Quadro RTX 4000", "float16"),
        ("NVIDIA TITAN RTX", "float16"),
    ],
)
def test_get_fastest_precision_avoids_broken_float16(name, expected, mock_gpus):
    mock_gpus((7, 5), name=name)
    assert get_fastest_precision(torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("capabilities", "override", "expected"),
    [
        ({"avx512_bf16": True}, "", "bfloat16"),
        ({"avx512_bf16": False}, "", "float32"),
        ({"architecture": "arm64"}, "", "float32"),
        ({"avx512_bf16": True}, "0", "float32"),
        ({"avx512_bf16": False}, "1", "bfloat16"),
    ],
)
def test_get_fastest_precision_follows_cpu_capabilities_unless_overridden(
    capabilities, override, expected, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setenv("PESTZOO_CPU_BF16", override)
    assert get_fastest_precision(torch.device("cpu")) == expected
