"""Fitting the temperature and the abstention thresholds, on synthetic logits and OOD scores."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from pestzoo import PestzooError
from pestzoo.uncertainty.calibration import Calibration, fit_calibration
from pestzoo.uncertainty.energy import EnergyScore
from pestzoo.uncertainty.ood import LOGITS, compute_ood_scores
from pestzoo.uncertainty.temperature import fit_temperature
from pestzoo.uncertainty.thresholds import AbstentionThresholds


def sample_outputs(count, temperature=1.0, correlation=0.0, class_count=10):
    """Return logits, OOD scores and targets for which `temperature` is the true temperature.

    `correlation` raises the OOD scores of the samples with a low confidence.
    """
    logits = 2 * torch.randn(count, class_count)
    targets = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    negative_log_confidence = -logits.log_softmax(dim=1).amax(dim=1)
    ood_scores = (0.3 * torch.randn(count) + correlation * negative_log_confidence).exp()
    return temperature * logits, ood_scores, targets


def compute_coverage(calibration, logits, ood_scores, answer_share=None):
    thresholds = calibration.get_thresholds(answer_share)
    confidences = (logits / calibration.temperature).softmax(dim=1).amax(dim=1)
    is_accepted = (confidences >= thresholds.confidence) & (ood_scores <= thresholds.ood_score)
    return is_accepted.float().mean()


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_fit_temperature_maximizes_likelihood(temperature):
    logits, _, targets = sample_outputs(3000, temperature)
    grid = temperature * np.linspace(0.8, 1.25, 100)
    losses = [-log_softmax(logits.numpy() / t, axis=1)[range(3000), targets].sum() for t in grid]
    assert fit_temperature(logits, targets) == pytest.approx(grid[np.argmin(losses)], rel=0.01)


@pytest.mark.parametrize("count", [1, 3, 20, 500])
@pytest.mark.parametrize("margin", [2.0, 12.0])
def test_fit_temperature_without_errors_limits_confidence_by_sample_count(count, margin):
    logits = torch.tensor([[margin, 0.0]]).repeat(count, 1)
    temperature = fit_temperature(logits, torch.zeros(count, dtype=torch.long))
    error_probability = (logits / temperature).softmax(dim=1)[0, 1]
    assert 0.25 < error_probability * (count + 2) < 2


@pytest.mark.parametrize("correlation", [0, 3])
@pytest.mark.parametrize("answer_share", [None, 0.9, 0.75])
def test_thresholds_reach_target_coverage_on_new_samples(answer_share, correlation):
    # With two classes no confidence is below the minimum threshold, so it rejects nothing.
    options = {"correlation": correlation, "class_count": 2}
    calibration = fit_calibration(*sample_outputs(4000, **options), {})
    logits, ood_scores, _ = sample_outputs(20_000, **options)
    rejection_rate = 1 - compute_coverage(calibration, logits, ood_scores, answer_share)
    assert rejection_rate == pytest.approx(1 - (answer_share or 0.97), rel=0.2)


@pytest.mark.parametrize("count", [1, 4, 12, 60])
def test_thresholds_from_few_samples_keep_coverage_and_bound_ood_score(count):
    def sample_accurate_outputs(count):
        logits, ood_scores, targets = sample_outputs(count)
        return logits + 8 * torch.eye(10)[targets], ood_scores, targets

    logits, ood_scores, _ = sample_accurate_outputs(2000)
    calibrations = [fit_calibration(*sample_accurate_outputs(count), {}) for _ in range(15)]
    coverages = [compute_coverage(each, logits, ood_scores) for each in calibrations]
    assert np.mean(coverages) > (0.7 if count == 1 else 0.92)
    assert max(each.get_thresholds(None).ood_score for each in calibrations) < 10


def test_ood_threshold_ignores_validation_outliers():
    logits, ood_scores, targets = sample_outputs(100)
    ood_scores[:6] = 30
    assert fit_calibration(logits, ood_scores, targets, {}).get_thresholds(None).ood_score < 3


def test_confidence_threshold_rejects_near_ties_unseen_in_validation():
    logits = torch.stack([torch.linspace(1, 6, 20), torch.zeros(20)], dim=1)
    calibration = fit_calibration(logits, torch.ones(20), torch.zeros(20).long(), {})
    assert calibration.get_thresholds(None).confidence > 0.59


def test_confidence_threshold_is_capped():
    logits, targets = torch.tensor([[30.0, 0.0]]).repeat(900, 1), torch.zeros(900).long()
    calibration = fit_calibration(logits, torch.ones(900), targets, {})
    assert calibration.get_thresholds(None).confidence == pytest.approx(0.95)


@pytest.mark.parametrize("answer_share", [97, 0.2, 1, float("nan")])
def test_get_thresholds_rejects_answer_share_out_of_range(answer_share):
    with pytest.raises(PestzooError, match=r"answer_share.* 0\.5 to 0\.999"):
        fit_calibration(*sample_outputs(9), {}).get_thresholds(answer_share)


@pytest.mark.parametrize("answer_share", [None, 0.5, 0.999])
def test_thresholds_always_reject_confidence_below_one_half(answer_share):
    logits, ood_scores = torch.randn(2000, 1000), torch.ones(2000)
    calibration = fit_calibration(logits, ood_scores, torch.randint(1000, (2000,)), {})
    assert compute_coverage(calibration, logits, ood_scores, answer_share) == 0


def test_perturbed_scores_raise_ood_threshold_only_at_high_coverage():
    outputs, perturbed = sample_outputs(4000, class_count=2), (0.5 + 0.4 * torch.randn(4000)).exp()
    baseline = fit_calibration(*outputs, {}).thresholds
    raised = fit_calibration(*outputs, {}, perturbed).thresholds
    assert (perturbed > baseline[0.97].ood_score).float().mean() > 0.3
    assert (perturbed > raised[0.97].ood_score).float().mean() == pytest.approx(0.1, abs=0.02)
    assert raised[0.5] == baseline[0.5]
    assert fit_calibration(*outputs, {}, perturbed / 9).thresholds == baseline


def test_confidence_threshold_keeps_a_margin_from_validation_samples():
    logits = torch.tensor([[0.02, 0.0], [2.0, 0.0], [3.0, 0.0], [0.0, 0.03]])
    calibration = fit_calibration(logits, torch.ones(4), torch.tensor([0, 0, 0, 0]), {})
    min_confidence = (logits / calibration.temperature).softmax(dim=1).amax(dim=1).min().item()
    assert calibration.get_thresholds(None).confidence < min_confidence - 1e-5


def test_energy_score_survives_serialization_and_reads_no_layer():
    config = Calibration(ood_scorers={LOGITS: EnergyScore()}, answer_share=0.8).to_config()
    assert (config["by_energy"], config["layers"], config["answer_share"]) == (True, [], 0.8)
    restored, logits = Calibration.from_config(config, {}), torch.randn(5, 3)
    scores = compute_ood_scores(restored.ood_scorers, {}, logits)
    torch.testing.assert_close(scores, 1 / logits.exp().sum(dim=1))
    assert scores.equal(EnergyScore()(logits))
    assert restored.to_config() == config


def test_default_thresholds_apply_only_without_a_request_and_survive_serialization():
    fitted, default = fit_calibration(*sample_outputs(900), {}), AbstentionThresholds(0.99, 0.5)
    config = replace(fitted, default_thresholds=default).to_config()
    restored = Calibration.from_config(config, {})
    assert restored.select_thresholds(None, None) == default
    for request in [(0.97, None), (None, 0.1)]:
        assert restored.select_thresholds(*request) == fitted.select_thresholds(*request) != default
    with pytest.raises(ValueError, match=r"default.*confidence=0\.3"):
        Calibration.from_config(config | {"default": {"confidence": 0.3, "distance": 1}}, {})
