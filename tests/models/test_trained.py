"""The zoo's crop-trained models."""

from functools import cache
from itertools import cycle

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file

import pestzoo
from benchmarks.accuracy.corruptions import CORRUPTIONS
from benchmarks.accuracy.datasets import get_data_source
from examples.strangers import generate_ood_images
from pestzoo.checkpoint.format import read_calibration, read_config
from pestzoo.models import hub_backbone
from pestzoo.models.pretrained import TRAINED_SOURCES, ZOO_DIRECTORY
from scripts.crop_zoo.image_collections import (
    COLLECTIONS,
    get_source_class,
    list_training_collections,
    select_records,
)
from tests.support import make_images, make_textured_image, train_tiny

CROPS = ("beans", "cashew", "cassava", "coffee", "crops", "maize", "onion", "rice", "tomato")
# The gha_net tags share all their code, so the expensive tests run only one by default.
parametrize_tags = pytest.mark.parametrize(
    "name",
    [
        "am_msff_mnv3.beans",
        "am_msff_mnv3.coffee",
        "gha_net.beans",
        *(pytest.param(f"gha_net.{crop}", marks=pytest.mark.slow) for crop in CROPS[1:]),
    ],
)


@pytest.fixture(scope="module")
def load_classifier():
    """A function that loads each zoo model on the CPU once for this module."""
    return cache(lambda name: pestzoo.load(name, device="cpu"))


def test_zoo_files_are_small():
    sizes = {
        entry.name: sum(path.stat().st_size for path in entry.rglob("*"))
        for entry in ZOO_DIRECTORY.iterdir()
    }
    assert max(sizes.pop(f"gha_net.{crop}") for crop in CROPS) <= 2.5e6
    assert sum(sizes.values()) <= 20e6


@pytest.fixture(scope="module")
def models():
    return pestzoo.list_models()


def test_list_command_shows_pests_first(models, command, monkeypatch):
    monkeypatch.setattr(pestzoo, "list_models", lambda: models)
    assert command("list")[1].splitlines()[1].split()[:3] == ["pests", "55", "classes:"]


def test_list_models_includes_every_zoo_entry(models):
    assert [info.short_name for info in models[:10]] == ["pests", *CROPS]
    trained_names = {info.name for info in models if info.weights.startswith("Trained on")}
    assert trained_names == {path.parent.name for path in ZOO_DIRECTORY.glob("*/model.safetensors")}
    assert trained_names | {"pest_groups"} == set(TRAINED_SOURCES)
    assert set(TRAINED_SOURCES) == {p.parent.name for p in ZOO_DIRECTORY.glob("*/config.json")}


def test_default_tag_is_the_backbone():
    assert timm.get_pretrained_cfg("gha_net").tag == "fb_in22k"
    assert timm.get_pretrained_cfg("am_msff_mnv3").tag == "ra_in1k"


@parametrize_tags
@torch.no_grad()
def test_timm_loads_the_same_weights_labels_and_preprocessing(name, load_classifier):
    model, classifier = timm.create_model(name, pretrained=True).eval(), load_classifier(name)
    assert list(model.pretrained_cfg["label_names"]) == classifier.labels
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = transform(make_textured_image(0))
    assert image.equal(classifier.transform(make_textured_image(0)))
    torch.testing.assert_close(model(image[None]), classifier.model(image[None]))
    assert "label_names" not in timm.create_model(name, True, num_classes=7).pretrained_cfg


@parametrize_tags
def test_zoo_model_rejects_every_synthetic_ood_image(name, load_classifier):
    images = [image for images in generate_ood_images().values() for image in images]
    assert all(prediction.unfamiliar for prediction in load_classifier(name).predict(images))


@pytest.mark.parametrize("name", ["am_msff_mnv3.beans", "am_msff_mnv3.coffee", "gha_net.beans"])
def test_card_accuracy_matches_the_test_split(name, real_data):
    crop = name.partition(".")[2]
    scores = pestzoo.evaluate(name, get_data_source(crop), answer_share=0.97)
    metadata = ModelCard.load(ZOO_DIRECTORY / name / "README.md").data
    assert scores["split"] == "test"
    assert metadata.license == "apache-2.0"
    assert metadata.eval_results[0].metric_value == pytest.approx(scores["accuracy"], abs=1e-4)
    assert scores["answered"] >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("crop", CROPS[1:])
