"""The base class of the readers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pestzoo.data.files import list_directory
from pestzoo.data.readers.options import ReaderOptions
from pestzoo.data.records import Record


@dataclass
class Reader(ABC):
    """A reader for one dataset layout.

    An instance examines one path, so `read_records` can reuse what `matches_layout` has parsed.

    Attributes:
        source: The directory or label file that the user passed.
        path: The path to examine: `source`, or one of `iter_nested_directories(source)`.
        options: The user's options.
    """

    source: Path
    path: Path
    options: ReaderOptions

    @abstractmethod
    def matches_layout(self) -> bool:
        """Return whether `path` has this reader's layout.

        Raises:
            PestzooError: A label file of this layout is malformed, so no other reader may be used.
        """

    @abstractmethod
    def read_records(self) -> list[Record]:
        """Return the dataset's records. Call this only if `matches_layout` returned True.

        A record's label may be `UNLABELED`, and its file may be missing.

        Raises:
            PestzooError: The data is malformed or ambiguous.
        """

    @property
    def is_innermost_directory(self) -> bool:
        """Whether `path` is the last directory that is searched for label files."""
        return self.source.is_dir() and self.path == list(iter_nested_directories(self.source))[-1]


def iter_nested_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory`, and then descend for as long as there is exactly one subdirectory.

    Extracting an archive often wraps a dataset in such directories. A symlink loop ends the
    descent.
    """
    visited = set()
    while directory.resolve() not in visited:
        visited.add(directory.resolve())
        yield directory
        subdirectory_names = list_directory(directory)[0]
        if len(subdirectory_names) == 1:
            directory /= subdirectory_names[0]
