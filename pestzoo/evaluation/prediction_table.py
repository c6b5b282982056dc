"""A model's predictions for labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from pestzoo._utils.errors import PhotoError
from pestzoo._utils.logging import create_progress_bar
from pestzoo._utils.text import serialize_csv
from pestzoo.data.records import Record, report_unreadable_images
from pestzoo.inference.classifier import Classifier


@dataclass(frozen=True)
class PredictionTable:
    """The predictions for N readable images over C classes.

    Attributes:
        labels: The model's C class names.
        records: The N images, with their true labels.
        probabilities: The class probabilities, of shape (N, C).
        reasons: Why the model abstained on each image, or "" if it did not, of shape (N,).
    """

    labels: list[str]
    records: list[Record]
    probabilities: np.ndarray
    reasons: np.ndarray

    @cached_property
    def unsure(self) -> np.ndarray:
        """Whether the model abstained on each image."""
        return self.reasons != ""

    @cached_property
    def true_labels(self) -> list[str]:
        """The true label of each image."""
        return [record.label for record in self.records]

    @cached_property
    def predicted_labels(self) -> list[str]:
        """The most probable label for each image."""
        return [self.labels[index] for index in self.probabilities.argmax(axis=1)]

    @cached_property
    def confidences(self) -> np.ndarray:
        """The highest class probability for each image."""
        return self.probabilities.max(axis=1).astype(float)

    @cached_property
    def correct(self) -> np.ndarray:
        """Whether each predicted label equals the true label."""
        pairs = zip(self.true_labels, self.predicted_labels, strict=True)
        return np.array([true_label == predicted_label for true_label, predicted_label in pairs])

    def partition_by_known_class(self) -> tuple[PredictionTable, PredictionTable]:
        """Return the rows whose true label is in `labels`, and the remaining (OOD) rows."""
        is_known = np.isin(self.true_labels, self.labels)
        # Reuse this table if possible, to avoid copying the probabilities.
        known_table = self if is_known.all() else self._select_rows(is_known)
        return known_table, self._select_rows(~is_known)

    def _select_rows(self, mask: np.ndarray) -> PredictionTable:
        records = list(compress(self.records, mask))
        return PredictionTable(self.labels, records, self.probabilities[mask], self.reasons[mask])

    def to_csv(self) -> bytes:
        """Serialize the table as a CSV file with one row per image."""
        columns: dict[str, Sequence[object]] = {
            "path": [str(record.path) for record in self.records],
            "true_label": self.true_labels,
            "label": self.predicted_labels,
            "confidence": self.confidences.tolist(),
            "unsure": self.unsure.tolist(),
            "reason": self.reasons.tolist(),
        }
        return serialize_csv(list(columns), zip(*columns.values(), strict=True))


def predict_records(records: Sequence[Record], classifier: Classifier) -> PredictionTable:
    """Run `classifier` on `records`. Unreadable images are logged and omitted from the table."""
    probabilities = np.empty((len(records), len(classifier.labels)), np.float32)
    readable_records: list[Record] = []
    reasons, errors = [], []
    with create_progress_bar("Scoring", len(records), delay=2) as progress_bar:
        outcomes = classifier.predict_each(record.path for record in records)
        for record, outcome in zip(records, outcomes, strict=True):
            if isinstance(outcome, PhotoError):
                errors.append(outcome)
            else:
                probabilities[len(readable_records)] = list(outcome.probabilities.values())
                readable_records.append(record)
                reasons.append(outcome.reason)
            progress_bar.update()
    report_unreadable_images(errors)
    return PredictionTable(
        classifier.labels,
        readable_records,
        probabilities[: len(readable_records)],
        np.array(reasons, str),
    )
