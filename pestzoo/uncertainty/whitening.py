"""Whitening by the within-class covariance, without forming a D×D matrix.

The transform is I − AᵀA. Each row of A is a principal axis, whose length sets how much the
transform shrinks that axis.
"""

import torch
from torch import Tensor


def compute_class_centers(
    features: Tensor, targets: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Compute the mean of each class's features.

    Args:
        features: Features (N, D).
        targets: Class indices (N,).
        weights: Sample weights (N,). By default they are equal.

    Returns:
        The means (C, D), with zeros for a class that has no samples.
    """
    totals = targets.bincount(weights)
    weighted = features if weights is None else features * weights[:, None]
    sums = features.new_zeros(len(totals), features.shape[1]).index_add_(0, targets, weighted)
    return sums / totals.where(totals > 0, 1)[:, None]


def compute_principal_axes(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the principal axes of `residuals` (N, D), the features minus their class centers.

    Returns:
        Unit directions (K, D) by decreasing variance, and the sum of squares (K,) along each.
    """
    _, singular_values, directions = torch.linalg.svd(residuals, full_matrices=False)
    return directions, singular_values.square()


def create_shrinkage_axes(directions: Tensor, scales: Tensor) -> Tensor:
    """Create the matrix A (K, D) for which I − AᵀA scales `directions` and keeps all others.

    Args:
        directions: Orthonormal directions (K, D).
        scales: The factor (K,) for each direction, from 0 to 1.
    """
    return directions * (1 - scales).sqrt()[:, None]


def create_damping_axes(points: Tensor, strength: float) -> Tensor:
    """Create A such that (I − AᵀA)² = (I + `strength` · PᵀP)⁻¹, for `points` P (K, D)."""
    directions, sums_of_squares = compute_principal_axes(points)
    return create_shrinkage_axes(directions, (1 + strength * sums_of_squares).rsqrt())


def apply_whitening(features: Tensor, axes: Tensor) -> Tensor:
    """Multiply `features` (B, D) by I − AᵀA, where A is `axes` (K, D)."""
    return torch.addmm(features, features @ axes.T, axes, alpha=-1)
