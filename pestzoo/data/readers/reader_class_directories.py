"""The reader for class directories, with or without split directories."""

import re
from collections.abc import Collection, Sequence
from itertools import count, groupby, pairwise
from pathlib import Path

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import format_option, log_info, log_warning
from pestzoo.data.files import NON_IMAGE_SUFFIXES, find_files, is_image_file
from pestzoo.data.label_matching import match_labels
from pestzoo.data.readers.errors import MissingLabelsError, UnusedLabelFileError
from pestzoo.data.readers.label_cleanup import mark_unlabeled
from pestzoo.data.readers.non_class_directories import drop_non_class_directories
from pestzoo.data.readers.options import ReaderOptions
from pestzoo.data.readers.path_names import (
    decode_directory_name,
    find_split_names,
    is_unlabeled_name,
    parse_split_name,
)
from pestzoo.data.readers.reader import Reader
from pestzoo.data.readers.unused_files import (
    describe_unused_label_file,
    require_no_unused_label_file,
)
from pestzoo.data.records import Record, Split, get_labels

# The components of a directory's path, relative to the dataset's root.
Parts = tuple[str, ...]
# For each directory with images, the components that may still form its class name. Wrapper and
# split directories are removed from them step by step.
ClassParts = dict[Parts, Parts]

# Loaders that need class directories make people put unlabeled images into a dummy one.
_PLACEHOLDER_NAME = re.compile(
    r"\d+|(unknown|all|any|none|dummy|misc|class(es)?|predict|data|files|images?|imgs?|photos"
    r"|test|val|folder|dir|[\W_])+",
    re.IGNORECASE,
)


class ClassDirectoryReader(Reader):
    """Read the images in `<class>/`, `<split>/<class>/` or `<class>/<split>/` below `source`.

    A single directory around the classes is skipped, unless it is one of the model's classes.
    """

    def matches_layout(self) -> bool:
        """Return whether the search for label files is over. This reader is the fallback."""
        return self.is_innermost_directory

    def read_records(self) -> list[Record]:
        """Return one record per image in a class directory.

        Raises:
            UnusedLabelFileError: A file may label the images differently from the directories.
            PestzooError: There are no class directories, their depth is ambiguous, or the
                `columns` option asks for a table.
        """
        root, options = self.source, self.options
        if options.columns:
            raise PestzooError(
                f"{format_option('columns')} applies to a table, but {root} has no table that "
                "lists images."
            )
        try:
            records = _read_class_directories(root, options)
        except PestzooError as error:
            if not (description := describe_unused_label_file(root)):
                raise
            if not isinstance(error, MissingLabelsError):
                description += f" If it holds no labels: {error}"
            raise UnusedLabelFileError(description) from error
        # An explicit class_depth or a model's classes confirm that the directories are the classes.
        if not (options.class_depth or match_labels(get_labels(records), options.class_names)):
            require_no_unused_label_file(root, records)
        return records


def _read_class_directories(root: Path, options: ReaderOptions) -> list[Record]:
    directory_by_image, unknown_files = _scan_files(root)
    directory_by_image = drop_non_class_directories(directory_by_image, root, options.class_names)
    # An archive often repeats a directory's name, as in Train/Train.
    class_parts = {
        directory: tuple(decode_directory_name(name) for name, _ in groupby(directory))
        for directory in directory_by_image.values()
    }
    class_parts = _select_plantvillage_color(class_parts, root)
    labels, splits = _infer_labels_and_splits(class_parts, root, options)

    records, unlabeled_images = [], []
    for path, directory in directory_by_image.items():
        if label := labels.get(directory):
            records.append(Record(path, label, splits.get(directory)))
        elif directory in class_parts:
            unlabeled_images.append(path)
    if not options.allows_unknown_classes:
        records = _drop_placeholder_classes(records, options.class_names)
    pattern = root / "<split>" / "<class>" if splits else root / "<class>"
    if not records:
        raise MissingLabelsError(
            f"The images in {root} have no labels. Put each in a directory {pattern}, or add a "
            "table with the columns file and label."
        )
    if unlabeled_images:
        log_warning(
            f"Left out {len(unlabeled_images)} images that are not in a directory {pattern}: "
            f"{format_truncated_list(unlabeled_images, 3)}"
        )
    if unknown_files:
        log_warning(
            f"Left out {len(unknown_files)} files that are not images of a known type: "
            f"{format_truncated_list(unknown_files, 3)}"
        )
    return mark_unlabeled(records, options.class_names)


def _scan_files(root: Path) -> tuple[dict[Path, Parts], list[Path]]:
    """Return the directory of each image, and the files of unknown type in subdirectories."""
    directory_by_image = {}
    unknown_files = []
    for path in find_files(root, log_skipped=True):
        if is_image_file(path):
            directory_by_image[path] = path.parts[len(root.parts) : -1]
        elif path.parent != root and path.suffix.lower() not in NON_IMAGE_SUFFIXES:
            unknown_files.append(path)
    if not directory_by_image:
        raise MissingLabelsError(
            f"There are no images in {root}. Pass a directory with one subdirectory per class."
        )
    return directory_by_image, unknown_files


