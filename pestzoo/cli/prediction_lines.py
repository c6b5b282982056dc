"""Formatting of one image's prediction as a line of text, JSON or CSV."""

import json
from collections.abc import Mapping
from pathlib import Path

from pestzoo._utils.errors import PhotoError
from pestzoo._utils.text import escape_control_characters, format_csv_row
from pestzoo.inference.classifier import Prediction

Outcome = Prediction | PhotoError

# An unsure pest group prediction lists a third candidate only above this probability.
MIN_THIRD_CANDIDATE_PROBABILITY = 0.1


def format_text_line(
    path: Path, outcome: Outcome, heatmap_path: str | None, taxa: Mapping[str, str]
) -> str:
    """Format a prediction for a terminal.

    Args:
        path: The image's path.
        outcome: Its prediction, or the error from reading it.
        heatmap_path: The path of its heatmap. It is "" if none was written, and None if heatmaps
            were not requested.
        taxa: The scientific name for each label, or an empty mapping if the model has none.

    Returns:
        The line, or "" for an error, which the command logs instead.
    """
    if isinstance(outcome, PhotoError):
        return ""
    result = _format_group_prediction(outcome, taxa) if taxa else _format_class_prediction(outcome)
    suffix = f"  -> {heatmap_path}" if heatmap_path else ""
    return escape_control_characters(f"{path}  {result}{suffix}")


def _format_class_prediction(prediction: Prediction) -> str:
    if prediction.unfamiliar:  # The label and confidence of an OOD image are meaningless.
        return "UNSURE: unlike the training photos"
    if prediction.unsure:
        return f"UNSURE: low confidence (perhaps {prediction.label})"
    return f"{prediction.label}  {prediction.confidence:.1%}"


def _format_group_prediction(prediction: Prediction, taxa: Mapping[str, str]) -> str:
    if prediction.unfamiliar:
        return "UNSURE: unfamiliar (no insect or other small animal recognised)"
    if prediction.unsure:
        # Omit the probabilities: --classes renormalizes them, which can make them look confident.
        candidates = [
            label
            for rank, (label, probability) in enumerate(prediction.top_k[:3])
            if rank < 2 or probability > MIN_THIRD_CANDIDATE_PROBABILITY
        ]
        return f"UNSURE: low confidence (perhaps {', '.join(candidates)})"
    return f"{prediction.label} ({taxa[prediction.label]})  {prediction.confidence:.1%}"


def format_json_line(
    path: Path, outcome: Outcome, heatmap_path: str | None, taxa: Mapping[str, str]
) -> str:
    """Format a prediction or an error as a JSON object. The arguments match `format_text_line`."""
    if isinstance(outcome, PhotoError):
        return json.dumps({"path": str(path), "error": str(outcome)})
    attribute_names = ("label", "confidence", "unsure", "reason", "top_k")
    optional_fields = {"taxon": taxa.get(outcome.label), "heatmap": heatmap_path}
    return json.dumps(
        {"path": str(path)}
        | {name: getattr(outcome, name) for name in attribute_names}
        | {name: value for name, value in optional_fields.items() if value}
    )


def format_csv_header(*, with_heatmaps: bool) -> str:
    """Return the header for `format_csv_line`, with a heatmap column if `with_heatmaps` is set."""
    return f"path,label,confidence,unsure,error{',heatmap' if with_heatmaps else ''},reason"


def format_csv_line(
    path: Path, outcome: Outcome, heatmap_path: str | None, taxa: Mapping[str, str]
) -> str:
    """Format a prediction or an error as a CSV row. The arguments match `format_text_line`."""
    cells: tuple[object, ...]
    if isinstance(outcome, PhotoError):
        cells, reason = ("", "", "", str(outcome)), ""
    else:
        cells = (outcome.label, round(outcome.confidence, 6), outcome.unsure, "")
        reason = outcome.reason
    heatmap_cells = () if heatmap_path is None else (heatmap_path,)
    return format_csv_row((str(path), *cells, *heatmap_cells, reason)).removesuffix("\r\n")
