"""Read and write the CSV files of recorded results, one file per benchmark suite."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks/results"

# One result, keyed by column name. All values of a row that was read from a file are strings.
type Row = dict[str, Any]


def read_results(suite: str, directory: Path = RESULTS_DIRECTORY) -> list[Row]:
    """Return the rows of `suite` in `directory`, or an empty list if it has no file."""
    path = directory / f"{suite}.csv"
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_results(suite: str, rows: Sequence[Row], directory: Path = RESULTS_DIRECTORY) -> None:
    """Replace the file of `suite` in `directory`. Its columns are the union of the rows' keys."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with (directory / f"{suite}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def append_result(suite: str, row: Row, directory: Path = RESULTS_DIRECTORY) -> None:
    """Add `row` to the file of `suite` in `directory`."""
    write_results(suite, [*read_results(suite, directory), row], directory)


def replace_device_results(suite: str, rows: Sequence[Row], directory: Path) -> None:
    """Replace the rows of `suite` that have the same "device" as `rows`, and keep the rest."""
    kept_rows = [r for r in read_results(suite, directory) if r["device"] != rows[0]["device"]]
    write_results(suite, [*kept_rows, *rows], directory)


def select_rows(rows: Iterable[Row], **values: str) -> list[Row]:
    """Return the `rows` in which each column named in `values` has that value."""
    return [row for row in rows if values.items() <= row.items()]


def list_distinct_values(rows: Iterable[Row], column: str) -> list[str]:
    """Return the distinct values of `column` in `rows`, in order of first occurrence."""
    return list(dict.fromkeys(row[column] for row in rows))
