"""The evaluation report, a self-contained HTML file."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.html import render_template, to_data_url, to_image_data_url
from pestzoo._utils.logging import log_warning
from pestzoo.checkpoint.history import read_curves
from pestzoo.data.decoding.images import load_image
from pestzoo.data.readers import Layout
from pestzoo.evaluation.plots import (
    plot_accuracy_by_coverage,
    plot_reliability,
    plot_training_curves,
)
from pestzoo.evaluation.prediction_table import PredictionTable
from pestzoo.evaluation.scores import Evaluation
from pestzoo.inference.classifier import Classifier

MAX_TABLE_ROWS = 10
MAX_MISCLASSIFICATIONS = 12

# Sizes in pixels. The confusion matrix has the target size unless a cell size limit applies.
THUMBNAIL_SIZE = 320
TARGET_MATRIX_SIZE = 1150
MIN_CELL_SIZE, MAX_CELL_SIZE = 12, 64
MAX_FONT_SIZE = 15
DIGIT_WIDTH = 6


def render_report(
    result: Evaluation,
    table: PredictionTable,
    layout: Layout,
    run_directory: Path,
    classifier: Classifier,
    saved_epoch: int | None,
    is_calibrated: bool,
) -> bytes:
    """Render the report as UTF-8 HTML.

    Args:
        result: The metrics and the summary.
        table: The predictions for the images of the model's classes. It must not be empty.
        layout: The dataset, which gives each image's relative path.
        run_directory: The model's directory, which may contain its training history.
        classifier: The classifier that computes the heatmaps.
        saved_epoch: The epoch of the training history that the model is from, if it is known.
        is_calibrated: Whether pestzoo has calibrated the model.
    """
    pair_counts = Counter(zip(table.true_labels, table.predicted_labels, strict=True))
    confused_pairs = [
        (true_label, predicted_label, count)
        for (true_label, predicted_label), count in pair_counts.most_common()
        if true_label != predicted_label
    ]
    classes_by_f1 = sorted(
        result["per_class"].items(), key=lambda item: (item[1]["f1"], -item[1]["photos"])
    )
    history = read_curves(run_directory)
    training_plots = []
    if len(history.get("epoch", ())) > 1:
        training_plots = plot_training_curves(history, saved_epoch)
    return render_template(
        "evaluation/report.html",
        result=result,
        is_calibrated=is_calibrated,
        has_top5=len(table.labels) > 5,
        matrix=_build_confusion_matrix(pair_counts, table),
        confused_pairs=confused_pairs[:MAX_TABLE_ROWS],
        worst_classes=classes_by_f1[:MAX_TABLE_ROWS],
        all_classes=classes_by_f1,
        misclassifications=_collect_misclassifications(table, layout, classifier),
        training_plots=[to_data_url(plot, "svg+xml") for plot in training_plots],
        reliability_plot=to_data_url(plot_reliability(table), "svg+xml"),
        coverage_plot=to_data_url(plot_accuracy_by_coverage(table, result), "svg+xml"),
    )


def _build_confusion_matrix(
    pair_counts: Counter[tuple[str, str]], table: PredictionTable
) -> dict[str, Any]:
    """Return a sparse confusion matrix, so that the file size is not quadratic in the classes.

    Each cell is `(row, column, count, fraction of the row)`.
    """
    used_labels = {label for pair in pair_counts for label in pair}
    labels = [label for label in table.labels if label in used_labels]
    indices = {label: index for index, label in enumerate(labels)}
    row_totals = Counter(table.true_labels)
    cells = [
        (indices[true_label], indices[predicted_label], count, count / row_totals[true_label])
        for (true_label, predicted_label), count in pair_counts.items()
    ]
    cell_size = int(np.clip(TARGET_MATRIX_SIZE // len(labels), MIN_CELL_SIZE, MAX_CELL_SIZE))
    max_digit_count = len(str(max(pair_counts.values())))
    return {
        "labels": labels,
        "cells": cells,
        "cell_size": max(cell_size, DIGIT_WIDTH * max_digit_count),
        "font_size": min(MAX_FONT_SIZE, cell_size - 2),
    }


def _collect_misclassifications(
    table: PredictionTable, layout: Layout, classifier: Classifier
) -> list[dict[str, Any]]:
    """Return the most confident misclassifications, with thumbnails of the image and heatmap."""
    indices = np.argsort(-table.confidences, kind="stable")
    misclassifications = []
    for index in indices[~table.correct[indices]][:MAX_MISCLASSIFICATIONS]:
        record, predicted_label = table.records[index], table.predicted_labels[index]
        images = []
        try:
            images.append(load_image(record.path, min_decode_size=4 * THUMBNAIL_SIZE))
            if classifier.has_heatmaps:
                images.append(classifier.heatmap(images[0], predicted_label).image)
        except PestzooError as error:
            log_warning(f"The report omits a thumbnail for {record.path}: {error}")
        thumbnails = (ImageOps.contain(image, (THUMBNAIL_SIZE,) * 2) for image in images)
        misclassifications.append(
            {
                "path": layout.format_relative_path(record.path),
                "true_label": record.label,
                "predicted_label": predicted_label,
                "confidence": table.confidences[index],
                "unsure": table.unsure[index],
                "thumbnails": list(map(to_image_data_url, thumbnails)),
            }
        )
    return misclassifications
