"""Calibration and abstention of trained models, from `finetune` to `predict`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pestzoo
from examples.strangers import generate_ood_images
from pestzoo.checkpoint.format import open_checkpoint
from pestzoo.data.readers import read_layout
from pestzoo.data.training_set import validate_and_split
from pestzoo.uncertainty.relative import load_crop_centers
from scripts.recalibration import recalibrate_checkpoint
from tests.support import (
    COLORS,
    make_images,
    make_noisy_image,
    make_textured_image,
    save_small_ensemble,
    train_tiny,
)

RED_IMAGES = [make_noisy_image(COLORS["red"], seed) for seed in range(200)]
# It is closer to red than to any other class, so the confidence threshold alone would accept it.
PINK_IMAGE = make_noisy_image((255, 0, 130))


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def calibrated_run(request, shared_images, tmp_path_factory):
    """A run in each precision. A CPU without bfloat16 emulates it."""
    out = tmp_path_factory.mktemp("run")
    return train_tiny(shared_images, out, epochs=8, precision=request.param, device="cpu").folder


@pytest.fixture(scope="module")
def pretrained_ensemble(tmp_path_factory):
    return save_small_ensemble(tmp_path_factory.mktemp("ensemble"))


def assert_matches_float32_recalibration(run, data):
    records = validate_and_split(read_layout(data).records, 0.15, 0, None)
    expected = json.loads(recalibrate_checkpoint(run, records)["config.json"])["pestzoo"][
        "calibration"
    ]
    actual = open_checkpoint(run).calibration.to_config()
    assert actual["temperature"] == pytest.approx(expected["temperature"], rel=1e-3)
    assert actual["limits"]["0.97"] == pytest.approx(expected["limits"]["0.97"], rel=1e-2)


def compute_unsure_rate(classifier, images):
    return np.mean([prediction.unsure for prediction in classifier.predict(images)])


def test_ood_image_is_unsure_regardless_of_confidence_and_classes(calibrated_run):
    classifier = pestzoo.load(calibrated_run)
    classifier._backend.thresholds = classifier._backend.thresholds._replace(confidence=0.0)
    for classes in (None, ["red"], ["red", "green"]):
        (prediction,) = classifier.predict([PINK_IMAGE], classes=classes)
        assert (prediction.label, prediction.unsure, prediction.unfamiliar) == ("red", True, True)


def test_default_coverage_accepts_in_distribution_images(calibrated_run):
    assert compute_unsure_rate(pestzoo.load(calibrated_run), RED_IMAGES) < 0.1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_answer_share_sets_coverage_of_in_distribution_images(precision, tmp_path):
    # With 120 validation images and 180 new ones, the rate has a standard deviation of 0.06.
    counts = {f"{split}/{x}": n for split, n in (("train", 17), ("val", 40)) for x in COLORS}
    data = make_images(tmp_path / "data", counts)
    run = train_tiny(data, tmp_path / "run", epochs=8, precision=precision, device="cpu")
    images = [make_noisy_image(color, seed) for color in COLORS.values() for seed in range(60)]
    assert 0.3 < compute_unsure_rate(pestzoo.load(run, answer_share=0.5), images) < 0.7


def test_ood_scores_are_not_mixed_between_threads(calibrated_run):
    classifier = pestzoo.load(calibrated_run)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(classifier.predict, [RED_IMAGES[0], PINK_IMAGE] * 100)
    assert [prediction.unfamiliar for (prediction,) in results] == [False, True] * 100


def test_calibration_matches_saved_weights(calibrated_run, shared_images):
    assert_matches_float32_recalibration(calibrated_run, shared_images)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("epochs", [0, 2])
def test_ensemble_calibration_matches_saved_weights(
    precision, epochs, pretrained_ensemble, shared_images, tmp_path
):
    options = {"model": pretrained_ensemble, "lr": 1e-4, "device": "cpu"}
    run = train_tiny(shared_images, tmp_path, epochs=epochs, precision=precision, **options)
    assert_matches_float32_recalibration(run.folder, shared_images)


def test_predict_ignores_caller_autocast(calibrated_run):
    classifier, images = pestzoo.load(calibrated_run, device="cpu"), [*RED_IMAGES[:20], PINK_IMAGE]
    expected = classifier.predict(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert classifier.predict(images) == expected


def test_ensemble_retrained_from_checkpoint_scores_both_members(pretrained_ensemble, tmp_path):
    data = make_images(tmp_path / "data", {"train/red": 8, "train/blue": 8, "val/red": 3})
    first = train_tiny(data, tmp_path / "first", model=pretrained_ensemble, lr=1e-4)
    second = train_tiny(data, tmp_path / "second", model=f"local-dir:{first.folder}")
    tensors = load_file(second.folder / "calibration.safetensors")
    assert {key.partition(".")[0] for key in tensors} == {"main", "partner"}
    assert all(torch.isfinite(tensor).all() for tensor in tensors.values())


def test_calibration_excludes_validation_duplicates_of_training_images(tmp_path):
    data = make_images(tmp_path / "data", {"train/red": 5, "train/blue": 5, "val/red": 3})
    shutil.copytree(data / "train/blue", data / "val/blue")
    run = train_tiny(data, tmp_path / "run")
    assert open_checkpoint(run.folder).calibration.sample_count == 3


def test_model_trained_on_real_beans_abstains_on_other_images(real_data, tmp_path):
    def list_images(pattern):
        return sorted(real_data.glob(pattern))

    samples = [(path, path.parent.name) for path in list_images("beans/train/*/*")[::4]]
    ood_images = generate_ood_images()
    # One image of each OOD kind contaminates the training set, as happens in real collections.
    (outlier_directory := tmp_path / "outliers").mkdir()
    for index, images in enumerate(ood_images.values()):
        images[0].save(outlier_directory / f"{index}.png")
        samples.append((outlier_directory / f"{index}.png", "healthy"))
    options = {"recipe": "probe", "img_size": 160}
    classifier = pestzoo.load(
        pestzoo.finetune(samples, "am_msff_mnv3", out=tmp_path / "run", **options)
    )
    assert compute_unsure_rate(classifier, list_images("beans/test/*/*")) <= 0.1
    assert compute_unsure_rate(classifier, list_images("forest99/test/*/*")[::8]) >= 0.95
    assert compute_unsure_rate(classifier, list_images("coffee/images/*")[::30]) >= 0.9
    for images in ood_images.values():
        assert compute_unsure_rate(classifier, images) == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_default_backbone_gets_relative_ood_score(precision, tmp_path):
    data = make_images(tmp_path / "data", {"red": 6, "blue": 6})
    run = train_tiny(
        data, tmp_path / "run", model="gha_net", epochs=0, precision=precision, val_fraction=0.3
    )
    classifier = pestzoo.load(run)
    (scorer,) = classifier._backend._calibration.ood_scorers.values()
    assert len(scorer.background_centers) == sum(map(len, load_crop_centers().values()))
    predictions = classifier.predict([*RED_IMAGES[:4], make_textured_image(0)])
    assert [prediction.unfamiliar for prediction in predictions] == [False] * 4 + [True]
