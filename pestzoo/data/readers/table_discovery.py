"""Selection of the tables in a directory that label its images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pestzoo._utils.errors import PestzooError
from pestzoo.data.files import find_images, list_directory
from pestzoo.data.label_matching import match_labels
from pestzoo.data.readers.errors import (
    AmbiguousLabelColumnError,
    MissingLabelsError,
    TextDecodingError,
)
from pestzoo.data.readers.options import ReaderOptions, format_columns_option
from pestzoo.data.readers.path_names import (
    IMAGE_DIRECTORY_NAMES,
    decode_directory_name,
    find_split_names,
    is_label_file_name,
    is_submission_file,
    parse_split_name,
)
from pestzoo.data.readers.prediction_tables import is_prediction_table
from pestzoo.data.readers.reader import iter_nested_directories
from pestzoo.data.readers.table_io import TABLE_SUFFIXES, read_sheets
from pestzoo.data.readers.tables import Table, parse_table
from pestzoo.data.records import Split


class TableSelection(NamedTuple):
    """The tables to read, and the files that were skipped although they may list images."""

    tables: list[Table]
    skipped_files: list[Path]


def find_table_files(directory: Path) -> dict[Path, Split | None]:
    """Find the table files in `directory`, or else in its split and annotation subdirectories.

    Returns:
        Each file, with the split that its own name or its subdirectory's name denotes.
    """
    subdirectories = [
        directory / name for name in list_directory(directory)[0] if is_label_file_name(Path(name))
    ]
    paths = _list_table_files(directory) or [
        path for subdirectory in subdirectories for path in _list_table_files(subdirectory)
    ]
    split_by_stem = find_split_names([path.stem for path in paths])
    split_by_directory = {path: parse_split_name(path.name) for path in subdirectories}
    return {
        path: split_by_stem.get(path.stem) or split_by_directory.get(path.parent) for path in paths
    }


def contains_table_files(root: Path) -> bool:
    """Return whether `root`, or a directory in its chain of single subdirectories, has a table."""
    return any(map(find_table_files, iter_nested_directories(root)))


def load_tables(path: Path, options: ReaderOptions, *, is_required: bool) -> list[Table]:
    """Parse the sheets of a file, and return those that refer to images.

    Args:
        path: A delimited text file or a workbook.
        options: The user's options, of which `columns` and `encoding` apply.
        is_required: Raise an error instead of returning an empty list.

    Raises:
        MissingLabelsError: A file or label column is missing.
        PestzooError: The file is empty or malformed, or a column is ambiguous.
    """
    sheets = read_sheets(path, options.encoding)
    if not any(sheet.rows for sheet in sheets):
        raise PestzooError(f"{path} is empty. Restore it, or move it out of the dataset.")
    tables = [table for sheet in sheets if (table := parse_table(sheet, options.columns))]
    if is_required and not tables:
        raise MissingLabelsError(
            f"{path} needs a column of image files and a column of labels, under a header. If it "
            f"has them, name them with {format_columns_option('file', 'label')}. Otherwise move "
            "it out of the dataset."
        )
    return tables


def select_label_tables(directory: Path, options: ReaderOptions) -> TableSelection:
    """Select the tables of `directory` that label its images.

    Where class directories are possible and `options.columns` is empty, a table is selected only
    if its heading or its file name shows that it holds labels.

    Raises:
        PestzooError: A file that would have been selected is malformed or ambiguous.
    """
    is_table_required = bool(options.columns) or not any(
        len(list_directory(path)[0]) > 1 for path in iter_nested_directories(directory)
    )
    split_by_file = find_table_files(directory)
    candidates: list[Table] = []
    errors: dict[Path, PestzooError] = {}
    header_only_files: set[Path] = set()
    for path, split in split_by_file.items():
        try:
            tables = load_tables(path, options, is_required=is_label_file_name(path))
        except PestzooError as error:
            errors[path] = error
        else:
            header_only_files.update(path for table in tables if not table.rows)
            candidates += [
                replace(table, split=split)
                for table in tables
                if not is_prediction_table(table.headings)
                and (is_table_required or not table.is_class_list)
            ]
    tables = _choose_tables(candidates, is_table_required)
    if not is_table_required and _is_superseded_by_directories(tables, directory, options):
        tables = []

    unread_splits = set(split_by_file.values()) - {None, *(table.split for table in tables)}
    for path, cause in errors.items():
        is_label_file = is_label_file_name(path) or (
            bool(tables) and split_by_file[path] in unread_splits
        )
        if is_label_file and not isinstance(cause, MissingLabelsError):
            raise cause
        if not tables and (is_table_required or _has_label_heading(path, cause, options)):
            raise cause
    used_files = {table.sheet.path for table in tables}
    relevant_files = {*errors, *header_only_files, *(table.sheet.path for table in candidates)}
    return TableSelection(tables, sorted(relevant_files - used_files))


def _list_table_files(directory: Path) -> list[Path]:
    names = [name for name in list_directory(directory)[1] if name.lower().endswith(TABLE_SUFFIXES)]
    return [directory / name for name in names if not is_submission_file(Path(name))]


def _choose_tables(candidates: Sequence[Table], is_table_required: bool) -> list[Table]:
    """Choose the tables with a label heading, or else by file name, and their other splits."""
    tables = [table for table in candidates if table.has_label_heading] or [
        table for table in candidates if is_table_required or is_label_file_name(table.sheet.path)
    ]
    labels = {label for table in tables for label in table.labels}
    # Another split's table may have the same labels under a different heading, or under none.
    return tables + [
        table
        for table in candidates
        if (table.split or parse_split_name(table.sheet.title or ""))
        and table not in tables
        and table.labels & labels
    ]


def _is_superseded_by_directories(
    tables: Sequence[Table], directory: Path, options: ReaderOptions
) -> bool:
    """Return whether the images were sorted into classes after the tables were written.

    A camera trap's detector gives every image one label, such as "insect". Directories that its
    table does not mention are then the real classes.
    """
    labels = {label for table in tables for label in table.labels}
    if len(labels) != 1 or match_labels(labels, options.class_names):
        return False
    names = {decode_directory_name(path.parent.name) for path in find_images(directory)}
    names -= {*IMAGE_DIRECTORY_NAMES, *find_split_names(names)}
    return len(names) > 1 and all(
        names.isdisjoint(table.labels | table.directory_names) for table in tables
    )


def _has_label_heading(path: Path, cause: PestzooError, options: ReaderOptions) -> bool:
    """Return whether a file that failed to load with `cause` would have been selected."""
    if not isinstance(cause, TextDecodingError):
        return isinstance(cause, AmbiguousLabelColumnError)
    try:
        # Latin-1 decodes any bytes, and preserves the ASCII headings.
        tables = load_tables(path, replace(options, encoding="latin-1"), is_required=False)
    except PestzooError as error:
        return isinstance(error, AmbiguousLabelColumnError)
    return any(table.has_label_heading and len(table.labels) > 1 for table in tables)
