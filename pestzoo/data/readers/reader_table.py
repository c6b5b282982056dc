"""The reader for tables of file and label, with optional split, group and directory columns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import format_option, log_info, log_warning
from pestzoo.data.label_matching import match_labels
from pestzoo.data.readers.columns import parse_integer
from pestzoo.data.readers.directory_column import find_directory_column, join_directory
from pestzoo.data.readers.image_lookup import Entry, locate_images, report_unlisted_images
from pestzoo.data.readers.label_cleanup import clean_label, mark_unlabeled, rename_labels
from pestzoo.data.readers.label_columns import find_class_name_heading, warn_about_combined_labels
from pestzoo.data.readers.options import COLUMN_ROLES, format_columns_option
from pestzoo.data.readers.path_names import find_outermost_split, find_split_names, parse_split_name
from pestzoo.data.readers.prediction_tables import drop_unsure_rows, is_prediction_table
from pestzoo.data.readers.reader import Reader
from pestzoo.data.readers.table_discovery import TableSelection, load_tables, select_label_tables
from pestzoo.data.readers.table_io import TABLE_SUFFIXES, Sheet
from pestzoo.data.readers.tables import Table, parse_entries
from pestzoo.data.readers.unused_files import require_no_unused_label_file
from pestzoo.data.records import UNLABELED, Record, Split, get_labels

# Dropping a larger fraction of multi-label images would change the task that the data describes.
_MAX_MULTILABEL_FRACTION = 0.2


class TableReader(Reader):
    """Read a CSV, TSV or xlsx table, or a directory with one table or with one per split."""

    @cached_property
    def selection(self) -> TableSelection:
        """The tables at `path`."""
        if self.path.is_dir():
            return select_label_tables(self.path, self.options)
        if self.path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
            return TableSelection(load_tables(self.path, self.options, is_required=True), [])
        return TableSelection([], [])

    def matches_layout(self) -> bool:
        """Return whether `path` is or contains a label table. If not, log the skipped tables."""
        if not self.selection.tables:
            self._warn_about_skipped_files()
        return bool(self.selection.tables)

    def read_records(self) -> list[Record]:
        """Return the records of all tables. An image with several labels is `UNLABELED`."""
        self._warn_about_skipped_files()
        tables = self.selection.tables
        splits = _infer_table_splits(tables)
        name_by_number = {} if "label" in self.options.columns else _read_class_names(tables)
        records = self._read_tables(zip(tables, splits, strict=True), name_by_number)

        # A model that was trained on the class numbers is evaluated on them.
        labels = get_labels(records)
        if len(match_labels(labels, self.options.class_names)) < len(labels):
            records = rename_labels(records, name_by_number)
        table_names = format_truncated_list(table.sheet for table in tables)
        warn_about_combined_labels(get_labels(records), table_names)
        records = mark_unlabeled(records, self.options.class_names)
        if self.path.is_dir():
            require_no_unused_label_file(self.path, records, {table.sheet.path for table in tables})
            report_unlisted_images(records, self.path)
        return records

    def create_records(
        self, entries: Sequence[Entry], sheet: Sheet, name_by_number: Mapping[str, str]
    ) -> list[Record]:
        """Create one record per entry. A subclass can override this to translate the labels.

        Args:
            entries: The entries of one table.
            sheet: The table's sheet, whose directory is searched for the images.
            name_by_number: The class name of each numeric label, as for `locate_images`.
        """
        return locate_images(entries, sheet.path.parent, str(sheet), name_by_number)

    def _read_tables(
        self, tables: Iterable[tuple[Table, Split | None]], name_by_number: Mapping[str, str]
    ) -> list[Record]:
        """Read each table with its default split, and unlabel the multi-label images."""
        records: list[Record] = []
        descriptions: list[str] = []
        for table, split in tables:
            table_records, line_numbers = self._read_table(table, split, name_by_number)
            multilabel = _describe_multilabel_images(table_records, line_numbers, table.sheet)
            descriptions += multilabel.values()
            kept = [record for record in table_records if record.path not in multilabel]
            if not kept:
                raise _create_multilabel_error(descriptions)
            # Unlabeled records remain, so that they override an earlier source's labels.
            dropped = {record.path: record for record in table_records if record.path in multilabel}
            records += [*kept, *(replace(record, label=UNLABELED) for record in dropped.values())]
        if len(descriptions) > max(1, _MAX_MULTILABEL_FRACTION * len(records)):
            raise _create_multilabel_error(descriptions)
        if descriptions:
            log_warning(
                f"Left out {len(descriptions)} images that have several labels: "
                f"{format_truncated_list(descriptions)}"
            )
        return records

    def _read_table(
        self, table: Table, default_split: Split | None, name_by_number: Mapping[str, str]
    ) -> tuple[list[Record], list[int]]:
        """Return the records of one table, and the line number of each."""
        table = self._prepare_table(table)
        entries = parse_entries(table, default_split)
        try:
            records = self.create_records(list(entries), table.sheet, name_by_number)
        except PestzooError as error:
            if "directory" not in table.columns:
                raise
            raise PestzooError(
                f"{error} Its directory is from the column {table.get_heading('directory')!r}. To "
                f"ignore that column, pass {format_option('columns', {'directory': ''})}."
            ) from error
        if not records[0].split:
            records = _assign_splits_by_directory(records, table.sheet.path.parent)
        roles = (role for role in COLUMN_ROLES if role in table.columns)
        assignments = " ".join(f"{role}={table.get_heading(role)!r}" for role in roles)
        log_info(f"Read {table.sheet}, with the columns {assignments}.")
        return records, list(entries.values())

    def _prepare_table(self, table: Table) -> Table:
        """Join the directory column to the file column, and drop unsure predictions."""
        rows, columns = table.rows, table.columns
        if "directory" not in self.options.columns:
            column = find_directory_column(table.sheet, table.headings, rows, columns)
            columns = columns if column is None else columns | {"directory": column}
        if "directory" in columns:
            rows = [join_directory(row, columns["file"], columns["directory"]) for row in rows]
        if is_prediction_table(table.headings):
            rows = drop_unsure_rows(table.headings, rows, columns["label"], str(table.sheet))
        return replace(table, rows=rows, columns=columns)

    def _warn_about_skipped_files(self) -> None:
        if paths := self.selection.skipped_files:
            log_warning(
                f"No labels are read from {format_truncated_list(paths)}. To use such a table, "
                "pass its own path."
            )


def _infer_table_splits(tables: Sequence[Table]) -> list[Split | None]:
    """Return the split of each table, from the name of its worksheet, file or directory.

    Raises:
        PestzooError: There are several tables, and they are not of distinct splits.
    """
    sheets = [table.sheet for table in tables]
    split_by_name = find_split_names(
        [name for sheet in sheets for name in (sheet.title or "", sheet.path.stem)]
    )
    splits = [
        split_by_name.get(table.sheet.title or "")
        or split_by_name.get(table.sheet.path.stem)
        or table.split
        for table in tables
    ]
    if len(tables) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise PestzooError(
            f"Several tables label images: {format_truncated_list(sheets)}. Pass one file with "
            "one such sheet, or name them train, val and test."
        )
    return splits


def _read_class_names(tables: Sequence[Table]) -> dict[str, str]:
    """Map numeric labels to class names, if the largest table has a column of names.

    Raises:
        PestzooError: Two rows give one number different names.
    """
    labels = {label for table in tables for label in table.labels}
    text_labels = sorted(label for label in labels if parse_integer(label) is None)
    if 2 * len(text_labels) > len(labels):
        return {}
    largest = max(tables, key=lambda table: len(table.rows))
    if not (heading := find_class_name_heading(largest.headings, largest.rows, largest.columns)):
        return {}
    if text_labels:
        log_warning(
            f"The classes are named by their numbers and not by the column {heading!r}, since "
            f"these labels are not numbers: {format_truncated_list(map(repr, text_labels))}. "
            f"Correct them, or pass {format_option('columns', {'label': heading})}."
        )
        return {}
    names: dict[int | None, str] = {}
    for table in (table for table in tables if heading in table.headings):
        for row in table.rows:
            number = parse_integer(row.get_cell(table.columns["label"]))
            name = clean_label(row.get_cell(table.headings.index(heading)))
            if number is not None and name and names.setdefault(number, name) != name:
                raise PestzooError(
                    f"Line {row.line_number} of {table.sheet} names the class {number} {name!r}, "
                    f"but another row names it {names[number]!r}. Choose a column with "
                    f"{format_columns_option('label')}."
                )
    log_info(f"The column {heading!r} has the names of the numbered classes.")
    return {label: names.get(parse_integer(label), label) for label in labels}


def _assign_splits_by_directory(records: list[Record], root: Path) -> list[Record]:
    """Take the splits from the images' directories, if those differ and no label is a split."""
    split_by_parent = {
        parent: find_outermost_split(
            parent.relative_to(root).parts if parent.is_relative_to(root) else parent.parts[-2:]
        )
        for parent in {record.path.parent for record in records}
    }
    if len(set(split_by_parent.values())) < 2 or any(map(parse_split_name, get_labels(records))):
        return records
    return [
        replace(record, split=split_by_parent[record.path.parent] or "train") for record in records
    ]


def _describe_multilabel_images(
    records: Sequence[Record], line_numbers: Sequence[int], sheet: Sheet
) -> dict[Path, str]:
    """Map each image with several labels to a description of its labels and their line."""
    lines_by_path: dict[Path, dict[str, int]] = defaultdict(dict)
    for record, line_number in zip(records, line_numbers, strict=True):
        lines_by_path[record.path].setdefault(record.label, line_number)
    return {
        path: f"{path.name} ({' and '.join(map(repr, line_by_label))}, "
        f"line {max(line_by_label.values())} of {sheet})"
        for path, line_by_label in lines_by_path.items()
        # Two rows that name a missing file may refer to different images with one name.
        if len(line_by_label) > 1 and (len(set(line_by_label.values())) == 1 or path.exists())
    }


def _create_multilabel_error(descriptions: Sequence[str]) -> PestzooError:
    return PestzooError(
        "The data has several labels per image, but pestzoo learns one: "
        f"{format_truncated_list(descriptions, 2)}. Keep one label, give each combination a name, "
        f"or choose a column with {format_columns_option('label')}."
    )
