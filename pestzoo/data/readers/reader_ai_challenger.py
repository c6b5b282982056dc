"""The reader for the crop disease dataset of AI Challenger 2018."""

import re
from functools import cached_property
from pathlib import Path

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import log_warning
from pestzoo.data.files import list_directory
from pestzoo.data.readers.class_numbers import (
    apply_class_names,
    find_file,
    index_class_names,
    parse_class_number,
    read_json,
)
from pestzoo.data.readers.image_lookup import Entry, locate_images, report_unlisted_images
from pestzoo.data.readers.label_cleanup import clean_label
from pestzoo.data.readers.path_names import parse_split_name
from pestzoo.data.readers.reader import Reader
from pestzoo.data.readers.table_io import read_sheets
from pestzoo.data.records import Record, Split

_NAMES_FILE = "class_names.tsv"
_ANNOTATION_FILE = re.compile(r"agriculturaldisease_([a-z]+)_annotations\.json")
_ARCHIVE_DIRECTORY = re.compile("agricultural|challenger|train|val")
_MAX_ARCHIVE_DEPTH = 2


class AIChallengerReader(Reader):
    """Read the `AgriculturalDisease_<split>_annotations.json` files.

    The release has no class names. They are read from `class_names.tsv` if the user adds one.
    """

    @cached_property
    def annotation_files(self) -> dict[Path, Split]:
        """The annotation files in `path` or in its extracted archives, with their splits."""
        return _find_annotation_files(self.path, _MAX_ARCHIVE_DEPTH)

    def matches_layout(self) -> bool:
        """Return whether `path` has annotation files. The `columns` option selects a table."""
        return self.path.is_dir() and not self.options.columns and bool(self.annotation_files)

    def read_records(self) -> list[Record]:
        """Return the records of all annotation files."""
        records = []
        for path, split in self.annotation_files.items():
            records += locate_images(_read_annotations(path, split), path.parent, str(path))
        directories = (path.parent for path in self.annotation_files)
        if names_path := find_file(_NAMES_FILE, self.path, *directories):
            names = _read_class_names(names_path, self.options.encoding)
            records = apply_class_names(records, names, names_path)
        else:
            log_warning(
                f"{self.path} has no {_NAMES_FILE}, so the classes are named by their numbers."
            )
        report_unlisted_images(records, self.path)
        return records


def _find_annotation_files(directory: Path, max_depth: int) -> dict[Path, Split]:
    subdirectory_names, file_names = list_directory(directory)
    files = {
        directory / name: split
        for name in file_names
        if (match := _ANNOTATION_FILE.fullmatch(name.lower()))
        and (split := parse_split_name(match[1]))
    }
    if max_depth and not files:
        for name in subdirectory_names:
            if _ARCHIVE_DIRECTORY.search(name.lower()):
                files |= _find_annotation_files(directory / name, max_depth - 1)
    return files


def _read_annotations(path: Path, split: Split) -> list[Entry]:
    annotations = read_json(path)
    try:
        entries = [
            Entry(annotation["image_id"].strip(), str(annotation["disease_class"]), split)
            for annotation in annotations
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise PestzooError(
            f"{path} must list objects with an image_id and a disease_class: "
            f"{summarize_error(error)}"
        ) from error
    if not entries or any(
        not entry.file or parse_class_number(entry.label) < 0 for entry in entries
    ):
        raise PestzooError(
            f"{path} must list images, each with a file name as image_id and a class number as "
            "disease_class."
        )
    return entries


def _read_class_names(path: Path, encoding: str | None) -> dict[int, str]:
    """Read a table of class number and name. A header or other unnumbered row is skipped."""
    pairs = (
        (number, clean_label(row.get_cell(1)))
        for row in read_sheets(path, encoding)[0].rows
        if (number := parse_class_number(row.get_cell(0))) >= 0
    )
    return index_class_names(pairs, path)
