"""Adaptation of a checkpoint's classifier to a few images from another field.

The checkpoint's training images are not available, but its OOD scorer holds their cluster centers.
The classifier gets a correction that fits the new images and is nearly zero at those centers, so
the classes without a new image keep working. docs/how-to/adapt.md has the measurements.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo.data.records import Record
from pestzoo.training.logistic_regression import LinearWeights, compute_sample_weights
from pestzoo.uncertainty.relative import CENTER_COUNT
from pestzoo.uncertainty.whitening import apply_whitening, create_damping_axes

# The factor on the checkpoint's calibrated logits, which are overconfident in another field.
PRIOR_LOGIT_SCALE = 0.4
# For N images, the L2 penalty on the correction is this times √N, relative to the summed loss.
L2_PENALTY = 0.01
# The penalty on the correction's value at each center is this times √N, relative to the L2 penalty.
CENTER_PENALTY = 0.15
MAX_ITERATIONS = 100


def create_prior_weights(
    classifier: LinearWeights, temperature: float, class_count: int
) -> LinearWeights:
    """Scale a checkpoint's `classifier`, and append rows for new classes up to `class_count`.

    A new class starts at the mean of the checkpoint's logits, which is made 0.
    """
    scale = PRIOR_LOGIT_SCALE / temperature
    weight, bias = (scale * (x - x.mean(dim=0)) for x in classifier)
    new_count = class_count - len(bias)
    return LinearWeights(F.pad(weight, (0, 0, 0, new_count)), F.pad(bias, (0, new_count)))


def fit_correction(
    features: Tensor,
    prior_logits: Tensor,
    targets: Tensor,
    records: Sequence[Record],
    centers: Tensor,
) -> LinearWeights:
    """Fit a linear correction to the logits, as a logistic regression with offsets.

    Args:
        features: The backbone's pooled features (N, D) of the new images.
        prior_logits: Their logits (N, num_classes) from `create_prior_weights`.
        targets: Their class indices (N,).
        records: The record of each row, from which duplicates and class sizes are known.
        centers: The L2-normalized cluster centers (K, D) of the checkpoint's training images.

    Returns:
        The weights to add to the classifier's. They are 0 for a class that `targets` lacks.
    """
    mean, scale = features.mean(dim=0), features.var(dim=0).sum().sqrt().clamp(min=1e-3)

    def normalize_features(x: Tensor) -> Tensor:
        return F.pad((x - mean) / scale, (0, 1), value=1)  # The last column is for the bias.

    sample_weights = compute_sample_weights(records)
    size_factor = math.sqrt(sample_weights.sum())
    # In these coordinates, a plain L2 penalty includes the penalty at the centers.
    # A small training set has few centers, which must protect it as well as a full set does.
    center_weight = max(1, CENTER_COUNT / len(centers))
    scaled_centers = normalize_features(centers * features.norm(dim=1).mean())
    axes = create_damping_axes(scaled_centers, CENTER_PENALTY * size_factor * center_weight)
    inputs = apply_whitening(normalize_features(features), axes)

    class_indices = targets.unique()
    coefficients = torch.zeros(len(class_indices), inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [coefficients], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = prior_logits.index_add(1, class_indices, F.linear(inputs, coefficients))
        loss = F.cross_entropy(logits, targets, reduction="none") @ sample_weights
        loss = loss + L2_PENALTY * size_factor * coefficients.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    rows = torch.zeros(prior_logits.shape[1], inputs.shape[1])
    rows[class_indices] = apply_whitening(coefficients.detach(), axes)
    weight = rows[:, :-1] / scale
    return LinearWeights(weight, rows[:, -1] - weight @ mean)
