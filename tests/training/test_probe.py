"""The linear probe stage, for single models and ensembles."""

import json
import shutil
from unittest import mock

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import pestzoo
from pestzoo import PestzooError, Recipe
from pestzoo.checkpoint.format import open_checkpoint
from pestzoo.models.ensemble import PARTNER_WEIGHT
from pestzoo.training.stages import linear_probe
from tests.support import (
    COLORS,
    load_weights,
    make_images,
    make_noisy_image,
    save_small_ensemble,
    train_tiny,
)
from tests.training.support import (
    RESUME_OPTIONS,
    interrupt_run,
    load_validation_batch,
    strip_seconds,
)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    return save_small_ensemble(tmp_path_factory.mktemp("ensemble"))


@pytest.fixture(scope="module")
def probe_run(ensemble, shared_images, tmp_path_factory):
    """A read-only run that has fitted only the classifiers of `ensemble`."""
    return train_tiny(shared_images, tmp_path_factory.mktemp("probe"), model=ensemble, epochs=0)


def load_tensors(checkpoint):
    return load_file(f"{str(checkpoint).removeprefix('local-dir:')}/model.safetensors")


def load_resume_weights(run_directory):
    return torch.load(run_directory / "resume.pt", weights_only=True)["trainer"]["model"]


def find_changed_keys(before, after):
    return {key for key in before if not before[key].equal(after[key])}


def test_probe_recipe_changes_only_the_classifiers(ensemble, shared_images, command, tmp_path):
    options = ["--model", ensemble, "--recipe", "probe", "--img-size", 32]
    status, stdout, _ = command("train", shared_images, "--out", tmp_path, *options)
    assert status == 0
    assert "Saved the classifier on frozen features" in stdout
    assert find_changed_keys(load_tensors(ensemble), load_tensors(tmp_path)) == {
        f"{layer}.{name}" for layer in ("main.fc", "partner.head.fc") for name in ("weight", "bias")
    }
    predictions = pestzoo.load(tmp_path).predict(map(make_noisy_image, COLORS.values()))
    assert [prediction.label for prediction in predictions] == list(COLORS)
    assert not (tmp_path / "resume.pt").exists()


def test_each_probe_row_scores_the_saved_weights(ensemble, shared_images, tmp_path):
    states = []

    class StateRecorder(pestzoo.Callback):
        def on_save(self, row):
            states.append(load_resume_weights(tmp_path))

    callbacks = [StateRecorder()]
    result = train_tiny(shared_images, tmp_path, model=ensemble, epochs=0, callbacks=callbacks)
    model = pestzoo.load(result, device="cpu").model
    images, targets = load_validation_batch(tmp_path, shared_images)
    for state, row in zip(states, result.history, strict=True):
        model.load_state_dict(state)
        loss = F.cross_entropy(model(images), targets).item()
        assert row["val_loss"] == pytest.approx(loss, rel=0.02)
    first, second = (state["main.fc.weight"] for state in states)
    torch.testing.assert_close(second, (1 - PARTNER_WEIGHT) * first)


def test_epochs_validate_the_ensemble_without_running_the_partner_again(
    ensemble, shared_images, tmp_path
):
    def count_partner_images(epochs):
        batch_sizes = []

        def record_batch_size(module, inputs):
            if isinstance(module, timm.models.ConvNeXt) and inputs[0].any():
                batch_sizes.append(len(inputs[0]))

        with nn.modules.module.register_module_forward_pre_hook(record_batch_size):
            out = tmp_path / str(epochs)
            result = train_tiny(shared_images, out, model=ensemble, epochs=epochs, lr=1e-3)
        return sum(batch_sizes), result

    (one_epoch_count, _), (three_epoch_count, result) = map(count_partner_images, (1, 3))
    assert one_epoch_count == three_epoch_count > 0
    assert result.best_epoch > 0
    images, targets = load_validation_batch(result.folder, shared_images)
    loss = F.cross_entropy(pestzoo.load(result, device="cpu").model(images), targets).item()
    assert result.validation["loss"] == pytest.approx(loss, rel=0.02)


def test_probe_stays_saved_if_fine_tuning_is_worse(ensemble, probe_run, shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path, model=ensemble, epochs=1, lr=3.0)
    assert [row["step"] for row in run.history] == ["probe", "partner", "fine-tune"]
    assert run.history[-1]["val_accuracy"] < probe_run.validation["accuracy"]
    assert (run.best_epoch, load_weights(run.folder)) == (0, load_weights(probe_run.folder))


@pytest.mark.parametrize("frozen_statistics", [False, True, None])
def test_epochs_start_from_the_probe_and_keep_frozen_layers_and_the_partner(
    frozen_statistics, ensemble, probe_run, shared_images, tmp_path
):
    recipe = Recipe(frozen=1 / 3, frozen_statistics=frozen_statistics)
    options = {"model": ensemble, "model_kwargs": {}, "recipe": recipe, "lr": 1e-4}
    weights = load_resume_weights(interrupt_run(shared_images, tmp_path, epoch=2, **options))
    keys = {key for key in find_changed_keys(load_tensors(ensemble), weights) if ".fc." not in key}
    layers = {".".join(key.split(".")[:2]) for key in keys}
    assert layers == {"main.layer2", "main.layer3", "main.layer4"}
    assert any("running_mean" in key for key in keys) == (frozen_statistics is False)
    probe_weight = load_tensors(probe_run.folder)["main.fc.weight"]
    assert F.cosine_similarity(weights["main.fc.weight"], probe_weight).min() > 0.99


