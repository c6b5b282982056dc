"""Cross-validation, which replaces the validation split for small datasets."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.holdout import make_folds
from pestzoo.data.records import Record
from pestzoo.data.training_set import sample_balanced
from pestzoo.metrics import compute_wilson_interval
from pestzoo.models.features import Features
from pestzoo.training.logistic_regression import fit_whitened_classifier
from pestzoo.training.out_of_fold import create_probe_predictor, cross_validate
from tests.support import COLORS, make_images, make_noisy_image, read_csv


def create_records(labels, **columns):
    return [
        Record(Path(str(i)), label, "train", str(i), **{name: x[i] for name, x in columns.items()})
        for i, label in enumerate(labels)
    ]


def test_make_folds_keeps_duplicates_and_groups_together(capsys):
    labels = "a" * 8 + "b" * 8 + "cc" + "d"
    duplicate_ids, groups = [0, 0, 0, *range(3, 19)], [None] * 8 + ["x"] * 4 + [None] * 7
    folds = make_folds(create_records(labels, duplicate_id=duplicate_ids, group=groups), 5)
    fold_indices = {row: index for index, fold in enumerate(folds) for row in fold}
    assert sorted(row for fold in folds for row in fold) == list(range(18))
    assert len({fold_indices[row] for row in range(3)}) == 1
    assert len({fold_indices[row] for row in range(8, 12)}) == 1
    assert fold_indices[16] != fold_indices[17]
    assert ": 'd'" in capsys.readouterr().err
    with pytest.raises(PestzooError, match="too few"):
        make_folds(create_records("ab"), 5)


def test_sample_balanced_keeps_all_images_of_a_rare_class():
    sample = sample_balanced(create_records("a" * 50 + "bb"), 10)
    assert Counter(record.label for record in sample) == {"a": 8, "b": 2}


@pytest.mark.parametrize("count_per_class", [2, 3, 5, 15])
def test_cross_validated_accuracy_and_thresholds_generalize(count_per_class):
    # With 200 features, any probe fits its training samples perfectly.
    centers = 0.3 * torch.randn(10, 200) + 1

    def draw_samples(count):
        targets = torch.arange(10).repeat(count)
        noise = torch.randn(len(targets), 200) * torch.linspace(0.2, 1.5, 200)
        return centers[targets] + noise, targets

    (train_features, targets), (test_features, test_targets) = map(
        draw_samples, (count_per_class, 50)
    )
    records = create_records(map(str, targets.tolist()))
    features = Features(train_features, [], torch.empty(0), targets, {"last": train_features})
    predict_fold = create_probe_predictor(features, records, 0)
    result = cross_validate(features, records, make_folds(records, 10), predict_fold)
    assert len(result.targets) == len(records)
    correct_count = int((result.logits.argmax(1) == result.targets).sum())
    lower, upper = compute_wilson_interval(correct_count, len(records))
    logits = F.linear(test_features, *fit_whitened_classifier(train_features, targets, records))
    # With 2 or 3 images per class, each fold loses so much data that the estimate is pessimistic.
    upper = upper if count_per_class >= 5 else 1
    assert lower <= (logits.argmax(1) == test_targets).float().mean() <= upper
    threshold = result.calibration.get_thresholds(None).ood_score
    scorer = result.calibration.ood_scorers["last"]
    assert (scorer(test_features) > threshold).float().mean() < 0.06
    assert (scorer(torch.randn(50, 200)) > threshold).all()


def test_small_dataset_trains_on_all_images_and_reports_cross_validation(
    branched_options, tmp_path
):
    data = make_images(tmp_path / "photos", dict.fromkeys(COLORS, 5))
    run = pestzoo.finetune(data, out=tmp_path / "run", **branched_options)
    score = "100.0% (15 of 15 images; 95% interval 79.6% to 100.0%)"
    assert f"cross-validated accuracy {score}" in run.summary
    assert [row["split"] for row in read_csv(run.folder / "split.csv")] == ["train"] * 15
    assert len(run.history) == 1
    card = (run.folder / "README.md").read_text("utf-8")
    for text in (card, pestzoo.evaluate(run, data)["summary"]):
        assert "cross-validat" in text[: text.index(score)].rpartition(". ")[2].lower()

    options = branched_options | {"recipe": "probe", "val_fraction": 0.2}
    holdout_run = pestzoo.finetune(data, out=tmp_path / "holdout", **options)
    assert "validation accuracy 100.0% (3 of 3" in holdout_run.summary
    recipe = pestzoo.Recipe(folds=3, epochs=1)
    with pytest.raises(PestzooError, match="folds=3"):
        pestzoo.finetune(data, out=tmp_path / "refused", recipe=recipe, **branched_options)


def test_embed_returns_the_classifier_input(branched_options, shared_run, tmp_path):
    data = make_images(tmp_path / "photos", {"red": 2, "green": 2})
    branched_run = pestzoo.finetune(data, out=tmp_path / "run", **branched_options)
    path = data / "red/0.png"
    images = [path, path.read_bytes(), Image.open(path), make_noisy_image(COLORS["green"])]
    for run in (shared_run, branched_run):
        classifier = pestzoo.load(run, device="cpu")
        *_, linear = (m for m in classifier.model.modules() if isinstance(m, torch.nn.Linear))
        embeddings = classifier.embed(images, batch_size=3)
        assert (embeddings.dtype, embeddings.shape) == (np.float32, (4, linear.in_features))
        expected = classifier.model(classifier.transform(Image.open(path))[None]).expand(3, -1)
        actual = linear(torch.tensor(embeddings[:3]))
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        assert classifier.embed([]).shape == (0, linear.in_features)
    with pytest.raises(pestzoo.PhotoError, match=r"missing\.jpg"):
        classifier.embed([path, tmp_path / "missing.jpg"])


@pytest.mark.parametrize("rare_labels", [["blue", "red"], ["blue", "gray"]], ids=str)
def test_cross_validation_handles_a_class_within_one_group(rare_labels, branched_options, tmp_path):
    rows = ["file,label,group"]
    for group, rare_label in zip("xy", rare_labels, strict=True):
        counts = Counter(red=4, green=5) + Counter([rare_label])
        paths = make_images(tmp_path / "data" / group, counts).glob("*/*")
        rows += [f"{path},{path.parent.name},{group}" for path in paths]
    (tmp_path / "data/labels.csv").write_text("\n".join(rows), "utf-8")
    run = pestzoo.finetune(tmp_path / "data", out=tmp_path / "run", **branched_options)
    (row,) = run.history
    scorable_count = 18 + rare_labels.count("red")
    assert (row["folds"], row["val_photos"], row["val_accuracy"]) == (2, scorable_count, 1)
    assert pestzoo.load(run).predict(make_noisy_image(COLORS["blue"]))[0].label == "blue"
