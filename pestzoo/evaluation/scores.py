"""The result of `evaluate`, and the metrics that it adds to those of `pestzoo.metrics`."""

from collections import Counter
from itertools import compress
from typing import NamedTuple, TypedDict, cast

import numpy as np

from pestzoo.evaluation.prediction_table import PredictionTable
from pestzoo.metrics import Metrics, compute_metrics, compute_wilson_interval

CONFIDENCE_BIN_COUNT = 15


class ClassScores(TypedDict):
    """The metrics of one class. `photos` is its number of scored images."""

    photos: int
    precision: float
    recall: float
    f1: float


class AbstentionRate(TypedDict):
    """An OOD class's number of images (`photos`), and the fraction marked `unsure`."""

    photos: int
    unsure: float


class Scores(Metrics):
    """Metrics as fractions. Only `answered` and `answered_accuracy` depend on abstention.

    Attributes:
        accuracy_interval: The 95% Wilson score interval of the accuracy.
        top5_accuracy: The fraction of images whose true class is among the five most probable.
        calibration_error: The expected calibration error over 15 equal-width confidence bins.
        per_class: The metrics of each class that has scored images.
        answered: The coverage, which is the fraction of images that are not marked unsure.
        answered_accuracy: The accuracy on those images, or None if there are none.
    """

    accuracy_interval: list[float]
    top5_accuracy: float
    calibration_error: float
    per_class: dict[str, ClassScores]
    answered: float
    answered_accuracy: float | None


class Evaluation(Scores):
    """The dictionary that `evaluate` returns.

    It has the metrics listed in docs/how-to/evaluation-and-prediction.md, and the following keys.

    Attributes:
        split: The scored split: "train", "val", "test" or "all".
        photos: The number of scored images.
        unreadable: The number of further images in that split that are unreadable or missing.
        trained_on: The number of scored images that are training images of the model, or
            duplicates of one. None if that is unknown.
        selected_on: The number of scored images that are validation images, which selected the
            saved epoch, or duplicates of one. None if that is unknown.
        strangers: For each class that the model lacks, its number of images (`photos`) and the
            fraction of them marked `unsure`. If all images are of such classes, the metrics are
            None.
        summary: These counts as text.
    """

    split: str
    photos: int
    unreadable: int
    trained_on: int | None
    selected_on: int | None
    strangers: dict[str, AbstentionRate]
    summary: str


class ConfidenceBins(NamedTuple):
    """The mean confidence, accuracy and number of images of each nonempty confidence bin."""

    confidences: np.ndarray
    accuracies: np.ndarray
    counts: np.ndarray


def compute_scores(table: PredictionTable) -> Scores:
    """Compute all metrics of `table`. If it is empty, every metric is None."""
    if not table.records:
        return cast(Scores, dict.fromkeys(Scores.__annotations__))
    bins = compute_confidence_bins(table)
    calibration_gaps = abs(bins.confidences - bins.accuracies)
    accepted_correct = table.correct[~table.unsure]
    return {
        **compute_metrics(table.true_labels, table.predicted_labels),
        "accuracy_interval": compute_wilson_interval(int(table.correct.sum()), len(table.records)),
        "top5_accuracy": _compute_top5_accuracy(table),
        "calibration_error": float(np.average(calibration_gaps, weights=bins.counts)),
        "per_class": _compute_class_scores(table),
        "answered": len(accepted_correct) / len(table.records),
        "answered_accuracy": float(accepted_correct.mean()) if len(accepted_correct) else None,
    }


def compute_abstention_rates(table: PredictionTable) -> dict[str, AbstentionRate]:
    """Return the abstention rate for each true label in `table`, sorted by label."""
    image_counts = Counter(table.true_labels)
    unsure_counts = Counter(compress(table.true_labels, table.unsure))
    return {
        label: {"photos": count, "unsure": unsure_counts[label] / count}
        for label, count in sorted(image_counts.items())
    }


def compute_confidence_bins(table: PredictionTable) -> ConfidenceBins:
    """Group the predictions of `table` into equal-width confidence bins, and drop empty bins."""
    from scipy.stats import binned_statistic

    values = [table.confidences, table.correct, np.ones(len(table.records))]
    sums = binned_statistic(
        table.confidences, values, "sum", CONFIDENCE_BIN_COUNT, (0, 1)
    ).statistic
    confidence_sums, correct_counts, counts = sums[:, sums[2] > 0]
    return ConfidenceBins(confidence_sums / counts, correct_counts / counts, counts)


def _compute_top5_accuracy(table: PredictionTable) -> float:
    from sklearn.metrics import top_k_accuracy_score

    if len(table.labels) <= 5:
        return 1.0
    indices = {label: index for index, label in enumerate(table.labels)}
    targets = [indices[label] for label in table.true_labels]
    return float(
        top_k_accuracy_score(targets, table.probabilities, k=5, labels=list(indices.values()))
    )


def _compute_class_scores(table: PredictionTable) -> dict[str, ClassScores]:
    from sklearn.metrics import precision_recall_fscore_support

    labels = sorted(set(table.true_labels))
    columns = precision_recall_fscore_support(
        table.true_labels, table.predicted_labels, labels=labels, average=None, zero_division=0
    )
    rows = zip(labels, *(column.tolist() for column in columns), strict=True)
    return {
        label: {"photos": int(support), "precision": precision, "recall": recall, "f1": f1}
        for label, precision, recall, f1, support in rows
    }
