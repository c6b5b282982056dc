"""Inspection of the hardware, and the choice of precision, which needs a trial forward pass."""

import os
import sys

import torch

from pestzoo._utils import devices
from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option, log_warning
from pestzoo._utils.resources import get_total_memory
from pestzoo.data.dataset import compute_cache_bytes
from pestzoo.data.threads import resolve_worker_count
from pestzoo.models.adapters import ModelAdapter
from pestzoo.models.tracing import supports_precision
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.summaries import Hardware

EXPECTED_FREE_MEMORY_FRACTION = 0.6
_PRECISION_BY_ACCELERATE_NAME = {"no": "float32", "bf16": "bfloat16", "fp16": "float16"}


def inspect_hardware(context: DistributedContext, precision: str | None = None) -> Hardware:
    """Describe the hardware of `context`, for a run in `precision` or else in its fastest one."""
    fastest = devices.get_fastest_precision(context.device)
    # The plan uses neither the free memory nor `workers`, so that they cannot change the result.
    return Hardware(
        context.device.type,
        torch.get_num_threads(),
        context.world_size,
        fastest,
        precision or fastest,
        decoder_count=resolve_worker_count(None),
        cache_bytes=compute_cache_bytes(int(EXPECTED_FREE_MEMORY_FRACTION * get_total_memory())),
    )


def validate_precision(precision: str | None, device: torch.device) -> None:
    """Raise a `PestzooError` if `device` cannot train in the requested `precision`."""
    if precision == "float16" and device.type == "cpu":
        raise PestzooError(f"{format_option('precision', precision)} needs a GPU. Omit it.")


def select_precision(requested: str | None, adapter: ModelAdapter, device: torch.device) -> str:
    """Select the precision of a run.

    Args:
        requested: The `precision` option. It takes priority over Accelerate's configuration, which
            takes priority over the device's fastest precision. On a CPU, that default is float32 if
            the model has a strided depthwise convolution.
        adapter: The model. If it fails in the selected precision, float32 is used with a warning.
        device: The model's device.
    """
    precision = requested or _get_accelerate_precision(device)
    if precision is None:
        precision = devices.get_fastest_precision(device)
        # A CPU has no fast bfloat16 kernel for the gradient of a strided depthwise convolution.
        convolutions = devices.find_depthwise_convolutions(adapter.model)
        if device.type == "cpu" and any(max(layer.stride) > 1 for layer in convolutions):
            return "float32"
    if precision != "float32" and not supports_precision(
        precision, adapter.model, adapter.input_size
    ):
        log_warning(f"The model cannot run in {precision}, so it trains in float32.")
        return "float32"
    return precision


def _get_accelerate_precision(device: torch.device) -> str | None:
    """Return the precision that `accelerate launch` or an existing `Accelerator` has set."""
    name = os.environ.get("ACCELERATE_MIXED_PRECISION")
    state = sys.modules.get("accelerate.state")  # No Accelerator exists unless it is imported.
    if state and state.is_initialized():
        name = state.AcceleratorState().mixed_precision
    elif name in (None, "no"):  # The launcher also sets "no" if it gets no option.
        return None
    if name not in _PRECISION_BY_ACCELERATE_NAME:
        raise PestzooError(
            f"Accelerate's mixed_precision must be no, bf16 or fp16, got {name!r}. Pass "
            f"{format_option('precision')} to override it."
        )
    is_ignored = name == "fp16" and device.type == "cpu"  # Accelerate ignores it there too.
    return "float32" if is_ignored else _PRECISION_BY_ACCELERATE_NAME[name]
