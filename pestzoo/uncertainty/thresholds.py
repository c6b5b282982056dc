"""The confidence and OOD thresholds at which a model abstains, and how they are fitted.

Coverage is the fraction of in-distribution images on which the model does not abstain. The public
API calls it `answer_share`. docs/reference/abstention.md describes the method.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

DEFAULT_COVERAGE = 0.97
# A checkpoint stores thresholds for these coverages. Others are interpolated.
TARGET_COVERAGES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999)
# A prediction below this confidence is more likely wrong than right, whatever the coverage.
MIN_CONFIDENCE_THRESHOLD = 0.5
# This confidence is always accepted, however confident the model is on its validation images.
MAX_CONFIDENCE_THRESHOLD = 0.95
# The confidence threshold goes below this value only if validation images were observed there.
MIN_EXTRAPOLATED_CONFIDENCE = 0.6
# Priors on the standard deviation of the two scores. Each counts as `PRIOR_SAMPLE_COUNT` samples,
# because a few validation samples can have a small variance by chance.
LOG_ODDS_PRIOR_STD = 2.0
LOG_OOD_PRIOR_STD = 0.25
PRIOR_SAMPLE_COUNT = 4
MIN_SAMPLES_FOR_OUTLIER_FILTER = 20
# Up to this much of the rejection rate goes to the OOD threshold, and the rest is split evenly.
# Accepting an OOD image is worse than a near tie, which `MIN_CONFIDENCE_THRESHOLD` limits.
RESERVED_OOD_RATE = 0.02
# The OOD threshold may reject perturbed images this many times as often as unperturbed ones.
PERTURBED_RATE_FACTOR = 4
# A quantile can equal a sample's score. Without a margin, rounding would decide that sample.
QUANTILE_MARGIN = 1e-3
OVERLAP_ITERATIONS = 8


class AbstentionThresholds(NamedTuple):
    """The limits outside which a prediction is `unsure`.

    Attributes:
        confidence: The minimum probability of the predicted class.
        ood_score: The maximum OOD score.
    """

    confidence: float
    ood_score: float

    def find_rejections(self, probabilities: Tensor, ood_scores: Tensor) -> tuple[Tensor, Tensor]:
        """Compare a batch with both thresholds. A NaN is rejected.

        Args:
            probabilities: Calibrated probabilities (B, C).
            ood_scores: OOD scores (B,).

        Returns:
            Boolean masks (B,) of the samples with a low confidence and of the OOD samples.
        """
        return ~(probabilities.amax(dim=1) >= self.confidence), ~(ood_scores <= self.ood_score)


def fit_thresholds(
    logits: Tensor, ood_scores: Tensor, perturbed_ood_scores: Tensor | None = None
) -> dict[float, AbstentionThresholds]:
    """Fit thresholds to validation images for each coverage in `TARGET_COVERAGES`.

    Args:
        logits: The logits (N, C) after temperature scaling, in float64.
        ood_scores: The OOD scores (N,).
        perturbed_ood_scores: The OOD scores (M,) of perturbed validation images, which simulate
            another camera. They can only raise the OOD threshold.

    Returns:
        The thresholds by coverage.
    """
    max_logits, predictions = logits.max(dim=1, keepdim=True)
    # The log odds against the prediction. As with the log OOD score, higher is worse.
    log_odds = (logits - max_logits).scatter(1, predictions, -math.inf).logsumexp(dim=1).numpy()
    log_ood = ood_scores.double().log().numpy()
    is_inlier = _find_inliers(log_ood)
    perturbed_log_ood = None
    if perturbed_ood_scores is not None and len(perturbed_ood_scores):
        perturbed_log_ood = perturbed_ood_scores.double().log().numpy()
        perturbed_log_ood = perturbed_log_ood[_find_inliers(perturbed_log_ood)]
    return {
        coverage: _fit_for_rate(
            log_odds[is_inlier], log_ood[is_inlier], perturbed_log_ood, 1 - coverage
        )
        for coverage in TARGET_COVERAGES
    }


def _fit_for_rate(
    log_odds: np.ndarray,
    log_ood: np.ndarray,
    perturbed_log_ood: np.ndarray | None,
    rejection_rate: float,
) -> AbstentionThresholds:
    """Return thresholds that together reject the fraction `rejection_rate` of the samples."""
    min_odds_threshold = math.log(1 / MAX_CONFIDENCE_THRESHOLD - 1)
    max_extrapolated_odds = math.log(1 / MIN_EXTRAPOLATED_CONFIDENCE - 1)
    ood_fraction = (1 + min(RESERVED_OOD_RATE / rejection_rate, 2 / 3)) / 2
    # Both thresholds reject some of the same samples, so their rates sum to more than the target.
    rate_sum = rejection_rate
    for _ in range(OVERLAP_ITERATIONS):
        odds_threshold = _estimate_upper_quantile(
            log_odds, (1 - ood_fraction) * rate_sum, LOG_ODDS_PRIOR_STD, max_extrapolated_odds
        )
        odds_threshold = max(odds_threshold, min_odds_threshold)
        ood_threshold = _estimate_upper_quantile(
            log_ood, ood_fraction * rate_sum, LOG_OOD_PRIOR_STD
        )
        rejected_count = np.sum((log_odds > odds_threshold) | (log_ood > ood_threshold))
        # The joint rate over `rate_sum`. With few samples it tends to 1, which means no overlap.
        union_ratio = (rejected_count + 2) / (len(log_odds) * rate_sum + 2)
        rate_sum = (rate_sum + rejection_rate / np.clip(union_ratio, ood_fraction, 1)) / 2
    perturbed_rate = PERTURBED_RATE_FACTOR * ood_fraction * rate_sum
    if perturbed_log_ood is not None and perturbed_rate < 1:
        perturbed_threshold = _estimate_upper_quantile(
            perturbed_log_ood, perturbed_rate, LOG_OOD_PRIOR_STD
        )
        ood_threshold = max(ood_threshold, perturbed_threshold)
    confidence_threshold = float(np.exp(-np.logaddexp(0, odds_threshold)))
    return AbstentionThresholds(confidence_threshold, math.exp(ood_threshold))


def _find_inliers(log_ood: np.ndarray) -> np.ndarray:
    """Return a mask of the scores below Tukey's outer fence.

    Without it, a few blank validation images would raise the threshold to accept all blank images.
    """
    lower_quartile, upper_quartile = np.quantile(log_ood, [0.25, 0.75])
    fence = upper_quartile + 3 * max(upper_quartile - lower_quartile, LOG_OOD_PRIOR_STD)
    return (log_ood <= fence) | (len(log_ood) < MIN_SAMPLES_FOR_OUTLIER_FILTER)


def _estimate_upper_quantile(
    scores: np.ndarray, rate: float, prior_std: float, max_extrapolation: float = math.inf
) -> float:
    """Return the score that the fraction `rate` of new samples is expected to exceed.

    An empirical quantile with only one or two samples above it is often too low. It is then raised
    toward the quantile of a Student's t distribution, but not above `max_extrapolation`.
    """
    from scipy.special import stdtrit

    count = len(scores)
    degrees_of_freedom = count - 1 + PRIOR_SAMPLE_COUNT
    variance = (count * scores.var() + PRIOR_SAMPLE_COUNT * prior_std**2) / degrees_of_freedom
    predictive_std = math.sqrt(variance * (1 + 1 / count))
    parametric = scores.mean() - stdtrit(degrees_of_freedom, rate) * predictive_std
    empirical = np.quantile(scores, 1 - rate, method="weibull") + QUANTILE_MARGIN
    weight = min(1, 1.5 / (count * rate))
    return float(empirical + weight * max(0, min(parametric, max_extrapolation) - empirical))
