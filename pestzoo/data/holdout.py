"""Stratified hold-out splits and cross-validation folds that keep duplicates and groups intact."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import log_warning
from pestzoo.data.duplicates.clustering import find_connected_components
from pestzoo.data.records import Record, Split

# A class with fewer distinct files stays in the training split.
MIN_CLASS_SIZE_TO_SPLIT = 3
# A larger set of duplicates with several labels is taken to be the frames of a fixed camera, such
# as an insect trap's, and not a labeling error.
MAX_LABEL_CONFLICT_SIZE = 20


@dataclass
class _Cluster:
    """Training records that must be assigned to the same split or fold.

    Attributes:
        indices: The indices of the records.
        class_counts: The number of distinct files for each label.
        split: The split that the cluster is currently assigned to.
    """

    indices: list[int]
    class_counts: Counter[str]
    split: Split = "train"


def assign_splits(
    records: Sequence[Record], val_fraction: float, test_fraction: float
) -> list[Record]:
    """Assign a split to every record, holding out images from each training class as needed.

    The result depends on the file digests only, and not on a seed or on file names.

    Args:
        records: Records with digests. One without a split counts as a training record.
        val_fraction: The fraction of each class to hold out, if no record is in "val" yet.
        test_fraction: The fraction of each class to hold out, if no record is in "test" yet.

    Returns:
        The records in their original order, each with its split.

    Raises:
        PestzooError: No image can be held out for a requested split.
    """
    records = [replace(record, split=record.split or "train") for record in records]
    existing_splits = {record.split for record in records}
    requested_fractions: dict[Split, float] = {"val": val_fraction, "test": test_fraction}
    fractions = {
        split: fraction
        for split, fraction in requested_fractions.items()
        if fraction and split not in existing_splits
    }
    if not fractions:
        return records

    clusters = _find_eligible_clusters(records)
    training_labels = {record.label for record in records if record.split == "train"}
    for split, fraction in fractions.items():
        held_out_counts = _hold_out_clusters(clusters, split, fraction)
        purpose = "validation" if split == "val" else "testing"
        if not held_out_counts:
            raise PestzooError(
                f"There are too few images to hold any out for {purpose}. At least one class needs "
                f"{MIN_CLASS_SIZE_TO_SPLIT} images, not all of one group or duplicates of one "
                "image, and every class must keep a training image."
            )
        if missing_labels := sorted(training_labels - held_out_counts.keys()):
            log_warning(
                f"Too few distinct images or groups to hold any out for {purpose}, so these "
                f"classes stay in training: {format_truncated_list(map(repr, missing_labels), 20)}"
            )
    for cluster in clusters:
        for index in cluster.indices:
            records[index] = replace(records[index], split=cluster.split)
    return records


def make_folds(records: Sequence[Record], max_fold_count: int) -> list[list[int]]:
    """Assign training images to cross-validation folds, keeping duplicates and groups together.

    Args:
        records: The training images.
        max_fold_count: The maximum number of folds.

    Returns:
        The indices of each fold's records. An image is in no fold if it could not be scored. But
        a group is assigned whole, so a fold may hold every image of a class, which is not scored.

    Raises:
        PestzooError: No image can be scored.
    """
    class_sizes = Counter(record.label for record in records)
    clusters = sorted(_find_eligible_clusters(records), key=lambda entry: min(entry.class_counts))
    # With more folds than a typical class has clusters, each fold would remove training images
    # from only some classes, which biases the predictions against exactly those classes.
    median_cluster_count = median_low(_count_clusters_per_class(clusters).values() or [0])
    fold_count = min(max_fold_count, max(2, median_cluster_count))
    folds: list[list[int]] = [[] for _ in range(fold_count)]

    def find_exhausted_classes(indices: Sequence[int]) -> set[str]:
        """Return the labels that have no training image left once `indices` are held out."""
        counts = Counter(records[index].label for index in indices)
        return {label for label in counts if counts[label] == class_sizes[label]}

    for cluster in clusters:
        unscorable_labels = find_exhausted_classes(cluster.indices)
        if cluster.class_counts.keys() <= unscorable_labels:
            continue
        # The clusters are sorted by label, so using the smallest valid fold stratifies the folds.
        for fold in sorted(folds, key=len):
            exhausted_labels = find_exhausted_classes(fold + cluster.indices)
            is_unchanged = exhausted_labels == unscorable_labels | find_exhausted_classes(fold)
            if is_unchanged and len(class_sizes) - len(exhausted_labels) >= 2:
                fold += cluster.indices
                break
    if not any(folds):
        raise PestzooError(
            "There are too few images to score a model: holding out any image, with its group and "
            "its duplicates, would leave its class without training images, or only one class."
        )
    scored_labels = (
        {records[index].label for index in fold} - find_exhausted_classes(fold) for fold in folds
    )
    if unscored_labels := sorted(set(class_sizes).difference(*scored_labels)):
        names = format_truncated_list(map(repr, unscored_labels), 20)
        log_warning(f"Too few distinct images or groups to score these classes: {names}")
    return [fold for fold in folds if fold]


def _find_linked_indices(records: Sequence[Record]) -> list[list[int]]:
    """Partition the indices of `records` by shared digest, duplicate ID or training group."""
    first_indices: dict[Hashable, int] = {}
    links = []
    for index, record in enumerate(records):
        if record.split == "leaked":
            continue
        training_group = record.group if record.split == "train" else None
        keys = {"digest": record.digest, "duplicate": record.duplicate_id, "group": training_group}
        links += [
            (index, first_indices.setdefault((name, value), index))
            for name, value in keys.items()
            if value is not None
        ]
    components = defaultdict(list)
    for index, component in enumerate(find_connected_components(len(records), links).tolist()):
        components[component].append(index)
    return list(components.values())


def _find_eligible_clusters(records: Sequence[Record]) -> list[_Cluster]:
    """Return the clusters that may be held out, in descending order of their largest digest.

    That order is pseudorandom, but depends on no seed, file name or library version.
    """
    clusters = []
    for indices in _find_linked_indices(records):
        training_indices = [index for index in indices if records[index].split == "train"]
        members = [records[index] for index in training_indices]
        distinct_files = {(member.digest, member.label) for member in members}
        class_counts = Counter(label for _, label in distinct_files)
        # An image with a duplicate under another label or in another split would bias the score.
        # A cluster with a group stays eligible, so that one such image does not exclude the group.
        has_label_conflict = len(class_counts) > 1 and len(members) <= MAX_LABEL_CONFLICT_SIZE
        is_biased = has_label_conflict or len(training_indices) < len(indices)
        if members and (not is_biased or any(member.group for member in members)):
            clusters.append(_Cluster(training_indices, class_counts))
    return sorted(
        clusters,
        key=lambda cluster: max(records[index].digest for index in cluster.indices),
        reverse=True,
    )


def _count_clusters_per_class(clusters: Sequence[_Cluster]) -> Counter[str]:
    """Count, for each label, the clusters that contain it and are still in the training split."""
    return Counter(
        label for cluster in clusters if cluster.split == "train" for label in cluster.class_counts
    )


def _hold_out_clusters(
    clusters: Sequence[_Cluster], split: Split, fraction: float
) -> Mapping[str, int]:
    """Move about `fraction` of each class to `split`, by updating `clusters` in place.

    Every class keeps at least one training cluster.

    Returns:
        The number of distinct files that were moved, for each label that has any.
    """
    class_sizes = Counter(label for entry in clusters for label in entry.class_counts.elements())
    target_counts = {label: max(1, round(fraction * size)) for label, size in class_sizes.items()}
    splittable_labels = {
        label for label, size in class_sizes.items() if size >= MIN_CLASS_SIZE_TO_SPLIT
    }
    training_cluster_counts = _count_clusters_per_class(clusters)
    held_out_counts: Counter[str] = Counter()

    def try_hold_out(cluster: _Cluster) -> None:
        labels = cluster.class_counts.keys()
        if cluster.split == "train" and all(training_cluster_counts[label] > 1 for label in labels):
            cluster.split = split
            held_out_counts.update(cluster.class_counts)
            training_cluster_counts.subtract(labels)

    def is_splittable(cluster: _Cluster) -> bool:
        return cluster.class_counts.keys() <= splittable_labels

    # Greedily move each cluster that reduces the L1 distance to the target counts.
    for cluster in filter(is_splittable, clusters):
        distance_change = 0
        for label, count in cluster.class_counts.items():
            deficit = target_counts[label] - held_out_counts[label]
            distance_change += abs(deficit - count) - abs(deficit)
        if distance_change < 0:
            try_hold_out(cluster)

    # A class whose clusters all exceed its target gets the smallest one that is at most half of it.
    # If the split is still empty, it gets any cluster, even one that includes a too small class.
    for cluster in sorted(
        clusters, key=lambda entry: (not is_splittable(entry), entry.class_counts.total())
    ):
        covers_missing_classes = is_splittable(cluster) and all(
            not held_out_counts[label] and 2 * count <= class_sizes[label]
            for label, count in cluster.class_counts.items()
        )
        is_fallback = not held_out_counts and not splittable_labels.isdisjoint(cluster.class_counts)
        if covers_missing_classes or is_fallback:
            try_hold_out(cluster)
    return held_out_counts
