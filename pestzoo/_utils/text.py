"""Escaping of labels and file names for terminals and spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]")


def escape_control_characters(text: object) -> str:
    """Return `text` on one line, with control characters escaped so that no terminal runs them."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_csv_row(cells: Iterable[object]) -> str:
    """Format one CSV row, prefixing an apostrophe to text that a spreadsheet would evaluate."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell
        for cell in cells
    )
    return line.getvalue()


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `format_csv_row` and spreadsheets put before formula-like text."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell, 1) else cell


def serialize_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Serialize a table as UTF-8 CSV, with the byte order mark that Excel needs to detect UTF-8."""
    text = format_csv_row(header) + "".join(map(format_csv_row, rows))
    return text.encode("utf-8-sig", "backslashreplace")
