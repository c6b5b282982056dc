"""A calibration that needs no forward pass, for the checkpoints of a run that has not ended.

The final calibration fits the OOD scorers to a new pass over training images. This one fits them to
the validation features, which each epoch has anyway, and takes the thresholds out of fold.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pestzoo.data.dataset import ImageDataset
from pestzoo.data.records import Record
from pestzoo.data.training_set import sample_balanced
from pestzoo.models.adapters import TimmAdapter
from pestzoo.models.features import Features
from pestzoo.training.calibration import select_scorer_fitter
from pestzoo.training.out_of_fold import cross_validate
from pestzoo.uncertainty.calibration import Calibration

FOLD_COUNT = 3
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 30, 512
MIN_SAMPLES_PER_CLASS = 6


def select_provisional_rows(val_records: Sequence[Record], labels: Sequence[str]) -> list[int]:
    """Return the indices of the distinct images to fit to, sorted by class.

    The result is empty if they are too few in total, or for any of the model's `labels`.
    """
    rows = {record.identity: row for row, record in enumerate(val_records)}
    max_size = max(MAX_SAMPLE_SIZE, MIN_SAMPLES_PER_CLASS * len(labels))
    sample = sample_balanced([val_records[row] for row in rows.values()], max_size)
    class_counts = Counter(record.label for record in sample)
    min_class_count = min(class_counts[label] for label in labels)
    if len(sample) < MIN_SAMPLE_SIZE or min_class_count < MIN_SAMPLES_PER_CLASS:
        return []
    return [rows[record.identity] for record in sorted(sample, key=lambda record: record.label)]


def fit_provisional_calibration(
    member: TimmAdapter, validation: Features, dataset: ImageDataset
) -> Calibration:
    """Calibrate a single model on its validation images alone.

    Args:
        member: The model.
        validation: Its logits and OOD features on the validation images.
        dataset: The run's images, of which `select_provisional_rows` must select some.
    """
    val_records = dataset.val_records
    rows = select_provisional_rows(val_records, dataset.labels)
    logits, ood = validation.logits[rows], {name: x[rows] for name, x in validation.ood.items()}
    calibration = cross_validate(
        replace(validation, targets=validation.targets[rows], ood=ood),
        [val_records[row] for row in rows],
        [range(start, len(rows), FOLD_COUNT) for start in range(FOLD_COUNT)],
        lambda _, fold_rows: logits[fold_rows],
        select_scorer_fitter(member),
    ).calibration
    # The accuracy on a class-balanced sample would misstate that on all images.
    is_sampled = len(rows) < len({record.identity for record in val_records})
    return replace(calibration, operating_points=None) if is_sampled else calibration
