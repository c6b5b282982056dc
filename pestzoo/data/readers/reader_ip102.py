"""The readers for IP102, and for users' own split lists in its format."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import dropwhile
from pathlib import Path, PureWindowsPath

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import log_warning
from pestzoo.data.decoding.images import IMAGE_SUFFIXES
from pestzoo.data.files import list_directory
from pestzoo.data.readers.class_numbers import (
    apply_class_names,
    find_file,
    index_class_names,
    parse_class_number,
)
from pestzoo.data.readers.image_lookup import Entry, locate_images, report_unlisted_images
from pestzoo.data.readers.label_cleanup import clean_label
from pestzoo.data.readers.path_names import parse_split_name
from pestzoo.data.readers.reader import Reader
from pestzoo.data.readers.table_io import read_text
from pestzoo.data.records import Record, Split, get_labels

_NAMES_FILE = "classes.txt"
_IP102_FIRST_CLASS = "rice leaf roller"
_IMAGE_PATH = f".*(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_LIST_LINE = re.compile(f'"?({_IMAGE_PATH})"?(?:[\\s,;]+(.*?))?[\\s,;]*', re.IGNORECASE)
_NAMES_HEADING = re.compile(r"(class|label|name|classe|class.?name)s?:?", re.IGNORECASE)
_NUMBER_THEN_NAME = re.compile(r"(\d{1,9})[.:)]?[\s,;]+(\S[^\t]*).*")
_NAME_THEN_NUMBER = re.compile(r"(.*[^\s,;])[\s,;]+(\d{1,9})")


class IP102Reader(Reader):
    """Read split lists such as `train.txt`, with one image and its class per line.

    `path` is the directory of the lists, or one list. Class numbers are named in `classes.txt`.
    """

    @property
    def dataset_directory(self) -> Path:
        """The directory that contains the split lists, such as `train.txt`."""
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def entries(self) -> list[Entry]:
        """The entries of all split lists, which together determine the class numbering."""
        entries = []
        for name in list_directory(self.dataset_directory)[1]:
            path = self.dataset_directory / name
            if split := _parse_list_split(path):
                entries += _read_list(path, split, self.options.encoding)
        return entries

    def matches_layout(self) -> bool:
        """Return whether `path` is or contains a list. The `columns` option selects a table."""
        if self.options.columns:
            return False
        if self.path.is_dir():
            return bool(self.entries)
        split = _parse_list_split(self.path)
        return split is not None and any(entry.split == split for entry in self.entries)

    def read_records(self) -> list[Record]:
        """Return the records of all split lists, or of one split if `path` is a list."""
        records = self._read_all_splits()
        if not self.path.is_dir():
            split = _parse_list_split(self.path)
            return [record for record in records if record.split == split]
        report_unlisted_images(records, self.path)
        return records

    def _read_all_splits(self) -> list[Record]:
        directory, encoding = self.dataset_directory, self.options.encoding
        records = locate_images(self.entries, directory, "the split lists")
        labels = get_labels(records)
        if not any(map(str.isdecimal, labels)):
            return records
        if not (names_path := _find_names_file(directory, encoding)):
            log_warning(
                f"{directory} has no {_NAMES_FILE}, so the classes are named by their numbers."
            )
            return records
        used_numbers = set(map(parse_class_number, labels))
        names, has_numbers = _read_class_names(names_path, encoding)
        offset = _infer_number_offset(names, used_numbers, names_path)
        names = {number - offset: name for number, name in names.items()}
        if not (has_numbers or names.get(0, "").lower() == _IP102_FIRST_CLASS):
            _require_last_class_used(names, used_numbers, names_path)
        if unused_names := [name for number, name in names.items() if number not in used_numbers]:
            log_warning(
                f"The split lists have no image of these classes of {names_path}: "
                f"{format_truncated_list(map(repr, unused_names))}"
            )
        return apply_class_names(records, names, names_path)


class KaggleIP102Reader(IP102Reader):
    """Read the `classification/` directory of Kaggle's copy of IP102.

    Its class directories are numbers. The lists and the class names are in its parent directory.
    """

    @property
    def dataset_directory(self) -> Path:
        """The directory that contains the split lists, such as `train.txt`."""
        return self.source.parent

    def matches_layout(self) -> bool:
        """Return whether `source` is named "classification", and has lists next to it."""
        return (
            self.source.name == "classification"
            and self.is_innermost_directory
            and bool(self.entries)
        )

    def read_records(self) -> list[Record]:
        """Return the records of all split lists."""
        return self._read_all_splits()


def _parse_list_split(path: Path) -> Split | None:
    """Return the split of a file named like `train.txt`, or None."""
    return parse_split_name(path.stem) if path.suffix.lower() == ".txt" else None


def _read_lines(path: Path, encoding: str | None) -> dict[int, str]:
    """Return the stripped lines by line number, without those that have only delimiters."""
    lines = (line.strip() for line in read_text(path, encoding).splitlines())
    return {number: line for number, line in enumerate(lines, 1) if line.strip(",; \t")}


def _read_list(path: Path, split: Split, encoding: str | None) -> list[Entry]:
    """Return the entries of one list. Lines above the first entry are a title, and are skipped."""
    lines = _read_lines(path, encoding)
    if not lines and split == "train":
        raise PestzooError(f"{path} is empty. Restore it, or move it out of the dataset.")
    entries = []
    for line_number, line in lines.items():
        if entry := _parse_list_line(line, split):
            entries.append(entry)
        elif entries:
            raise PestzooError(
                f"Line {line_number} of {path} must be an image file and its class, got {line!r}."
            )
    if lines and not entries:
        log_warning(f"{path} is not read, since no line is an image file and its class.")
    return entries


def _parse_list_line(line: str, split: Split) -> Entry | None:
    """Parse an image path and a class number or name, which defaults to the directory name."""
    if not (match := _LIST_LINE.fullmatch(line)):
        return None
    if not (label := clean_label(match[2] or PureWindowsPath(match[1]).parent.name)):
        return None
    return Entry(match[1], str(int(label)) if label.isdecimal() else label, split)


def _find_names_file(directory: Path, encoding: str | None) -> Path | None:
    """Find `classes.txt` in `directory`, or IP102's own in the parent directory."""
    if path := find_file(_NAMES_FILE, directory):
        return path
    # IP102 publishes it next to the archive. Any other file there may be of an unrelated dataset.
    path = find_file(_NAMES_FILE, directory.resolve().parent)
    if path and _read_class_names(path, encoding)[0].get(1) == _IP102_FIRST_CLASS:
        return path
    return None


