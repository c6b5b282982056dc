"""Upcasting of half-precision tensors."""

import torch
from timm.layers import register_notrace_function
from torch import Tensor


@register_notrace_function
def upcast_to_float32(x: Tensor) -> Tensor:
    """Cast a float16 or bfloat16 `x` to float32, and leave float32 and float64 unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
