"""The Mahalanobis OOD score, and the layer inputs that it is computed from."""

import numpy as np
import pytest
import timm
import torch
from scipy.spatial.distance import cdist
from torch import nn
from torch.nn import functional as F

from pestzoo.models.adapters import create_member_adapter
from pestzoo.models.features import extract_features
from pestzoo.uncertainty import mahalanobis
from pestzoo.uncertainty.mahalanobis import fit_mahalanobis_distance


def test_score_matches_scipy_distance_to_nearest_center(monkeypatch):
    monkeypatch.setattr(mahalanobis, "OUTLIER_FRACTION", 0)
    targets = torch.arange(300) % 3
    features = torch.randn(300, 12) * torch.linspace(0.2, 2, 12) + 3 * torch.randn(3, 12)[targets]
    normalized, queries = F.normalize(features).double().numpy(), torch.randn(20, 12)
    centers = np.array([normalized[targets == target].mean(axis=0) for target in range(3)])
    variances, axes = np.linalg.eigh(np.cov((normalized - centers[targets]).T, bias=True))
    variances[:6] = variances[:6].mean()
    precision = axes / variances @ axes.T
    distances = cdist(F.normalize(queries), centers, "mahalanobis", VI=precision)
    actual = fit_mahalanobis_distance(features, targets)(queries)
    np.testing.assert_allclose(actual, distances.min(axis=1) ** 2 / 12, rtol=0.01)


def test_saved_tensors_ignore_a_class_of_one_sample():
    features, targets = torch.randn(43, 64), torch.tensor([0] * 40 + [1, 1, 2])
    changed_features = torch.cat([features[:-1], torch.randn(1, 64)])
    scorer = fit_mahalanobis_distance(features, targets)
    torch.testing.assert_close(
        scorer.to_tensors(), fit_mahalanobis_distance(changed_features, targets).to_tensors()
    )
    assert (len(scorer.centers), len(scorer.axes)) == (2, 9)


def test_saved_tensors_hold_only_the_center_of_a_class_of_two_samples():
    features, targets = F.normalize(torch.randn(42, 64)), torch.tensor([0] * 40 + [1, 1])
    center = features[-2:].mean(dim=0)
    radius, direction = (features[-1] - center).norm(), torch.randn(64)
    direction = F.normalize(direction - direction @ center * center / center.square().sum(), dim=0)
    rotated_pair = center + radius * torch.stack([direction, -direction])
    changed_features = torch.cat([features[:-2], rotated_pair])
    torch.testing.assert_close(
        fit_mahalanobis_distance(features, targets).to_tensors(),
        fit_mahalanobis_distance(changed_features, targets).to_tensors(),
        atol=1e-4,
        rtol=0,
    )


def test_classes_of_one_sample_each_share_one_center():
    scorer = fit_mahalanobis_distance(torch.randn(3, 64), torch.arange(3))
    assert (len(scorer.centers), scorer.axes.any()) == (1, False)


def test_training_outliers_keep_a_high_score():
    features, outliers = 3 + torch.randn(300, 512), 3 + 4 * torch.randn(2, 512)
    scorer = fit_mahalanobis_distance(torch.cat([features, outliers]), torch.arange(302) % 3)
    assert scorer(outliers).min() > 4 * scorer(3 + torch.randn(50, 512)).max()


def test_constant_training_features_give_finite_scores():
    scorer = fit_mahalanobis_distance(torch.ones(12, 8), torch.arange(12) % 2)
    same, different, zero = scorer(torch.stack([torch.ones(8), torch.arange(8.0), torch.zeros(8)]))
    assert same < 0.01
    assert 100 < different < zero < float("inf")


@pytest.mark.parametrize(
    ("name", "side"),
    [("am_msff_r18", 64), ("gha_net_r18", 64), ("test_vit", 160), ("test_convnext", 64)],
)
@torch.no_grad()
def test_last_ood_layer_receives_timm_pre_logits(name, side):
    model, images = timm.create_model(name, num_classes=3).eval(), torch.randn(3, 3, side, side)
    adapter = create_member_adapter(model, images.shape[1:])
    features = extract_features(adapter, [(images, torch.arange(3))], 3).ood
    intermediate_name, last_name = features
    layer = model.get_submodule(intermediate_name)
    width = getattr(layer, "in_channels", 0) or layer.in_features
    assert features[intermediate_name].shape == (3, width)
    assert not intermediate_name.startswith(("attention", "fabm", "fusion"))
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    torch.testing.assert_close(features[last_name], expected)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_wide_ood_features_are_subsampled():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 100 * 100, 2))
    batch = (torch.rand(1, 3, 100, 100), torch.arange(1))
    features = extract_features(create_member_adapter(model, (3, 100, 100)), [batch], 1)
    assert (features.ood["1"].shape, features.pooled.shape) == ((1, 2000), (1, 30_000))
