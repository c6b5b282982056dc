"""Selection of the images to score from a dataset."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo.data.readers.path_names import parse_split_name
from pestzoo.data.records import Record, Split, add_digest
from pestzoo.data.splits import SPLITS, find_label_conflicts, read_run_splits
from pestzoo.data.threads import map_with_prefetch


class Selection(NamedTuple):
    """The images to score.

    Attributes:
        split: "train", "val", "test" or "all".
        records: That split's images, and any others that belong to no split.
        run_splits: The split of each file digest in the model's training run, or None if the run's
            split file is missing.
        missing_count: The number of images that the run held out for that split, and that have
            since been deleted or modified.
        leaked_count: The number of validation images that the run excluded as duplicates of
            training images.
    """

    split: str
    records: list[Record]
    run_splits: Mapping[str, Split] | None
    missing_count: int = 0
    leaked_count: int = 0


def select_records(
    records: Sequence[Record], run_directory: Path, split_name: str | None
) -> Selection:
    """Select a split to score. The default is the first of test, val and train that exists.

    Args:
        records: The dataset's images.
        run_directory: The model's directory, which may contain the splits of its training run.
        split_name: The requested split, or "all". If it is None, each source that has no splits
            and is mostly new to the run is selected entirely, in addition to the default split.

    Raises:
        PestzooError: `split_name` is invalid, the dataset has no such split, or the run's split
            file is damaged.
    """
    requested_split = split_name and (
        "all" if split_name.lower() == "all" else parse_split_name(split_name)
    )
    if split_name and not requested_split:
        raise PestzooError(f"There is no split {split_name!r}. Choose train, val, test or all.")
    run_splits, leaked_digests = read_run_splits(run_directory) or (None, set())
    # The sources that contribute only one split, rather than all of their images.
    split_sources = {index for record in records if record.split for index in record.source_indices}
    if requested_split in (None, "test") and any(record.split == "test" for record in records):
        # The test split will be selected, so the other splits' files need not be hashed.
        records = [record for record in records if record.split in ("test", None)]
    missing_counts: Counter[str] = Counter()
    leaked_count = 0
    if run_splits is not None:
        hashed_records = list(map_with_prefetch(add_digest, records, None))
        records = [
            record
            for record in hashed_records
            if requested_split == "all"
            or record.split != "val"
            or record.digest not in leaked_digests
        ]
        leaked_count = len(hashed_records) - len(records)
        records, missing_counts = _restore_run_splits(records, run_splits)
        split_sources |= _find_run_sources(records, run_splits)

    available_splits = [
        split for split in SPLITS if any(record.split == split for record in records)
    ]
    split = requested_split or (available_splits[-1] if available_splits else "all")
    if split == "all":
        return Selection(split, list(records), run_splits)
    if split not in available_splits:
        choices = format_truncated_list([*available_splits, "all"])
        raise PestzooError(f"This data has no {split} split. Choose {choices}.")
    selected_records = [
        record
        for record in records
        if record.split == split or not (requested_split or split_sources & record.source_indices)
    ]
    return Selection(
        split,
        selected_records,
        run_splits,
        missing_counts[split],
        leaked_count if split == "val" else 0,
    )


def drop_label_conflicts(records: Sequence[Record], class_names: Collection[str]) -> list[Record]:
    """Drop each file whose exact bytes have several of the labels in `class_names`."""
    hashed_records = list(
        map_with_prefetch(
            lambda record: record if record.digest else add_digest(record), records, None
        )
    )
    conflicts = find_label_conflicts(
        record for record in hashed_records if record.label in class_names
    )
    return [record for record in hashed_records if record.digest not in conflicts]


def find_unselected_ood_records(
    records: Sequence[Record], selected_records: Sequence[Record], class_names: Collection[str]
) -> list[Record]:
    """Return the out-of-distribution images to score in addition to `selected_records`.

    They are the unselected `records` whose label is not in `class_names`, and that either belong
    to no split or have a label that `selected_records` lacks.
    """
    selected_paths = {record.path for record in selected_records}
    selected_labels = {record.label for record in selected_records}
    return [
        record
        for record in records
        if record.label not in class_names
        and record.path not in selected_paths
        and (record.split is None or record.label not in selected_labels)
    ]


def _find_run_sources(records: Sequence[Record], run_splits: Mapping[str, Split]) -> set[int]:
    """Return the indices of the sources in which at least half of the images belong to the run."""
    votes: Counter[int] = Counter()
    for record in records:
        votes.update(dict.fromkeys(record.source_indices, 1 if record.digest in run_splits else -1))
    return {index for index, vote in votes.items() if vote >= 0}


def _restore_run_splits(
    records: Sequence[Record], run_splits: Mapping[str, Split]
) -> tuple[Sequence[Record], Counter[str]]:
    """Assign the run's splits to `records`, if they are the dataset that it was trained on.

    That dataset is recognized by content, so it may have moved: it has more than half of the run's
    training images and at least one held-out image. Any other dataset is returned unchanged, even
    if it shares images with the run.

    Returns:
        The records, and the number of the run's images that are missing from each split.
    """
    digests = {record.digest for record in records}
    found_counts = Counter(run_splits.get(digest) for digest in digests)
    train_count = Counter(run_splits.values())["train"]
    has_held_out_images = found_counts["val"] or found_counts["test"]
    if 2 * found_counts["train"] <= train_count or not has_held_out_images:
        return records, Counter()
    # A validation or test split that the dataset defines takes precedence over the run's.
    predefined_splits = {record.split for record in records} - {"train"}
    restored_splits = {
        digest: split for digest, split in run_splits.items() if split not in predefined_splits
    }
    restored_records = [
        replace(record, split=restored_splits.get(record.digest, record.split))
        if record.split in (None, "train")
        else record
        for record in records
    ]
    missing_digests = restored_splits.keys() - digests
    return restored_records, Counter(restored_splits[digest] for digest in missing_digests)
