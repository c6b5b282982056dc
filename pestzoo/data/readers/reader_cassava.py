"""The reader for Kaggle's Cassava Leaf Disease Classification dataset of 2020."""

from collections.abc import Mapping, Sequence

from pestzoo._utils.errors import PestzooError
from pestzoo.data.readers.class_numbers import (
    apply_class_names,
    find_file,
    parse_class_number,
    read_json,
)
from pestzoo.data.readers.image_lookup import Entry
from pestzoo.data.readers.label_cleanup import clean_label
from pestzoo.data.readers.reader_table import TableReader
from pestzoo.data.readers.table_discovery import find_table_files
from pestzoo.data.readers.table_io import Sheet
from pestzoo.data.records import Record

_NAMES_FILE = "label_num_to_disease_map.json"


class CassavaReader(TableReader):
    """Read a table whose class numbers are named in `label_num_to_disease_map.json` next to it."""

    def matches_layout(self) -> bool:
        """Return whether `path` is or contains a label table with the names file next to it."""
        table_files = find_table_files(self.path) if self.path.is_dir() else [self.path]
        directories = {path.parent for path in table_files}
        return bool(find_file(_NAMES_FILE, *directories) and self.selection.tables)

    def create_records(
        self, entries: Sequence[Entry], sheet: Sheet, name_by_number: Mapping[str, str]
    ) -> list[Record]:
        """Create one record per entry, and replace any class numbers with their names."""
        records = super().create_records(entries, sheet, name_by_number)
        names_path = find_file(_NAMES_FILE, sheet.path.parent)
        if not names_path or all(parse_class_number(record.label) < 0 for record in records):
            return records
        content = read_json(names_path)
        try:
            names = {int(number): clean_label(name) for number, name in content.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise PestzooError(f"{names_path} must map each class number to its name.") from error
        return apply_class_names(records, names, names_path)
