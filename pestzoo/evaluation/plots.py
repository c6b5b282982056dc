"""The plots of the evaluation report, as SVG.

They contain no class names or file names, because matplotlib lacks fonts for many writing systems.
The browser renders that text instead.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pestzoo.evaluation.prediction_table import PredictionTable
from pestzoo.evaluation.scores import Scores, compute_confidence_bins
from pestzoo.metrics import compute_wilson_interval

BLUE, ORANGE, GRAY = "#1f5fa8", "#d9730d", "#999999"
MAX_COVERAGE_POINTS = 400


def plot_reliability(table: PredictionTable) -> bytes:
    """Plot the accuracy of each confidence bin of `table` against its mean confidence."""
    axes = _create_axes("Confidence", "Accuracy", percent_axes="xy")
    bins = compute_confidence_bins(table)
    intervals = [
        compute_wilson_interval(round(accuracy * count), int(count))
        for accuracy, count in zip(bins.accuracies, bins.counts, strict=True)
    ]
    axes.plot([0, 1], [0, 1], "--", color=GRAY, label="Perfect calibration")
    axes.vlines(
        bins.confidences, *np.transpose(intervals), color=BLUE, alpha=0.35, label="95% interval"
    )
    marker_sizes = 12 + 150 * bins.counts / bins.counts.max()
    axes.scatter(bins.confidences, bins.accuracies, marker_sizes, BLUE, zorder=3)
    return _render_svg(axes)


def plot_accuracy_by_coverage(table: PredictionTable, scores: Scores) -> bytes:
    """Plot the accuracy of the most confident predictions in `table` against their coverage.

    A marker shows the model's operating point, which is taken from `scores`.
    """
    axes = _create_axes("Coverage", "Accuracy", percent_axes="xy")
    correct = table.correct[np.argsort(-table.confidences, kind="stable")]
    counts = np.unique(np.linspace(1, len(correct), MAX_COVERAGE_POINTS).round().astype(int))
    accuracies = correct.cumsum()[counts - 1] / counts
    axes.plot(counts / len(correct), accuracies, color=BLUE, label="Most confident first")
    if scores["answered_accuracy"] is not None:
        point = (scores["answered"], scores["answered_accuracy"])
        axes.plot(*point, "o", color=ORANGE, label="Operating point")
    y_min = min(axes.get_ylim()[0], 0.9)
    axes.set(xlim=(0, 1.02), ylim=(y_min, 1 + (1 - y_min) / 20))
    return _render_svg(axes)


def plot_training_curves(
    history: Mapping[str, Sequence[float]], saved_epoch: int | None
) -> list[bytes]:
    """Plot the losses and the validation accuracy by epoch.

    Args:
        history: The columns `epoch`, `train_loss`, `val_loss` and `val_accuracy`.
        saved_epoch: The epoch of the saved weights, which is marked, or None if it is unknown.

    Returns:
        The loss plot and the accuracy plot.
    """
    loss_axes = _create_axes("Epoch", "Loss")
    accuracy_axes = _create_axes("Epoch", "Accuracy", percent_axes="y")
    epochs = history["epoch"]
    loss_axes.plot(epochs, history["train_loss"], ".-", color=ORANGE, label="Training")
    for axes, column in ((loss_axes, "val_loss"), (accuracy_axes, "val_accuracy")):
        axes.plot(epochs, history[column], ".-", color=BLUE, label="Validation")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        if saved_epoch is not None:
            axes.axvline(saved_epoch, linestyle="--", color=GRAY, label="Saved")
    return [_render_svg(loss_axes), _render_svg(accuracy_axes)]


def _create_axes(x_label: str, y_label: str, percent_axes: str = "") -> Any:
    # Avoid pyplot, which would change a notebook's backend and keep a reference to every figure.
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    axes = Figure((5, 3.5), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    for axis_name in percent_axes:
        getattr(axes, f"{axis_name}axis").set_major_formatter(PercentFormatter(1))
    return axes


def _render_svg(axes: Any) -> bytes:
    buffer = io.BytesIO()
    axes.legend(frameon=False)
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
