"""Selection of the abstention thresholds by `target_accuracy`."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

import pestzoo
from pestzoo import PestzooError
from pestzoo.metrics import compute_wilson_interval
from pestzoo.uncertainty.calibration import Calibration, fit_calibration
from pestzoo.uncertainty.operating_points import measure_operating_points, select_operating_point
from tests.support import ROOT, make_noisy_image

CHECKPOINT = ROOT / "tests/fixtures/format-3/resnet"


def sample_outputs(count):
    """Return calibrated probabilities of three classes, and targets that are drawn from them."""
    probabilities = (3 * torch.randn(count, 3)).softmax(dim=1)
    return probabilities, torch.multinomial(probabilities, 1)[:, 0]


def calibrate_perfect_model(count):
    targets = torch.arange(count) % 2
    return fit_calibration(9 * torch.eye(2)[targets], torch.ones(count), targets, {})


@pytest.mark.parametrize("sample_count", [1, 7, 250, 100_000])
def test_wilson_interval_matches_scipy(sample_count):
    for correct_count in {0, 1, sample_count // 3, sample_count - 1, sample_count}:
        expected = binomtest(correct_count, sample_count).proportion_ci(method="wilson")
        assert compute_wilson_interval(correct_count, sample_count) == pytest.approx(list(expected))


@pytest.mark.parametrize("target", [0.7, 0.85, 0.95])
def test_selected_point_is_the_widest_that_reaches_the_target(target):
    (probabilities, targets), ood_scores = sample_outputs(2000), torch.rand(2000)
    points = measure_operating_points(probabilities, ood_scores, targets, ood_threshold=0.9)
    point = select_operating_point(points, target, 2000)

    confidences, predictions = probabilities.max(dim=1)
    for log_odds in np.arange(0, 9.25, 0.25):
        confidence = round(1 / (1 + np.exp(-log_odds)), 4)
        is_correct = (predictions == targets)[(confidences >= confidence) & (ood_scores <= 0.9)]
        counts = (int(is_correct.sum()), len(is_correct))
        if binomtest(*counts).proportion_ci(method="wilson").low >= target:
            break
    assert point.thresholds == (confidence, 0.9)
    assert (point.correct_count, point.accepted_count) == counts


@pytest.mark.parametrize("validation_count", [150, 1000])
def test_target_accuracy_holds_on_new_samples(validation_count):
    # For calibrated probabilities, the true accuracy is the mean confidence of accepted samples.
    confidences, accuracies = sample_outputs(100_000)[0].amax(dim=1), []
    for _ in range(100):
        probabilities, targets = sample_outputs(validation_count)
        points = measure_operating_points(probabilities, torch.ones(len(targets)), targets, 2.0)
        if max(point.accuracy_lower_bound for point in points) >= 0.9:
            threshold = select_operating_point(points, 0.9, len(targets)).thresholds.confidence
            accuracies.append(confidences[confidences >= threshold].mean().item())
    assert len(accuracies) >= 60
    assert np.mean(np.array(accuracies) >= 0.9) >= 0.95
    assert np.median(accuracies) < 0.97  # It is not met by abstaining on almost everything.


@pytest.mark.parametrize(("target", "min_count"), [(0.9, 35), (0.95, 73), (0.99, 381)])
def test_target_requires_min_sample_count_and_error_gives_a_reachable_value(target, min_count):
    assert calibrate_perfect_model(min_count).select_thresholds(None, target).confidence == 0.5
    calibration = calibrate_perfect_model(min_count - 1)
    with pytest.raises(PestzooError, match=f"target_accuracy={target} cannot") as error:
        calibration.select_thresholds(None, target)
    reachable = float(re.search(r"value is ([\d.]+),", str(error.value))[1])
    assert target - 0.01 < reachable < target
    assert calibration.select_thresholds(None, reachable).confidence == 0.5


def test_model_that_abstains_on_every_validation_image_reaches_no_target():
    calibration = fit_calibration(torch.zeros(30, 3), torch.ones(30), torch.arange(30) % 3, {})
    calibration = Calibration.from_config(calibration.to_config(), {})
    with pytest.raises(PestzooError, match=r"target_accuracy=0.1 cannot.* all 30 "):
        calibration.select_thresholds(None, 0.1)


@pytest.mark.parametrize("target", [0, 1, 95, -0.5, float("nan")])
def test_load_refuses_a_target_out_of_range(target):
    with pytest.raises(PestzooError, match=f"`target_accuracy` must be .* got {target}"):
        pestzoo.load(CHECKPOINT, target_accuracy=target)


def test_load_refuses_both_options():
    with pytest.raises(PestzooError, match=r"answer_share=0\.9 or target_accuracy=0\.8"):
        pestzoo.load(CHECKPOINT, answer_share=0.9, target_accuracy=0.8)


def test_load_explains_that_an_older_checkpoint_has_no_operating_points():
    with pytest.raises(PestzooError, match=r"target_accuracy=0.9 .*lacks.*`answer_share`"):
        pestzoo.load(ROOT / "tests/fixtures/format-1/gha_net_r18", target_accuracy=0.9)


@pytest.mark.parametrize(
    "change",
    [{"accepted": 0}, {"correct": 51}, {"accepted": 51}, {"confidence": 0}, {"distance": -1}],
)
def test_corrupt_operating_point_is_refused(change):
    config = calibrate_perfect_model(50).to_config()
    config["operating_points"][0] |= change
    with pytest.raises(ValueError, match="operating point"):
        Calibration.from_config(config, {})


def test_saved_counts_match_evaluation_of_the_validation_split(shared_run, shared_images, capsys):
    result = pestzoo.evaluate(shared_run, shared_images, split="val", target_accuracy=0.6)
    count = round(result["answered"] * result["photos"])
    assert (result["photos"], result["answered_accuracy"]) == (9, 1)
    log = capsys.readouterr().err
    assert f"covers {result['answered']:.1%} of the 9 validation images" in log
    assert f"({count} of {count} images" in log


def test_predict_eval_and_export_apply_the_same_thresholds(command, tmp_path):
    images = [make_noisy_image((level, 128, 128), level, (32, 32)) for level in range(112, 145)]
    (tmp_path / "red").mkdir()
    paths = [tmp_path / f"red/{index:02}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    default = [prediction.unsure for prediction in pestzoo.load(CHECKPOINT).predict(paths)]
    expected = [x.unsure for x in pestzoo.load(CHECKPOINT, target_accuracy=0.9).predict(paths)]
    assert sum(default) < sum(expected) < len(paths)

    option = ("--target-accuracy", 0.9)
    _, stdout, stderr = command("predict", CHECKPOINT, *paths, "--json", *option)
    assert [json.loads(line)["unsure"] for line in stdout.splitlines()] == expected
    assert stderr.count("--target-accuracy 0.9") == 1
    (tmp_path / "labels.csv").write_text(
        "file,label\n" + "".join(f"{p},red\n" for p in paths), "utf-8"
    )
    stdout = command("eval", CHECKPOINT, tmp_path / "labels.csv", "--json", *option)[1]
    assert json.loads(stdout)["answered"] == pytest.approx(1 - np.mean(expected))

    assert command("export", CHECKPOINT, "--out", tmp_path / "model.onnx", *option)[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (unsure,) = session.run(["unsure"], {session.get_inputs()[0].name: np.stack(images)})
    assert unsure.tolist() == expected
    metadata = json.loads((tmp_path / "model.json").read_bytes())
    assert (metadata["answer_share"], metadata["target_accuracy"]) == (None, 0.9)
