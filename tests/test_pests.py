"""The zoo's "pests" model, which predicts groups of invertebrates."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image
from timm.data import ImageNetInfo
from timm.models import save_for_hf

import pestzoo
from benchmarks import pests as pests_benchmark
from benchmarks.insect_groups import list_insect_images
from benchmarks.tables import fill_tables
from examples.strangers import generate_ood_images
from pestzoo.checkpoint.format import read_calibration, read_config
from pestzoo.cli.prediction_lines import format_text_line
from pestzoo.models.hub_backbone import (
    BACKBONE,
    DOWNLOAD_SIZE_MB,
    REPOSITORY,
    fetch_verified_backbone,
)
from pestzoo.models.pest_groups import DIRECTORY, GROUPS, NAME, SYNSETS
from scripts.calibrate_pests import fit_calibration, render_config
from tests.support import make_images, make_textured_image
from tests.test_export import assert_export_matches_predict


@pytest.fixture(scope="module")
def pests():
    return pestzoo.load("pests", device="cpu")


@pytest.fixture(scope="module")
def backbone():
    return timm.create_model(BACKBONE, pretrained=True).eval()


@pytest.fixture(scope="module")
def caterpillar_paths(real_data):
    return [path for path, _ in list_insect_images("tom2024", ["val"])[::8]]


def test_synset_table_matches_imagenet_and_covers_every_group():
    imagenet = ImageNetInfo("imagenet-22k")
    with (DIRECTORY / "synsets.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(SYNSETS)
    for row in rows:
        assert imagenet.label_name_to_description(row["synset"]).startswith(row["name"])
    assert {groups[0] for groups in SYNSETS.values() if len(groups) == 1} == GROUPS.keys()
    assert {group for groups in SYNSETS.values() for group in groups} == GROUPS.keys()
    groups_by_name = {row["name"]: row["groups"] for row in rows}
    for name in ("cutworm", "tomato hornworm", "bollworm"):
        assert groups_by_name[name] == "caterpillar"
    beetle_groups = {"weevil", "ladybird"} | {name for name in GROUPS if name.endswith("beetle")}
    assert set(groups_by_name["beetle"].split(";")) == beetle_groups


def test_config_matches_the_registry_entry_and_the_group_table():
    actual = read_config(DIRECTORY)
    with torch.device("meta"):
        model = timm.create_model(NAME)
    expected = json.loads(render_config(model, read_calibration(DIRECTORY, actual)))
    expected["pestzoo"]["version"] = actual["pestzoo"]["version"]
    assert actual == expected


@torch.no_grad()
def test_group_logit_sums_its_synsets_and_a_fraction_of_the_general_ones(backbone):
    model = timm.create_model("pest_groups", pretrained=True).eval()
    images, imagenet_synsets = torch.randn(2, 3, 64, 64), ImageNetInfo("imagenet-22k").label_names()
    for synset_logits, group_logits in zip(backbone(images), model(images), strict=True):
        mass = dict(zip(imagenet_synsets, synset_logits.double().exp().tolist(), strict=True))
        exclusive_mass = {
            group: sum(mass[synset] for synset, groups in SYNSETS.items() if groups == [group])
            for group in GROUPS
        }
        expected_mass = dict.fromkeys(GROUPS, 0.0)
        for synset, groups in SYNSETS.items():
            total = sum(exclusive_mass[group] for group in groups)
            for group in groups:
                expected_mass[group] += mass[synset] * exclusive_mass[group] / total
        np.testing.assert_allclose(group_logits, np.log(list(expected_mass.values())), atol=1e-4)
    cfg = model.pretrained_cfg
    assert list(cfg["label_names"]) == list(cfg["label_descriptions"]) == list(GROUPS)
    assert cfg["label_descriptions"]["aphid"].startswith("Aphidoidea: greenfly")


@torch.no_grad()
def test_other_class_count_keeps_backbone_features_and_drops_label_names(backbone):
    model = timm.create_model("pest_groups", pretrained=True, num_classes=3).eval()
    images = torch.randn(1, 3, 64, 64)
    assert model(images).shape == (1, 3)
    assert "label_names" not in model.pretrained_cfg
    model.reset_classifier(0)
    expected = backbone.forward_head(backbone.forward_features(images), pre_logits=True)
    torch.testing.assert_close(model(images), expected)


@torch.no_grad()
def test_pests_round_trips_through_timm(pests, tmp_path):
    save_for_hf(pests.model, tmp_path, safe_serialization=True)
    images = torch.randn(1, 3, 64, 64)
    reloaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    torch.testing.assert_close(reloaded(images), pests.model(images))


def test_pests_rejects_synthetic_images_at_the_maximum_coverage():
    images = [image for images in generate_ood_images().values() for image in images[:3]]
    predictions = pestzoo.load("pests", answer_share=0.999).predict(images)
    assert {prediction.reason for prediction in predictions} == {"unfamiliar"}


def test_pests_recognizes_caterpillars(pests, caterpillar_paths):
    outcomes = [p.reason or p.label for p in pests.predict(caterpillar_paths)]
    assert outcomes.count("caterpillar") >= 0.7 * len(outcomes)


def test_pests_rejects_leaves(pests, real_data):
    paths = [
        path for name in ("beans", "coffee") for path, _ in list_insect_images(name, ["val"])[::30]
    ]
    assert {prediction.reason for prediction in pests.predict(paths)} == {"unfamiliar"}


@pytest.fixture
def caterpillar_dataset(caterpillar_paths, tmp_path, monkeypatch):
    """Three images in ./pests, which is not a checkpoint and so must not shadow the model."""
    monkeypatch.chdir(tmp_path)
    Path("pests/caterpillar").mkdir(parents=True)
    for path in caterpillar_paths[:3]:
        shutil.copy(path, "pests/caterpillar")
    return "pests"


def test_predict_command_prints_the_taxon_and_writes_heatmaps(command, caterpillar_dataset):
    status, stdout, _ = command("predict", "pests", caterpillar_dataset, "--heatmaps", "maps")
    assert (status, len(list(Path("maps").iterdir()))) == (0, 3)
    assert "  caterpillar (Lepidoptera)  " in stdout


def test_predict_command_abstains_if_classes_excludes_the_true_group(command, caterpillar_paths):
    arguments = (caterpillar_paths[0], "--json", "--classes", "ant", "bee")
    record = json.loads(command("predict", "pests", *arguments)[1])
    assert {"unsure": True, "reason": "low confidence"}.items() <= record.items()
    assert record["taxon"] in ("Formicidae", "Anthophila")


def test_evaluate_warns_of_overlap_with_imagenet(caterpillar_dataset):
    result = pestzoo.evaluate("pests", caterpillar_dataset)
    assert (result["photos"], result["accuracy"], result["trained_on"]) == (3, 1, None)
    assert "ImageNet" in result["summary"]


def test_publish_command_rejects_pests(command, monkeypatch):
    monkeypatch.setattr("pestzoo.checkpoint.publish.get_token", lambda: None)
    assert "no checkpoint of its own" in command("publish", "pests", "farm/pests")[2]


def test_low_confidence_line_lists_the_top_groups(pests):
    ranked = [("moth", 0.5), ("butterfly", 0.3), ("hopper", 0.15), ("ant", 0.05)]
    prediction = pestzoo.Prediction(
        "moth", 0.5, True, ranked, dict(ranked), False, "low confidence"
    )
    line = format_text_line(Path("a.jpg"), prediction, None, pests.taxa)
    assert line == "a.jpg  UNSURE: low confidence (perhaps moth, butterfly, hopper)"


def test_finetune_starts_from_the_backbone_even_if_a_label_is_a_group(backbone, tmp_path):
    data = make_images(tmp_path / "data", {"aphid": 4, "red": 4})
    result = pestzoo.finetune(data, "pests", out=tmp_path / "run", recipe="probe", img_size=32)
    classifier = pestzoo.load(result, device="cpu")
    assert classifier.labels == ["aphid", "red"]
    assert classifier.model.stem[0].weight.equal(backbone.stem[0].weight)


def test_export_matches_predict_and_omits_unused_classifier_rows(caterpillar_paths, tmp_path):
    ood_path = tmp_path / "texture.png"
    make_textured_image(0).save(ood_path)
    exported = pestzoo.export("pests", tmp_path / "pests.onnx")
    assert_export_matches_predict(exported, "pests", [*caterpillar_paths[:3], ood_path])
    assert exported.path.stat().st_size < 115e6
    metadata = json.loads(exported.metadata_path.read_bytes())
    assert (metadata["answer_share"], metadata["taxa"]["ant"]) == (0.8, "Formicidae")


def test_only_the_first_load_needs_the_hub_and_logs_the_size(command, tmp_path, monkeypatch):
    assert round(fetch_verified_backbone().stat().st_size / 1e6) == DOWNLOAD_SIZE_MB
    Image.new("RGB", (40, 40)).save(image_path := tmp_path / "black.png")

    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("pestzoo._utils.downloads.hf_hub_download", raise_connection_error)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_connection_error)
    status, _, stderr = command("predict", "pests", image_path)
    assert (status, stderr) == (0, "")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    status, _, stderr = command("predict", "pests", image_path)
    download_notice, error_message = stderr.splitlines()
    assert status == 1
    assert f"{REPOSITORY} (178 MB)" in download_notice
    assert "Check the connection" in error_message


def test_fit_calibration_recovers_the_temperature_and_reaches_the_default_coverage():
    logits, ood_scores = 3 * torch.randn(2000, 5), torch.rand(2000)
    targets = torch.distributions.Categorical(logits=logits / 0.7).sample()
    calibration = fit_calibration(logits, ood_scores, torch.eye(5, dtype=torch.bool)[targets])
    assert math.isclose(calibration.temperature, 0.7, rel_tol=0.1)
    thresholds = calibration.get_thresholds(None)
    confidences = (logits / calibration.temperature).softmax(dim=1).amax(dim=1)
    is_accepted = (confidences >= thresholds.confidence) & (ood_scores <= thresholds.ood_score)
    assert is_accepted.float().mean() == pytest.approx(0.8, abs=0.002)


@pytest.mark.parametrize("page", pests_benchmark.PAGES, ids=lambda page: page.name)
def test_page_tables_match_the_recorded_results(page):
    assert fill_tables(page, pests_benchmark.render_table) == page.read_text("utf-8")
