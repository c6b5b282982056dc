"""Checkpoints as released versions wrote them. The fixture directories must never change."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import pestzoo
from pestzoo.checkpoint.format import open_checkpoint
from pestzoo.data.decoding.images import load_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.inference.module import InferenceModule

FORMAT_1_DIRECTORY = Path(__file__).parent / "fixtures/format-1"
FORMAT_2_CHECKPOINT = Path(__file__).parent / "fixtures/format-2/gha_net"
FORMAT_3_CHECKPOINT = Path(__file__).parent / "fixtures/format-3/resnet"


def read_expected_predictions(directory):
    """Return the recorded prediction for each of the fixture images, by the image's path."""
    predictions = json.loads((directory / "answers.json").read_bytes())
    return {FORMAT_1_DIRECTORY / name: prediction for name, prediction in predictions.items()}


def copy_with_backbones(fixture_directory, output_directory):
    """Complete the ensemble fixture, which omits the pretrained backbones that its probe froze."""
    members = {
        "main": timm.create_model("convnext_tiny.fb_in22k", True, num_classes=0),
        "partner": timm.create_model("vit_small_patch14_dinov2.lvd142m", True, img_size=224),
    }
    weights = torch.nn.ModuleDict(members).state_dict()
    weights |= load_file(fixture_directory / "classifiers.safetensors")
    shutil.copytree(fixture_directory, output_directory)
    save_file(weights, output_directory / "model.safetensors")
    return output_directory


@pytest.mark.parametrize("name", ["am_msff_r18", "gha_net_r18", "convnext_t_dinov2_s"])
def test_format_1_fixture_reproduces_its_predictions_and_loads_in_timm(name, tmp_path):
    directory = FORMAT_1_DIRECTORY / name
    expected_by_path = read_expected_predictions(directory)
    if name == "convnext_t_dinov2_s":
        directory = copy_with_backbones(directory, tmp_path / name)
    classifier = pestzoo.load(directory, device="cpu")
    predictions = classifier.predict(list(expected_by_path))
    for prediction, expected in zip(predictions, expected_by_path.values(), strict=True):
        assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
        assert prediction.unsure == expected["unsure"]
        assert prediction.unfamiliar == expected["unfamiliar"]
    timm_model = timm.create_model(f"local-dir:{directory}", pretrained=True)
    torch.testing.assert_close(timm_model.state_dict(), classifier.model.state_dict())


@pytest.fixture(scope="module")
def format_2_classifier():
    return pestzoo.load(FORMAT_2_CHECKPOINT, device="cpu")


@torch.no_grad()
def test_format_2_fixture_reproduces_its_probabilities_and_ood_scores():
    expected_by_path = read_expected_predictions(FORMAT_2_CHECKPOINT)
    checkpoint = open_checkpoint(FORMAT_2_CHECKPOINT)
    preprocessing = Preprocessing(**checkpoint.preprocessing)
    module = InferenceModule(checkpoint.model, preprocessing, checkpoint.calibration)
    images = [preprocessing.resize(load_image(path)) for path in expected_by_path]
    logits, ood_scores = module(torch.stack(images))
    rows = zip(logits.softmax(1), ood_scores, expected_by_path.values(), strict=True)
    for probabilities, ood_score, expected in rows:
        assert probabilities.tolist() == pytest.approx(expected["probabilities"], abs=1e-4)
        assert ood_score.item() == pytest.approx(expected["distance"], rel=1e-3)


def test_format_2_fixture_abstains_on_out_of_distribution_images(format_2_classifier):
    expected_by_path = read_expected_predictions(FORMAT_2_CHECKPOINT)
    predictions = format_2_classifier.predict(list(expected_by_path))
    for prediction, expected in zip(predictions, expected_by_path.values(), strict=True):
        probabilities = list(prediction.probabilities.values())
        assert probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
        assert (prediction.unsure, prediction.reason) == (True, "unfamiliar")


def test_format_2_fixture_accepts_in_distribution_images(format_2_classifier, real_data):
    labels = format_2_classifier.labels
    paths = [min((real_data / "beans/test" / label).iterdir()) for label in labels]
    predictions = format_2_classifier.predict(paths)
    assert [(p.label, p.unsure) for p in predictions] == [(label, False) for label in labels]


def test_format_3_fixture_reproduces_its_predictions_at_both_operating_points():
    directory = FORMAT_3_CHECKPOINT
    expected_by_name = json.loads((directory / "answers.json").read_bytes())
    paths = [directory.parent / name for name in expected_by_name]
    default = pestzoo.load(directory, device="cpu").predict(paths)
    strict = pestzoo.load(directory, device="cpu", target_accuracy=0.9).predict(paths)
    for prediction, strict_prediction, expected in zip(
        default, strict, expected_by_name.values(), strict=True
    ):
        assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
        assert prediction.reason == expected["reason"]
        assert strict_prediction.reason == expected["reason_at_target_0.9"]
