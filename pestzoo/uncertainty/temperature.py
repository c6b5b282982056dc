"""Temperature scaling (Guo et al., 2017)."""

import math

import numpy as np
import torch
from torch import Tensor

TEMPERATURE_RANGE = (0.1, 20.0)
# The standard deviation of the normal prior on the log temperature.
LOG_TEMPERATURE_PRIOR_STD = 2


def fit_temperature(logits: Tensor, targets: Tensor) -> float:
    """Fit the temperature by maximum a posteriori estimation.

    As in Platt scaling, each of N labels gets the probability (N + 1) / (N + 2), and the strongest
    other class gets the rest. This and a prior keep the temperature moderate when the samples are
    few or all classified correctly.

    Args:
        logits: The logits (N, C) of validation images.
        targets: Their class indices (N,).

    Returns:
        The divisor of the logits, within `TEMPERATURE_RANGE`.
    """
    from scipy.optimize import minimize_scalar

    logits, target_indices = logits.double(), targets[:, None]
    target_logits = logits.gather(1, target_indices)[:, 0]
    best_other_logits = logits.scatter(1, target_indices, -math.inf).amax(dim=1)
    smoothed_logits = target_logits.lerp(best_other_logits, 1 / (len(targets) + 2))

    def compute_loss(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        losses = torch.logsumexp(logits * scale, dim=1) - smoothed_logits * scale
        return losses.sum().item() + (log_temperature / LOG_TEMPERATURE_PRIOR_STD) ** 2 / 2

    bounds = np.log(TEMPERATURE_RANGE)
    return math.exp(minimize_scalar(compute_loss, bounds=bounds, method="bounded").x)
