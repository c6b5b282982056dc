"""The metrics that `compute_scores` derives from a prediction table."""

from pathlib import Path

import numpy as np
import pytest

from pestzoo.data.records import Record
from pestzoo.evaluation.prediction_table import PredictionTable
from pestzoo.evaluation.scores import compute_scores


def make_table(true_labels, probabilities, unsure):
    labels = list("abcdefg")[: len(probabilities[0])]
    records = [Record(Path(), label) for label in true_labels]
    return PredictionTable(
        labels, records, np.array(probabilities), np.where(unsure, "low confidence", "")
    )


def test_compute_scores_matches_a_manually_computed_example():
    probabilities = [[0.9, 0.1, 0], [0.9, 0.1, 0], [0.45, 0.55, 0], [0, 1, 0]]
    scores = compute_scores(make_table("abbb", probabilities, [0, 0, 1, 0]))
    assert scores["calibration_error"] == pytest.approx((2 * 0.4 + 0.45 + 0) / 4)
    assert (scores["accuracy"], scores["answered"]) == (0.75, 0.75)
    assert scores["answered_accuracy"] == pytest.approx(2 / 3)
    assert scores["per_class"] == {
        "a": pytest.approx({"photos": 1, "precision": 0.5, "recall": 1, "f1": 2 / 3}),
        "b": pytest.approx({"photos": 3, "precision": 1, "recall": 2 / 3, "f1": 0.8}),
    }
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 0.8) / 2)  # Class "c" has no images.
    z = 1.959964
    center, half_width = 3 + z * z / 2, z * (3 / 4 + z * z / 4) ** 0.5
    wilson_interval = [(center + sign * half_width) / (4 + z * z) for sign in (-1, 1)]
    assert scores["accuracy_interval"] == pytest.approx(wilson_interval)


def test_compute_scores_gives_top5_accuracy_and_handles_zero_coverage():
    scores = compute_scores(make_table("aeff", [np.arange(7, 0, -1) / 28] * 4, [1] * 4))
    assert (scores["accuracy"], scores["top5_accuracy"]) == (0.25, 0.5)
    assert (scores["answered"], scores["answered_accuracy"]) == (0, None)
