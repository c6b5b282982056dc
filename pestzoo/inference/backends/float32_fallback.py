"""Prediction in half precision that gives the labels and abstentions of float32."""

import math

import torch
from torch import Tensor

from pestzoo.inference.backends.base import Forward
from pestzoo.uncertainty.thresholds import AbstentionThresholds

# In logits. It is about twice bfloat16's error in the gap between two logits of a crop model.
MIN_MARGIN = 0.1
# With a larger margin, so many images would run twice that half precision saves no time.
MAX_MARGIN = 0.6
# Each `predict` call starts with at least this many images in float32, so that a short call runs
# nothing twice, and its probabilities do not depend on the device's support for half precision.
FLOAT32_IMAGE_COUNT = 32


class Float32Fallback:
    """Runs batches in half precision, and repeats in float32 each image near a decision boundary.

    The margin around the boundaries is three times the largest rounding error observed. The whole
    first batch in half precision is repeated to initialize it, and each later repeat can increase
    it. An image whose outputs overflow is repeated too.

    Args:
        forward_float32: The forward function in float32.
        forward_half: The same function in float16 or bfloat16.
        thresholds: The abstention thresholds, which are decision boundaries too.
        class_indices: The classes that a prediction is chosen from.
    """

    def __init__(
        self,
        forward_float32: Forward,
        forward_half: Forward,
        thresholds: AbstentionThresholds,
        class_indices: list[int],
    ) -> None:
        self._forward_float32, self._forward_half = forward_float32, forward_half
        self._thresholds, self._class_indices = thresholds, class_indices
        self._margin: float | None = None
        self._image_count = 0

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (B, C) and OOD scores (B,) of `pixels` (B, 3, H, W)."""
        is_initial = self._image_count < FLOAT32_IMAGE_COUNT
        self._image_count += len(pixels)
        if is_initial or (self._margin or 0) > MAX_MARGIN:
            return self._forward_float32(pixels)
        logits, ood_scores = self._forward_half(pixels)
        overflowed = ~(logits.amax(dim=1) + ood_scores).isfinite()
        if (rows := self._find_borderline_rows(logits, ood_scores) | overflowed).any():
            exact_logits, exact_scores = self._forward_float32(pixels[rows])
            top_two = exact_logits.topk(min(2, exact_logits.shape[1])).indices
            logit_errors = (exact_logits - logits[rows]).gather(1, top_two)
            gap_errors = logit_errors.diff().nan_to_num(0).abs().sum(dim=1)
            errors = gap_errors.maximum(2 * (exact_scores / ood_scores[rows]).log().abs())
            # An overflow ends half precision for the rest of the call.
            max_error = math.inf if overflowed.any() else errors.max().item()
            self._margin = max(self._margin or MIN_MARGIN, 3 * max_error)
            logits[rows], ood_scores[rows] = exact_logits, exact_scores
        return logits, ood_scores

    def _find_borderline_rows(self, logits: Tensor, ood_scores: Tensor) -> Tensor:
        if (margin := self._margin) is None:
            return torch.ones(len(logits), dtype=torch.bool)
        is_borderline = (ood_scores / self._thresholds.ood_score).log().abs() < margin / 2
        # A probability changes by at most a quarter of the change in its logit.
        confidences = logits.softmax(dim=1).amax(dim=1)
        is_borderline |= (confidences - self._thresholds.confidence).abs() < margin / 4
        for candidates in (logits, logits[:, self._class_indices]):
            is_near_best = candidates > candidates.amax(dim=1, keepdim=True) - margin
            is_borderline |= is_near_best.sum(dim=1) > 1
        return is_borderline
