"""Check cross-validation's confidence interval on 5 images each of 10 species of `forest99`.

    python -m benchmarks.few_photos

Each trial fits a linear probe as `finetune` would, but on the cached features of the accuracy suite
"modules". The benchmark needs PESTZOO_DATA.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

import torch
from torch.nn import functional as F

from benchmarks.accuracy.branch_ablation import load_split_features
from examples.ablation import SplitFeatures
from pestzoo import Recipe
from pestzoo.data.holdout import assign_splits, make_folds
from pestzoo.data.records import Record
from pestzoo.metrics import compute_wilson_interval
from pestzoo.models.features import Features
from pestzoo.training.logistic_regression import fit_probe_weights
from pestzoo.training.out_of_fold import create_probe_predictor, cross_validate
from pestzoo.training.plan import DEFAULT_FOLD_COUNT

TRIAL_COUNT, CLASS_COUNT, IMAGES_PER_CLASS = 20, 10, 5


class TrialResult(NamedTuple):
    """The accuracies on one random subset.

    Attributes:
        is_within_interval: Whether the cross-validated 95% interval contains `test_accuracy`.
        cross_validated_accuracy: The out-of-fold accuracy on the subset.
        test_accuracy: The test accuracy of a probe that is fitted to the whole subset.
        holdout_test_accuracy: The test accuracy if a validation split is held out instead.
    """

    is_within_interval: bool
    cross_validated_accuracy: float
    test_accuracy: float
    holdout_test_accuracy: float


def sample_subset(records: Sequence[Record], rng: random.Random) -> tuple[list[str], list[int]]:
    """Sample `CLASS_COUNT` classes, and `IMAGES_PER_CLASS` distinct images of each.

    Returns:
        The labels, and the images' indices in `records`, grouped by class in the same order.
    """
    indices_by_label = defaultdict(list)
    for index in {record.identity: index for index, record in enumerate(records)}.values():
        indices_by_label[records[index].label].append(index)
    eligible = [name for name, rows in indices_by_label.items() if len(rows) >= IMAGES_PER_CLASS]
    labels = rng.sample(sorted(eligible), CLASS_COUNT)
    samples = [rng.sample(indices_by_label[label], IMAGES_PER_CLASS) for label in labels]
    return labels, [index for sample in samples for index in sample]


def run_trial(train: SplitFeatures, test: SplitFeatures, rng: random.Random) -> TrialResult:
    """Fit probes to a subset of `train` drawn with `rng`, and score its classes in `test`."""
    labels, indices = sample_subset(train.records, rng)
    pooled, records = train.features[indices], [train.records[index] for index in indices]
    targets = torch.arange(CLASS_COUNT).repeat_interleave(IMAGES_PER_CLASS)
    deviation_count = train.maps[-1].shape[1]
    test_indices = [index for index, record in enumerate(test.records) if record.label in labels]
    test_targets = torch.tensor([labels.index(test.records[i].label) for i in test_indices])

    def compute_test_accuracy(rows: list[int]) -> float:
        row_records = [records[row] for row in rows]
        probe = fit_probe_weights(pooled[rows], targets[rows], row_records, deviation_count)
        predictions = F.linear(test.features[test_indices], *probe).argmax(dim=1)
        return (predictions == test_targets).float().mean().item()

    features = Features(pooled, maps=[], logits=torch.empty(0), targets=targets, ood={})
    folds = make_folds(records, DEFAULT_FOLD_COUNT)
    predict_fold = create_probe_predictor(features, records, deviation_count)
    out_of_fold = cross_validate(features, records, folds, predict_fold)
    correct_count = int((out_of_fold.logits.argmax(dim=1) == out_of_fold.targets).sum())
    scored_count = len(out_of_fold.targets)
    lower_bound, upper_bound = compute_wilson_interval(correct_count, scored_count)

    test_accuracy = compute_test_accuracy(list(range(len(records))))
    holdout = assign_splits([replace(r, split=None) for r in records], Recipe().val_fraction, 0)
    holdout_rows = [row for row, record in enumerate(holdout) if record.split == "train"]
    return TrialResult(
        lower_bound <= test_accuracy <= upper_bound,
        correct_count / scored_count,
        test_accuracy,
        compute_test_accuracy(holdout_rows),
    )


def main() -> None:
    """Run `TRIAL_COUNT` trials, and print the interval's coverage and the mean accuracies."""
    train, _, test = load_split_features("forest99")
    trials = [run_trial(train, test, random.Random(seed)) for seed in range(TRIAL_COUNT)]
    coverage_flags, *accuracies = zip(*trials, strict=True)
    covered_count = sum(coverage_flags)
    print(f"The interval contains the test accuracy in {covered_count} of {TRIAL_COUNT} trials.")
    titles = ("Cross-validated", "Test, fitted to all images", "Test, with a validation split")
    for title, values in zip(titles, accuracies, strict=True):
        print(f"{title}: {mean(values):.1%}")


if __name__ == "__main__":
    main()
