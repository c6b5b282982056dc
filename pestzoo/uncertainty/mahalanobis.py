"""The Mahalanobis OOD score: the distance from L2-normalized features to the nearest class center.

All classes share one covariance matrix. Its largest principal components are kept, and the variance
of the remaining ones is averaged.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo.uncertainty.ood import (
    MIN_SAMPLES_PER_CENTER,
    MIN_SAMPLES_PER_CLASS,
    OodScorer,
    drop_outliers,
)
from pestzoo.uncertainty.whitening import (
    apply_whitening,
    compute_class_centers,
    compute_principal_axes,
    create_shrinkage_axes,
)

MAX_AXES = 128
# An axis that is fitted to fewer samples would disclose a single image's features.
MIN_SAMPLES_PER_AXIS = 4
# Without dropping outliers, one blank training image would get a principal axis of its own.
OUTLIER_FRACTION = 0.05
MIN_VARIANCE = 1e-7


class MahalanobisDistance(OodScorer):
    """The squared Mahalanobis distance, scaled to be about 1 for a training image.

    Args:
        mean: The mean (D,) of the class centers.
        axes: The whitening axes (K, D), as `create_shrinkage_axes` returns them.
        scale: A scalar factor on the whitened features.
        centers: The whitened class centers (C, D).
    """

    BUFFER_KEYS: ClassVar[Mapping[str, str]] = {
        "mean": "mean",
        "axes": "axes",
        "scale": "scale",
        "centers": "centres",
    }
    mean: Tensor
    axes: Tensor
    scale: Tensor
    centers: Tensor

    def __init__(self, mean: Tensor, axes: Tensor, scale: Tensor, centers: Tensor) -> None:
        super().__init__()
        for name, tensor in zip(self.BUFFER_KEYS, (mean, axes, scale, centers), strict=True):
            self.register_buffer(name, tensor.float().contiguous())

    def whiten(self, unit_features: Tensor) -> Tensor:
        """Map L2-normalized `unit_features` (B, D) to the space of `centers`."""
        return apply_whitening(unit_features - self.mean, self.axes) * self.scale

    def forward(self, features: Tensor) -> Tensor:
        """Return the squared distance (B,) from `features` (B, D) to the nearest class center."""
        points = self.whiten(F.normalize(features))
        center_terms = self.centers.square().sum(dim=1) - 2 * F.linear(points, self.centers)
        return (points.square().sum(dim=1) + center_terms.amin(dim=1)).clamp(min=1e-6)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the buffers to save, with `axes`, the largest, in the float16 it was fitted in."""
        tensors = super().to_tensors()
        return tensors | {"axes": tensors["axes"].half()}


def fit_mahalanobis_distance(features: Tensor, targets: Tensor) -> MahalanobisDistance:
    """Fit the score to `features` (N, D) and class indices `targets` (N,) of a training set."""
    features, targets = drop_outliers(F.normalize(features.double()), targets, OUTLIER_FRACTION)
    feature_count = features.shape[1]
    centers, class_sizes = compute_class_centers(features, targets), targets.bincount()
    residuals = (features - centers[targets])[class_sizes[targets] >= MIN_SAMPLES_PER_CLASS]
    degrees_of_freedom = len(residuals) - int((class_sizes >= MIN_SAMPLES_PER_CLASS).sum())
    rank = min(MAX_AXES, feature_count // 2, degrees_of_freedom // MIN_SAMPLES_PER_AXIS)
    if rank:
        directions, sums_of_squares = compute_principal_axes(residuals)
        variances = sums_of_squares / len(residuals)
        tail_variance = (variances[rank:].sum() / (feature_count - rank)).clamp(min=MIN_VARIANCE)
        scales = (tail_variance / variances[:rank].clamp(min=tail_variance)).sqrt()
        axes = create_shrinkage_axes(directions[:rank], scales).half()
    else:
        # No class is large enough to estimate a variance. Any value works, because the OOD
        # threshold is fitted to the validation scores.
        axes, tail_variance = torch.zeros(1, feature_count), torch.tensor(0.1 / feature_count)
    centers = centers[class_sizes >= min(MIN_SAMPLES_PER_CENTER, int(class_sizes.max()))].float()
    scale = (tail_variance * feature_count).rsqrt()
    scorer = MahalanobisDistance(centers.mean(dim=0), axes, scale, centers)
    scorer.centers = scorer.whiten(centers)
    return scorer
