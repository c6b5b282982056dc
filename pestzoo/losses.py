"""The balanced focal loss (AM-MSFF, section 3.4) and the group loss (GHA-Net, section 3.3)."""

import reprlib
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo._utils.devices import copy_to_device

Balance = Literal["paper", "none", "effective", "logit"]


class _SoftmaxLoss(nn.Module):
    """Base class with the two methods that fastai calls on a loss to interpret the logits."""

    def activation(self, logits: Tensor) -> Tensor:
        """Return the class probabilities of `logits` (C), (N, C) or (N, C, ...)."""
        return logits.softmax(dim=min(1, logits.ndim - 1))

    def decodes(self, scores: Tensor) -> Tensor:
        """Return the predicted class indices of `scores`, which are logits or probabilities."""
        return scores.argmax(dim=min(1, scores.ndim - 1))


class BalancedFocalLoss(_SoftmaxLoss):
    """The focal loss −α_y (1 − p_y)^γ log p_y, with the interface of `nn.CrossEntropyLoss`.

    Soft and smoothed targets weight each class's term by its probability. The "mean" reduction
    uses the divisor of `cross_entropy`, which does not include α, and returns 0 if all targets
    are ignored.

    Args:
        weight: A weight for each class (C), as in `nn.CrossEntropyLoss`.
        gamma: The focusing exponent γ, which down-weights easy samples. 0 disables focusing.
        balance: The class balancing method. "paper" uses α = 1 − f/10, where f is the class's
            fraction of the batch, or of `class_counts` if given. "none" is the plain focal loss.
            "effective" (Cui et al., 2019) and "logit" (Menon et al., 2021) balance much more
            strongly, and require `class_counts`.
        class_counts: The number of training samples of each class, in index order.
        beta: The β of `balance="effective"`. Values near 1 weight by inverse class frequency, and
            0 weights all classes equally.
        tau: The τ of `balance="logit"`, which adds τ times the log prior to the logits.
        ignore_index: A target index that does not contribute to the loss.
        reduction: "mean", "sum" or "none", as in `nn.CrossEntropyLoss`.
        label_smoothing: The smoothing factor in [0, 1], as in `nn.CrossEntropyLoss`.

    Raises:
        ValueError: An argument is outside its valid range, or `balance` requires `class_counts`.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        gamma: float = 2.0,
        balance: Balance = "paper",
        class_counts: Sequence[float] | Tensor | None = None,
        beta: float = 0.999,
        tau: float = 1.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        if balance not in get_args(Balance):
            raise ValueError(f"balance must be one of {get_args(Balance)}, got {balance!r}")
        if balance in ("effective", "logit") and class_counts is None:
            raise ValueError(f"balance={balance!r} requires class_counts, with one count per class")
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        if not gamma >= 0:
            raise ValueError(f"gamma must be at least 0, got {gamma}")
        if not 0 <= beta < 1:
            raise ValueError(f"beta must be in [0, 1), got {beta}")
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight))
        self.gamma = gamma
        self.balance = balance
        # Not a buffer, because `.half()` would overflow a large count.
        self.class_counts = None if class_counts is None else _validate_counts(class_counts)
        self.beta = beta
        self.tau = tau
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = _validate_smoothing(label_smoothing)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: Logits (C), (N, C) or (N, C, ...).
            target: Integer class indices in the shape of `input` without its class axis, or
                floating-point class probabilities in the shape of `input`.

        Returns:
            A scalar, or with `reduction="none"` one loss per sample, in the shape of `input`
            without its class axis.

        Raises:
            ValueError: The shape of `target`, `weight` or `class_counts` does not match `input`.
        """
        if input.ndim == 1:
            loss = self.forward(input[None], target[None])
            return loss.squeeze(0)
        self._validate_shapes(input, target)
        logits = rearrange(input, "n c ... -> (n ...) c")
        logits = logits.to(torch.promote_types(input.dtype, torch.float32))
        weight = logits.new_ones(input.shape[1]) if self.weight is None else self.weight.to(logits)

        if target.is_floating_point():
            target_probs = rearrange(target, "n c ... -> (n ...) c").to(logits.dtype)
            divisor = logits.new_full((), logits.shape[0])
            valid_mask = logits.new_ones(())
        else:
            index = target.reshape(-1, 1).long()
            valid_mask = (index != self.ignore_index).to(logits.dtype)
            index = index.masked_fill(index == self.ignore_index, 0)
            target_probs = torch.zeros_like(logits).scatter(1, index, valid_mask)
            divisor = (target_probs * weight).sum()
        smoothed_probs = torch.lerp(target_probs, valid_mask / input.shape[1], self.label_smoothing)

        alpha = self._compute_alpha(target_probs)
        losses = (smoothed_probs * weight * alpha * self._compute_focal_terms(logits)).sum(dim=1)
        if self.reduction == "none":
            loss = losses.reshape(input.shape[:1] + input.shape[2:])
        elif self.reduction == "sum":
            loss = losses.sum()
        else:
            loss = losses.sum() / divisor.masked_fill(divisor == 0, 1)
        return loss if _is_autocast_enabled(input.device.type) else loss.to(input.dtype)

    def _compute_focal_terms(self, logits: Tensor) -> Tensor:
        """Compute −(1 − p)^γ log p (equation 11) for every entry of `logits` (N, C)."""
        if self.balance == "logit" and self.class_counts is not None:
            log_counts = _replace_zero_counts(self.class_counts).log()
            logits = logits + self.tau * _convert_like(log_counts, logits)
        finfo = torch.finfo(logits.dtype)
        # The clamps prevent 0 × ∞ in the result for a logit of −∞, and in the gradient of
        # (1 − p)^γ at p = 1.
        log_p = logits.log_softmax(dim=1).clamp(min=-(finfo.max**0.5))
        one_minus_p = (-log_p.expm1()).clamp(min=finfo.tiny**0.5)
        return -one_minus_p.pow(self.gamma) * log_p

    def _compute_alpha(self, target_probs: Tensor) -> Tensor | float:
        """Compute the class weights α (C) for `target_probs` (N, C), or 1.0 if there are none."""
        counts = self.class_counts
        if self.balance == "paper":
            counts = target_probs.detach().sum(dim=0) if counts is None else counts
            fraction = counts / counts.sum().clamp(min=torch.finfo(counts.dtype).tiny)
            return _convert_like(1 - fraction / 10, target_probs)  # equation 13
        if self.balance == "effective" and counts is not None:
            alpha = (1 - self.beta) / (1 - self.beta ** _replace_zero_counts(counts))
            has_samples = counts > 0
            alpha = alpha * has_samples.sum() / (alpha * has_samples).sum()
            return _convert_like(alpha, target_probs)
        return 1.0

    def _validate_shapes(self, input: Tensor, target: Tensor) -> None:
        if target.is_floating_point():
            kind, expected = "probabilities", input.shape
        else:
            kind, expected = "class indices", input.shape[:1] + input.shape[2:]
        if target.shape != expected:
            raise ValueError(
                f"{target.dtype} targets are read as {kind}, which require the shape "
                f"{tuple(expected)} for logits {tuple(input.shape)}, got {tuple(target.shape)}"
            )
        for name, values in (("weight", self.weight), ("class_counts", self.class_counts)):
            if values is not None and values.shape != input.shape[1:2]:
                raise ValueError(
                    f"{name} has {values.numel()} values, but the logits have "
                    f"{input.shape[1]} classes"
                )


