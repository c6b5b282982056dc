"""Render the tables of docs/reference/speed.md from the speed suites' CSV files."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from benchmarks.result_files import ROOT, Row, read_results, select_rows
from benchmarks.tables import format_table

PAGE = ROOT / "docs/reference/speed.md"
MODEL_METRICS = (
    "latency",
    "inference",
    "training step",
    "inference memory",
    "training step memory",
)


def render_table(suite: str, implementation: str | None = None) -> str:
    """Render one table per device for `suite`, optionally with only one `implementation`'s rows."""
    rows = read_results(suite)
    if implementation:
        rows = select_rows(rows, contestant=implementation)
    build_table = _build_model_table if suite == "models" else _build_comparison_table
    return "\n".join(
        f"*{device}:*\n\n{format_table(build_table(device_rows))}"
        for device, device_rows in groupby(rows, itemgetter("device"))
    )


def _build_model_table(rows: Iterable[Row]) -> Iterator[list[str]]:
    yield ["Model", *map(str.capitalize, MODEL_METRICS)]
    for case, case_rows in groupby(rows, itemgetter("case")):
        cells = {
            row["measure"]: f"{_format_ratio(row)}, {_format_value(row, 'value')}"
            for row in case_rows
        }
        yield [case, *(cells.get(metric, "") for metric in MODEL_METRICS)]


def _build_comparison_table(rows: Iterable[Row]) -> Iterator[list[str]]:
    yield ["Case", "Metric", "A", "B", "B ÷ A"]
    for row in rows:
        baseline = f"{row['baseline']}: {_format_value(row, 'baseline_value')}"
        candidate = f"{row['contestant']}: {_format_value(row, 'value')}"
        yield [row["case"], row["measure"], baseline, candidate, _format_ratio(row)]


def _format_value(row: Row, column: str) -> str:
    """Format `column` with its unit, rounded to three significant digits."""
    # Formatting a second time turns 1.77e+03 into 1770.
    value = float(f"{float(row[column]):.3g}")
    return f"{value:g}%" if row["unit"] == "%" else f"{value:g} {row['unit']}"


def _format_ratio(row: Row) -> str:
    """Format the median ratio, followed by its range if there was more than one round."""
    median, minimum, maximum = (f"{float(row[key]):.2f}" for key in ("ratio", "lowest", "highest"))
    return f"**{median}**" if row["rounds"] == "1" else f"**{median}** ({minimum} to {maximum})"
