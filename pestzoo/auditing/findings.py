"""The result types of an audit, and their formatting as text."""

from collections.abc import Iterator
from typing import TypedDict

from pestzoo._utils.errors import format_truncated_list
from pestzoo.data.records import Split
from pestzoo.data.shortcuts import SHORTCUT_DESCRIPTIONS, Shortcut

MAX_LISTED_SETS = 10


class AuditedImage(TypedDict):
    """One file in a `DuplicateSet`. `split` is None if the data defines no splits."""

    path: str
    label: str
    split: Split | None


class DuplicateSet(TypedDict):
    """Two or more files that show the same image.

    Attributes:
        photos: The files.
        exact: Whether all files have identical bytes.
        crosses_splits: Whether the files are in more than one split.
        conflicting_labels: Whether the files have more than one label.
    """

    photos: list[AuditedImage]
    exact: bool
    crosses_splits: bool
    conflicting_labels: bool


class Audit(TypedDict):
    """The result of `pestzoo.audit`.

    Attributes:
        photos: The number of images that the data lists, including unreadable ones.
        counts: The number of images by split and then by class. The split is "all" if the data
            defines no splits.
        unreadable: The `path` and the `error` of each image that is missing or cannot be decoded.
        copies: The sets of duplicates. Those that cross splits or have conflicting labels come
            first.
        leaked: The number of "val" images with a duplicate in "train", and of "test" images with
            one in "train" or "val".
        groups_across_splits: The values of a table's group column that occur in several splits.
        shortcuts: How well the image "border", and the format and size of the "file", predict
            the label. Each has `accuracy`, `majority`, `photos`, `classes` and `is_high`.
    """

    photos: int
    counts: dict[str, dict[str, int]]
    unreadable: list[dict[str, str]]
    copies: list[DuplicateSet]
    leaked: dict[Split, int]
    groups_across_splits: list[str]
    shortcuts: dict[str, Shortcut]


def build_count_table(audit: Audit) -> list[list[str]]:
    """Tabulate the image counts of `audit`, with one column per split.

    Returns:
        A header row, one row per class, and a row of totals. The class name is the last column,
        so that its variable width does not misalign the counts.
    """
    columns = audit["counts"].values()
    labels = sorted({label for column in columns for label in column})
    rows = [[*(str(column.get(label, 0)) for column in columns), label] for label in labels]
    totals = [*(str(sum(column.values())) for column in columns), f"in {len(labels)} classes"]
    return [[*audit["counts"], "class"], *rows, totals]


def format_findings(audit: Audit) -> Iterator[str]:
    """Yield one summary line for each finding of `audit`."""
    duplicate_sets = audit["copies"]
    exact_count = sum(entry["exact"] for entry in duplicate_sets)
    near_count = len(duplicate_sets) - exact_count
    image_count = sum(len(entry["photos"]) for entry in duplicate_sets)
    conflict_count = sum(entry["conflicting_labels"] for entry in duplicate_sets)
    cross_split_count = sum(entry["crosses_splits"] for entry in duplicate_sets)
    yield f"Unreadable images: {len(audit['unreadable'])} of {audit['photos']}."
    yield (
        f"Sets of duplicates: {len(duplicate_sets)} ({exact_count} exact, {near_count} near), "
        f"with {image_count} images."
    )
    yield f"Sets with conflicting labels: {conflict_count}."
    if len(audit["counts"]) > 1:
        yield f"Sets that cross splits: {cross_split_count}."
    for split, leaked_count in audit["leaked"].items():
        split_size = sum(audit["counts"][split].values())
        earlier_splits = "train or val" if split == "test" else "train"
        yield (
            f"Leak: {leaked_count} of the {split_size} {split} images have a duplicate in "
            f"{earlier_splits}, which inflates the {split} score."
        )
    if groups := audit["groups_across_splits"]:
        yield f"Leak: these groups are in more than one split: {format_truncated_list(groups)}."
    for name, shortcut in audit["shortcuts"].items():
        yield _format_shortcut(name, shortcut)


def format_duplicate_heading(duplicate_set: DuplicateSet) -> str:
    """Describe `duplicate_set` in a phrase such as "Exact duplicates, across splits"."""
    phrases = ["Exact duplicates" if duplicate_set["exact"] else "Near-duplicates"]
    if duplicate_set["crosses_splits"]:
        phrases.append("across splits")
    if duplicate_set["conflicting_labels"]:
        phrases.append("with conflicting labels")
    return ", ".join(phrases)


def format_audit_lines(audit: Audit) -> Iterator[str]:
    """Yield the console output for `audit`, which lists up to `MAX_LISTED_SETS` duplicate sets."""
    for *counts, label in build_count_table(audit):
        yield "".join(f"{count:>7}" for count in counts) + f"  {label}"
    for duplicate_set in audit["copies"][:MAX_LISTED_SETS]:
        yield ""
        yield f"{format_duplicate_heading(duplicate_set)}:"
        for image in duplicate_set["photos"]:
            yield f"  {image['path']}  {image['split'] or '-'}  {image['label']}"
    yield ""
    yield from (entry["error"] for entry in audit["unreadable"])
    yield from format_findings(audit)


def _format_shortcut(name: str, shortcut: Shortcut) -> str:
    prefix = "Shortcut: the" if shortcut["is_high"] else "The"
    line = (
        f"{prefix} {SHORTCUT_DESCRIPTIONS[name]} alone can predict {shortcut['accuracy']:.1%} of "
        f"the labels, against {shortcut['majority']:.1%} for the majority class."
    )
    if shortcut["classes"]:
        line += f" It identifies {format_truncated_list(map(repr, shortcut['classes']), 10)}."
    return line
