"""Parsing of CSV, TSV and xlsx files into rows of text cells."""

import csv
import io
import json
import re
import warnings
from bisect import bisect
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option
from pestzoo._utils.text import unescape_cell
from pestzoo.data.readers.columns import HEADER_SEARCH_ROWS, Row, score_table_structure
from pestzoo.data.readers.errors import TextDecodingError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


@dataclass(frozen=True)
class Sheet:
    """A delimited text file, or one worksheet of a workbook.

    Attributes:
        path: The file.
        title: The worksheet's title, or None for a text file.
        rows: The non-empty rows, with whitespace stripped from each cell.
    """

    path: Path
    title: str | None
    rows: list[Row]

    def __str__(self) -> str:
        return f"{self.path} (sheet {self.title!r})" if self.title else str(self.path)


def read_text(path: Path, encoding: str | None, errors: str = "strict") -> str:
    """Read and decode a text file.

    Args:
        path: The file.
        encoding: Its encoding, or None for UTF-8. It is ignored for a file that is UTF-16 or
            UTF-32 or has a byte-order mark, since one option serves all files of a dataset.
        errors: The error handler for `bytes.decode`.

    Raises:
        TextDecodingError: The file is not valid in that encoding.
    """
    content = path.read_bytes()
    detected_encoding = json.detect_encoding(content)
    encoding = encoding if encoding and detected_encoding == "utf-8" else detected_encoding
    try:
        return content.decode(encoding, errors)
    except UnicodeError as error:
        line_number = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise TextDecodingError(
            f"Line {line_number} of {path} is not valid {encoding.upper()}, and guessing the "
            f"encoding could corrupt labels. Pass {format_option('encoding', 'NAME')}, such as "
            'cp1252 (Western) or gbk (Chinese), or save the file in Excel as "CSV UTF-8" or xlsx.'
        ) from error


def read_sheets(
    path: Path, encoding: str | None, errors: str = "strict", delimiters: str = ",;\t|"
) -> list[Sheet]:
    """Parse an xlsx workbook or a delimited text file.

    Args:
        path: The file. Any extension other than .xlsx is read as text.
        encoding: A text file's encoding, as for `read_text`.
        errors: The error handler for `bytes.decode`.
        delimiters: The candidate delimiters of a text file. The first wins a tie.

    Returns:
        One sheet per worksheet, or a single sheet for a text file.

    Raises:
        PestzooError: The file cannot be decoded or parsed.
    """
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(path)
    text = read_text(path, encoding, errors)

    def parse_rows(delimiter: str, max_rows: int | None = None) -> list[Row]:
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        rows = (Row(reader.line_num, list(map(_clean_cell, cells))) for cells in reader)
        try:
            return list(islice((row for row in rows if any(row.cells)), max_rows))
        except csv.Error as error:
            if max_rows:  # A failed trial only rules out this delimiter.
                return []
            raise PestzooError(
                f"Cannot parse line {reader.line_num} of {path}: {error}. Check for an unclosed "
                "quote."
            ) from error

    def score_delimiter(delimiter: str) -> tuple[int, int, int]:
        return score_table_structure(parse_rows(delimiter, HEADER_SEARCH_ROWS))

    # `csv.Sniffer` picks the wrong delimiter if there is a title row, or commas in labels.
    return [Sheet(path, None, parse_rows(max(delimiters, key=score_delimiter)))]


def _clean_cell(cell: str) -> str:
    return unescape_cell(cell.strip()).strip()


def _read_workbook(path: Path) -> list[Sheet]:
    from openpyxl import load_workbook

    try:
        # openpyxl warns about the styles and validation rules that it does not support.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            # Without `read_only`, it creates an object for every cell up to the last styled one.
            workbook: Any = load_workbook(file, read_only=True, data_only=True)
            return [
                Sheet(path, worksheet.title, _read_worksheet_rows(worksheet))
                for worksheet in workbook.worksheets
            ]
    except Exception as error:  # The zip, XML and workbook layers share no exception class.
        raise PestzooError(
            f"Cannot read {path} as an Excel workbook: {summarize_error(error)}"
        ) from error


def _read_worksheet_rows(worksheet: Any) -> list[Row]:
    """Return the non-empty rows. A vertically merged cell is repeated in each of its rows."""
    from openpyxl.utils import range_boundaries

    worksheet.reset_dimensions()  # The size that a file declares may be too large or too small.
    rows: dict[int, dict[int, str]] = {}  # The text by 1-based row and column number.
    for line_number, cells in filter(itemgetter(1), enumerate(worksheet.rows, 1)):
        filled_cells = (cell for cell in cells if cell.value is not None)
        if texts := {cell.column: text for cell in filled_cells if (text := _format_cell(cell))}:
            rows[line_number] = texts

    # Read-only worksheets have no public API for merged ranges, so search the XML.
    with worksheet._get_source() as xml_file:
        merged_ranges = _MERGED_RANGE.findall(xml_file.read())
    line_numbers = list(rows)
    for merged_range in merged_ranges:
        left, top, _, bottom = range_boundaries(merged_range.decode())
        if text := rows.get(top, {}).get(left, ""):
            start, stop = bisect(line_numbers, top), bisect(line_numbers, bottom)
            for line_number in line_numbers[start:stop]:
                rows[line_number][left] = text
    return [
        Row(line_number, [texts.get(column + 1, "") for column in range(max(texts))])
        for line_number, texts in rows.items()
    ]


def _format_cell(cell: Any) -> str:
    """Return a cell as Excel displays it: "3" for 3.0, and "007" for 7 in the format 000."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        width = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        return str(int(value)).zfill(width)
    return _clean_cell(str(value))
