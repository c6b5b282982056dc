"""Detection of leaks between splits, and the file in which a run records its splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import log_warning
from pestzoo._utils.text import serialize_csv
from pestzoo.data.readers import Layout
from pestzoo.data.records import Record, Split

SPLIT_FILE = "split.csv"
# In descending order of their influence on the trained model.
SPLITS: tuple[Split, ...] = ("train", "val", "test")
# Only these two cells are parsed, so the file stays readable after a spreadsheet application has
# saved it with another delimiter, quoting or encoding.
_SPLIT_AND_DIGEST = re.compile(r'\b(train|val|test|leaked)[\s,;|"]+([0-9a-f]{64})\b')


class RunSplits(NamedTuple):
    """The content of a run's `SPLIT_FILE`.

    Attributes:
        splits: The split of each SHA-256 digest. A digest that is listed in several splits gets
            the one that comes first in `SPLITS`.
        leaked_digests: The digests of the validation images that the run left out, because they
            duplicate training images.
    """

    splits: dict[str, Split]
    leaked_digests: set[str]


def count_leaked_samples(records: Sequence[Record]) -> dict[Split, int]:
    """Count the images that have a duplicate in a split that precedes their own in `SPLITS`.

    Args:
        records: Records from `inspect_images`. One without a split counts as a training record.

    Returns:
        The count for each split that has any such image.
    """
    assignments = [(record.duplicate_id, record.split or "train") for record in records]
    earliest_splits = {
        duplicate_id: split
        for split in reversed(SPLITS)
        for duplicate_id, assigned_split in assignments
        if assigned_split == split
    }
    counts = Counter(
        split for duplicate_id, split in assignments if split != earliest_splits.get(duplicate_id)
    )
    return {split: counts[split] for split in SPLITS if counts[split]}


def find_groups_across_splits(records: Sequence[Record]) -> list[str]:
    """Return the sorted names of the groups whose `records` are in more than one split."""
    assignments = {(record.group, record.split) for record in records}
    split_counts = Counter(group for group, _ in assignments if group)
    return sorted(group for group, count in split_counts.items() if count > 1)


def find_label_conflicts(records: Iterable[Record]) -> set[str]:
    """Return the digests that have several labels in `records`, and warn that they are left out."""
    paths: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        paths[record.digest].setdefault(record.label, str(record.path))
    conflicts = [digest for digest in paths if digest and len(paths[digest]) > 1]
    if conflicts:
        names = format_truncated_list(
            (" = ".join(paths[digest].values()) for digest in conflicts), 3
        )
        log_warning(f"Left out {len(conflicts)} images with conflicting labels: {names}")
    return set(conflicts)


def format_leaked_count(count: int) -> str:
    """Format a sentence on `count` leaked validation images, to append to a validation score.

    Returns:
        The sentence with a leading space, or an empty string if `count` is 0.
    """
    sentence = f" {count} more validation images duplicate training images, and are not scored."
    return sentence if count else ""


def serialize_splits(records: Sequence[Record], layout: Layout) -> bytes:
    """Serialize `records` as the content of `SPLIT_FILE`.

    Paths are relative to the root of `layout`, so the file stays valid if the data is moved.
    """
    rows = (
        (layout.format_relative_path(record.path), record.label, record.split, record.digest)
        for record in records
    )
    return serialize_csv(("path", "label", "split", "sha256"), rows)


def read_run_splits(run_directory: Path) -> RunSplits | None:
    """Read the `SPLIT_FILE` in `run_directory`.

    Returns:
        None if there is no such file, as in a checkpoint that was published or copied without it.

    Raises:
        PestzooError: The file lists no images, or has a line with a damaged split or digest.
    """
    path = run_directory / SPLIT_FILE
    if not path.exists():
        return None
    splits: dict[str, Split] = {}
    leaked_digests = set()
    for split, digest in _read_split_rows(path):
        if split == "leaked":
            leaked_digests.add(digest)
        else:
            splits[digest] = min(split, splits.get(digest, split), key=SPLITS.index)
    if not splits:
        raise PestzooError(f"{path} lists no images. Restore the file, or move it away.")
    return RunSplits(splits, leaked_digests)


def _read_split_rows(path: Path) -> Iterator[tuple[Split, str]]:
    """Yield the split and the digest of each row, skipping headers and blank lines."""
    lines = path.read_text("utf-8", "replace").lower().split("\n")
    for line_number, line in enumerate(lines, 1):
        if matches := _SPLIT_AND_DIGEST.findall(line):
            yield matches[-1]
        elif re.search("[0-9a-f]{32}", line):
            raise PestzooError(
                f"{path} was modified after training: line {line_number} lacks train, val or test "
                "followed by a complete sha256 digest. Restore the file, or move it away."
            )
