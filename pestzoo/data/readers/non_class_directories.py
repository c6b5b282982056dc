"""Directories of images that lie inside a dataset but are not part of it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from pestzoo._utils.logging import log_warning
from pestzoo.data.readers.path_names import find_split_names
from pestzoo.data.records import UNLABELED, Record, add_digest

Parts = tuple[str, ...]

# Training tools write plots and sample batches into subdirectories of these.
_OUTPUT_DIRECTORIES = ("runs", "lightning_logs", "mlruns", "wandb")


def drop_non_class_directories(
    directories: Mapping[Path, Parts], root: Path, class_names: Collection[str]
) -> dict[Path, Parts]:
    """Drop the output directories of training tools, and second extractions of an archive.

    Args:
        directories: For each image, the names of the directories between `root` and it.
        root: The dataset's directory.
        class_names: A model's classes, which are never treated as output directories.

    Returns:
        The entries of `directories` that remain.
    """
    kept = dict(directories)

    def drop_directory(prefix: Parts, reason: str) -> None:
        paths = [path for path, parts in kept.items() if parts[: len(prefix)] == prefix]
        if 0 < len(paths) < len(kept):
            log_warning(
                f"Left out {len(paths)} images in {root.joinpath(*prefix)}, which {reason}."
            )
            for path in paths:
                del kept[path]

    outputs = (_find_output_prefix(parts, class_names) for parts in set(kept.values()))
    for prefix in sorted(set(filter(None, outputs))):
        drop_directory(prefix, "holds a training tool's output")
    for prefix, original in _find_repeated_trees(dict(kept), root):
        drop_directory(prefix, f"repeats the files of {root.joinpath(*original)}")
    return kept


def _find_output_prefix(parts: Parts, class_names: Collection[str]) -> Parts:
    for index, name in enumerate(parts[:-1]):
        if name in _OUTPUT_DIRECTORIES and name not in class_names:
            return parts[: index + 1]
    return ()


def _find_repeated_trees(
    directories: Mapping[Path, Parts], root: Path
) -> Iterator[tuple[Parts, Parts]]:
    """Yield the prefix of each tree of images that equals another tree, and the other's prefix.

    A tree has two or more subdirectories, and may lie inside the one that it repeats. A split is
    never yielded: a validation split that repeats the training split is a leak.
    """
    trees: dict[Parts, set[Parts]] = defaultdict(set)
    for path, parts in directories.items():
        for depth in range(len(parts)):
            trees[parts[:depth]].add((*parts[depth:], path.name))
    splits = find_split_names({name for prefix in trees for name in prefix})
    prefixes_by_files: dict[frozenset[Parts], list[Parts]] = defaultdict(list)
    for prefix in sorted(trees, key=lambda prefix: (len(prefix), prefix)):
        if len({file[0] for file in trees[prefix]}) > 1 and not splits.keys() & prefix:
            files = frozenset(trees[prefix])
            # An ancestor qualifies if it consists of this tree and one more copy of its files.
            ancestors = (prefix[:depth] for depth in range(len(prefix)))
            prefixes_by_files[files] += [
                ancestor
                for ancestor in ancestors
                if len(trees[ancestor]) == 2 * len(files) and files <= trees[ancestor]
            ]
            prefixes_by_files[files].append(prefix)
    for files, prefixes in prefixes_by_files.items():
        originals: dict[tuple[str, ...], Parts] = {}
        for prefix in prefixes if prefixes[1:] else ():
            # The first file distinguishes most trees, so the others are rarely read.
            first_digest = _read_digests(root.joinpath(*prefix), [min(files)])
            original = originals.setdefault(first_digest, prefix)
            if original != prefix and (
                _read_digests(root.joinpath(*prefix), files)
                == _read_digests(root.joinpath(*original), files)
            ):
                yield prefix, original


def _read_digests(directory: Path, files: Iterable[Parts]) -> tuple[str, ...]:
    """Return each file's digest, or the path of one that cannot be read."""
    records = (add_digest(Record(directory.joinpath(*file), UNLABELED)) for file in files)
    return tuple(record.digest or str(record.path) for record in records)