class GroupLoss(_SoftmaxLoss):
    """Cross-entropy of each class's mean logits in the batch, averaged over the classes present.

    With a linear classifier, this equals the loss of each class's mean feature. It is designed for
    batches from `ClassBalancedSampler`, and returns 0 if all targets are ignored.

    Args:
        ignore_index: A target index that does not contribute to the loss.
        label_smoothing: The smoothing factor in [0, 1], as in `nn.CrossEntropyLoss`.
    """

    def __init__(self, *, ignore_index: int = -100, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.label_smoothing = _validate_smoothing(label_smoothing)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: Logits (N, C).
            target: Integer class indices (N).

        Returns:
            The scalar loss.

        Raises:
            ValueError: `target` holds probabilities, or a shape is invalid.
        """
        if target.is_floating_point() or input.ndim != 2 or target.shape != input.shape[:1]:
            raise ValueError(
                "GroupLoss requires logits (N, C) and class indices (N), because a soft target "
                f"does not belong to a single group. Got input {tuple(input.shape)} and "
                f"{target.dtype} target {tuple(target.shape)}"
            )
        logits = input.to(torch.promote_types(input.dtype, torch.float32))
        # Accumulate each class's mean in the row of its first sample, so that no tensor shape
        # depends on the data.
        is_same_class = (target[:, None] == target[None, :]).long()
        # Count the leading zeros, because argmax fails on an empty batch.
        first_index = (is_same_class.cumsum(dim=1) == 0).sum(dim=1)
        group_sizes = is_same_class.sum(dim=1, keepdim=True)
        mean_logits = torch.zeros_like(logits).index_add(0, first_index, logits / group_sizes)
        is_first = first_index == torch.arange(len(target), device=target.device)
        group_targets = target.long().where(is_first, self.ignore_index)
        total_loss = F.cross_entropy(
            mean_logits,
            group_targets,
            ignore_index=self.ignore_index,
            reduction="sum",
            label_smoothing=self.label_smoothing,
        )
        loss = total_loss / (group_targets != self.ignore_index).sum().clamp(min=1)
        return loss if _is_autocast_enabled(input.device.type) else loss.to(input.dtype)


def _validate_smoothing(label_smoothing: float) -> float:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
    return label_smoothing


def _validate_counts(class_counts: Sequence[float] | Tensor) -> Tensor:
    """Return a float64 CPU copy of `class_counts`, or raise a `ValueError` if they are invalid."""
    counts = torch.as_tensor(class_counts, dtype=torch.float64, device="cpu").detach().clone()
    if counts.ndim != 1 or not (counts.isfinite().all() and (counts >= 0).all() and counts.any()):
        raise ValueError(
            "class_counts must have one finite, non-negative count per class, and not be all zero, "
            f"got {reprlib.repr(counts.tolist())}"
        )
    return counts


def _replace_zero_counts(counts: Tensor) -> Tensor:
    """Replace each zero in `counts` with the smallest non-zero count."""
    return counts.clamp(min=counts.masked_fill(counts == 0, float("inf")).min())


def _convert_like(values: Tensor, reference: Tensor) -> Tensor:
    """Return `values` with the dtype and the device of `reference`, without blocking the host."""
    return copy_to_device(values.to(reference.dtype), reference.device)


def _is_autocast_enabled(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
