"""Adaptation of a checkpoint to a few new images."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch.nn import functional as F

import pestzoo
from pestzoo import PestzooError
from pestzoo.checkpoint.format import read_config
from pestzoo.checkpoint.sources import resolve_model_source
from pestzoo.data.records import Record
from pestzoo.training import adaptation
from pestzoo.training.checkpoint_classes import resolve_class_plan
from pestzoo.training.logistic_regression import LinearWeights
from pestzoo.training.options import TrainingOptions
from tests.support import make_noisy_image

OLD_COLORS = {"pea blue": (40, 40, 200), "pea green": (40, 200, 40), "pea red": (200, 40, 40)}
# The new field's "green" is darker, and its "yellow" is a new class.
NEW_COLORS = {"Green": (20, 110, 20), "yellow": (220, 220, 40)}


def write_images(directory, colors, count):
    for label, color in colors.items():
        (directory / label).mkdir(parents=True)
        for index in range(count):
            seed = sum(color) * 100 + color[0] * 7 + color[2] + index
            Image.fromarray(make_noisy_image(color, seed)).save(directory / label / f"{index}.png")
    return directory


def predict_colors(run, colors):
    images = [make_noisy_image(color, seed=1) for color in colors.values()]
    return pestzoo.load(run, device="cpu").predict(images)


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("old")
    data = write_images(directory / "data", OLD_COLORS, 8)
    return pestzoo.finetune(data, out=directory / "run", img_size=32, device="cpu")


def resolve_classes(model, labels, image_count=20, **options):
    source = resolve_model_source(model)
    config = read_config(source.directory)
    return resolve_class_plan(
        source, config, labels, image_count, TrainingOptions.from_dict(options)
    )


def test_fit_correction_minimizes_the_penalized_loss():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(12, 5, generator=generator) + 2
    prior_logits = torch.randn(12, 4, generator=generator)
    centers = F.normalize(torch.randn(3, 5, generator=generator))
    targets = torch.tensor([0, 2, 3] * 4)
    records = [Record(f"{i}.jpg", str(target)) for i, target in enumerate(targets.tolist())]
    correction = adaptation.fit_correction(features, prior_logits, targets, records, centers)

    x, offsets = features.double().numpy(), prior_logits.double().numpy()
    scaled_centers = centers.double().numpy() * np.linalg.norm(x, axis=1).mean()

    def compute_corrections(parameters, points):
        weight, bias = parameters[:15].reshape(3, 5), parameters[15:]
        standardized = (points - x.mean(axis=0)) / math.sqrt(x.var(axis=0, ddof=1).sum())
        return np.insert(standardized @ weight.T + bias, 1, 0, axis=1)

    def compute_loss(parameters):
        log_probabilities = log_softmax(offsets + compute_corrections(parameters, x), axis=1)
        at_centers = np.square(compute_corrections(parameters, scaled_centers)).sum()
        penalty = np.square(parameters).sum() + 0.15 * math.sqrt(12) * 128 / 3 * at_centers
        return -log_probabilities[range(12), targets].sum() + 0.01 * math.sqrt(12) * penalty / 2

    expected = compute_corrections(minimize(compute_loss, np.zeros(18)).x, x)
    np.testing.assert_allclose(F.linear(features, *correction), expected, atol=0.02)


def test_prior_weights_keep_the_ranking_and_start_new_classes_at_the_mean():
    classifier, features = LinearWeights(torch.randn(3, 4), torch.randn(3) + 9), torch.randn(6, 4)
    logits = F.linear(features, *adaptation.create_prior_weights(classifier, 2.0, class_count=5))
    expected = (F.linear(features, *classifier) * 0.4 / 2).softmax(dim=1)
    torch.testing.assert_close(logits[:, :3].softmax(dim=1), expected)
    torch.testing.assert_close(logits[:, 3:], logits[:, :3].mean(dim=1, keepdim=True).expand(6, 2))


@pytest.mark.parametrize("options", [{}, {"val_fraction": 0.4, "views": 1}])
def test_adaptation_learns_new_images_and_keeps_the_other_classes(
    options, old_run, tmp_path, capsys
):
    data = write_images(tmp_path / "data", NEW_COLORS, 5)
    run = pestzoo.finetune(data, old_run, out=tmp_path / "run", device="cpu", **options)
    assert "Keeping 2 classes" in capsys.readouterr().err
    assert [(row["step"], "folds" in row) for row in run.history] == [("adaptation", not options)]
    assert "do not cover 2 classes" in (run.folder / "README.md").read_text("utf-8")

    assert predict_colors(old_run, NEW_COLORS)[1].unsure
    predictions = predict_colors(run, OLD_COLORS | NEW_COLORS)
    assert [p.label for p in predictions] == ["blue", "Green", "red", "Green", "yellow"]
    assert not any(prediction.unsure for prediction in predictions[-2:])
    assert not any(prediction.unfamiliar for prediction in predictions)
    old_weights, weights = (load_file(x.folder / "model.safetensors") for x in (old_run, run))
    changed = {key for key in weights if not weights[key].equal(old_weights[key])}
    assert changed == {"classifier.weight", "classifier.bias"}
    assert pestzoo.evaluate(run, data)["accuracy"] == 1


def test_run_is_never_adapted_to_its_own_training_images(old_run, tmp_path):
    plan = resolve_classes(str(old_run.folder), list(OLD_COLORS))
    assert plan.keeps_classifier
    assert plan.adapted_scorer is None
    data = write_images(tmp_path / "data", dict([*OLD_COLORS.items()][:2]), 10)
    with pytest.raises(PestzooError, match="trained on 16 of these images"):
        pestzoo.finetune(data, old_run, out=tmp_path / "run")


def test_class_with_one_image_gets_no_cluster_center(old_run, tmp_path):
    data = write_images(tmp_path / "data", NEW_COLORS, 6)
    write_images(data, {"pink": (250, 120, 250)}, 1)
    run = pestzoo.finetune(data, old_run, out=tmp_path / "run", views=1, device="cpu")
    old_centers, centers = (
        load_file(x.folder / "calibration.safetensors")["backbone_features/centres"]
        for x in (old_run, run)
    )
    assert len(centers) == len(old_centers) + len(NEW_COLORS)


def test_adaptation_resumes_after_an_interrupt(old_run, tmp_path):
    class Interrupter(pestzoo.Callback):
        def on_save(self, row):
            raise KeyboardInterrupt

    data, out = write_images(tmp_path / "data", NEW_COLORS, 3), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        pestzoo.finetune(data, old_run, out=out, callbacks=[Interrupter()], device="cpu")
    run = pestzoo.finetune(data, out=out, resume=True, device="cpu")
    assert [row["step"] for row in run.history] == ["adaptation"]
    assert pestzoo.load(run).labels == ["blue", "Green", "red", "yellow"]


@pytest.mark.parametrize(
    ("labels", "image_count", "options", "is_adapted"),
    [
        (["healthy", "bean rust"], 20, {}, True),
        (["healthy", "bean rust"], 5000, {}, True),
        (["healthy", "bean rust"], 20, {"epochs": 0}, True),
        (["healthy", "bean rust"], 20, {"drop_classes": True}, False),
        (["healthy", "bean rust", "angular leaf spot"], 199, {}, True),
        (["healthy", "bean rust", "angular leaf spot"], 200, {}, False),
        (["healthy", "bean rust", "angular leaf spot"], 20, {"epochs": 3}, False),
        (["healthy", "bean rust", "angular leaf spot"], 20, {"img_size": 64}, False),
        (["ant", "bee"], 20, {}, False),
    ],
)
def test_checkpoint_is_adapted_to_partial_or_small_data(labels, image_count, options, is_adapted):
    plan = resolve_classes("beans", labels, image_count, **options)
    assert (plan.adapted_scorer is not None) == is_adapted
    assert len(plan.labels) == (3 if is_adapted else len(labels))


@pytest.mark.parametrize(
    ("model", "options", "suggests_probe"),
    [("beans", {"epochs": 2}, True), ("am_msff_mnv3.beans", {}, False)],
)
def test_missing_classes_are_refused_if_they_cannot_be_kept(model, options, suggests_probe):
    with pytest.raises(PestzooError, match=r"'angular_leaf_spot'.*drop_classes=True") as error:
        resolve_classes(model, ["healthy", "bean rust"], **options)
    assert ("recipe='probe'" in str(error.value)) == suggests_probe


def test_labels_may_omit_the_crop_and_similar_new_labels_get_a_warning(capsys):
    labels = ["Late_Blight", "tomato mites", "healthy", "sunbrun", "leaf miner"]
    plan, old_labels = resolve_classes("tomato", labels), pestzoo.load("tomato").labels
    assert plan.labels[old_labels.index("tomato late blight")] == "Late_Blight"
    assert plan.labels[len(old_labels) :] == ["healthy", "sunbrun", "leaf miner"]
    healthy_warning, typo_warning = capsys.readouterr().err.splitlines()
    assert "'tomato healthy fruit', 'tomato healthy leaf'" in healthy_warning
    assert "'tomato sunburn'" in typo_warning


def test_adapted_beans_model_keeps_the_class_without_images(real_data, tmp_path):
    for label in ("healthy", "bean_rust"):
        (tmp_path / "field" / label).mkdir(parents=True)
        for path in sorted(real_data.glob(f"beans/validation/{label}/*"))[:5]:
            shutil.copy(path, tmp_path / "field" / label)
    run = pestzoo.finetune(tmp_path / "field", "beans", out=tmp_path / "run")
    paths = sorted(real_data.glob("beans/test/angular_leaf_spot/*"))[::4]
    predictions = pestzoo.load(run).predict(paths)
    assert sum(p.label == "angular_leaf_spot" for p in predictions) >= len(paths) - 2
