"""Merging of several sources into one dataset, in which a later source corrects labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pestzoo._utils.logging import log_info
from pestzoo.data.label_matching import normalize_label
from pestzoo.data.records import Record, add_digest, get_labels
from pestzoo.data.threads import map_with_prefetch

# A file that several sources list gets the last of these splits that any of them gives it.
_SPLIT_PRECEDENCE = (None, "train", "val", "test")


def merge_sources(sources: Sequence[tuple[str, Sequence[Record]]]) -> list[Record]:
    """Merge the records of several sources. Files with equal bytes are one image.

    Args:
        sources: The name and the records of each source. A record may be `UNLABELED`.

    Returns:
        Each image with the labels of the last source that lists it. Its split does not depend on
        the order of the sources.
    """
    images: dict[str | Path, list[Record]] = {}
    for index, (name, records) in enumerate(sources):
        listed: dict[str | Path, list[Record]] = defaultdict(list)
        for record in map_with_prefetch(add_digest, records, None):
            key = record.digest or record.path.absolute()
            listed[key].append(replace(record, source_indices=frozenset([index])))
        added_count = corrected_count = removed_count = 0
        for key, later in listed.items():
            earlier = images.get(key, [])
            old_labels, new_labels = _get_label_keys(earlier), _get_label_keys(later)
            added_count += bool(new_labels and not old_labels)
            removed_count += bool(old_labels and not new_labels)
            corrected_count += bool(old_labels and new_labels and old_labels != new_labels)
            images[key] = _merge_records(earlier, later) if earlier else later
        if index:
            log_info(
                f"{name} adds {added_count} images, and corrects the labels of {corrected_count}."
                + f" It marks {removed_count} as unlabeled, which are left out."
                * bool(removed_count)
            )
    return [record for records in images.values() for record in records]


def _get_label_keys(records: Sequence[Record]) -> set[str]:
    """Return the normalized labels, so that another spelling does not count as a correction."""
    return set(map(normalize_label, get_labels(records)))


def _merge_records(earlier: Sequence[Record], later: Sequence[Record]) -> list[Record]:
    """Return one record for each label in `later`, with the split and the group of both."""
    records = [*earlier, *later]
    split = max((record.split for record in records), key=_SPLIT_PRECEDENCE.index)
    group = next((record.group for record in records if record.group), None)
    split_records = [record for record in records if record.split in ("val", "test")] or records
    indices = frozenset().union(*(record.source_indices for record in split_records))
    return [
        replace(record, split=split, group=group, source_indices=indices)
        for record in {record.label: record for record in later}.values()
    ]
