"""The linear probe's estimator: a class-balanced logistic regression on whitened features."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pestzoo.data.records import Record
from pestzoo.uncertainty.whitening import (
    apply_whitening,
    compute_class_centers,
    compute_principal_axes,
    create_shrinkage_axes,
)

# docs/reference/results.md has the experiments behind these three values. The L2 penalty is
# relative to the summed loss, for whitened features with a total variance of 1.
L2_PENALTY = 0.05
CLASS_BALANCE = 1.0
WHITENING_STRENGTH = 0.3
# The total standard deviation of a branched model's deviation features, relative to that of its
# pooled features.
DEVIATION_SCALE = 0.8
# More samples add little to a covariance estimate that is shrunk by 70%.
MAX_WHITENING_SAMPLES = 4096


class LinearWeights(NamedTuple):
    """A linear classifier: `weight` (num_classes, D) and `bias` (num_classes,)."""

    weight: Tensor
    bias: Tensor


def fit_probe_weights(
    features: Tensor, targets: Tensor, records: Sequence[Record], deviation_count: int
) -> LinearWeights:
    """Fit a linear probe, after standardizing any deviation features.

    Args:
        features: The probe's input (N, D).
        targets: The class indices (N,).
        records: The record of each row.
        deviation_count: The number of trailing features that are standard deviations.
    """
    if not deviation_count:
        return fit_whitened_classifier(features, targets, records)
    widths = [features.shape[1] - deviation_count, deviation_count]
    pooled_stds, deviation_stds = features.std(dim=0, correction=0).split(widths)
    # Without a floor, a dead channel or the rounding error of a 1×1 map would be amplified.
    deviation_stds = deviation_stds.clamp(min=max(1e-3, deviation_stds.median().item() / 4))
    scales = DEVIATION_SCALE * pooled_stds.norm() / math.sqrt(deviation_count) / deviation_stds
    scales = torch.cat([torch.ones_like(pooled_stds), scales])
    weight, bias = fit_whitened_classifier(features * scales, targets, records)
    return LinearWeights(weight * scales, bias)


def fit_whitened_classifier(
    features: Tensor,
    targets: Tensor,
    records: Sequence[Record],
    balance: float = CLASS_BALANCE,
    penalty: float = L2_PENALTY,
    whitening: float = WHITENING_STRENGTH,
) -> LinearWeights:
    """Fit a logistic regression to features that are whitened within classes.

    Whitening reduces the weight of directions in which one class varies, such as the pose.

    Args:
        features: The features (N, D).
        targets: The class indices (N,).
        records: The record of each row, from which duplicates and class sizes are known.
        balance: The exponent of the class weights, as in `compute_sample_weights`.
        penalty: The L2 penalty.
        whitening: The weight, from 0 to 1, of the within-class covariance against the identity.

    Returns:
        The classifier for the original, unwhitened features.
    """
    axes = _compute_whitening_axes(features, targets, compute_sample_weights(records, 0), whitening)
    weight, bias = fit_logistic_regression(
        apply_whitening(features, axes), targets, compute_sample_weights(records, balance), penalty
    )
    return LinearWeights(weight - weight @ axes.T @ axes, bias)


def compute_sample_weights(records: Sequence[Record], balance: float = CLASS_BALANCE) -> Tensor:
    """Compute the weight (N,) of each of `records`.

    The duplicates of an image share one unit of weight. A class with n units then gets a total
    weight that is proportional to n^(1 − balance). The weights sum to the distinct image count.
    """
    duplicate_counts = Counter(record.identity for record in records)
    units = torch.tensor([1 / duplicate_counts[record.identity] for record in records])
    classes = torch.tensor(np.unique([record.label for record in records], return_inverse=True)[1])
    weights = units * classes.bincount(units)[classes] ** -balance
    return weights * len(duplicate_counts) / weights.sum()


def fit_logistic_regression(
    features: Tensor, targets: Tensor, sample_weights: Tensor, penalty: float = L2_PENALTY
) -> LinearWeights:
    """Fit a multinomial logistic regression, whose result does not depend on the features' scale.

    Args:
        features: The features (N, D).
        targets: The class indices (N,). Every class needs a sample.
        sample_weights: The weight (N,) of each sample.
        penalty: The L2 penalty.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    class_count = int(targets.max()) + 1
    mean = features.mean(dim=0)
    scale = features.var(dim=0, correction=0).sum().sqrt().clamp(min=1e-6)
    # For two classes scikit-learn fits the difference of the two rows, which doubles the penalty.
    is_binary = class_count == 2
    # The gradient of the mean loss shrinks as the class count grows.
    tolerance = min(1e-4, 1e-3 / class_count)
    estimator = LogisticRegression(alpha=penalty / (1 + is_binary), tol=tolerance, max_iter=300)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        standardized = (features - mean).div_(scale)
        estimator.fit(standardized.numpy(), targets.numpy(), sample_weights.numpy())
    weight, bias = (torch.tensor(x).to(features) for x in (estimator.coef_, estimator.intercept_))
    if is_binary:
        weight, bias = (torch.cat([-x, x]) / 2 for x in (weight, bias))
    weight /= scale
    return LinearWeights(weight, bias - weight @ mean)


def _compute_whitening_axes(
    features: Tensor, targets: Tensor, sample_weights: Tensor, strength: float
) -> Tensor:
    """Return A such that I − AᵀA whitens the shrunk within-class covariance of `features`."""
    centers = compute_class_centers(features, targets, sample_weights)
    rows = slice(None, None, math.ceil(len(features) / MAX_WHITENING_SAMPLES))
    residuals = (features[rows] - centers[targets[rows]]) * sample_weights[rows, None].sqrt()
    directions, variances = compute_principal_axes(residuals)
    isotropic_variance = (1 - strength) * variances.sum() / features.shape[1]
    scales = (1 + strength * variances / isotropic_variance.clamp(min=1e-12)).rsqrt()
    return create_shrinkage_axes(directions, scales)
