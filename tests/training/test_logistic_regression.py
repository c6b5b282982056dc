from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from sklearn.covariance import shrunk_covariance
from torch.nn import functional as F

from pestzoo.data.records import Record
from pestzoo.training.logistic_regression import (
    L2_PENALTY,
    WHITENING_STRENGTH,
    compute_sample_weights,
    fit_logistic_regression,
    fit_probe_weights,
    fit_whitened_classifier,
)


def create_records(targets):
    return [Record(Path(str(index)), str(target)) for index, target in enumerate(targets.tolist())]


@pytest.mark.parametrize("class_count", [2, 5])
def test_logistic_regression_minimizes_the_penalized_loss_at_any_scale(class_count):
    targets = torch.arange(200) % class_count
    features = 40 * (torch.randn(200, 6) + F.one_hot(targets, 6)) + 300
    sample_weights = torch.rand(200)
    centered = (features - features.mean(0)).double()
    total_variance = centered.square().sum(1).mean()

    weight = torch.zeros(class_count, 6, dtype=torch.float64, requires_grad=True)
    bias = torch.zeros(class_count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        losses = F.cross_entropy(F.linear(centered, weight, bias), targets, reduction="none")
        penalty = L2_PENALTY / 2 * total_variance * weight.square().sum()
        loss = (losses * sample_weights).sum() + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    actual = F.linear(features, *fit_logistic_regression(features, targets, sample_weights))
    expected = F.linear(centered, weight, bias).softmax(1).float()
    torch.testing.assert_close(actual.softmax(1), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(("sample_count", "width"), [(90, 8), (12, 40)])
def test_whitened_classifier_matches_explicit_whitening(sample_count, width):
    targets = torch.arange(sample_count) % 3
    correlated = torch.randn(sample_count, width) @ torch.randn(width, width)
    features = correlated + F.one_hot(targets, width) + 9
    residuals = np.vstack([(x := features[targets == index]) - x.mean(0) for index in range(3)])
    covariance = shrunk_covariance(np.cov(residuals.T), shrinkage=1 - WHITENING_STRENGTH)
    matrix = torch.tensor(fractional_matrix_power(covariance, -0.5).real).float()
    oracle = fit_logistic_regression(features @ matrix, targets, torch.ones(sample_count))

    queries = features + torch.randn_like(features)
    actual = F.linear(queries, *fit_whitened_classifier(features, targets, create_records(targets)))
    expected = F.linear(queries @ matrix, *oracle)
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1), atol=3e-3, rtol=0)


def test_whitened_classifier_is_uniform_for_constant_features():
    targets = torch.arange(6) % 3
    classifier = fit_whitened_classifier(torch.ones(6, 4), targets, create_records(targets))
    assert F.linear(torch.ones(4), *classifier).softmax(0).tolist() == pytest.approx([1 / 3] * 3)


def test_whitened_classifier_fits_one_sample_per_class():
    features, targets = torch.randn(5, 20), torch.arange(5)
    classifier = fit_whitened_classifier(features, targets, create_records(targets))
    assert F.linear(features, *classifier).argmax(1).equal(targets)


def test_sample_weights_discount_duplicates_and_balance_classes():
    samples = [("a", 0), ("a", 0), ("a", 1), ("a", 2), ("b", 2), ("b", 3)]
    records = [
        Record(Path(str(index)), label, duplicate_id=duplicate_id)
        for index, (label, duplicate_id) in enumerate(samples)
    ]
    assert compute_sample_weights(records, balance=0).tolist() == [0.5, 0.5, 1, 0.5, 0.5, 1]
    expected = [0.4, 0.4, 0.8, 0.4, 2 / 3, 4 / 3]
    assert compute_sample_weights(records).tolist() == pytest.approx(expected)


def test_probe_separates_classes_that_differ_only_in_deviation_features():
    targets = torch.arange(2).repeat(100)
    features = torch.cat([100 * torch.randn(200, 8), 1 + 0.01 * torch.randn(200, 4)], dim=1)
    features[:, 8] += 0.1 * targets
    features[:, 9] = 0  # A dead channel.
    probe = fit_probe_weights(features[:100], targets[:100], create_records(targets[:100]), 4)
    predictions = F.linear(features[100:], *probe).argmax(1)
    assert (predictions == targets[100:]).float().mean() > 0.95
