"""Out-of-fold predictions, for data that is too small to hold out a validation split."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo.data.records import Record
from pestzoo.models.features import Features
from pestzoo.training.calibration import ScorerFitter
from pestzoo.training.logistic_regression import fit_probe_weights
from pestzoo.uncertainty.calibration import Calibration, fit_calibration
from pestzoo.uncertainty.mahalanobis import MahalanobisDistance, fit_mahalanobis_distance
from pestzoo.uncertainty.ood import OodScorer, compute_ood_scores

# From the training rows and the validation rows of a fold to the logits of the latter.
type FoldPredictor = Callable[[list[int], list[int]], Tensor]


class OutOfFold(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        logits: Each scored image's logits (N, num_classes), from a fit without that image.
        targets: Their class indices (N,).
        calibration: Scorers fitted to all images, with out-of-fold thresholds and temperature.
    """

    logits: Tensor
    targets: Tensor
    calibration: Calibration


def create_probe_predictor(
    features: Features, records: Sequence[Record], deviation_count: int
) -> FoldPredictor:
    """Create a `FoldPredictor` that fits a linear probe. A class without training rows gets −∞.

    Args:
        features: The features of `records`, in their order.
        records: The images.
        deviation_count: The number of trailing probe features that are standard deviations.
    """

    def predict_fold(train_rows: list[int], val_rows: list[int]) -> Tensor:
        class_indices, train_targets = features.targets[train_rows].unique(return_inverse=True)
        train_records = [records[row] for row in train_rows]
        probe = fit_probe_weights(
            features.pooled[train_rows], train_targets, train_records, deviation_count
        )
        logits = torch.full((len(val_rows), int(features.targets.max()) + 1), -torch.inf)
        logits[:, class_indices] = F.linear(features.pooled[val_rows], *probe)
        return logits

    return predict_fold


def cross_validate(
    features: Features,
    records: Sequence[Record],
    folds: Sequence[Sequence[int]],
    predict_fold: FoldPredictor,
    fit_scorer: ScorerFitter = fit_mahalanobis_distance,
) -> OutOfFold:
    """Score each fold with a classifier and OOD scorers that are fitted to the other folds.

    Args:
        features: The features of `records`, in their order.
        records: The training images, followed by perturbed views of some. One image of each set of
            duplicates is scored. The views are used only for the OOD scorers and their thresholds.
        folds: The indices of each fold's images. A class that has no image outside a fold is not
            scored in that fold.
        predict_fold: Fits a classifier to some rows, and returns its logits for other rows.
        fit_scorer: Fits an OOD scorer to features and class indices.
    """
    distinct_rows = sorted({(r.identity, r.view): row for row, r in enumerate(records)}.values())
    # With two folds a class may have too few images for a center. The folds' scorers must be
    # comparable with the saved ones, so all of them then ignore the classes.
    scorer_targets = features.targets * (len(folds) > 2)

    def fit_scorers(excluded: Collection[object]) -> dict[str, OodScorer]:
        rows = [row for row in distinct_rows if records[row].identity not in excluded]
        return {name: fit_scorer(x[rows], scorer_targets[rows]) for name, x in features.ood.items()}

    final_scorers, fold_results = fit_scorers(()), []
    for fold in folds:
        identities = {records[row].identity for row in fold}
        train_rows = [i for i, r in enumerate(records) if not (r.view or r.identity in identities)]
        labels = {records[row].label for row in train_rows}
        val_rows = [
            row
            for row in distinct_rows
            if records[row].identity in identities and records[row].label in labels
        ]
        logits = predict_fold(train_rows, val_rows)
        scorers = fit_scorers(identities)
        for name, scorer in scorers.items():
            _match_scale(scorer, final_scorers[name])
        inputs = {name: x[val_rows] for name, x in features.ood.items()}
        scores = compute_ood_scores(scorers, inputs, logits)
        is_view = torch.tensor([records[row].view > 0 for row in val_rows])
        fold_results.append((logits, scores, features.targets[val_rows], is_view))
    logits, scores, targets, is_view = map(torch.cat, zip(*fold_results, strict=True))
    logits, targets = logits[~is_view], targets[~is_view]
    calibration = fit_calibration(logits, scores[~is_view], targets, final_scorers, scores[is_view])
    return OutOfFold(logits, targets, calibration)


def _match_scale(scorer: OodScorer, reference: OodScorer) -> None:
    """Give a fold's `scorer` the unit of the saved `reference`, to which the threshold applies."""
    if isinstance(scorer, MahalanobisDistance):
        scorer.centers *= reference.get_buffer("scale") / scorer.scale
        scorer.scale = reference.get_buffer("scale")
