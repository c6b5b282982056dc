"""One decoding pass over a dataset, which finds its unreadable images and its duplicates."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pestzoo._utils.errors import PhotoError
from pestzoo._utils.logging import create_progress_bar
from pestzoo.data.decoding.images import load_image
from pestzoo.data.duplicates.clustering import find_connected_components, find_duplicates
from pestzoo.data.duplicates.fingerprints import THUMBNAIL_SIDE, compute_fingerprint
from pestzoo.data.records import Record, add_digest, collect_fingerprints
from pestzoo.data.shortcuts import extract_shortcut_features
from pestzoo.data.threads import map_with_prefetch

DecodeFailures = list[tuple[Record, PhotoError]]

# Roboflow names each augmented version of NAME.jpg as NAME_jpg.rf.HASH.jpg.
_ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.\w", re.IGNORECASE)


def inspect_images(
    records: Sequence[Record], workers: int | None
) -> tuple[list[Record], DecodeFailures]:
    """Decode every image once, and cluster the readable ones into sets of duplicates.

    Args:
        records: The images to inspect.
        workers: The number of decoding threads, or None for the default.

    Returns:
        The readable records, with `digest`, `fingerprint`, `shortcut_features` and `duplicate_id`
        set, and each unreadable record with its error.
    """
    readable, failures = add_fingerprints(records, workers, with_shortcut_features=True)
    set_by_digest = find_duplicates(collect_fingerprints(readable))
    links = (
        (set_by_digest[versions[0].digest], set_by_digest[version.digest])
        for versions in _group_roboflow_versions(readable)
        for version in versions
    )
    duplicate_ids = find_connected_components(len(set_by_digest), links).tolist()
    inspected = [
        replace(record, duplicate_id=duplicate_ids[set_by_digest[record.digest]])
        for record in readable
    ]
    return inspected, failures


def add_fingerprints(
    records: Sequence[Record], workers: int | None, *, with_shortcut_features: bool = False
) -> tuple[list[Record], DecodeFailures]:
    """Decode every image once, and compute its digest and its fingerprint.

    Args:
        records: The images to decode. An existing digest is reused.
        workers: The number of decoding threads, or None for the default.
        with_shortcut_features: Whether to compute `shortcut_features` too.

    Returns:
        The readable records with those fields set, and each unreadable record with its error.
    """

    def process_record(record: Record) -> tuple[Record, PhotoError | None]:
        try:
            image = load_image(record.path, min_decode_size=4 * THUMBNAIL_SIDE)
        except PhotoError as error:
            return record, error.detached()
        record = record if record.digest else add_digest(record)
        features = extract_shortcut_features(record.path, image) if with_shortcut_features else None
        fingerprint = compute_fingerprint(image)
        return replace(record, fingerprint=fingerprint, shortcut_features=features), None

    readable, failures = [], []
    with create_progress_bar("Checking images", len(records), delay=2) as progress_bar:
        for record, error in map_with_prefetch(process_record, records, workers):
            if error:
                failures.append((record, error))
            else:
                readable.append(record)
            progress_bar.update()
    return readable, failures


def _group_roboflow_versions(records: Sequence[Record]) -> list[list[Record]]:
    """Return the sets of records whose file names identify them as versions of one image.

    Unrelated images can share a name too. A set is therefore limited to one label and one source,
    and a name that over half of a class has, such as a phone's "image.jpg", is ignored.
    """
    groups = defaultdict(list)
    for record in records:
        if match := _ROBOFLOW_NAME.match(record.path.name):
            groups[match[1], record.label, record.source_indices].append(record)
    class_sizes = Counter(record.label for record in records)
    return [group for group in groups.values() if 2 * len(group) <= class_sizes[group[0].label]]
