"""The overlap between the scored images and a model's training and validation images."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pestzoo.checkpoint.format import Checkpoint
from pestzoo.data.duplicates.clustering import find_duplicates
from pestzoo.data.duplicates.fingerprints import FINGERPRINT_FILE, read_fingerprint_file
from pestzoo.data.inspection import add_fingerprints
from pestzoo.data.records import Record, Split, collect_fingerprints
from pestzoo.data.splits import SPLIT_FILE, SPLITS
from pestzoo.inference.exported_model import ExportedModel


class TrainingOverlap(NamedTuple):
    """How many scored images a model's run used, directly or as a duplicate.

    Attributes:
        train_count: The number that were used for training, or None if it is unknown.
        validation_count: The number that were used to select the epoch, or None if it is unknown.
        description: The counts and their caveats as text.
    """

    train_count: int | None
    validation_count: int | None
    description: str


def count_training_overlap(
    records: Sequence[Record],
    run_directory: Path,
    run_splits: Mapping[str, Split] | None,
    checkpoint: Checkpoint | ExportedModel,
) -> TrainingOverlap:
    """Count the scored images that occur in a run's training and validation splits.

    Args:
        records: The scored images, with their digests.
        run_directory: The model's directory, which may contain the fingerprints of its images.
        run_splits: The split of each file digest in the run, or None if that is unknown.
        checkpoint: The evaluated checkpoint or ONNX file.

    Returns:
        The overlap. If some overlap may be undetected, a count of 0 becomes None.
    """
    if isinstance(checkpoint, ExportedModel):
        description = (
            "An ONNX file does not list its images, and may have been trained on any of them."
        )
        return TrainingOverlap(None, None, description)
    if dataset := checkpoint.pretraining_dataset:
        description = f"Images from the web may be in {dataset}, which the model was trained on."
        return TrainingOverlap(None, None, description)
    if run_splits is None:
        description = f"Without the run's {SPLIT_FILE}, the overlap with its images is unknown."
        return TrainingOverlap(None, None, description)
    caveats = []
    if (fingerprint_path := run_directory / FINGERPRINT_FILE).exists():
        run_splits = _extend_splits_to_duplicates(run_splits, records, fingerprint_path)
    else:
        caveats.append(f"Without the run's {FINGERPRINT_FILE}, edited duplicates are not detected.")
    if checkpoint.training.get("from_checkpoint", False):
        caveats.append("The run started from another checkpoint, which may have seen any of them.")
    if "teacher" in checkpoint.training:
        caveats.append("The model was distilled from a teacher, whose own images were not checked.")

    split_counts = Counter(run_splits.get(record.digest) for record in records)
    train_count, validation_count = split_counts["train"], split_counts["val"]
    counts = {"trained": train_count, "selected": validation_count}
    sentences = []
    if usage := " and ".join(f"{verb} on {count}" for verb, count in counts.items() if count):
        sentences.append(
            f"The model was {usage} of them, or on duplicates, so these metrics are optimistic."
        )
    elif not caveats:
        sentences.append(
            "The model was neither trained nor selected on any of these images, or on a duplicate."
        )
    description = " ".join(sentences + caveats)
    if caveats:
        return TrainingOverlap(train_count or None, validation_count or None, description)
    return TrainingOverlap(train_count, validation_count, description)


def _extend_splits_to_duplicates(
    run_splits: Mapping[str, Split], records: Sequence[Record], fingerprint_path: Path
) -> dict[str, Split]:
    """Return `run_splits` extended to the near-duplicates among `records` and the run's images.

    All images of a duplicate cluster get the first of train, val and test that any of them has.
    """
    fingerprints = read_fingerprint_file(fingerprint_path)
    new_records, _ = add_fingerprints(
        [record for record in records if record.digest not in fingerprints], None
    )
    query_digests = {
        record.digest for record in records if run_splits.get(record.digest) != "train"
    }
    clusters = find_duplicates(
        fingerprints | collect_fingerprints(new_records), query_digests=query_digests
    )
    cluster_splits = {
        cluster: split
        for split in reversed(SPLITS)
        for digest, cluster in clusters.items()
        if run_splits.get(digest) == split
    }
    duplicate_splits = {
        digest: cluster_splits[cluster]
        for digest, cluster in clusters.items()
        if cluster in cluster_splits
    }
    return {**run_splits, **duplicate_splits}
