"""Conversion of class numbers to names, for the datasets that list the names in a separate file."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pestzoo._utils.errors import PestzooError, format_truncated_list, summarize_error
from pestzoo.data.files import list_directory
from pestzoo.data.readers.columns import parse_integer
from pestzoo.data.readers.label_cleanup import rename_labels
from pestzoo.data.records import Record


def find_file(lowercase_name: str, *directories: Path) -> Path | None:
    """Return the first file in `directories` named `lowercase_name` in any letter case, or None."""
    paths = (path / name for path in directories for name in list_directory(path)[1])
    return next((path for path in paths if path.name.lower() == lowercase_name), None)


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`, and raise `PestzooError` if it is malformed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PestzooError(f"{path} is not valid JSON: {summarize_error(error)}") from error


def parse_class_number(label: str) -> int:
    """Return the class number in `label`, or a negative value if it is not a class number."""
    number = parse_integer(label)
    return -1 if number is None else number


def index_class_names(pairs: Iterable[tuple[int, str]], names_path: Path) -> dict[int, str]:
    """Convert the (number, name) pairs of the file `names_path` to a dictionary.

    Raises:
        PestzooError: A number has two different names.
    """
    name_by_number: dict[int, str] = {}
    for number, name in pairs:
        if (first_name := name_by_number.setdefault(number, name)) != name:
            raise PestzooError(
                f"{names_path} gives the number {number} to two classes, {first_name!r} and "
                f"{name!r}."
            )
    return name_by_number


def apply_class_names(
    records: Sequence[Record], name_by_number: Mapping[int, str], names_path: Path
) -> list[Record]:
    """Replace the numeric labels of `records` with class names.

    Args:
        records: Records whose labels are class numbers.
        name_by_number: The name of each class number.
        names_path: The file that the names are from, for error messages.

    Raises:
        PestzooError: Two numbers have the same name, or a label has no name.
    """
    name_counts = Counter(name_by_number.values())
    if repeated_names := [name for name, count in name_counts.items() if count > 1]:
        raise PestzooError(f"{names_path} gives the name {repeated_names[0]!r} to two classes.")
    labels = {record.label for record in records}
    name_by_label = {label: name_by_number.get(parse_class_number(label), "") for label in labels}
    if unnamed_labels := sorted(label for label, name in name_by_label.items() if not name):
        raise PestzooError(
            f"{names_path} has no name for the class {format_truncated_list(unnamed_labels)}."
        )
    return rename_labels(records, name_by_label)
