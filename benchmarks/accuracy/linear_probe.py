"""The suite "frozen": cross-validated settings of the linear probe on frozen features.

The validation splits alone are too small to distinguish these settings, so the training and
validation splits are pooled. No test image is read.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor
from torch.nn import functional as F

from benchmarks.accuracy.datasets import WORK_DIRECTORY, load_records
from benchmarks.accuracy.precision import CPU, create_autocast
from benchmarks.accuracy.scores import score_predictions
from benchmarks.result_files import Row
from pestzoo.data.decoding.images import load_image
from pestzoo.data.duplicates.clustering import find_connected_components
from pestzoo.data.records import Record
from pestzoo.layers import GeM
from pestzoo.models.ensemble import MAIN, PARTNER
from pestzoo.training.logistic_regression import (
    CLASS_BALANCE,
    L2_PENALTY,
    WHITENING_STRENGTH,
    fit_whitened_classifier,
)

# Two images are in one group if the cosine similarity of their centered DINOv2 features exceeds
# this value. Each dataset's own split was made with the same threshold.
SIMILARITY_THRESHOLDS = {"forest99": 0.85, "rice14": 0.80}
FOLD_COUNT, BATCH_SIZE = 5, 8


@dataclass(frozen=True)
class ProbeSettings:
    """The settings of one row.

    Attributes:
        size: The input size in pixels.
        crop_mode: timm's crop mode.
        gem: Use GeM pooling instead of average pooling.
        downweight_duplicates: Give all duplicates of an image one unit of sample weight in total.
        balance: The exponent of the class weights.
        penalty: The L2 penalty.
        whitening: The strength of the within-class whitening.
        partner_weight: The weight of DINOv2's logits. ConvNeXt's weight is 1 minus this.
    """

    size: int = 224
    crop_mode: str = "squash"
    gem: bool = False
    downweight_duplicates: bool = True
    balance: float = CLASS_BALANCE
    penalty: float = L2_PENALTY
    whitening: float = WHITENING_STRENGTH
    partner_weight: float = 0.0


VARIANTS = {
    "ConvNeXt-T": ProbeSettings(),
    "192 px": ProbeSettings(size=192),
    "288 px": ProbeSettings(size=288),
    "center crop": ProbeSettings(crop_mode="center"),
    "GeM instead of average pooling": ProbeSettings(gem=True),
    "no down-weighting of duplicates": ProbeSettings(downweight_duplicates=False),
    "no class balancing": ProbeSettings(balance=0),
    "class balancing 0.5": ProbeSettings(balance=0.5),
    "penalty 0.02": ProbeSettings(penalty=0.02),
    "penalty 0.1": ProbeSettings(penalty=0.1),
    "no whitening, penalty 0.02": ProbeSettings(whitening=0, penalty=0.02),
    "whitening 0.75": ProbeSettings(whitening=0.75),
    "with DINOv2-S at 0.25": ProbeSettings(partner_weight=0.25),
    "with DINOv2-S at 0.4": ProbeSettings(partner_weight=0.4),
    "with DINOv2-S at 0.5": ProbeSettings(partner_weight=0.5),
    "DINOv2-S alone": ProbeSettings(partner_weight=1),
}


def cross_validate_probe(dataset: str, settings: ProbeSettings) -> Row:
    """Return the out-of-fold scores of a probe with `settings` on `dataset`."""
    member_settings = replace(settings, partner_weight=0.0)
    logits = _compute_out_of_fold_logits(dataset, MAIN, member_settings)
    if settings.partner_weight:
        partner_logits = _compute_out_of_fold_logits(dataset, PARTNER, member_settings)
        logits = logits.lerp(partner_logits, settings.partner_weight)
    labels = np.array([record.label for record in _load_non_test_records(dataset)])
    predicted_labels = np.unique(labels)[logits.argmax(dim=1)]
    _, scored = _create_folds(dataset)
    return score_predictions(labels[scored].tolist(), predicted_labels[scored].tolist(), labels)


def _load_non_test_records(dataset: str) -> list[Record]:
    return [record for record in load_records(dataset) if record.split != "test"]


@torch.no_grad()
def _load_features(dataset: str, model_name: str, settings: ProbeSettings) -> Tensor:
    """Return the pooled features (N, D) of the non-test images, which are cached on disk."""
    size, crop_mode, suffix = settings.size, settings.crop_mode, "-gem" if settings.gem else ""
    path = WORK_DIRECTORY / f"{dataset}-{model_name}-{size}-{crop_mode}{suffix}.safetensors"
    if not path.exists():
        # A vision transformer needs its input size when it is created.
        kwargs: dict[str, Any] = {} if model_name == MAIN else {"img_size": size}
        model = timm.create_model(model_name, pretrained=True, num_classes=0, **kwargs).eval()
        if settings.gem:
            model.set_submodule("head.global_pool", GeM(flatten=False), strict=True)
        overrides = {"img_size": size, "crop_mode": crop_mode, "crop_pct": 1.0}
        data_config = timm.data.resolve_data_config(overrides, model=model)
        transform = timm.data.create_transform(**data_config)
        images = (transform(load_image(record.path)) for record in _load_non_test_records(dataset))
        batches = map(torch.stack, batched(images, BATCH_SIZE))
        with create_autocast(CPU):
            features = [model(x.to(memory_format=torch.channels_last)).float() for x in batches]
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        save_file({"features": torch.cat(features)}, path)
    return load_file(path)["features"]


@cache
def _create_folds(dataset: str) -> tuple[list[tuple[np.ndarray, np.ndarray]], list[int]]:
    """Create stratified folds that keep each group of similar images together.

    Returns:
        The training and validation indices of each fold, and the indices to score: one image of
        each group whose labels agree.
    """
    labels = np.array([record.label for record in _load_non_test_records(dataset)])
    features = _load_features(dataset, PARTNER, ProbeSettings())
    features = F.normalize(features - features.mean(dim=0))
    similar_pairs = (features @ features.T > SIMILARITY_THRESHOLDS[dataset]).nonzero().tolist()
    groups = find_connected_components(len(labels), similar_pairs)
    first_indices = np.unique(groups, return_index=True)[1].tolist()
    scored = [index for index in first_indices if len(set(labels[groups == groups[index]])) == 1]
    splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    return list(splitter.split(labels, labels, groups)), scored


@cache
def _compute_out_of_fold_logits(dataset: str, model_name: str, settings: ProbeSettings) -> Tensor:
    """Return each image's logits (N, C) from the probe of the fold that holds the image out."""
    records, (folds, _) = _load_non_test_records(dataset), _create_folds(dataset)
    if not settings.downweight_duplicates:
        records = [replace(record, duplicate_id=None) for record in records]
    labels, targets = np.unique([record.label for record in records], return_inverse=True)
    features = _load_features(dataset, model_name, settings)
    # A class that has no training image in a fold keeps this very low logit.
    logits = torch.full((len(records), len(labels)), -1e9)
    for train_indices, val_indices in folds:
        class_indices, train_targets = np.unique(targets[train_indices], return_inverse=True)
        probe = fit_whitened_classifier(
            features[train_indices],
            torch.tensor(train_targets),
            [records[index] for index in train_indices],
            settings.balance,
            settings.penalty,
            settings.whitening,
        )
        logits[val_indices[:, None], class_indices] = F.linear(features[val_indices], *probe)
    return logits
