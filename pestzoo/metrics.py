"""The metrics of the AM-MSFF paper (equations 14 to 21), and the uncertainty of an accuracy."""

import math
from collections.abc import Sequence
from statistics import NormalDist, geometric_mean, harmonic_mean
from typing import TypedDict

# The paper substitutes this value for a recall of 0, which would make the geometric mean 0.
RECALL_FLOOR = 0.001


class Metrics(TypedDict):
    """Classification metrics, each a fraction in [0, 1].

    Attributes:
        accuracy: The fraction of correct predictions.
        macro_precision: The mean of the per-class precisions.
        macro_recall: The mean of the per-class recalls.
        macro_f1: The mean of the per-class F1 scores.
        f1_of_macros: The harmonic mean of `macro_precision` and `macro_recall` (equation 18).
        geometric_mean: The geometric mean of the per-class recalls, with `RECALL_FLOOR` for 0.
    """

    accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float
    f1_of_macros: float
    geometric_mean: float


def compute_metrics(targets: Sequence[str], predictions: Sequence[str]) -> Metrics:
    """Compute the classification metrics of predicted labels.

    Args:
        targets: The true label of each sample.
        predictions: The predicted label of each sample.

    Returns:
        The metrics. Averages over classes include only the classes that occur in `targets`.
    """
    from sklearn.metrics import accuracy_score, precision_recall_fscore_support

    precision, recall, f1, _ = precision_recall_fscore_support(
        targets, predictions, labels=sorted(set(targets)), average=None, zero_division=0
    )
    macro_precision, macro_recall = float(precision.mean()), float(recall.mean())
    return {
        "accuracy": float(accuracy_score(targets, predictions)),
        "macro_precision": macro_precision,
        "macro_recall": macro_recall,
        "macro_f1": float(f1.mean()),
        "f1_of_macros": float(harmonic_mean([macro_precision, macro_recall])),
        "geometric_mean": geometric_mean([value or RECALL_FLOOR for value in recall.tolist()]),
    }


def compute_wilson_interval(correct_count: int, sample_count: int) -> list[float]:
    """Compute the 95% Wilson score interval of the accuracy `correct_count / sample_count`.

    Returns:
        The lower and the upper bound, as fractions.
    """
    # SciPy has this too, but `predict` needs it without the `train` extra.
    z = NormalDist().inv_cdf(0.975)
    error_count = sample_count - correct_count
    center = correct_count + z**2 / 2
    radius = z * math.sqrt(correct_count * error_count / sample_count + z**2 / 4)
    lower, upper = ((center + sign * radius) / (sample_count + z**2) for sign in (-1, 1))
    return [lower if correct_count else 0.0, upper if error_count else 1.0]


def format_accuracy(accuracy: float, sample_count: int) -> str:
    """Format `accuracy`, measured on `sample_count` images, with its counts and 95% interval."""
    correct_count = round(accuracy * sample_count)
    lower, upper = compute_wilson_interval(correct_count, sample_count)
    return (
        f"{accuracy:.1%} ({correct_count} of {sample_count} images; "
        f"95% interval {lower:.1%} to {upper:.1%})"
    )