def _select_plantvillage_color(class_parts: ClassParts, root: Path) -> ClassParts:
    """Keep only `color/`, if it is next to `grayscale/` or `segmented/` as in PlantVillage."""
    parents = {parts[:-1] for parts in class_parts.values()}
    for parent in sorted(parents):
        versions = {(*parent[:-1], "grayscale"), (*parent[:-1], "segmented")}
        if parent[-1:] == ("color",) and versions & parents:
            log_info(f"{root} has each image in several versions. Only {'/'.join(parent)} is read.")
            return {
                directory: parts[len(parent) :]
                for directory, parts in class_parts.items()
                if parts[: len(parent)] == parent
            }
    return class_parts


def _infer_labels_and_splits(
    class_parts: ClassParts, root: Path, options: ReaderOptions
) -> tuple[dict[Parts, str], dict[Parts, Split]]:
    """Return the label and the split of each directory. A label may be empty or absent."""
    class_names = options.class_names
    two_level_names = {"/".join(pair) for parts in class_parts.values() for pair in pairwise(parts)}
    depth = options.class_depth or (2 if match_labels(two_level_names, class_names) else 1)
    class_parts = _strip_wrapper_directories(class_parts, class_names, depth)
    splits, class_parts = _extract_splits(class_parts)
    class_parts = _strip_wrapper_directories(class_parts, class_names, depth)
    if not (options.class_depth or class_names):
        _require_unambiguous_depth(class_parts.values(), root)
    # The label of rust/unsure/ keeps its marker, so that `mark_unlabeled` finds it.
    labels = {
        directory: "/".join(parts if any(map(is_unlabeled_name, parts[depth:])) else parts[:depth])
        for directory, parts in class_parts.items()
    }
    return labels, splits


def _strip_wrapper_directories(
    class_parts: ClassParts, class_names: Collection[str], class_depth: int
) -> ClassParts:
    """Remove the leading directories that all classes share, which archives often add."""
    while True:
        non_empty = [parts for parts in class_parts.values() if parts]
        top_names = {parts[0] for parts in non_empty}
        deep_count = sum(len(parts) > class_depth for parts in non_empty)
        # A wrapper may hold a preview image next to its classes. But a directory with images and
        # only one subdirectory is a class.
        if len(top_names) != 1 or deep_count < min(2, len(non_empty)):
            return class_parts
        (name,) = top_names
        if parse_split_name(name) or is_unlabeled_name(name) or match_labels([name], class_names):
            return class_parts
        class_parts = {directory: parts[1:] for directory, parts in class_parts.items()}


def _extract_splits(class_parts: ClassParts) -> tuple[dict[Parts, Split], ClassParts]:
    """Return the split of each directory, and its parts without the split's name.

    If the dataset has split directories, the directories outside them are dropped.
    """
    split_by_name = find_split_names({name for parts in class_parts.values() for name in parts})
    split_indices = {
        directory: next(index for index, name in enumerate(parts) if name in split_by_name)
        for directory, parts in class_parts.items()
        if not split_by_name.keys().isdisjoint(parts)
    }
    splits = {
        directory: split_by_name[class_parts[directory][index]]
        for directory, index in split_indices.items()
    }
    # A class may be named "test", but "train" is a split even without class directories in it.
    has_top_level_splits = any(
        splits[directory] == "train" or len(class_parts[directory]) > 1
        for directory, index in split_indices.items()
        if index == 0
    )
    has_nested_splits = "train" in splits.values() and 2 * len(splits) > len(class_parts)
    if not (has_top_level_splits or has_nested_splits):
        return {}, class_parts
    return splits, {
        directory: class_parts[directory][:index] + class_parts[directory][index + 1 :]
        for directory, index in split_indices.items()
    }


def _require_unambiguous_depth(all_parts: Collection[Parts], root: Path) -> None:
    """Check that the class directories have no subdirectories that could be classes too.

    Subdirectories may be classes, or dates and sites. A name that all classes share is neither,
    and is only logged.
    """
    labeled = [parts for parts in all_parts if parts and not any(map(is_unlabeled_name, parts))]
    if len({parts[1:] for parts in labeled}) > 1:
        depth = next(stop for stop in count(2) if len({parts[1:stop] for parts in labeled}) > 1)
        examples = sorted({"/".join(parts[:depth]) for parts in labeled if len(parts) >= depth})
        raise PestzooError(
            f"In {root}, it is ambiguous whether these subdirectories are classes: "
            f"{format_truncated_list(examples, 4)}. If they are, pass "
            f"{format_option('class_depth', depth)}. If they are dates, sites or similar, pass "
            f"{format_option('class_depth', 1)}. If one directory holds the whole dataset, pass "
            "its path instead."
        )
    if labeled and len(labeled[0]) > 1:
        log_info(
            f"Subdirectories belong to their parent's class. To make {'/'.join(labeled[0][:2])} a "
            f"class, pass {format_option('class_depth', 2)}."
        )


def _drop_placeholder_classes(
    records: Sequence[Record], class_names: Collection[str]
) -> list[Record]:
    """Drop a held-out split whose only directory is a placeholder, such as `test/0/`."""
    training_labels = {record.label for record in records if record.split == "train"}
    kept = list(records)
    for split in ("val", "test") if training_labels else ():
        held_out = [record for record in records if record.split == split]
        labels = {record.label for record in held_out}
        is_placeholder = len(labels) == 1 and _PLACEHOLDER_NAME.fullmatch(min(labels))
        if is_placeholder and not match_labels(labels, {*training_labels, *class_names}):
            log_warning(
                f"Left out {len(held_out)} images under {min(labels)!r} as unlabeled: it is the "
                f"only directory of the {split} split, and not a class of the train split."
            )
            kept = [record for record in kept if record.split != split]
    return kept
