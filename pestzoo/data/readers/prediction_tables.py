"""The prediction tables that pestzoo writes, read back as a source of labels."""

import re
from collections.abc import Sequence

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import log_warning
from pestzoo.data.readers.columns import Row, normalize_heading, parse_integer

# A spreadsheet saves False in its own language: FALSCH, FAUX, FALSO, ONWAAR and so on.
_FALSE_VALUE = re.compile("|fa.*|no?|onwaar|ложь|epätosi|usann|hamis|nepravda", re.IGNORECASE)


def is_prediction_table(headings: Sequence[str]) -> bool:
    """Return whether the headings are those of pestzoo's predictions."""
    return {"label", "confidence", "unsure"} <= set(map(normalize_heading, headings))


def drop_unsure_rows(
    headings: Sequence[str], rows: Sequence[Row], label_column: int, table_name: str
) -> Sequence[Row]:
    """Drop the rows on which the model abstained, if the predictions are used as labels.

    Args:
        headings: The headings of a prediction table.
        rows: Its data rows.
        label_column: The index of the label column. Unless it is the predicted label's, all rows
            are kept.
        table_name: The table's name, for messages.

    Raises:
        PestzooError: No row remains.
    """
    keys = list(map(normalize_heading, headings))
    if keys[label_column] != "label":
        return rows
    unsure_column = keys.index("unsure")
    kept = [row for row in rows if _is_false(row.get_cell(unsure_column))]
    if dropped_count := len(rows) - len(kept):
        hint = "To use a row whose label you have checked, set its `unsure` to False."
        if not kept:
            raise PestzooError(f"Every prediction in {table_name} is unsure. {hint}")
        log_warning(f"Left out {dropped_count} unsure predictions of {table_name}. {hint}")
    return kept


def _is_false(cell: str) -> bool:
    return bool(_FALSE_VALUE.fullmatch(cell)) or parse_integer(cell) == 0
