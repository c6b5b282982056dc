"""The relative OOD score: how much more an image resembles other crops than the training images.

It applies only to the default backbone, because the package ships that backbone's features of other
crops. docs/reference/abstention.md describes the method.
"""

from collections.abc import Mapping
from typing import ClassVar

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo.models.pretrained import ZOO_DIRECTORY
from pestzoo.uncertainty.ood import (
    MIN_SAMPLES_PER_CENTER,
    MIN_SAMPLES_PER_CLASS,
    OodScorer,
    drop_outliers,
)

CROP_CENTERS_FILE = ZOO_DIRECTORY / "crop_centres.safetensors"
CENTER_COUNT = 128
MIN_MEAN_CLUSTER_SIZE = 8
OUTLIER_FRACTION = 0.02
# A shipped center with this cosine similarity to a training center counts as in-distribution.
SAME_CROP_SIMILARITY = 0.85
# The weight of the other crops relative to the training images.
BACKGROUND_WEIGHT = 0.5
# The weight of the nearest-center term relative to the projection on the discriminant.
CENTER_WEIGHT = 1.5
# The ridge on the covariance, in mean variances: a constant, plus a factor on features per sample.
BASE_RIDGE = 0.6
SMALL_SAMPLE_RIDGE = 0.3


class RelativeDistance(OodScorer):
    """A distance from the training images relative to other crops, about 1 for a training image.

    The buffers are rounded to float16, so that saving them loses nothing.

    Args:
        direction: The discriminant (D,). Training images project to about 1, and others lower.
        centers: The L2-normalized cluster centers (K, D) of the training images.
        background_centers: The L2-normalized cluster centers (M, D) of other crops.
    """

    BUFFER_KEYS: ClassVar[Mapping[str, str]] = {
        "direction": "direction",
        "centers": "centres",
        "background_centers": "others",
    }
    direction: Tensor
    centers: Tensor
    background_centers: Tensor

    def __init__(self, direction: Tensor, centers: Tensor, background_centers: Tensor) -> None:
        super().__init__()
        tensors = (direction, centers, background_centers)
        for name, tensor in zip(self.BUFFER_KEYS, tensors, strict=True):
            self.register_buffer(name, tensor.half().float().contiguous())

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores (B,) of `features` (B, D)."""
        features = F.normalize(features)
        similarity = F.linear(features, self.centers).amax(dim=1)
        background_similarity = F.linear(features, self.background_centers).amax(dim=1)
        projection = (features * self.direction).sum(dim=1)
        center_term = 1 - similarity + BACKGROUND_WEIGHT * background_similarity
        return (CENTER_WEIGHT * center_term - projection).exp()

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the buffers to save, in float16."""
        return {key: tensor.half() for key, tensor in super().to_tensors().items()}


def load_crop_centers() -> Mapping[str, Tensor]:
    """Return each zoo crop's centers (M, D), sorted by name: safetensors' own order is random."""
    return dict(sorted(safetensors.torch.load(CROP_CENTERS_FILE.read_bytes()).items()))


def fit_relative_distance(
    features: Tensor,
    targets: Tensor,
    background: Tensor | None = None,
    center_count: int = CENTER_COUNT,
) -> RelativeDistance:
    """Fit the score to a training set.

    Args:
        features: Its features (N, D).
        targets: Its class indices (N,).
        background: The L2-normalized centers (M, D) of other crops. By default the shipped ones.
        center_count: The approximate number of centers for the training set.
    """
    features, targets = drop_outliers(F.normalize(features.double()), targets, OUTLIER_FRACTION)
    centers = compute_cluster_centers(features, targets, center_count)
    if background is None:
        background = torch.cat(list(load_crop_centers().values()))
    background = _drop_similar_centers(background.double(), centers)

    # Fisher's discriminant finds the direction that all training images share with least variance.
    sample_count, feature_count = features.shape
    mean, covariance = features.mean(dim=0), features.T.cov(correction=0)
    relative_ridge = BASE_RIDGE + SMALL_SAMPLE_RIDGE * feature_count / sample_count
    ridge = relative_ridge * covariance.trace().clamp(min=1e-6) / feature_count
    means = torch.stack([mean, background.mean(dim=0)], dim=1)
    solution = torch.linalg.solve(covariance + ridge * torch.eye(feature_count), means)
    training_axis, background_axis = solution.T
    direction = (training_axis - BACKGROUND_WEIGHT * background_axis) / (training_axis @ mean)
    return RelativeDistance(direction, centers, background)


def extend_relative_distance(
    scorer: RelativeDistance, features: Tensor, targets: Tensor
) -> RelativeDistance:
    """Return `scorer` with additional centers, so that it accepts new images and the old ones.

    Args:
        scorer: The score of the original training set.
        features: The features (N, D) of the new images.
        targets: Their class indices (N,).
    """
    features, targets = drop_outliers(F.normalize(features), targets, OUTLIER_FRACTION)
    centers = compute_cluster_centers(features, targets, CENTER_COUNT)
    background = _drop_similar_centers(scorer.background_centers, centers)
    return RelativeDistance(scorer.direction, torch.cat([scorer.centers, centers]), background)


def _drop_similar_centers(background: Tensor, centers: Tensor) -> Tensor:
    """Return the `background` centers that are unlike all `centers`, or else one row of zeros."""
    background = background[(background @ centers.T).amax(dim=1) < SAME_CROP_SIMILARITY]
    return background if len(background) else torch.zeros_like(centers[:1])


def compute_cluster_centers(features: Tensor, targets: Tensor, center_count: int) -> Tensor:
    """Cluster each class by k-means, and drop clusters so small that they would disclose an image.

    Args:
        features: L2-normalized features (N, D).
        targets: Class indices (N,).
        center_count: The approximate number of clusters over all classes.

    Returns:
        The L2-normalized centers (K, D), or the overall mean if no cluster is large enough.
    """
    from sklearn.cluster import KMeans

    cluster_size = max(MIN_MEAN_CLUSTER_SIZE, len(features) / center_count)
    clusters = []
    for target in targets.unique():
        samples = features[targets == target]
        cluster_count = min(round(len(samples) / cluster_size), len(samples.unique(dim=0)))
        if cluster_count > 1:
            k_means = KMeans(cluster_count, init="random", n_init=1, max_iter=10, random_state=0)
            assignments = torch.from_numpy(k_means.fit_predict(samples.numpy()))
            candidates = (samples[assignments == index] for index in range(cluster_count))
            clusters += [cluster for cluster in candidates if len(cluster) >= MIN_SAMPLES_PER_CLASS]
        elif len(samples) >= MIN_SAMPLES_PER_CENTER:
            clusters.append(samples)
    return F.normalize(torch.stack([cluster.mean(dim=0) for cluster in clusters or [features]]))
