"""The `predict` command."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import pestzoo
from pestzoo._utils.errors import PestzooError, PhotoError, summarize_error
from pestzoo._utils.logging import log_info, log_warning
from pestzoo._utils.text import escape_control_characters
from pestzoo.cli.options import JsonFlag, StringList
from pestzoo.cli.output_directories import HeatmapDirectory, SortDirectory
from pestzoo.cli.prediction_lines import (
    format_csv_header,
    format_csv_line,
    format_json_line,
    format_text_line,
)
from pestzoo.data.files import find_images


def predict(
    model: str,
    /,
    *paths: Path,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, Parameter(name="--csv")] = False,
    classes: StringList = None,
    heatmaps: Path | None = None,
    sort: Path | None = None,
    answer_share: float | None = None,
    target_accuracy: float | None = None,
    device: str | None = None,
) -> None:
    """Classify images with a trained model.

    Args:
        model: A ready model, such as crops for a leaf or pests for an insect; a run directory that
            train wrote; hf-hub:ORG/NAME; or an ONNX file that export wrote.
        paths: Image files, and directories to search recursively.
        as_json: Print one JSON object per line.
        as_csv: Print a CSV table.
        classes: Restrict the predictions to these classes.
        heatmaps: Write a Grad-CAM heatmap of each prediction to this directory.
        sort: Copy each image into this directory, under its predicted class or under unsure.
        answer_share: The target coverage, as the fraction of in-distribution images that are not
            marked unsure. By default 0.97, and 0.8 for pests. The ready crop models default to
            stricter thresholds.
        target_accuracy: Instead of a coverage, the minimum accuracy of the predictions that are not
            unsure, such as 0.95. It selects the widest coverage that reached this on the
            validation images, allowing for their number.
        device: A torch device, such as cpu or cuda:1. By default a GPU if one is available.
    """
    if as_json and as_csv:
        raise PestzooError("Pass --json or --csv, not both.")
    classifier = pestzoo.load(
        model, device=device, answer_share=answer_share, target_accuracy=target_accuracy
    )
    sort_directory = SortDirectory(sort, paths, heatmaps, classifier.labels) if sort else None
    heatmap_directory = HeatmapDirectory(heatmaps, classifier) if heatmaps else None
    outputs = [directory for directory in (heatmap_directory, sort_directory) if directory]
    image_paths, classifier_inputs = itertools.tee(
        path
        for path in _find_input_images(paths)
        if not any(directory.should_skip(path) for directory in outputs)
    )
    outcomes = classifier.predict_each(classifier_inputs, classes=classes)
    format_line = format_json_line if as_json else format_csv_line if as_csv else format_text_line
    if as_csv:
        print(format_csv_header(with_heatmaps=bool(heatmap_directory)))

    image_count = unreadable_count = 0
    failure_counts: Counter[str] = Counter()
    for path, outcome in zip(image_paths, outcomes, strict=True):
        image_count += 1
        heatmap_path = "" if heatmap_directory else None
        if isinstance(outcome, PhotoError):
            unreadable_count += 1
            log_warning(str(outcome))
        else:
            if heatmap_directory:
                with _report_failure("heatmap", path, failure_counts):
                    heatmap_path = str(heatmap_directory.save_heatmap(path, outcome.label))
            if sort_directory:
                with _report_failure("sorted copy", path, failure_counts):
                    sort_directory.copy_image(path, outcome)
        if line := format_line(path, outcome, heatmap_path, classifier.taxa):
            print(escape_control_characters(line) if sys.stdout.isatty() else line, flush=True)

    if sort_directory:
        log_info(sort_directory.format_summary())
    messages = [
        f"{count} of the {image_count} images got no {output_name}."
        for output_name, count in failure_counts.items()
    ]
    if unreadable_count:
        messages.insert(0, f"{unreadable_count} of the {image_count} images could not be read.")
    if messages:
        raise PestzooError(" ".join(messages))


@contextmanager
def _report_failure(output_name: str, path: Path, failure_counts: Counter[str]) -> Iterator[None]:
    """Log and count a failure to write one image's output, so that the command continues."""
    try:
        yield
    except (ValueError, OSError, MemoryError) as error:  # PestzooError is a ValueError.
        failure_counts[output_name] += 1
        log_warning(f"Cannot write the {output_name} of {path}: {summarize_error(error)}")


def _find_input_images(paths: Sequence[Path]) -> Iterator[Path]:
    """Validate `paths`, then search them lazily so that prediction starts during the search."""
    if not paths:
        raise PestzooError("Pass at least one image or directory after the model.")
    if len(paths) == 1 and not paths[0].exists():
        raise PestzooError(f"{paths[0]} does not exist. Pass an image or a directory of images.")
    for path in paths:
        if path.is_dir() and not any(find_images(path)):
            raise PestzooError(f"There are no images in {path}.")
    return itertools.chain.from_iterable(
        find_images(path, log_skipped=True) if path.is_dir() else [path] for path in paths
    )
