"""Device selection, transfers, precision, random state and out-of-memory errors."""

import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import log_info

# Turing GPUs without tensor cores, which give NaN in float16: GTX 16, T400 to T2000, MX450, MX550.
_BROKEN_FLOAT16 = re.compile(r"GTX|\bT\d{3,4}\b|\bMX ?\d")


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return a usable device.

    Args:
        name: A torch device or its name. None selects a CUDA GPU that torch has kernels for, then
            Apple's MPS, then the CPU.

    Raises:
        PestzooError: The device is unknown, unavailable or not supported by this build of torch.
    """
    if name is None:
        name = "cuda" if can_use_cuda([None]) else "mps" if torch.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and (cause := _describe_missing_kernels(device.index)):
            raise RuntimeError(cause)
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PestzooError(
            f"Cannot use the device {str(name)!r}; 'cpu' always works. {summarize_error(error)}"
        ) from error


def can_use_cuda(gpu_indices: Iterable[int | None]) -> bool:
    """Return whether torch has kernels for all of these GPUs, and log the cause if it lacks them.

    The index None means the current GPU.
    """
    if not torch.cuda.is_available():
        return False
    if cause := next(filter(None, map(_describe_missing_kernels, gpu_indices)), None):
        log_info(f"Using the CPU. {cause}")
    return cause is None


def _describe_missing_kernels(gpu_index: int | None) -> str | None:
    """Return a message if torch's build has no kernels for this GPU, or else None.

    It creates no CUDA context, so each process of a run can check the GPUs of the others.
    """
    try:
        major, minor = torch.cuda.get_device_capability(gpu_index)
    except RuntimeError, AssertionError:  # `resolve_device` reports a missing GPU or driver.
        return None
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A binary (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs.
    has_kernels = any(
        (int(target_major), int(target_minor)) <= (major, minor)
        and (kind == "compute" or int(target_major) == major)
        for kind, target_major, target_minor in targets
    )
    if has_kernels or not targets:  # A ROCm build lists no CUDA target.
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu_index)} "
        f"(compute capability {major}.{minor}). To use it, install a build of torch that has them."
    )


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the CPU to a CUDA GPU does not block the host."""
    is_upload = tensor.is_cpu and device.type == "cuda"
    if is_upload and not (torch.compiler.is_compiling() or tensor.is_pinned()):
        # Unlike `pin_memory`, this makes a strided view dense, which the transfer requires.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    # MPS does not keep the source alive, and an asynchronous copy to the CPU could be read early.
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def stack_images(images: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack `images` (C, H, W) into a batch on the CPU, for a transfer to `device`.

    The batch is channels-last, as Pillow's pixels are, and is pinned if `device` is a CUDA GPU.
    """
    rows = [image.permute(1, 2, 0) for image in images]
    shape, is_pinned = (len(rows), *rows[0].shape), device.type == "cuda"
    batch = torch.empty(shape, dtype=rows[0].dtype, device="cpu", pin_memory=is_pinned)
    return torch.stack(rows, out=batch).permute(0, 3, 1, 2)


def get_fastest_precision(device: torch.device) -> str:
    """Return "bfloat16" or "float16" if `device` supports it natively, and otherwise "float32".

    Emulated 16-bit arithmetic is much slower than float32.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_bf16_supported(including_emulation=False):
                return "bfloat16"
        has_float16 = torch.cuda.get_device_capability(device) >= (7, 0)
        is_broken = _BROKEN_FLOAT16.search(torch.cuda.get_device_name(device))
        return "float16" if has_float16 and not is_broken else "float32"
    return "bfloat16" if device.type == "cpu" and _has_native_bfloat16() else "float32"


def is_channels_last_faster(device_type: str, precision: str) -> bool:
    """Return whether that memory format is faster. Timing it could make two seeded runs differ."""
    return device_type == "cpu" or (device_type == "cuda" and precision != "float32")


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    """Create a context that computes in the dtype `precision`. "float32" disables autocast."""
    dtype = None if precision == "float32" else getattr(torch, precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _has_native_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions.

    `PESTZOO_CPU_BF16` overrides the detection, so that both code paths can run on any CPU. It is an
    environment variable so that child processes inherit it.
    """
    override = os.environ.get("PESTZOO_CPU_BF16", "")
    if override not in ("", "0", "1"):
        raise PestzooError(f"PESTZOO_CPU_BF16 must be 0 or 1, got {override!r}.")
    return override == "1" if override else torch.cpu.get_capabilities().get("avx512_bf16", False)


def find_depthwise_convolutions(model: nn.Module) -> list[nn.Conv2d]:
    """Return the depthwise convolutions of `model`, which determine its fastest CPU precision."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1
    ]


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed torch's generators for the CPU and `device`. `torch.manual_seed` would seed all GPUs."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def preserve_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore the random state of Python, NumPy and torch (CPU and `device`) on exit.

    Python's state is included because some libraries draw random numbers when they are imported.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device and device.type != "cpu" else []
    try:
        with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def disable_autocast(device: torch.device) -> Iterator[None]:
    """Disable the caller's autocast on `device` and on the CPU.

    The cache of cast weights is disabled too, also for nested autocast regions. torch clears it
    only when the outermost region exits, so the cached weights would miss every optimizer step.
    """
    with (
        torch.autocast("cpu", enabled=False, cache_enabled=False),
        torch.autocast(device.type, enabled=False, cache_enabled=False),
    ):
        yield


@contextmanager
def translate_out_of_memory(hint: str) -> Iterator[None]:
    """Convert any backend's out-of-memory error to a `PestzooError` that ends with `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has a dedicated exception type. MPS and the CPU raise a plain RuntimeError.
        has_memory_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (has_memory_type or re.search("out of memory|DefaultCPUAllocator", str(error))):
            raise
        raise PestzooError(f"The device ran out of memory. {hint}") from error
