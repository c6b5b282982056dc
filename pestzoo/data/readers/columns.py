"""Detection of a table's header row, and of the role of each column."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo.data.decoding.images import IMAGE_SUFFIXES
from pestzoo.data.readers.errors import AmbiguousLabelColumnError, MissingLabelsError
from pestzoo.data.readers.label_cleanup import clean_label
from pestzoo.data.readers.options import COLUMN_ROLES, format_columns_option
from pestzoo.data.readers.path_names import parse_split_name

HEADER_SEARCH_ROWS = 100
_MAX_SAMPLED_ROWS = 1000

_HEADING_SUFFIX = "s?(?:name|path|file|filename|id|type)?s?"
_HEADING_PATTERNS = {
    "file": re.compile(f"(?:file|path|image|img|photo|picture|fname){_HEADING_SUFFIX}"),
    "label": re.compile(
        "(?:label|class|category|target|species|disease|pest|diagnosis|condition)"
        f"{_HEADING_SUFFIX}|choices?"  # Label Studio exports its labels as "choice".
    ),
    "split": re.compile("(?:data)?split|isvalid"),
    "group": re.compile(f"group{_HEADING_SUFFIX}"),
    "directory": re.compile(
        "(?:relative|rel|sub|parent|file|image|img|photo)?(?:path|folder|dir|directory)(?:name|path)?"
    ),
}
_TAXON_HEADING = re.compile(
    "(?:taxon)?(?:(?:sub|super|infra)?(?:kingdom|phylum|class|order|family|tribe|genus|species)"
    "|taxon|taxa|scientific|latin|binomial|common|vernacular)(?:name)?"
)
_TOTALS_CELL = re.compile("(grand )?(totals?|sum):?", re.IGNORECASE)
_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)


class Row(NamedTuple):
    """One row of a table, with its 1-based line number in the file."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int | None) -> str:
        """Return the cell at index `column`, or "" if `column` is None or past the row's end."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def normalize_heading(heading: str) -> str:
    """Return the heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading.casefold())


def matches_role(heading: str, role: str) -> bool:
    """Return whether `heading` is a common heading for `role`, as "Image ID" is for "file"."""
    return bool(_HEADING_PATTERNS[role].fullmatch(normalize_heading(heading)))


def has_image_suffix(text: str) -> bool:
    """Return whether `text` ends with an image file extension, in any letter case."""
    return text.lower().endswith(_IMAGE_SUFFIXES)


def parse_integer(cell: str) -> int | None:
    """Return the integer in `cell`, or None. The float form that pandas writes, "3.0", counts."""
    try:
        return int(float(cell)) if float(cell).is_integer() else None
    except ValueError:
        return None


def score_table_structure(rows: Sequence[Row]) -> tuple[int, int, int]:
    """Score how plausible `rows` are as a label table, in order to compare delimiters.

    Returns:
        A sort key in which larger is better. Among the rows with several cells, it holds the
        number of roles beyond the first in the best header, the number of rows that name an image,
        and the number of rows.
    """
    multi_cell_rows = list(filter(_has_multiple_cells, rows))
    role_count = max(map(_count_roles, multi_cell_rows), default=0)
    image_row_count = sum(map(_contains_image_name, multi_cell_rows))
    return max(0, role_count - 1), image_row_count, len(multi_cell_rows)


