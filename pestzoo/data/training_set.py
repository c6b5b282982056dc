"""Validation, cleaning and subsampling of the records of a training run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import format_option, log_warning
from pestzoo.data.holdout import assign_splits
from pestzoo.data.inspection import inspect_images
from pestzoo.data.readers import Layout
from pestzoo.data.readers.path_names import require_known_labels
from pestzoo.data.records import Record, report_unreadable_images
from pestzoo.data.shortcuts import SHORTCUT_DESCRIPTIONS, find_shortcuts
from pestzoo.data.splits import (
    count_leaked_samples,
    find_groups_across_splits,
    find_label_conflicts,
)


def resolve_class_names(layout: Layout, test_fraction: float) -> list[str]:
    """Check that a dataset can be trained on, without opening any image.

    Args:
        layout: The dataset.
        test_fraction: The fraction of images that the run would hold out for testing.

    Returns:
        The sorted labels of the training split.

    Raises:
        PestzooError: There are fewer than two training classes, another split has a label that
            the training split lacks, or `test_fraction` is set for data that has a test split.
    """
    labels = sorted(_get_training_labels(layout.records))
    if not labels:
        raise PestzooError(
            f"{layout.name} has splits, but no train directory or training rows with labels."
        )
    if len(labels) == 1:
        raise PestzooError(
            f"{layout.name} has only one class, {labels[0]!r}. Training needs at least two: "
            "pass a directory that has one subdirectory per class, or a table."
        )
    require_known_labels(layout.records, labels, "The train split has")
    if test_fraction and any(record.split == "test" for record in layout.records):
        raise PestzooError(
            f"{layout.name} has its own test split. Omit {format_option('test_fraction')}."
        )
    return labels


def validate_and_split(
    records: Sequence[Record], val_fraction: float, test_fraction: float, workers: int | None
) -> list[Record]:
    """Apply `validate_records`, drop the leaked validation images, and apply `assign_splits`."""
    validated = validate_records(records, workers)
    unleaked = [record for record in validated if record.split != "leaked"]
    return assign_splits(unleaked, val_fraction, test_fraction)


def validate_records(records: Sequence[Record], workers: int | None) -> list[Record]:
    """Drop the images that cannot be used, and warn of anything that would inflate the scores.

    Args:
        records: The images of all splits.
        workers: The number of decoding threads, or None for the default.

    Returns:
        The inspected records, without unreadable images, duplicates of another source's held-out
        images, and files with conflicting labels. A validation image that duplicates a training
        image has the split "leaked".

    Raises:
        PestzooError: A class has no training image left.
    """
    readable = _drop_unreadable_images(records, workers)
    cleaned = _resolve_duplicates(readable)
    _warn_of_leaks(cleaned)
    _warn_of_shortcuts(cleaned)
    return cleaned


def sample_balanced(records: Sequence[Record], max_count: int) -> list[Record]:
    """Select up to `max_count` of `records`, round-robin over the classes.

    Within a class, records are taken in digest order, with perturbed views after the originals.
    """
    class_counts: Counter[str] = Counter()

    def assign_round(record: Record) -> int:
        class_counts[record.label] += 1
        return class_counts[record.label]

    ordered = sorted(records, key=lambda record: (record.view, record.digest))
    return sorted(ordered, key=assign_round)[:max_count]


def _get_training_labels(records: Sequence[Record]) -> set[str]:
    return {record.label for record in records if record.split in (None, "train")}


def _require_training_classes(
    original: Sequence[Record], remaining: Sequence[Record], explanation: str
) -> None:
    """Raise an error that ends in `explanation` if `remaining` lacks a class of `original`."""
    if lost_labels := sorted(_get_training_labels(original) - _get_training_labels(remaining)):
        names = format_truncated_list(map(repr, lost_labels))
        raise PestzooError(f"No training image of {names} {explanation}")


def _drop_unreadable_images(records: Sequence[Record], workers: int | None) -> list[Record]:
    """Inspect `records`, report those that cannot be decoded, and return the others."""
    readable, failures = inspect_images(records, workers)
    report_unreadable_images(error for _, error in failures)
    _require_training_classes(
        records, readable, "can be read. Replace the files, or remove that class."
    )
    return readable


def _resolve_duplicates(records: Sequence[Record]) -> list[Record]:
    """Drop or mark the duplicates that cross sources, splits or labels."""
    remaining = _drop_cross_source_duplicates(records)
    remaining = _mark_leaked_validation(remaining)
    remaining = _drop_label_conflicts(remaining)
    _require_training_classes(
        records,
        remaining,
        "remains, since each duplicates an image of another class or a held-out image. "
        "List them with pestzoo audit.",
    )
    return remaining


def _drop_cross_source_duplicates(records: Sequence[Record]) -> list[Record]:
    """Drop each training image of which only other sources hold out a duplicate."""
    held_out_by: dict[object, set[int]] = defaultdict(set)
    for record in records:
        if record.split in ("val", "test"):
            held_out_by[record.identity] |= record.source_indices
    remaining = [
        record
        for record in records
        if record.identity not in held_out_by
        or not record.source_indices.isdisjoint(held_out_by[record.identity])
    ]
    if dropped_count := len(records) - len(remaining):
        log_warning(f"Left out {dropped_count} duplicates of images that another source holds out.")
    return remaining


def _mark_leaked_validation(records: Sequence[Record]) -> list[Record]:
    """Move each validation image that duplicates a training image to the split "leaked"."""
    training_identities = {record.identity for record in records if record.split in (None, "train")}
    marked = [
        replace(record, split="leaked")
        if record.split == "val" and record.identity in training_identities
        else record
        for record in records
    ]
    counts = Counter(record.split for record in marked)
    if counts["leaked"]:
        message = (
            f"Left out {counts['leaked']} of the {counts['leaked'] + counts['val']} validation "
            "images, which are duplicates of training images. List them with pestzoo audit."
        )
        if not counts["val"]:
            message += " The run proceeds as if the data had no validation split."
        log_warning(message)
    return marked


def _drop_label_conflicts(records: Sequence[Record]) -> list[Record]:
    """Drop the training and validation images whose file has several labels outside "test"."""
    conflicts = find_label_conflicts(record for record in records if record.split != "test")
    return [
        record
        for record in records
        if record.split in ("test", "leaked") or record.digest not in conflicts
    ]


def _warn_of_leaks(records: Sequence[Record]) -> None:
    """Warn of test images with a duplicate in another split, and of groups in several splits."""
    if leaked_count := count_leaked_samples(records).get("test"):
        log_warning(
            f"The data's own splits leak: {leaked_count} test images have a duplicate in train or "
            "val, which inflates the test score. List them with pestzoo audit."
        )
    if groups := find_groups_across_splits(records):
        log_warning(
            "The data's own splits leak: these groups are in more than one split: "
            f"{format_truncated_list(groups)}."
        )


def _warn_of_shortcuts(records: Sequence[Record]) -> None:
    """Warn if the image border or the file properties predict the labels."""
    descriptions = [
        SHORTCUT_DESCRIPTIONS[name]
        for name, shortcut in find_shortcuts(records).items()
        if shortcut["is_high"]
    ]
    if descriptions:
        log_warning(
            f"Warning: the images' {' and their '.join(descriptions)} alone can predict the class. "
            "A model may learn this shortcut, and fail in the field. See pestzoo audit."
        )