def _read_class_names(path: Path, encoding: str | None) -> tuple[dict[int, str], bool]:
    """Read a file with one class name per line, and optionally a number before or after each.

    Returns:
        The name of each number, and whether the file states the numbers. If it does not, the names
        are numbered from 1.
    """
    lines = list(_read_lines(path, encoding).values())
    matches = list(filter(None, map(_NUMBER_THEN_NAME.fullmatch, lines)))
    if 2 * len(matches) > len(lines):
        pairs = ((int(match[1]), clean_label(match[2])) for match in matches)
        return index_class_names(pairs, path), True
    lines = list(dropwhile(_NAMES_HEADING.fullmatch, lines))
    matches = list(filter(None, map(_NAME_THEN_NUMBER.fullmatch, lines)))
    if len({match[2] for match in matches}) == len(lines):
        return {int(match[2]): clean_label(match[1]) for match in matches}, True
    return dict(enumerate(map(clean_label, lines), 1)), False


def _infer_number_offset(
    names: Mapping[int, str], used_numbers: Collection[int], names_path: Path
) -> int:
    """Return 1 if `names` count from 1 and the lists from 0, as in IP102, or 0 if they agree.

    Raises:
        PestzooError: The lists use neither 0 nor the last number, so both offsets are possible.
    """
    if 0 in names:
        return 0
    if 0 in used_numbers:
        return 1
    if max(names, default=0) in used_numbers:
        return 0
    if names.get(1, "").lower() == _IP102_FIRST_CLASS:
        return 1
    raise PestzooError(
        f"It is ambiguous whether the split lists number the classes of {names_path} from 0 or "
        "from 1. Write the lists' number before each name in that file, starting with a class 0."
    )


def _require_last_class_used(
    names: Mapping[int, str], used_numbers: Collection[int], names_path: Path
) -> None:
    """Check that the lists use the last line of a names file that has no numbers.

    An unused last line is also what a title line causes, which would shift every class name.
    """
    if max(used_numbers) < max(names):
        raise PestzooError(
            f"{names_path} has {len(names)} names without numbers, but the split lists use no "
            f"class above {max(used_numbers)}, so {names[min(names)]!r} could be a title or the "
            "first class. Remove any title, or write the lists' number before each name."
        )
