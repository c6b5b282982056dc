"""Batch normalization that also trains on a batch of one image."""

from typing import Any

import torch
from timm.layers import register_notrace_function
from torch import Tensor, nn
from torch.nn import functional as F


@torch.fx.wrap
@register_notrace_function
def _apply_batch_norm(norm: Any, x: Tensor, is_inside_forward: bool) -> Tensor:
    """Apply `norm`, with its running statistics if `x` has one value per channel (no variance).

    `is_inside_forward` is True if the caller is `norm.forward`, where `norm(x)` would recurse.
    """
    if norm.training and x.numel() == x.shape[1]:
        statistics = (norm.running_mean, norm.running_var)
        return F.batch_norm(x, *statistics, norm.weight, norm.bias, eps=norm.eps)
    return nn.BatchNorm1d.forward(norm, x) if is_inside_forward else norm(x)


class BatchNorm1d(nn.BatchNorm1d):
    """`nn.BatchNorm1d` that normalizes a single sample with the running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalize `input` (B, C) or (B, C, L), and preserve its shape."""
        return _apply_batch_norm(self, input, True)


class BatchNormSequential(nn.Sequential):
    """`nn.Sequential` whose `nn.BatchNorm2d` normalizes a single 1×1 map with running statistics.

    A subclass of `nn.BatchNorm2d` would not be fused with its convolution, since torch matches
    exact types.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Pass `input` through each module in order."""
        for module in self:
            input = apply_module(module, input)
        return input


def apply_module(module: nn.Module, x: Tensor) -> Tensor:
    """Return `module(x)`, allowing a single 1×1 map for an `nn.BatchNorm2d` in training mode."""
    is_training_norm = isinstance(module, nn.BatchNorm2d) and module.training
    return _apply_batch_norm(module, x, False) if is_training_norm else module(x)
