"""Parsing of a label table, and conversion of its rows to entries."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import format_option, log_warning
from pestzoo.data.readers.columns import (
    Row,
    assign_column_roles,
    get_column_name,
    has_image_suffix,
    matches_role,
    normalize_heading,
    split_header,
)
from pestzoo.data.readers.image_lookup import Entry
from pestzoo.data.readers.label_cleanup import clean_label
from pestzoo.data.readers.label_columns import collapse_one_hot_columns, parse_label_cell
from pestzoo.data.readers.path_names import parse_split_name
from pestzoo.data.readers.prediction_tables import is_prediction_table
from pestzoo.data.readers.table_io import Sheet
from pestzoo.data.records import Split

_EXCEL_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
# fastai marks its validation images in a boolean column named `is_valid`.
_SPLIT_BY_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}
_MAX_EXTRA_LINES_PER_ROW = 10


@dataclass(frozen=True)
class Table:
    """A sheet that has a file column and a label column.

    Attributes:
        sheet: The sheet that it was parsed from.
        headings: The headings, which are empty if the sheet has no header.
        rows: The data rows.
        columns: The column index of each role that the table has.
        split: The split that the name of its file or directory denotes, if any.
    """

    sheet: Sheet
    headings: Sequence[str]
    rows: Sequence[Row]
    columns: dict[str, int]
    split: Split | None = None

    def get_heading(self, role: str) -> str:
        """Return the heading of the column of `role`, or a name such as "column 3"."""
        return get_column_name(self.headings, self.columns[role])

    @property
    def labels(self) -> set[str]:
        """The distinct label cells of the rows that name a file."""
        file_rows = (row for row in self.rows if row.get_cell(self.columns["file"]))
        cells = {row.get_cell(self.columns["label"]) for row in file_rows}
        return {clean_label(cell) for cell in cells if cell and not _EXCEL_ERROR.fullmatch(cell)}

    @property
    def directory_names(self) -> set[str]:
        """The names of the parent directories in the file column's paths."""
        files = (row.get_cell(self.columns["file"]) for row in self.rows)
        return {PureWindowsPath(file).parent.name for file in files}

    @property
    def has_label_heading(self) -> bool:
        """Whether the label column has a heading such as "label" or "species"."""
        return matches_role(self.get_heading("label"), "label")

    @property
    def is_class_list(self) -> bool:
        """Whether the table has one row per class and no image name, as `id,label` may."""
        files = (row.get_cell(self.columns["file"]) for row in self.rows)
        return len(self.labels) == len(self.rows) and not any(map(has_image_suffix, files))


def parse_table(sheet: Sheet, requested_headings: Mapping[str, str]) -> Table | None:
    """Find the header and the column roles of a sheet.

    Args:
        sheet: The sheet to parse.
        requested_headings: The user's `columns` option.

    Returns:
        The table, or None if no column refers to images.

    Raises:
        PestzooError: A column is missing or ambiguous.
    """
    headings: Sequence[str]
    headings, rows = split_header(sheet.rows, requested_headings)
    keys = list(map(normalize_heading, headings))
    if "label" not in requested_headings:
        if "label" not in keys:
            headings, rows = collapse_one_hot_columns(headings, rows, str(sheet))
        if is_prediction_table(headings):
            label_heading = "true_label" if "truelabel" in keys else "label"
            requested_headings = {**requested_headings, "label": label_heading}
    columns = assign_column_roles(headings, rows, requested_headings, str(sheet))
    return None if columns is None else Table(sheet, headings, rows, columns)


def parse_entries(table: Table, default_split: Split | None) -> dict[Entry, int]:
    """Convert the rows of a table to entries. Incomplete and repeated rows are skipped and logged.

    Args:
        table: The table.
        default_split: The split of the rows that state none.

    Returns:
        Each distinct entry, with its line number. A row yields one entry per label.

    Raises:
        PestzooError: A row is malformed, its split is invalid or missing, or no row is complete.
    """
    sheet, columns = table.sheet, table.columns
    has_is_valid_column = "split" in columns and "valid" in table.get_heading("split").lower()
    entries: dict[Entry, int] = {}
    incomplete_lines = []
    repeat_count = 0
    for row in table.rows:
        file, cell, split, group = (row.get_cell(columns.get(role)) for role in Entry._fields)
        split = _SPLIT_BY_IS_VALID.get(split.lower(), split) if has_is_valid_column else split
        location = f"Line {row.line_number} of {sheet}"
        if not sheet.title:
            _validate_quoting(row, len(table.headings), file + cell, location)
        is_present = file and not _EXCEL_ERROR.fullmatch(cell)
        labels = parse_label_cell(cell, location) if is_present else []
        if not labels:
            incomplete_lines.append(row.line_number)
        elif split and not parse_split_name(split):
            raise PestzooError(
                f"{location} has the split {split!r}. Write train, val or test, or ignore that "
                f"column with {format_option('columns', {'split': ''})}."
            )
        for label in labels:
            entry = Entry(
                file, label, parse_split_name(split), clean_label(group).casefold() or None
            )
            repeat_count += entries.setdefault(entry, row.line_number) != row.line_number
    if not entries:
        raise PestzooError(f"{sheet} has no row with both a file and a label.")
    if incomplete_lines:
        log_warning(
            f"Left out {len(incomplete_lines)} rows of {sheet} that lack a file or a label: "
            f"line {format_truncated_list(incomplete_lines)}"
        )
    if repeat_count:
        log_warning(f"Left out {repeat_count} rows of {sheet} that repeat an earlier row.")

    splits = {entry.split for entry in entries}
    if {None, "train"} <= splits:
        file = next(entry.file for entry in entries if not entry.split)
        raise PestzooError(f"{sheet} has no split for {file!r}. Write train, val or test.")
    # A table may state the split of the held-out images only.
    default_split = default_split or ("train" if any(splits) else None)
    return {
        entry._replace(split=entry.split or default_split): line_number
        for entry, line_number in entries.items()
    }


def _validate_quoting(row: Row, heading_count: int, file_and_label: str, location: str) -> None:
    """Check that a row of a text file was not split or extended by a missing quote."""
    if heading_count and any(row.cells[heading_count:]):
        raise PestzooError(
            f"{location} has more cells than the header. Quote any cell that contains the "
            "delimiter."
        )
    # A remark may span a few lines. Many lines, or lines that name images, are the next rows.
    extra_lines = [line for cell in row.cells for line in cell.split("\n")[1:]]
    words = (word for line in extra_lines for word in re.split(r"[,;|\s]", line))
    if (
        "\n" in file_and_label
        or len(extra_lines) > _MAX_EXTRA_LINES_PER_ROW
        or any(map(has_image_suffix, words))
    ):
        raise PestzooError(
            f"{location} ends a cell that spans several lines. Check for an unclosed quote above "
            "it."
        )
