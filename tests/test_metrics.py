"""The classification metrics."""

import pytest

from pestzoo.metrics import compute_metrics


def test_metrics_match_worked_example():
    # Precisions 3/5, 1/2 and 0; recalls 3/4, 1/2 and 0. "d" is predicted, but has no samples.
    precision, recall = 1.1 / 3, 1.25 / 3
    assert compute_metrics(list("aaaabbcc"), list("aaabbaad")) == pytest.approx(
        {
            "accuracy": 0.5,
            "macro_precision": precision,
            "macro_recall": recall,
            "macro_f1": (2 / 3 + 1 / 2) / 3,
            "f1_of_macros": 2 * precision * recall / (precision + recall),
            "geometric_mean": (0.75 * 0.5 * 0.001) ** (1 / 3),
        }
    )


def test_f1_of_macros_is_zero_if_no_prediction_is_correct():
    assert compute_metrics(["a", "b"], ["b", "a"])["f1_of_macros"] == 0