def split_header(
    rows: Sequence[Row], requested_headings: Mapping[str, str]
) -> tuple[list[str], Sequence[Row]]:
    """Separate a table's header from its data rows.

    Args:
        rows: All non-empty rows of a sheet.
        requested_headings: The user's `columns` option, whose headings help to find the header.

    Returns:
        The headings, which are empty if there is no header, and the data rows. Title rows,
        repeats of the header and a final row of totals are dropped.
    """
    top_rows = rows[:HEADER_SEARCH_ROWS]
    is_data_row = [_has_multiple_cells(row) and _contains_image_name(row) for row in top_rows]
    data_start = is_data_row.index(True) if any(is_data_row) else None
    requested = {normalize_heading(heading) for heading in requested_headings.values() if heading}

    def score_header(index: int) -> tuple[int, int, int]:
        row = top_rows[index]
        requested_count = len(requested.intersection(map(normalize_heading, row.cells)))
        # On a tie, prefer the row nearest to the data, or the first if no row names an image.
        tie_breaker = -index if data_start is None else index
        return requested_count + _count_roles(row), sum(map(bool, row.cells)), tie_breaker

    candidates = [i for i, row in enumerate(top_rows[:data_start]) if _has_multiple_cells(row)]
    if not candidates:
        return [], rows[data_start or 0 :]
    header_index = max(candidates, key=score_header)
    headings = rows[header_index].cells
    # Concatenated tables repeat their header.
    data_rows = [row for row in rows[header_index + 1 :] if row.cells != headings]
    if data_rows and _is_totals_row(data_rows[-1]):
        data_rows.pop()
    return headings, data_rows


def is_one_to_one(rows: Sequence[Row], number_column: int, name_column: int) -> bool:
    """Return whether `name_column` gives each integer of `number_column` a distinct text name.

    A name may be empty in some rows, as long as each integer is named in one.
    """
    cells = {(row.get_cell(number_column), row.get_cell(name_column)) for row in rows}
    pairs = {(parse_integer(number), clean_label(name)) for number, name in cells if number}
    named_pairs = {(number, name) for number, name in pairs if name}
    name_by_number = dict(named_pairs)
    names = set(name_by_number.values())
    is_bijection = len(named_pairs) == len(name_by_number) == len(names) == len(dict(pairs)) > 0
    is_text = all(any(map(str.isalpha, name)) and parse_integer(name) is None for name in names)
    return is_bijection and is_text and None not in name_by_number


