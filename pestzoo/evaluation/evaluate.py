"""The `pestzoo.evaluate` function."""

import os
from collections.abc import Mapping

from pestzoo._utils.errors import PestzooError, require_extra
from pestzoo._utils.files import validate_output_paths, write_new_files
from pestzoo._utils.logging import format_option
from pestzoo.checkpoint.model_card import format_validation_score
from pestzoo.data.readers import Data, Layout, read_layout
from pestzoo.data.readers.path_names import require_known_labels
from pestzoo.data.splits import format_leaked_count
from pestzoo.evaluation.prediction_table import PredictionTable, predict_records
from pestzoo.evaluation.report import render_report
from pestzoo.evaluation.scores import Evaluation, compute_abstention_rates, compute_scores
from pestzoo.evaluation.selection import (
    Selection,
    drop_label_conflicts,
    find_unselected_ood_records,
    select_records,
)
from pestzoo.evaluation.training_overlap import count_training_overlap
from pestzoo.inference.classifier import Classifier
from pestzoo.inference.exported_model import ExportedModel, open_model_or_export


def evaluate(
    model: str | os.PathLike[str],
    data: Data,
    *,
    split: str | None = None,
    strangers: bool = False,
    predictions: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    answer_share: float | None = None,
    target_accuracy: float | None = None,
    columns: Mapping[str, str] | None = None,
    class_depth: int | None = None,
    encoding: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """Evaluate a trained model on labeled images.

    Args:
        model: A run directory, a zoo model such as "pests", "hf-hub:org/name", or an ONNX file
            that `export` wrote.
        data: A directory with one subdirectory per class, or a table of files and labels. With
            several sources, labels in a later one override those in an earlier one. Python also
            accepts (path, label) pairs.
        split: "train", "val", "test" or "all". The default is the test split if there is one,
            then the images that training held out, then all images.
        strangers: Accept images of classes that the model lacks (out-of-distribution images), and
            report how often it abstains on them. They are excluded from all other metrics.
        predictions: The path of a new CSV file with one prediction per image.
        report: The path of a new HTML report with plots, a confusion matrix and the most
            confident misclassifications.
        answer_share: The target coverage, as the fraction of in-distribution images that are not
            marked unsure. By default 0.97, and 0.8 for "pests". The ready crop models default to
            stricter thresholds.
        target_accuracy: Instead of a coverage, the minimum accuracy of the predictions that are not
            unsure, such as 0.95. It selects the widest coverage that reached this on the
            validation images, allowing for their number.
        columns: The table column for each ambiguous role, such as `{"label": "Species"}`.
        class_depth: The number of directory levels that form a class name: 2 for `crop/disease/`,
            and 1 for `disease/date/`.
        encoding: The encoding of a label file that is not UTF-8, such as cp1252 or gbk.
        device: A torch device, such as "cpu" or "cuda:1". By default a GPU if one is available.

    Returns:
        The metrics, with counts of the scored images and of their overlap with the training run.

    Raises:
        PestzooError: The model or the data cannot be read, the data lacks `split`, the data has a
            class that the model lacks and `strangers` is not set, or an output file exists.
    """
    require_extra("train", "Evaluation")
    predictions_path, report_path = validate_output_paths(predictions, report)
    run_directory, checkpoint = open_model_or_export(model)
    classifier = Classifier(
        checkpoint,
        device,
        answer_share,
        target_accuracy=target_accuracy,
        directory=run_directory,
    )
    if isinstance(checkpoint, ExportedModel):
        training, is_calibrated = {}, checkpoint.is_calibrated
    else:
        training, is_calibrated = checkpoint.training, bool(checkpoint.calibration.thresholds)
    class_names = set(classifier.labels)
    layout = read_layout(data, columns, class_depth, encoding, classifier.labels, strangers)
    selection = select_records(layout.records, run_directory, split)
    records = selection.records
    if strangers:
        records = records + find_unselected_ood_records(layout.records, records, class_names)
    else:
        hint = f" To see whether it abstains on them, pass {format_option('strangers', True)}."
        require_known_labels(records, classifier.labels, "The model has", hint)
    records = drop_label_conflicts(records, class_names)

    full_table = predict_records(records, classifier)
    if not full_table.records:
        raise PestzooError(
            f"None of the {len(records)} images to score in {layout.name} can be read."
        )
    unreadable_count = len(records) - len(full_table.records)
    table, ood_table = full_table.partition_by_known_class()
    if report_path and not table.records:
        raise PestzooError(
            f"A report needs images of the model's classes, but {layout.name} has none to score. "
            f"Omit {format_option('report')}."
        )

    overlap = count_training_overlap(table.records, run_directory, selection.run_splits, checkpoint)
    summary = _describe_counts(
        layout, selection, table, ood_table if strangers else None, unreadable_count
    )
    if table.records:
        summary.append(overlap.description)
        if overlap.train_count != 0 and "cross_validated" in training:
            summary.append(format_validation_score(training))
    result: Evaluation = {
        **compute_scores(table),
        "strangers": compute_abstention_rates(ood_table),
        "split": selection.split,
        "photos": len(table.records),
        "unreadable": unreadable_count + selection.missing_count,
        "trained_on": overlap.train_count,
        "selected_on": overlap.validation_count,
        "summary": " ".join(summary),
    }
    files = {predictions_path: full_table.to_csv()} if predictions_path else {}
    if report_path:
        files[report_path] = render_report(
            result, table, layout, run_directory, classifier, training.get("epoch"), is_calibrated
        )
    write_new_files(files)
    return result


def _describe_counts(
    layout: Layout,
    selection: Selection,
    table: PredictionTable,
    ood_table: PredictionTable | None,
    unreadable_count: int,
) -> list[str]:
    """Return the summary's sentences on the scored, OOD, unreadable and missing images.

    `ood_table` is None if OOD images were not requested.
    """
    split, sentences = selection.split, []
    if table.records:
        scope = "" if split == "all" else f": the {split} split"
        if scope and (unsplit_count := sum(record.split != split for record in table.records)):
            scope += f", and {unsplit_count} of a source without splits"
        sentences.append(
            f"Scored {len(table.records)} of the {len(layout.records)} images in {layout.name}"
            f"{scope}.{format_leaked_count(selection.leaked_count)}"
        )
    if ood_table is not None:
        sentences.append(
            f"The model is unsure of {ood_table.unsure.mean():.1%} of {len(ood_table.records)} "
            "images of classes that it lacks."
            if ood_table.records
            else "No image is of a class that the model lacks."
        )
    if unreadable_count:
        sentences.append(f"{unreadable_count} more could not be read.")
    if missing_count := selection.missing_count:
        sentences.append(
            f"{missing_count} more of the run's {split} images are missing or have changed."
        )
    return sentences
