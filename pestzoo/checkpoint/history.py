"""A run's training history, which has one row for each linear probe and each epoch.

A row is a dict with at least these keys, which are also the columns of `history.csv`:

- `epoch`: 0 for the stages on frozen features, and counted from 1 in fine-tuning.
- `step`: "probe", "partner" (an ensemble's second probe), "branch", "adaptation", "fine-tune" or
  "distillation".
- `train_loss`, `val_loss` and `val_accuracy`, and `val_photos`, the validation image count.
"""

import csv
import math
from pathlib import Path
from typing import Any

HISTORY_FILE = "history.csv"


def select_best_row(history: list[dict[str, Any]]) -> dict[str, Any]:
    """Select the row whose weights a run keeps.

    Validation accuracy decides. Among rows within one correct image of the maximum, the lower
    validation loss decides. Rows are compared in order and a discarded row is never selected
    again, because its weights are no longer available.

    Args:
        history: The rows so far, oldest first. It must not be empty.
    """
    best_row, max_correct = history[0], _count_correct(history[0])
    for row in history[1:]:
        max_correct = max(max_correct, _count_correct(row))
        is_best_outdated = _count_correct(best_row) < max_correct - 1
        is_candidate = _count_correct(row) >= max_correct - 1
        if is_best_outdated or (is_candidate and row["val_loss"] < best_row["val_loss"]):
            best_row = row
    return best_row


def should_stop_early(history: list[dict[str, Any]], patience: int) -> bool:
    """Return whether an interval of `patience` epochs has just ended without a significant gain.

    A gain is significant if the number of validation errors falls by more than its square root,
    which estimates its standard deviation. With at most one error left, no later interval could
    show such a gain, so the run stops then too.

    Args:
        history: The rows so far, oldest first.
        patience: The early-stopping interval in epochs. 0 disables early stopping.
    """
    epoch = history[-1]["epoch"]
    earlier_rows = [row for row in history if row["epoch"] <= epoch - patience]
    if not patience or epoch % patience or not earlier_rows:
        return False
    sample_count = history[-1]["val_photos"]
    errors_before = sample_count - max(map(_count_correct, earlier_rows))
    errors_after = sample_count - max(map(_count_correct, history))
    return errors_before - errors_after <= math.sqrt(errors_before) or errors_after <= 1


def has_training_ended(history: list[dict[str, Any]], epochs: int, patience: int) -> bool:
    """Return whether `history` has reached the epoch `epochs`, or `should_stop_early`."""
    if not history:
        return False
    return history[-1]["epoch"] >= epochs or should_stop_early(history, patience)


def _count_correct(row: dict[str, Any]) -> int:
    return round(row["val_accuracy"] * row["val_photos"])


def get_validation_scores(row: dict[str, Any]) -> dict[str, float]:
    """Return the validation metrics of a history `row`, without their "val_" prefix."""
    return {
        key.removeprefix("val_"): value
        for key, value in row.items()
        if key.startswith("val_") and key != "val_photos"
    }


def format_epoch_name(epoch: int) -> str:
    """Return the name of `epoch` for use in a message. Epoch 0 is the linear probe."""
    return f"epoch {epoch}" if epoch else "the classifier on frozen features"


def read_curves(directory: Path) -> dict[str, list[float]]:
    """Read the learning curves from the history file in a run's `directory`.

    Returns:
        The columns epoch, train_loss, val_loss and val_accuracy. The result is empty if the file
        is missing, as in a published checkpoint, or was saved again in another format.
    """
    columns = ("epoch", "train_loss", "val_loss", "val_accuracy")
    try:
        rows = list(csv.DictReader((directory / HISTORY_FILE).read_text("utf-8-sig").splitlines()))
        return {column: [float(row[column]) for row in rows] for column in columns}
    except OSError, KeyError, TypeError, ValueError:
        return {}
