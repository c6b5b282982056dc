"""Selecting and loading the images that calibrate quantization and that measure its cost."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pestzoo._utils.errors import PestzooError, PhotoError, require_extra
from pestzoo.data.decoding.images import load_image
from pestzoo.data.files import NON_IMAGE_SUFFIXES, find_images, list_directory
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.readers import Data, read_layout
from pestzoo.data.readers.path_names import require_known_labels
from pestzoo.data.records import Record, report_unreadable_images
from pestzoo.data.threads import map_with_prefetch
from pestzoo.evaluation.selection import select_records

MAX_CALIBRATION_IMAGES = 128
MAX_EVALUATION_IMAGES = 1000


@dataclass(frozen=True)
class QuantizationImages:
    """Readable images for quantization. Their labels are empty if the data has none.

    Attributes:
        calibration_records: The images that set the activation ranges.
        evaluation_records: The images on which the float32 and 8-bit graphs are compared.
        description: A noun phrase for the compared images, such as "images of the test split".
    """

    calibration_records: list[Record]
    evaluation_records: list[Record]
    description: str


def select_quantization_images(
    data: Data,
    columns: Mapping[str, str] | None,
    class_depth: int | None,
    run_directory: Path,
    labels: Sequence[str],
    encoding: str | None = None,
) -> QuantizationImages:
    """Select the images that `evaluate` would score, and the images to calibrate on.

    If the test split is scored, calibration uses the validation split, and otherwise the scored
    images. It avoids training images: the model is more confident on those, which would hide the
    quantization error.

    Args:
        data: A dataset in any supported layout, or a flat directory of unlabeled images.
        columns: A table's column names, as for `export`.
        class_depth: The number of directory levels that name a class.
        run_directory: The model's directory, which may hold the splits of its training run.
        labels: The model's classes.
        encoding: The encoding of a label file.

    Raises:
        PestzooError: `data` has a class that is not in `labels`, or no readable image.
    """
    split, validation_records = "all", []
    if paths := _find_unlabeled_images(data):
        evaluation_records = [Record(path, "") for path in paths]
    else:
        require_extra("train", "Reading labeled images")
        records = read_layout(data, columns, class_depth, encoding, labels).records
        split, evaluation_records, *_ = select_records(records, run_directory, None)
        require_known_labels(evaluation_records, labels, "The model has")
        if split == "test":
            all_records = select_records(records, run_directory, "all").records
            validation_records = [record for record in all_records if record.split == "val"]
    evaluation_records = _subsample_readable(evaluation_records, MAX_EVALUATION_IMAGES)
    description = "images" if split == "all" else f"images of the {split} split"
    if validation_records:
        calibration_records = _subsample_readable(validation_records, MAX_CALIBRATION_IMAGES)
    else:
        calibration_records = _subsample(evaluation_records, MAX_CALIBRATION_IMAGES)
        description += ", which also calibrated it"
    return QuantizationImages(calibration_records, evaluation_records, description)


def load_pixels(records: Sequence[Record], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Load `records` lazily as the uint8 pixels (H, W, 3) that an exported graph takes."""

    def load_record(record: Record) -> np.ndarray:
        image = load_image(record.path, min_decode_size=preprocessing.min_decode_size)
        return preprocessing.resize(image).permute(1, 2, 0).numpy()

    return map_with_prefetch(load_record, records, None)


def _find_unlabeled_images(data: Data) -> list[Path]:
    """Return the images in `data` if it is a directory with no subdirectory and no label file."""
    if not isinstance(data, str | os.PathLike):
        return []
    if not (directory := Path(data).expanduser()).is_dir():
        return []
    subdirectories, file_names = list_directory(directory)
    if subdirectories or any(Path(x).suffix.lower() in NON_IMAGE_SUFFIXES for x in file_names):
        return []
    return list(find_images(directory, log_skipped=True))


def _subsample(records: list[Record], max_count: int) -> list[Record]:
    return records[:: math.ceil(len(records) / max_count)]


def _subsample_readable(records: list[Record], max_count: int) -> list[Record]:
    """Subsample `records` to at most `max_count`, then report and drop the unreadable ones."""

    def find_read_error(record: Record) -> PhotoError | None:
        try:
            load_image(record.path, min_decode_size=64)
        except PhotoError as error:
            return error.detached()
        return None

    records = _subsample(records, max_count)
    errors = list(map_with_prefetch(find_read_error, records, None))
    report_unreadable_images(filter(None, errors))
    if all(errors):
        raise PestzooError(f"None of the {len(records)} images selected from the data can be read.")
    return [record for record, error in zip(records, errors, strict=True) if not error]
