"""The column of a table that holds each image's directory separately from its file name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo.data.files import find_images
from pestzoo.data.readers.columns import Row, has_image_suffix, matches_role
from pestzoo.data.readers.options import format_columns_option
from pestzoo.data.readers.table_io import Sheet


def find_directory_column(
    sheet: Sheet, headings: Sequence[str], rows: Sequence[Row], columns: Mapping[str, int]
) -> int | None:
    """Return the index of the directory column of a table of bare file names, if it has one.

    That is a column with a heading such as "RelativePath" or "folder". Without one, it is a column
    such as "camera" that names the directory of every listed image that exists.

    Args:
        sheet: The table's sheet, whose directory is searched for the images.
        headings: The table's headings.
        rows: The data rows.
        columns: The column index of each role that is already assigned.

    Raises:
        PestzooError: Several columns have such a heading, and none matches the images' directories.
    """
    rows = [row for row in rows if row.get_cell(columns["file"])]
    unassigned = [
        index
        for index in range(len(headings))
        if index not in (columns["file"], columns["label"], columns.get("split"))
        and any(row.get_cell(index) for row in rows)
    ]
    if not unassigned or any(
        len(_split_casefolded_path(row.get_cell(columns["file"]))) > 1 for row in rows
    ):
        return None
    by_heading = [index for index in unassigned if matches_role(headings[index], "directory")]
    if len(by_heading) == 1:
        return by_heading[0]

    rows_by_name = defaultdict(list)
    for row in rows:
        rows_by_name[row.get_cell(columns["file"]).casefold()].append(row)
    root = sheet.path.parent
    images = [
        (_split_casefolded_path(str(path.parent.relative_to(root))), image_rows)
        for path in find_images(root)
        if (image_rows := rows_by_name[path.name.casefold()] + rows_by_name[path.stem.casefold()])
    ]
    for index in (by_heading or unassigned) if images else ():
        if all(
            any(_has_path_suffix(directory, row.get_cell(index)) for row in image_rows)
            for directory, image_rows in images
        ):
            return index
    if by_heading:
        raise PestzooError(
            f"In {sheet}, the directory column could be any of "
            f"{format_truncated_list(repr(headings[index]) for index in by_heading)}. Choose "
            f"one with {format_columns_option('directory')}, or ignore all with an empty NAME."
        )
    return None


def join_directory(row: Row, file_column: int, directory_column: int) -> Row:
    """Return `row` with the cell in `directory_column` prepended to the one in `file_column`."""
    directory, file = row.get_cell(directory_column), row.get_cell(file_column)
    if not (directory and file):
        return row
    cells = list(row.cells)
    # A heading such as "path" may be over the whole path, including the file name.
    cells[file_column] = directory if has_image_suffix(directory) else f"{directory}/{file}"
    return Row(row.line_number, cells)


def _split_casefolded_path(text: str) -> tuple[str, ...]:
    return PureWindowsPath(text.casefold()).parts


def _has_path_suffix(directory: tuple[str, ...], cell: str) -> bool:
    parts = _split_casefolded_path(cell)
    return bool(parts) and directory[-len(parts) :] == parts
