"""Detection of shortcuts: features that predict the label, but are unrelated to the subject.

A k-nearest-neighbor classifier is cross-validated on the colors of the image border, and another
on the file's format and size. Both `pestzoo.audit` and `pestzoo.finetune` run this check.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
from PIL import Image

from pestzoo.data.decoding.images import IMAGE_FORMATS, read_image_header
from pestzoo.data.records import Record
from pestzoo.metrics import compute_wilson_interval

# The keys are those of `Audit["shortcuts"]`, and the values name them in messages.
SHORTCUT_DESCRIPTIONS = {"border": "border", "file": "file format and size"}
# The border is the outermost row or column of the image, after resizing it to this side.
RESIZED_SIDE = 64
FOLD_COUNT = 5
NEIGHBOR_COUNT = 5
MAX_SAMPLE_COUNT = 5000
# A score is high if the lower end of its confidence interval exceeds
# `baseline + margin * (1 - baseline)`. The second margin is for a class's precision and recall.
ACCURACY_MARGIN = 0.25
CLASS_MARGIN = 0.5


class Shortcut(TypedDict):
    """The cross-validated performance of a classifier that sees only one kind of feature.

    Attributes:
        accuracy: The accuracy of the k-nearest-neighbor classifier.
        majority: The accuracy of always predicting the majority class.
        photos: The number of images scored. A set of duplicates counts once.
        classes: The labels whose precision and recall are both far above their frequency.
        is_high: Whether `classes` is not empty, or `accuracy` is far above `majority`.
    """

    accuracy: float
    majority: float
    photos: int
    classes: list[str]
    is_high: bool


def extract_shortcut_features(path: Path, image: Image.Image) -> dict[str, np.ndarray]:
    """Compute the features that should not predict an image's label.

    Args:
        path: The image file.
        image: The decoded RGB image, which may have been downscaled.

    Returns:
        A float32 vector for each key of `SHORTCUT_DESCRIPTIONS`. "border" has the mean and standard
        deviation of each edge's colors, and the corner colors. "file" has the logarithms of the
        width, height, aspect ratio and bytes per pixel, and the one-hot format.
    """
    resized = image.resize((RESIZED_SIDE, RESIZED_SIDE), Image.Resampling.BOX)
    pixels = np.asarray(resized, np.float32)
    edges = np.stack([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    border_features = [edges.mean(axis=1), edges.std(axis=1), edges[:2, 0], edges[:2, -1]]

    image_format, width, height = read_image_header(path)
    bytes_per_pixel = max(1, path.stat().st_size) / (width * height)
    log_sizes = np.log([width, height, width / height, bytes_per_pixel])
    file_features = [*log_sizes, *(image_format == name for name in IMAGE_FORMATS)]
    return {
        "border": np.concatenate(border_features, axis=None),
        "file": np.array(file_features, np.float32),
    }


def find_shortcuts(records: Sequence[Record]) -> dict[str, Shortcut]:
    """Measure how well each kind of shortcut feature predicts the labels.

    Args:
        records: Records from `inspect_images`. Each group is kept within one fold.

    Returns:
        The result for each key of `SHORTCUT_DESCRIPTIONS`, or an empty dictionary if there are too
        few classes, groups or distinct images to cross-validate.
    """
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.neighbors import KNeighborsClassifier

    # Sorting by digest makes the subsample pseudorandom and reproducible.
    shuffled = sorted(records, key=lambda record: record.digest)
    samples = list({record.identity: record for record in shuffled}.values())[:MAX_SAMPLE_COUNT]
    labels = np.array([record.label for record in samples])
    class_names, targets = np.unique(labels, return_inverse=True)
    # `GroupKFold` orders groups by name, so changing this placeholder would change the folds.
    groups = [record.group or f"photo {index}" for index, record in enumerate(samples)]
    if len(class_names) < 2 or len(set(groups)) < FOLD_COUNT or len(samples) < 2 * FOLD_COUNT:
        return {}
    folds = list(GroupKFold(FOLD_COUNT).split(targets, groups=groups))
    neighbor_count = min(NEIGHBOR_COUNT, *(len(train_indices) for train_indices, _ in folds))
    model = KNeighborsClassifier(neighbor_count, weights="distance", algorithm="brute")
    shortcuts = {}
    for name in SHORTCUT_DESCRIPTIONS:
        features = np.stack(
            [record.shortcut_features[name] for record in samples if record.shortcut_features]
        )
        features = (features - features.mean(axis=0)) / features.std(axis=0).clip(min=1e-2)
        # scikit-learn warns that targets with very many classes may be a regression problem.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            predictions = class_names[cross_val_predict(model, features, targets, cv=folds)]
        shortcuts[name] = _score_predictions(labels.tolist(), predictions.tolist())
    return shortcuts


def _score_predictions(labels: Sequence[str], predictions: Sequence[str]) -> Shortcut:
    """Compare the cross-validated `predictions` with the true `labels`."""
    sample_count = len(labels)
    label_counts, prediction_counts = Counter(labels), Counter(predictions)
    correct_counts = Counter(
        label for label, prediction in zip(labels, predictions, strict=True) if label == prediction
    )

    def is_predictable(label: str) -> bool:
        frequency = label_counts[label] / sample_count
        # These two denominators give the recall and the precision.
        return all(
            _is_above_baseline(correct_counts[label], total, frequency, CLASS_MARGIN)
            for total in (label_counts[label], prediction_counts[label])
        )

    predictable_labels = sorted(filter(is_predictable, correct_counts))
    majority_accuracy = max(label_counts.values()) / sample_count
    has_high_accuracy = _is_above_baseline(
        correct_counts.total(), sample_count, majority_accuracy, ACCURACY_MARGIN
    )
    return {
        "accuracy": correct_counts.total() / sample_count,
        "majority": majority_accuracy,
        "photos": sample_count,
        "classes": predictable_labels,
        "is_high": bool(predictable_labels) or has_high_accuracy,
    }


def _is_above_baseline(correct_count: int, total: int, baseline: float, margin: float) -> bool:
    """Return whether `correct_count / total` significantly exceeds `baseline` by `margin`.

    `margin` is a fraction of the distance from `baseline` to 1.
    """
    threshold = baseline + margin * (1 - baseline)
    return (
        correct_count > threshold * total
        and compute_wilson_interval(correct_count, total)[0] > threshold
    )
