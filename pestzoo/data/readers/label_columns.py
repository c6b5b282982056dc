"""Label columns that do not hold one class name per row: one-hot, numbered and multi-label."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import log_warning
from pestzoo.data.readers.columns import Row, is_one_to_one, matches_role, parse_integer
from pestzoo.data.readers.errors import AmbiguousLabelColumnError
from pestzoo.data.readers.label_cleanup import clean_label
from pestzoo.data.readers.options import format_columns_option

_BINARY_LABEL_HEADING = re.compile("(label|class|target)$", re.IGNORECASE)
_TAG_LIST = re.compile(r"\[([^][]*)\]")
_TAG = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,;]+))""")


def collapse_one_hot_columns(
    headings: Sequence[str], rows: Sequence[Row], table_name: str
) -> tuple[Sequence[str], Sequence[Row]]:
    """Replace one-hot class columns with a single column named "label".

    Args:
        headings: The table's headings.
        rows: The data rows.
        table_name: The table's name, for error messages.

    Returns:
        The new headings and rows, or the arguments if the table is not one-hot. A row is repeated
        for each 1 that it has, and gets an empty label if it has none.

    Raises:
        AmbiguousLabelColumnError: Some rows are not one-hot, and there is also a label heading.
        PestzooError: A one-hot column has a value other than 0 and 1.
    """
    all_columns = range(len(headings))
    binary_columns = [i for i in all_columns if _is_binary_column(headings[i], rows, i)]
    kept_columns = [i for i in all_columns if i not in binary_columns]
    if len(binary_columns) < 2 or any(
        _BINARY_LABEL_HEADING.match(headings[i]) for i in binary_columns
    ):
        return headings, rows
    labeled_rows = [
        (row, [headings[i] for i in binary_columns if _parse_bit(row.get_cell(i))]) for row in rows
    ]
    invalid_lines = [row.line_number for row, labels in labeled_rows if len(labels) != 1]
    # If another column could hold the labels, binary columns may be flags such as "blurry".
    is_rarely_invalid = len(invalid_lines) <= max(1, len(rows) / 5)
    has_several_classes = len({tuple(labels) for _, labels in labeled_rows}) > 1
    if len(kept_columns) > 1 and not (is_rarely_invalid and has_several_classes):
        return headings, rows
    kept_headings = [headings[i] for i in kept_columns]
    label_headings = [heading for heading in kept_headings if matches_role(heading, "label")]
    if invalid_lines and label_headings:
        raise AmbiguousLabelColumnError(
            f"In {table_name}, the labels could be the column {label_headings[0]!r}, or the "
            "one-hot columns, which do not have exactly one 1 in line "
            f"{format_truncated_list(invalid_lines)}. Choose the column with "
            f"{format_columns_option('label')}, or fix those lines."
        )
    for row in rows:
        for column in binary_columns:
            if _parse_bit(cell := row.get_cell(column)) is None:
                raise PestzooError(
                    f"Line {row.line_number} of {table_name} has {cell!r} in the column "
                    f"{headings[column]!r}. Write 0 or 1, or choose the label column with "
                    f"{format_columns_option('label')}."
                )
    collapsed_rows = [
        Row(row.line_number, [*map(row.get_cell, kept_columns), label])
        for row, labels in labeled_rows
        for label in labels or [""]
    ]
    return [*kept_headings, "label"], collapsed_rows


def parse_label_cell(cell: str, location: str) -> list[str]:
    """Return the labels in a cell.

    Args:
        cell: One label, a list such as `[a,b]` or `["a", "b"]`, or Label Studio's JSON choices.
        location: The cell's line and file, for the error message.

    Raises:
        PestzooError: The cell holds object annotations.
    """
    if cell.startswith('[{"'):
        raise PestzooError(
            f"{location} annotates objects within an image, as a detection export does. pestzoo "
            "needs one label per image."
        )
    if cell.startswith('{"choices"'):
        with suppress(ValueError, TypeError):
            return [clean_label(choice) for choice in json.loads(cell)["choices"]]
    text = clean_label(cell)
    if tag_list := _TAG_LIST.fullmatch(text):
        return [label for tag in _TAG.findall(tag_list[1]) if (label := clean_label("".join(tag)))]
    return [text] if text else []


def find_class_name_heading(
    headings: Sequence[str], rows: Sequence[Row], columns: Mapping[str, int]
) -> str | None:
    """Find the text column that names the numbers of the label column one to one.

    Args:
        headings: The table's headings.
        rows: The data rows.
        columns: The column index of each role.

    Returns:
        Its heading, or None. A warning is logged if several columns match, or if a column with a
        label heading does not.
    """
    label_column = columns["label"]
    rows = [
        row
        for row in rows
        if parse_integer(row.get_cell(label_column)) is not None and row.get_cell(columns["file"])
    ]
    unassigned = [i for i, heading in enumerate(headings) if heading and i not in columns.values()]
    by_heading = [i for i in unassigned if matches_role(headings[i], "label")]
    by_values = [i for i in unassigned if is_one_to_one(rows, label_column, i)]
    # With one row per class, any column of distinct remarks would match by its values.
    has_repeats = len({row.get_cell(label_column) for row in rows}) < len(rows)
    matches = [i for i in by_values if i in by_heading] or (by_values if has_repeats else [])
    if len(matches) == 1:
        return headings[matches[0]]
    if rejected_headings := [repr(headings[i]) for i in matches or by_heading]:
        verb = "all match" if matches else "does not match"
        log_warning(
            "The classes are named by their numbers, since "
            f"{format_truncated_list(rejected_headings)} {verb} them one to one. To take the "
            f"names from a column, pass {format_columns_option('label')}."
        )
    return None


def warn_about_combined_labels(labels: Collection[str], table_name: str) -> None:
    """Warn if one of `labels` joins others, as "rust complex" joins "rust" and "complex"."""

    def is_combination(label: str) -> bool:
        part_lists = (re.split(pattern, label) for pattern in (" ", r" ?(?:[,;|+&/]| and ) ?"))
        return any(len(parts) > 1 and all(part in labels for part in parts) for parts in part_lists)

    if combinations := sorted(filter(is_combination, labels)):
        log_warning(
            f"{table_name} seems to give some images several labels: "
            f"{format_truncated_list(map(repr, combinations))}. pestzoo assigns one class per "
            "image, so each combination becomes a separate class."
        )


def _is_binary_column(heading: str, rows: Sequence[Row], column: int) -> bool:
    """Return whether a column could be one-hot. One invalid cell is tolerated, to report it."""
    if any(matches_role(heading, role) for role in ("file", "split", "group")):
        return False
    cells = [cell for row in rows if (cell := row.get_cell(column))]
    invalid_count = sum(_parse_bit(cell) is None for cell in cells)
    return heading.lower() not in ("", "id") and invalid_count < min(2, len(cells) / 2)


@lru_cache(maxsize=64)
def _parse_bit(cell: str) -> int | None:
    """Return 0 or 1 for a binary cell, or None. An empty cell is 0."""
    number = {"": 0, "false": 0, "true": 1}.get(cell.lower(), parse_integer(cell))
    return number if number in (0, 1) else None
