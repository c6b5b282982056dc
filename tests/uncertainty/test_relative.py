"""The relative OOD score, which compares an image with the zoo's other crops."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.nn import functional as F

from pestzoo.uncertainty import relative
from pestzoo.uncertainty.calibration import Calibration
from pestzoo.uncertainty.relative import (
    compute_cluster_centers,
    fit_relative_distance,
    load_crop_centers,
)


def sample_clusters(centers, count, std):
    """Return `count` features around each of `centers` in turn, and their center indices."""
    targets = torch.arange(count) % len(centers)
    return centers.float()[targets] + std * torch.randn(count, centers.shape[1]), targets


def test_score_matches_documented_formula(monkeypatch):
    background = F.normalize(torch.randn(5, 32)).half()
    monkeypatch.setattr(relative, "load_crop_centers", {"other": background}.copy)
    features, targets = sample_clusters(F.normalize(torch.randn(4, 32)), 24, std=0.1)
    normalized, background = F.normalize(features).numpy(), background.float().numpy()
    queries = torch.randn(9, 32)
    covariance, mean = np.cov(normalized.T, bias=True), normalized.mean(axis=0)
    ridge = (0.6 + 0.3 * 32 / 24) * np.trace(covariance) / 32
    precision = np.linalg.inv(covariance + ridge * np.eye(32))
    direction = precision @ (mean - background.mean(axis=0) / 2) / (mean @ precision @ mean)
    centers = [normalized[targets == target].mean(axis=0) for target in range(4)]
    distance = cdist(queries, centers, "cosine").min(axis=1)
    background_similarity = 1 - cdist(queries, background, "cosine").min(axis=1)
    projection = F.normalize(queries).numpy() @ direction
    expected = 1.5 * (distance + background_similarity / 2) - projection
    actual = fit_relative_distance(features, targets)(queries).log()
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("crop", ["maize", "onion", "tomato", "beans", "coffee"])
def test_training_crop_is_excluded_from_background_and_scores_lowest(crop):
    other_crops = dict(load_crop_centers())
    centers = other_crops.pop(crop).float()
    scorer = fit_relative_distance(*sample_clusters(centers, 4 * len(centers), std=0.005))
    assert torch.cdist(centers, scorer.background_centers).min() > 0.1
    other_scores = scorer(torch.cat(list(other_crops.values())).float())
    assert other_scores.quantile(0.1) > scorer(centers).max()


def test_cluster_centers_never_equal_a_single_sample():
    features, targets = sample_clusters(torch.randn(3, 16), 90, std=1)
    features = F.normalize(torch.cat([features, 9 * torch.randn(3, 16)]))
    centers = compute_cluster_centers(features, torch.cat([targets, torch.tensor([0, 1, 3])]), 128)
    assert len(centers) > 6
    assert (centers @ features.T).max() < 0.99
    assert len(compute_cluster_centers(features[:3], torch.arange(3), 128)) == 1


def test_serialization_is_lossless_for_constant_training_features():
    scorer = fit_relative_distance(torch.ones(40, 768), torch.arange(40) % 2)
    calibration = Calibration(ood_scorers={"last": scorer})
    tensors = calibration.to_tensors()
    assert set(tensors) == {"last/direction", "last/centres", "last/others"}
    restored = Calibration.from_config(calibration.to_config(), tensors).ood_scorers["last"]
    queries = torch.cat([torch.ones(1, 768), torch.randn(1, 768), torch.zeros(1, 768)])
    same, different, zero = restored(queries)
    assert restored(queries).equal(scorer(queries))
    assert 0 < 5 * same < min(different, zero) < float("inf")


def test_load_crop_centers_has_a_fixed_order():
    orders = {tuple(load_crop_centers()) for _ in range(10)}
    assert orders == {("beans", "coffee", "maize", "onion", "tomato")}


def test_extended_score_accepts_new_samples_and_keeps_rejecting_others():
    old, new, other = load_crop_centers()["maize"][:4], *torch.randn(2, 2, 768).div(768**0.5)
    scorer = fit_relative_distance(*sample_clusters(old, 40, std=0.005))
    extended = relative.extend_relative_distance(scorer, *sample_clusters(new, 10, std=0.005))
    torch.testing.assert_close(extended(old.float()), scorer(old.float()))
    torch.testing.assert_close(extended(other), scorer(other), rtol=0.2, atol=0)
    assert (3 * extended(new) < scorer(new)).all()