@pytest.mark.parametrize(("is_single_model", "scale"), [(True, 0.3), (False, 1.0)])
def test_epochs_start_from_probe_logits_that_are_softened_for_a_single_model(
    is_single_model, scale, ensemble, tiny_backbone, shared_images, tmp_path
):
    options = {"model": tiny_backbone if is_single_model else ensemble, "val_fraction": 0.15}
    probe = train_tiny(shared_images, tmp_path / "probe", epochs=0, **options)
    images, _ = load_validation_batch(probe.folder, shared_images)
    model = pestzoo.load(probe, device="cpu").model
    probe_logits = model(images)

    options |= {"lr": 1e-12, "model_kwargs": {}}
    directory = interrupt_run(shared_images, tmp_path / "run", epoch=2, **options)
    model.load_state_dict(load_resume_weights(directory))
    torch.testing.assert_close(model(images), scale * probe_logits, atol=0.05, rtol=0.02)


def test_batch_norm_statistics_update_without_a_probe(ensemble, shared_images, tmp_path):
    train_tiny(shared_images, tmp_path, model=ensemble, recipe=Recipe(probe=False, frozen=0))
    changed_keys = find_changed_keys(load_tensors(ensemble), load_tensors(tmp_path))
    assert "main.bn1.running_mean" in changed_keys


@pytest.fixture(scope="module")
def uninterrupted_run(ensemble, shared_images, tmp_path_factory):
    """The options of an ensemble run whose plan selects 2 epochs, and its result."""
    options = RESUME_OPTIONS | {"model": ensemble, "model_kwargs": {}, "epochs": None, "lr": 1e-3}
    with mock.patch("pestzoo.training.plan.MAX_EPOCHS", 2):
        return options, train_tiny(shared_images, tmp_path_factory.mktemp("whole"), **options)


@pytest.mark.parametrize("interrupted_step", ["probe", "partner", "epoch"])
def test_run_resumes_from_any_stage_with_its_original_plan(
    interrupted_step, uninterrupted_run, shared_images, tmp_path, monkeypatch
):
    options, expected = uninterrupted_run
    fit_probe, steps = linear_probe.fit_probe, iter(("probe", "partner"))

    def fit_and_interrupt(*args):
        loss = fit_probe(*args)
        if interrupted_step == next(steps):
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr("pestzoo.training.plan.MAX_EPOCHS", 2)
    with mock.patch.object(linear_probe, "fit_probe", fit_and_interrupt):
        interrupt_run(shared_images, tmp_path, epoch=1, **options)
    if interrupted_step != "probe":
        assert pestzoo.evaluate(tmp_path, shared_images)["accuracy"] == 1
    monkeypatch.setattr("pestzoo.training.plan.MAX_EPOCHS", 3)
    resumed = pestzoo.finetune(shared_images, out=tmp_path, resume=True, epochs=2)
    assert strip_seconds(resumed.history) == strip_seconds(expected.history)
    assert load_weights(resumed.folder) == load_weights(expected.folder)


def test_checkpoint_with_the_same_classes_keeps_its_classifier(probe_run, shared_images, tmp_path):
    train_tiny(shared_images, tmp_path, model=f"local-dir:{probe_run.folder}", lr=1e-5)
    before, after = load_tensors(probe_run.folder), load_tensors(tmp_path)
    changed_keys = find_changed_keys(before, after)
    assert not any(key.startswith("partner.") or "running" in key for key in changed_keys)
    torch.testing.assert_close(after["main.fc.weight"], before["main.fc.weight"], atol=1e-4, rtol=0)


def test_probe_without_pretrained_features_is_refused(shared_images, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(PestzooError, match=r"epochs=0.*without pretrained weights"):
        train_tiny(shared_images, out, epochs=0)
    options = {"recipe": "probe", "model_kwargs": {"wiring": "paper"}, "img_size": 32}
    with pytest.raises(PestzooError, match=r"epochs=0.*randomly initialized"):
        pestzoo.finetune(shared_images, out=out, **options)
    assert not out.exists()


def test_probe_trains_on_views_of_training_images_only(tiny_backbone, shared_images, tmp_path):
    fit_weights = linear_probe.fit_probe_weights
    with mock.patch.object(linear_probe, "fit_probe_weights", wraps=fit_weights) as spy:
        train_tiny(shared_images, tmp_path, model=tiny_backbone, epochs=0, views=2)
    features, targets, records, _ = spy.call_args.args
    counts = open_checkpoint(tmp_path).training["photos"]
    assert (counts["train"], counts["val"], len(features)) == (51, 9, 3 * 51)
    assert len(features.unique(dim=0)) > 2.5 * counts["train"]
    assert {record.split for record in records} == {"train"}
    assert targets.tolist() == [sorted(COLORS).index(record.label) for record in records]


def test_default_run_logs_its_plan_and_saves_a_timm_checkpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pestzoo.training.plan.MAX_EPOCHS", 1)
    data, out = make_images(tmp_path / "data", dict.fromkeys(COLORS, 6)), tmp_path / "run"
    result = pestzoo.finetune(data, out=out, img_size=32, val_fraction=0.15)
    log = capsys.readouterr().err
    assert "gha_net from timm/convnext_tiny.fb_in22k on" in log
    assert log.index("then the branch, then 1 epoch") < log.index("Frozen features: ")
    assert len(json.loads((out / "config.json").read_bytes())["pestzoo"]["base_models"]) == 1
    assert pestzoo.evaluate(result, data)["accuracy"] == 1
    model = timm.create_model(f"local-dir:{out}", pretrained=True)
    torch.testing.assert_close(model.state_dict(), load_tensors(out))
    shutil.rmtree(out)  # It takes 115 MB.
