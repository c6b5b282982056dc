"""The ordered list of readers, and the selection of one for a source."""

from collections.abc import Collection
from pathlib import Path

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import log_warning
from pestzoo.data.label_matching import match_labels
from pestzoo.data.readers.errors import MissingLabelsError, UnusedLabelFileError
from pestzoo.data.readers.options import ReaderOptions
from pestzoo.data.readers.path_names import IMAGE_DIRECTORY_NAMES
from pestzoo.data.readers.reader import Reader, iter_nested_directories
from pestzoo.data.readers.reader_ai_challenger import AIChallengerReader
from pestzoo.data.readers.reader_cassava import CassavaReader
from pestzoo.data.readers.reader_class_directories import ClassDirectoryReader
from pestzoo.data.readers.reader_ip102 import IP102Reader, KaggleIP102Reader
from pestzoo.data.readers.reader_table import TableReader
from pestzoo.data.readers.unsupported_formats import describe_unsupported_format
from pestzoo.data.records import Record, get_labels

# In order of precedence. The last two match only once no directory is left to search, because a
# label file inside the source takes precedence over them at any depth.
READERS: tuple[type[Reader], ...] = (
    AIChallengerReader,
    IP102Reader,
    CassavaReader,
    TableReader,
    KaggleIP102Reader,
    ClassDirectoryReader,
)


def create_reader(source: Path, options: ReaderOptions) -> Reader:
    """Return the first of `READERS` that matches `source`, or else a directory nested in it.

    Args:
        source: An existing directory or file.
        options: The user's options.

    Raises:
        PestzooError: `source` is a file of an unsupported type, or a label file is malformed.
    """
    for path in iter_nested_directories(source) if source.is_dir() else [source]:
        for reader_class in READERS:
            reader = reader_class(source, path, options)
            if reader.matches_layout():
                return reader
    raise PestzooError(
        f"{source} is a file, but not a CSV, TSV or xlsx table. Save the table in one of those "
        "formats, or pass the dataset's directory."
    )


def read_source_records(source: Path, options: ReaderOptions) -> list[Record]:
    """Read the records of the directory or label file `source` with the matching reader.

    Raises:
        PestzooError: `source` cannot be read. If it is a directory in a recognized but unsupported
            format, such as a detection export, the message names that format.
    """
    if not source.is_dir():
        return create_reader(source, options).read_records()
    try:
        records = create_reader(source, options).read_records()
        return _drop_image_directory_labels(records, source, options.class_names)
    except PestzooError as error:
        if not (description := describe_unsupported_format(source)):
            raise
        is_explained = isinstance(error, MissingLabelsError | UnusedLabelFileError)
        cause = "" if is_explained else f"{error} "
        raise PestzooError(f"{cause}{source} looks like {description}.") from error


def _drop_image_directory_labels(
    records: list[Record], root: Path, class_names: Collection[str]
) -> list[Record]:
    """Drop the records whose label is a generic directory name, such as "images".

    Raises:
        MissingLabelsError: Fewer than two classes would remain, or the only label is the image
            directory of an unsupported format.
    """
    labels = get_labels(records)
    unknown_labels = labels - match_labels(labels, class_names).keys()
    generic_labels = {label for label in unknown_labels if label.lower() in IMAGE_DIRECTORY_NAMES}
    if (generic_labels and len(labels - generic_labels) < 2) or (
        unknown_labels and len(labels) == 1 and describe_unsupported_format(root)
    ):
        raise MissingLabelsError(
            f"In {root}, {min(generic_labels or unknown_labels)!r} holds unlabeled images, and is "
            "not a class. Sort them into class directories, or add a table with the columns file "
            "and label."
        )
    kept = [record for record in records if record.label not in generic_labels]
    if generic_labels:
        log_warning(
            f"Left out {len(records) - len(kept)} images under {min(generic_labels)!r}, which is "
            "not a class."
        )
    return kept