def test_predictions_match_the_card_of_the_last_training_collection(
    crop, load_classifier, real_data
):
    collection = list_training_collections(crop)[-1]
    if not (real_data / collection).exists():
        pytest.skip(f"PESTZOO_DATA lacks {collection}")
    records = select_records(crop, [collection], "test")
    predictions = load_classifier(crop).predict(record.path for record in records)
    labels = (get_source_class(record).get_label(crop) for record in records)
    correct_count = sum(p.label == label for p, label in zip(predictions, labels, strict=True))
    metadata = ModelCard.load(ZOO_DIRECTORY / f"gha_net.{crop}/README.md").data
    accuracies = {result.dataset_name: result.metric_value for result in metadata.eval_results}
    assert metadata.license == "cc-by-4.0"
    # The card's scores come from feature maps in bfloat16, which can change a near tie.
    assert abs(correct_count - accuracies[COLLECTIONS[collection].title] * len(records)) < 1.5


@pytest.mark.parametrize("crop", CROPS)
def test_crop_model_defaults_to_strict_thresholds_and_supports_target_accuracy(crop):
    directory = ZOO_DIRECTORY / f"gha_net.{crop}"
    calibration = read_calibration(directory, read_config(directory))
    default, by_coverage = calibration.get_thresholds(None), calibration.get_thresholds(0.97)
    assert default.confidence > 0.9 > by_coverage.confidence
    assert default.ood_score <= by_coverage.ood_score
    assert calibration.select_thresholds(None, 0.8).confidence < default.confidence


@pytest.mark.parametrize("model", ["beans", "am_msff_mnv3.beans", "pests"])
def test_abstaining_crop_model_suggests_adaptation_once(model, command, shared_images):
    _, stdout, stderr = command("predict", model, *sorted(shared_images.glob("red/*"))[:2])
    assert stdout.count("UNSURE") == 2
    assert stderr.count("pestzoo train my-field --model beans --out") == (model != "pests")


def test_finetune_replaces_the_labels_when_the_class_count_is_equal(shared_images, tmp_path):
    result = train_tiny(shared_images, tmp_path, model="am_msff_mnv3.beans", lr=1e-4)
    assert pestzoo.load(result).predict(Image.open(shared_images / "red/0.png"))[0].label == "red"
    base_models = ModelCard.load(tmp_path / "README.md").data.base_model
    assert base_models == ["timm/mobilenetv3_large_100.ra_in1k"]
    assert "iBean" not in (tmp_path / "config.json").read_text("utf-8")
    assert pestzoo.evaluate(result, shared_images)["trained_on"] is None


@pytest.mark.parametrize("crop", CROPS)
def test_crop_model_stores_only_its_head_and_the_backbone_digest(crop):
    stored = load_file(ZOO_DIRECTORY / f"gha_net.{crop}/model.safetensors")
    assert {key.partition(".")[0] for key in stored} == {"branch", "classifier", "backbone_sha256"}
    with torch.device("meta"):
        expected = timm.create_model(f"gha_net.{crop}").state_dict()
    restored = hub_backbone.restore_backbone_weights(stored)
    assert restored.keys() == expected.keys()
    assert all(restored[key].shape == expected[key].shape for key in expected)


def test_finetune_from_a_crop_model_saves_the_backbone(tmp_path):
    data, directory = make_images(tmp_path / "data", {"blue": 4, "red": 4}), tmp_path / "run"
    train_tiny(data, directory, model="tomato", epochs=0)
    saved = load_file(directory / "model.safetensors")
    initial = hub_backbone.restore_backbone_weights(
        load_file(ZOO_DIRECTORY / "gha_net.tomato/model.safetensors")
    )
    assert saved.keys() == initial.keys()
    assert saved["backbone.stem.0.weight"].equal(initial["backbone.stem.0.weight"])
    assert ModelCard.load(directory / "README.md").data.base_model == [hub_backbone.REPOSITORY]


def test_beans_model_is_robust_to_camera_perturbations(real_data):
    paths = sorted(real_data.glob("beans/test/*/*"))[::7]
    images = [
        perturb(Image.open(path)) for path, perturb in zip(paths, cycle(CORRUPTIONS.values()))
    ]
    results = zip(pestzoo.load("beans", answer_share=0.97).predict(images), paths, strict=True)
    assert sum(p.unsure or p.label != path.parent.name for p, path in results) <= 2


def test_beans_model_rejects_other_crops(load_classifier, real_data):
    paths = sorted(real_data.glob("tom2024/images/*"))[::700]
    predictions = load_classifier("gha_net.beans").predict(paths)
    assert {prediction.reason for prediction in predictions} == {"unfamiliar"}
