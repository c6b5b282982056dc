"""Score predictions, and record which images were correct so that runs can be paired later."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.result_files import Row
from examples.ablation import compute_paired_interval
from pestzoo.metrics import compute_metrics

# A class with at most this many training images counts as rare.
MAX_RARE_CLASS_SIZE = 10


def score_predictions(
    true_labels: Sequence[str], predicted_labels: Sequence[str], training_labels: Iterable[str]
) -> Row:
    """Compute the result columns that all classification experiments share.

    Args:
        true_labels: The label of each scored image.
        predicted_labels: The prediction for each scored image.
        training_labels: The label of each training image, which determines the rare classes.

    Returns:
        The image count, accuracy and macro F1, and in "hits" one hex-encoded bit per image that is
        1 if it was correct. The columns that start with "rare_" cover only the rare classes.
    """
    metrics, class_sizes = compute_metrics(true_labels, predicted_labels), Counter(training_labels)
    is_correct = np.array(true_labels) == np.array(predicted_labels)
    is_rare = [class_sizes[label] <= MAX_RARE_CLASS_SIZE for label in true_labels]
    return {
        "photos": len(is_correct),
        "accuracy": f"{metrics['accuracy']:.4f}",
        "macro_f1": f"{metrics['macro_f1']:.4f}",
        "rare_accuracy": format_rate(is_correct[is_rare]) if any(is_rare) else "",
        "rare_photos": sum(is_rare),
        "hits": np.packbits(is_correct).tobytes().hex(),
        "rare_hits": np.packbits(is_correct[is_rare]).tobytes().hex(),
    }


def format_rate(flags: Iterable[bool]) -> str:
    """Format the fraction of `flags` that are true, with four decimals."""
    return f"{np.mean(list(flags)):.4f}"


def compute_paired_gain(
    rows: Sequence[Row], baseline_rows: Sequence[Row], *, rare_only: bool = False
) -> tuple[float, float]:
    """Compute the accuracy gain over a baseline, paired by image and by seed.

    Args:
        rows: One result of `score_predictions` per seed.
        baseline_rows: The baseline's results for the same seeds and images, in the same order.
        rare_only: Compare only the images of rare classes.

    Returns:
        The mean gain as a fraction, and the half-width of its 95% confidence interval.
    """
    prefix = "rare_" if rare_only else ""
    gains = [
        _decode_correctness(row, prefix) - _decode_correctness(baseline_row, prefix)
        for row, baseline_row in zip(rows, baseline_rows, strict=True)
    ]
    return compute_paired_interval(np.array(gains))


def _decode_correctness(row: Row, prefix: str) -> np.ndarray:
    """Return 1.0 for each image that `row` records as correct, and 0.0 for the others."""
    packed = np.frombuffer(bytes.fromhex(row[f"{prefix}hits"]), np.uint8)
    return np.unpackbits(packed, count=int(row[f"{prefix}photos"])).astype(float)
