"""The build of the ready crop models: the label table, the samples, the cache and the reports."""

import csv
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import pestzoo
from benchmarks.crop_models import format_scores
from pestzoo.data.records import Record, add_digest
from pestzoo.models.pretrained import ZOO_DIRECTORY, read_trained_cfgs
from pestzoo.uncertainty.calibration import Calibration
from pestzoo.uncertainty.thresholds import TARGET_COVERAGES, AbstentionThresholds
from scripts.crop_zoo import experiments, feature_cache, heads, image_collections
from scripts.crop_zoo.cards import render_crop_card
from scripts.crop_zoo.default_rule import select_default_rule
from scripts.crop_zoo.scoring import Outputs
from scripts.crop_zoo.taxonomy import MODELS, SOURCE_CLASSES
from tests.support import make_textured_image


@pytest.fixture
def synthetic_samples(monkeypatch):
    """Replace each collection's sample with 6 records per class and split, in 9 plots."""
    samples = defaultdict(list)
    for key, source in SOURCE_CLASSES.items():
        is_shippable = source.collection in image_collections.TRAINING_COLLECTIONS
        for index, split in enumerate(["train", "val", "test"] * 6 if is_shippable else ["test"]):
            record = Record(f"{key}/{index}", key, split, group=str(index // 2))
            samples[source.collection].append(record)
    monkeypatch.setattr(image_collections, "load_sample", samples.get)


def test_label_table_has_every_class_of_the_small_collections(real_data):
    keys = {f"beans/{path.name}" for path in (real_data / "beans/train").iterdir()}
    for name in ("coffee", "tom2024"):
        lines = (real_data / name / "labels.csv").read_text("utf-8").splitlines()
        keys |= {f"{name}/{row['label']}" for row in csv.DictReader(lines)}
    collections = ("beans", "coffee", "tom2024")
    assert keys == {key for key, row in SOURCE_CLASSES.items() if row.collection in collections}


@pytest.mark.parametrize("model", MODELS)
def test_card_matches_the_recorded_results(model):
    directory = ZOO_DIRECTORY / f"gha_net.{model}"
    card = render_crop_card(model, (directory / "config.json").read_bytes())
    assert card == (directory / "README.md").read_text("utf-8")


@pytest.mark.parametrize("model", MODELS)
def test_no_experiment_trains_on_what_it_scores_or_may_not_ship(model, synthetic_samples):
    shipped = experiments.create_shipped_experiment(model)
    labels = read_trained_cfgs("gha_net")[f"gha_net.{model}"]["label_names"]
    assert shipped.labels == list(labels)
    for experiment in [shipped, *experiments.list_estimating_experiments(model)]:
        fitted = [*experiment.train, *experiment.val]
        collections = {record.label.partition("/")[0] for record in fitted}
        assert collections.isdisjoint({"plantvillage", "icassava", experiment.held_out})
        assert experiment.test
        assert set(fitted).isdisjoint(experiment.test)
        if experiment.kind == experiments.PLOTS:
            assert {r.group for r in fitted}.isdisjoint(r.group for r in experiment.test)


def test_sample_is_capped_and_excludes_duplicates_of_earlier_splits(tmp_path, monkeypatch):
    seeds_by_split = {"train": [0, 1, 2], "val": [3], "test": [3, 4]}
    for split, seeds in seeds_by_split.items():
        (tmp_path / f"beans/{split}/healthy").mkdir(parents=True)
        (tmp_path / f"beans/{split}/bean_rust").mkdir()
        for seed in seeds:
            make_textured_image(seed).save(tmp_path / f"beans/{split}/healthy/{split}{seed}.png")
    make_textured_image(9).save(tmp_path / "beans/train/bean_rust/9.png")
    monkeypatch.setenv("PESTZOO_DATA", str(tmp_path))
    monkeypatch.setattr(image_collections, "CACHE_DIRECTORY", tmp_path / "cache")
    monkeypatch.setitem(image_collections.MAX_IMAGE_COUNTS, "train", 2)
    splits = {r.path.stem: r.split for r in image_collections.load_sample.__wrapped__("beans")}
    assert list(splits.values()).count("train") == 3
    assert [splits[name] for name in ("val3", "test3", "test4")] == ["val", "leaked", "test"]


def test_cached_features_give_a_ready_models_logits_and_are_extracted_once(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "CACHE_DIRECTORY", tmp_path / "cache")
    image = make_textured_image(0)
    image.save(tmp_path / "leaf.png")
    record = add_digest(Record(tmp_path / "leaf.png", "beans/healthy"))
    classifier = pestzoo.load("beans", device="cpu")
    head = heads.Head(classifier.model.branch, classifier.model.classifier, torch.nn.Identity())
    logits, _ = head.compute_outputs([record, replace(record, view=1)])
    expected = classifier.model(classifier.transform(image)[None])[0]
    torch.testing.assert_close(logits[0], expected, atol=0.05, rtol=0)
    assert not torch.allclose(logits[1], expected, atol=0.05)
    with mock.patch.object(feature_cache, "create_crop_network", side_effect=AssertionError):
        torch.testing.assert_close(head.compute_outputs([record])[0], logits[:1])


def test_weighted_loss_equals_cross_entropy_on_repeated_images():
    logits, classes = torch.randn(3, 4), torch.tensor([2, 0, 1])
    criterion = heads.WeightedCrossEntropy(classes, torch.tensor([1.0, 3.0, 2.0]))
    rows = [0, 1, 1, 1, 2, 2]
    expected = F.cross_entropy(logits[rows], classes[rows], label_smoothing=0.1)
    torch.testing.assert_close(criterion(logits.flip(0), torch.tensor([2, 1, 0])), expected)


def test_default_rule_maximizes_correct_predictions_within_the_error_limit():
    thresholds = {coverage: AbstentionThresholds(0.5, coverage) for coverage in TARGET_COVERAGES}

    def create_result(confidences, targets, ood_score):
        confidences = torch.tensor(confidences)
        probabilities = torch.stack([confidences, 1 - confidences], dim=1)
        outputs = Outputs(
            probabilities, torch.full((len(targets),), ood_score), torch.tensor(targets)
        )
        return Calibration(thresholds=thresholds), outputs

    # The first collection needs a confidence above 0.8, and the second an OOD threshold below 0.75.
    results = [
        create_result([0.6, 0.8, 0.83, 0.99], [0, -1, 0, 0], ood_score=0.65),
        create_result([0.999] * 2, [0, 1], ood_score=0.75),
    ]
    assert select_default_rule(results) == (0.8176, 0.7)


def test_scores_are_percentages_of_the_summed_counts():
    columns = ("images", "known", "correct", "accepted", "accepted_correct")
    rows = [dict(zip(columns, counts, strict=True)) for counts in ("88643", "20010")]
    expected = ["10", "60.0 (31 to 83)", "50.0", "60.0", "20.0", "30.0", "80.0"]
    assert format_scores(rows, is_unseen=True) == expected
