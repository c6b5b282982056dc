"""The interface of out-of-distribution (OOD) scores, and the steps that they share."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from pestzoo.uncertainty.whitening import compute_class_centers

# Scorers are keyed by the name of the layer whose input they read. This key selects the logits.
LOGITS = "<logits>"
# A center or an axis that is fitted to fewer samples would disclose a single image's features.
MIN_SAMPLES_PER_CENTER = 2
MIN_SAMPLES_PER_CLASS = 3


class OodScorer(nn.Module):
    """A module from features (B, D) to positive scores (B,) that are higher for OOD images.

    Attributes:
        BUFFER_KEYS: The key in `calibration.safetensors` of each buffer. The constructor takes the
            buffers by name.
    """

    BUFFER_KEYS: ClassVar[Mapping[str, str]] = {}

    def compute_log_scores(self, features: Tensor) -> Tensor:
        """Return the logarithm (B,) of the scores of `features` (B, D)."""
        return self(features).log()

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the buffers on the CPU, under their keys in `calibration.safetensors`."""
        return {key: self.get_buffer(name).cpu() for name, key in self.BUFFER_KEYS.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Create a scorer from the result of `to_tensors`, whose keys start with `prefix`."""
        return cls(**{name: tensors[prefix + key] for name, key in cls.BUFFER_KEYS.items()})


def compute_ood_scores(
    scorers: Mapping[str, OodScorer], features: Mapping[str, Tensor], logits: Tensor
) -> Tensor:
    """Combine the scorers by their geometric mean, so that no scorer's scale dominates.

    Args:
        scorers: The scorers by layer name, or under `LOGITS`.
        features: The pooled input (B, D) of each layer in `scorers`.
        logits: The logits (B, C) before temperature scaling.

    Returns:
        The OOD scores (B,), which are all 1 if `scorers` is empty.
    """
    if not scorers:
        return torch.ones_like(logits[:, 0])
    inputs = {**features, LOGITS: logits}
    log_scores = [scorer.compute_log_scores(inputs[name]) for name, scorer in scorers.items()]
    return torch.stack(log_scores).mean(dim=0).exp()


def drop_outliers(features: Tensor, targets: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Drop the `fraction` of samples that are farthest from their class mean.

    Small classes keep all their samples. If every class has one sample, the classes are merged.

    Args:
        features: L2-normalized features (N, D).
        targets: Class indices (N,).
        fraction: The fraction of samples to drop.

    Returns:
        The remaining features and targets.
    """
    if targets.bincount().max() < MIN_SAMPLES_PER_CENTER:
        targets = torch.zeros_like(targets)
    distances = (features - compute_class_centers(features, targets)[targets]).norm(dim=1)
    distances *= targets.bincount()[targets] > 2 * MIN_SAMPLES_PER_CLASS
    is_inlier = distances <= distances.quantile(1 - fraction, interpolation="higher")
    return features[is_inlier], targets[is_inlier]