def assign_column_roles(
    headings: Sequence[str],
    rows: Sequence[Row],
    requested_headings: Mapping[str, str],
    table_name: str,
) -> dict[str, int] | None:
    """Find the file and label columns of a table, and any split and group columns.

    Args:
        headings: The table's headings, which are empty if it has no header.
        rows: The data rows.
        requested_headings: The user's `columns` option, which overrides the detection.
        table_name: The table's name, for error messages.

    Returns:
        The column index of each role that was found, or None if no column refers to images.

    Raises:
        AmbiguousLabelColumnError: There is a label heading, and several columns could be meant.
        MissingLabelsError: The table refers to images, but lacks a file or a label column.
        PestzooError: A requested heading is missing, or another role is ambiguous.
    """
    column_count = len(headings) or max((len(row.cells) for row in rows), default=0)
    all_columns = range(column_count)
    sampled_rows = rows[:: len(rows) // _MAX_SAMPLED_ROWS + 1]
    values = [[cell for row in sampled_rows if (cell := row.get_cell(i))] for i in all_columns]
    names = [get_column_name(headings, column) for column in all_columns]
    keys = list(map(normalize_heading, names))
    column_list = f"Its columns are {format_truncated_list(map(repr, names), 12)}."
    columns: dict[str, int] = {}

    def list_unassigned(role: str | None = None) -> list[int]:
        """List the unassigned columns with a heading for `role`, or without it, with any value."""
        unassigned = [column for column in all_columns if column not in columns.values()]
        return [i for i in unassigned if (matches_role(names[i], role) if role else values[i])]

    def assign_role(role: str, candidates: Sequence[int]) -> None:
        if len(candidates) > 1:
            has_label_heading = role == "label" and matches_role(names[candidates[0]], role)
            raise (AmbiguousLabelColumnError if has_label_heading else PestzooError)(
                f"In {table_name}, the {role} column could be any of "
                f"{format_truncated_list((repr(names[i]) for i in candidates), 8)}. "
                f"Choose one with {format_columns_option(role)}."
            )
        if candidates:
            columns[role] = candidates[0]

    requested_columns = {
        role: [i for i in all_columns if names[i] == heading]
        or [i for i in all_columns if keys[i] == normalize_heading(heading)]
        for role, heading in requested_headings.items()
        if heading
    }
    image_columns = [i for i in list_unassigned() if _is_majority(has_image_suffix, values[i])]
    id_columns = [
        i for i in list_unassigned() if keys[i] in ("id", "idcode") and list_unassigned("label")
    ]
    if not (
        image_columns or list_unassigned("file") or id_columns or requested_columns.get("file")
    ):
        return None
    for role, candidates in requested_columns.items():
        if not candidates:
            heading = requested_headings[role]
            raise PestzooError(f"{table_name} has no column {heading!r}. {column_list}")
        assign_role(role, candidates)

    if "file" not in columns:
        by_heading = list_unassigned("file")
        by_both = [column for column in by_heading if column in image_columns]
        assign_role("file", by_both or image_columns or by_heading or id_columns)
    if "split" not in requested_headings:
        by_values = [
            column
            for column in list_unassigned()
            if _is_majority(parse_split_name, values[column])
            and not matches_role(names[column], "label")
        ]
        assign_role("split", list_unassigned("split") or by_values)
    if "group" not in requested_headings:
        assign_role("group", list_unassigned("group"))
    if "label" not in columns:
        file_rows = [row for row in rows if row.get_cell(columns.get("file"))]
        candidates = _select_label_columns(keys, file_rows, list_unassigned("label"))
        candidates = candidates or list_unassigned()
        if len(candidates) == 1:
            candidates += _find_finer_ranks(keys, file_rows, candidates[0])
        assign_role("label", candidates)
    if "label" not in columns or "file" not in columns:
        raise MissingLabelsError(
            f"{table_name} needs a column of image files and a column of labels. {column_list}"
        )
    return columns


def get_column_name(headings: Sequence[str], column: int) -> str:
    """Return the heading at index `column`, or a name such as "column 3" if there is none."""
    return (headings[column] if column < len(headings) else "") or f"column {column + 1}"


def _select_label_columns(
    keys: Sequence[str], rows: Sequence[Row], candidates: list[int]
) -> list[int]:
    """Narrow down the columns with a label heading. `keys` are the normalized headings."""
    # "label" takes precedence over "species", which may be the crop, but not over "class" or
    # "label_name".
    generic_columns = [i for i in candidates if keys[i].startswith(("label", "class"))]
    if [keys[i] for i in generic_columns] in (["label"], ["labels"]):
        return generic_columns
    # A column of class numbers and a column of their names are not in conflict.
    number_columns = [
        column
        for column in candidates
        if any(is_one_to_one(rows, column, i) for i in candidates if i != column)
    ]
    return number_columns or candidates


def _find_finer_ranks(keys: Sequence[str], rows: Sequence[Row], label_column: int) -> list[int]:
    """If the label column is a taxonomic rank, return the other ranks that subdivide its classes.

    This makes "class" next to "order" ambiguous, as well as a "species" epithet that two genera
    share. `keys` are the normalized headings.
    """
    rank_columns = [column for column, key in enumerate(keys) if _TAXON_HEADING.fullmatch(key)]

    def is_finer_rank(column: int) -> bool:
        pairs = {(row.get_cell(label_column), row.get_cell(column)) for row in rows}
        complete_pairs = list(filter(all, pairs))
        return len(dict(complete_pairs)) < len(complete_pairs)

    return list(filter(is_finer_rank, rank_columns)) if label_column in rank_columns else []


def _has_multiple_cells(row: Row) -> bool:
    return sum(map(bool, row.cells)) > 1


def _contains_image_name(row: Row) -> bool:
    return any(map(has_image_suffix, row.cells))


def _is_totals_row(row: Row) -> bool:
    first_cell = next(filter(None, row.cells))
    return bool(_TOTALS_CELL.fullmatch(first_cell)) and not _contains_image_name(row)


def _count_roles(row: Row) -> int:
    """Count the roles for which `row` has a heading."""
    # The heading "path" matches both "file" and "directory", and must count once.
    roles = (role for role in COLUMN_ROLES if role != "directory")
    return sum(any(matches_role(cell, role) for cell in row.cells) for role in roles)


def _is_majority(predicate: Callable[[str], object], cells: Sequence[str]) -> bool:
    """Return whether `predicate` holds for more than half of `cells`."""
    return 2 * sum(bool(predicate(cell)) for cell in cells) > len(cells)
