"""`Record`, the description of one labeled image that every dataset reader produces."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from pestzoo._utils.errors import PhotoError
from pestzoo._utils.logging import log_warning
from pestzoo.data.duplicates.fingerprints import Fingerprint

# A "leaked" image is in the data's validation split, but has a duplicate in its training split.
Split = Literal["train", "val", "test", "leaked"]
# The label of an image that a source lists without a class, until the sources are merged.
UNLABELED = ""


@dataclass(frozen=True, slots=True)
class Record:
    """One labeled image.

    Attributes:
        path: The image file, which may be missing or corrupt.
        label: The class name.
        split: The image's split, or None if the data defines none and none was assigned yet.
        digest: The file's SHA-256 hex digest, or an empty string until the file has been hashed.
        group: The plant, trap or field whose images must all be in the same split, if any.
        duplicate_id: An ID that the image shares with its duplicates, set by `inspect_images`.
        source_indices: The indices of the sources that list the image, where the data has several.
            For a held-out image, only the sources that hold it out.
        view: The number of the perturbed version that this record represents, or 0 for the
            unmodified image.
        fingerprint: The input of the duplicate search, set by `add_fingerprints`.
        shortcut_features: The feature vector for each key of `SHORTCUT_DESCRIPTIONS`, set by
            `inspect_images`.
    """

    path: Path
    label: str
    split: Split | None = None
    digest: str = ""
    group: str | None = None
    duplicate_id: int | None = None
    source_indices: frozenset[int] = frozenset([0])
    view: int = 0
    fingerprint: Fingerprint | None = field(default=None, compare=False, repr=False)
    shortcut_features: Mapping[str, np.ndarray] | None = field(
        default=None, compare=False, repr=False
    )

    @property
    def identity(self) -> Path | int:
        """A key that is equal exactly for known duplicates: `duplicate_id`, or else `path`."""
        return self.path if self.duplicate_id is None else self.duplicate_id


def get_labels(records: Iterable[Record]) -> set[str]:
    """Return the distinct labels of `records`, without `UNLABELED`."""
    return {record.label for record in records} - {UNLABELED}


def collect_fingerprints(records: Iterable[Record]) -> dict[str, Fingerprint]:
    """Return the fingerprints of those `records` that have one, keyed by digest."""
    return {record.digest: record.fingerprint for record in records if record.fingerprint}


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def add_digest(record: Record) -> Record:
    """Return `record` with `digest` set, or unchanged if its file cannot be read.

    No error is raised here, because decoding the file later fails and reports the cause.
    """
    try:
        return replace(record, digest=compute_file_digest(record.path))
    except OSError, ValueError:
        return record


def report_unreadable_images(errors: Iterable[PhotoError]) -> None:
    """Log one warning for each of `errors`, stating that the image is left out."""
    for error in errors:
        log_warning(f"Left out. {error}")
