"""Reading of labeled images in any supported layout.

`read_layout` is the entry point. `reader_factory.READERS` lists one reader per layout.
"""

import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option
from pestzoo.data.readers.label_cleanup import clean_label, rename_labels, unify_label_spellings
from pestzoo.data.readers.merging import merge_sources
from pestzoo.data.readers.options import ReaderOptions
from pestzoo.data.readers.path_names import to_directory_name, unescape_directory_name
from pestzoo.data.readers.reader_factory import read_source_records
from pestzoo.data.readers.table_discovery import contains_table_files
from pestzoo.data.records import UNLABELED, Record, get_labels

Source = str | os.PathLike[str]
Data = Source | Sequence[Source] | Iterable[tuple[Source, str | int]]


@dataclass(frozen=True)
class Layout:
    """The records of a dataset, and where they were read from.

    Attributes:
        records: One record per labeled image. No image has been decoded.
        name: The dataset's name in messages.
        root: The directory that saved paths are relative to.
        is_directory: Whether the user passed `root` itself, so that all of it is their data.
        sources: The layout of each source, if several were merged.
    """

    records: list[Record]
    name: str
    root: Path
    is_directory: bool = False
    sources: Sequence[Layout] = ()

    def format_relative_path(self, path: Path) -> str:
        """Return `path` relative to `root` in POSIX form, or whole if it is on another drive."""
        if path.absolute().anchor != self.root.absolute().anchor:
            return path.as_posix()
        return Path(os.path.relpath(path, self.root)).as_posix()

    def require_outside(self, path: Path, option_name: str) -> None:
        """Check that an output path is outside the dataset's directories.

        Args:
            path: The file or directory that will be written.
            option_name: The option that set `path`, for the error message.

        Raises:
            PestzooError: `path` is inside a source directory, or a listed image's directory.
        """
        directories: set[Path] = set()
        for layout in self.sources or [self]:
            if layout.is_directory:
                directories.add(layout.root)
            else:
                directories.update(record.path.parent for record in layout.records)
        real_path = Path(os.path.realpath(path))  # `Path.resolve` raises on a symlink loop.
        for directory in directories:
            if real_path.is_relative_to(os.path.realpath(directory)):
                raise PestzooError(
                    f"{path} is inside the data directory {directory}. Set "
                    f"{format_option(option_name)} to a path outside it."
                )


def read_layout(
    data: Data,
    columns: Mapping[str, str] | None = None,
    class_depth: int | None = None,
    encoding: str | None = None,
    known: Collection[str] = (),
    allows_unknown_classes: bool = False,
) -> Layout:
    """Detect the layout of `data`, and read its labeled images into records.

    Args:
        data: A directory, a label file, a list of those, or an iterable of (path, label) pairs.
            docs/how-to/data.md describes the layouts.
        columns: A table's heading for any of the roles file, label, split, group and directory.
            An empty heading disables the detection of that role.
        class_depth: The number of directory levels that form a class name.
        encoding: The encoding of label files that are not UTF-8, UTF-16 or UTF-32.
        known: A model's class names. They resolve ambiguous directories and columns, and a label
            that matches one takes its spelling.
        allows_unknown_classes: Keep a held-out split's only directory as a class, even if it has
            a placeholder name such as `test/unknown/`.

    Returns:
        The dataset, with at least one record and no unlabeled one.

    Raises:
        PestzooError: An option is invalid, or `data` is missing, unlabeled or ambiguous.
    """
    columns = {role: str(heading or "") for role, heading in (columns or {}).items()}
    options = ReaderOptions(
        columns, class_depth, encoding, frozenset(known), allows_unknown_classes
    )
    sources = [data] if isinstance(data, str | os.PathLike) else data
    if (
        isinstance(sources, list | tuple)
        and sources
        and all(isinstance(source, str | os.PathLike) for source in sources)
    ):
        paths = [Path(source).expanduser() for source in sources]
        layout = _read_sources(paths, options) if paths[1:] else _read_source(paths[0], options)
    else:
        layout = Layout(_read_pairs(data), "the list of images", Path())
    records = [record for record in layout.records if record.label != UNLABELED]
    if not records:
        raise PestzooError(
            f"The images of {layout.name} have no labels. Sort them into class directories, or add "
            "a table with the columns file and label."
        )
    return replace(layout, records=unify_label_spellings(records, known, layout.name))


def _read_source(
    path: Path, options: ReaderOptions, earlier_labels: Collection[str] = ()
) -> Layout:
    """Read one directory or label file. `earlier_labels` are those of the preceding sources."""
    if not path.exists():
        raise PestzooError(f"{path} does not exist. Pass a directory of images, or a label table.")
    records = read_source_records(path, options)
    if not path.is_dir():
        return Layout(records, str(path), path.parent)
    # `predict --sort` escapes a label to name its directory, and truncates a very long one. Only
    # a lookup among the known labels can undo the truncation.
    class_names = {*options.class_names, *earlier_labels} - {UNLABELED}
    label_by_directory = {to_directory_name(label): label for label in class_names}
    new_labels = {
        name: label_by_directory.get(name) or unescape_directory_name(name)
        for name in get_labels(records) - class_names
    }
    return Layout(rename_labels(records, new_labels), str(path), path, is_directory=True)


def _read_sources(paths: Sequence[Path], options: ReaderOptions) -> Layout:
    """Read and merge several sources. `options.columns` applies to those that have a table."""
    table_paths = [path for path in paths if not path.is_dir() or contains_table_files(path)]
    layouts: list[Layout] = []
    for path in paths:
        uses_columns = path in table_paths or not table_paths
        source_options = options if uses_columns else replace(options, columns={})
        earlier_labels = {record.label for layout in layouts for record in layout.records}
        layouts.append(_read_source(path, source_options, earlier_labels))
    name = " and ".join(layout.name for layout in layouts)
    records = merge_sources([(layout.name, layout.records) for layout in layouts])
    return Layout(records, name, layouts[0].root, sources=layouts)


def _read_pairs(pairs: object) -> list[Record]:
    """Convert an iterable of (path, label) pairs to records."""
    requirement = (
        "data must be a directory, a table's path, a list of those, or a list of (path, label) "
        "pairs"
    )
    if not isinstance(pairs, Iterable):
        raise PestzooError(f"{requirement}, not {type(pairs).__name__}.")
    records = []
    for index, pair in enumerate(pairs):
        match pair if isinstance(pair, str) or not isinstance(pair, Iterable) else tuple(pair):
            case (str() | os.PathLike() as path, str() | numbers.Integral() as raw_label) if (
                label := clean_label(str(raw_label))
            ):
                records.append(Record(Path(path).expanduser(), label))
            case _:
                raise PestzooError(f"{requirement}. Item {index} is {summarize_error(repr(pair))}.")
    if not records:
        raise PestzooError(f"{requirement}, but it is empty.")
    return records
