"""`finetune` from end to end, on small models."""

import shutil
from unittest import mock

import accelerate
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.models import register_model

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.decoding.images import load_image
from pestzoo.training.criteria import LOSSES
from pestzoo.training.trainer import Trainer
from tests.support import (
    COLORS,
    DETERMINISTIC_OPTIONS,
    OUT_OF_MEMORY,
    assert_same_training,
    load_weights,
    make_images,
    make_noisy_image,
    make_textured_image,
    read_csv,
    read_directory_contents,
    tiny_net,
    train_tiny,
)
from tests.training.support import EpochEndCallback


@register_model
def infinite_net(**kwargs):
    model = tiny_net(**kwargs)
    torch.nn.init.constant_(model[0].bias, float("inf"))
    return model


@register_model
def view_net(num_classes=1000, **_):
    """Flattens its feature map with `view`, which fails in the channels-last format."""
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 3, 8, stride=8, groups=3), torch.nn.Linear(3 * 4 * 4, num_classes)
    )
    model[0].register_forward_hook(lambda _, __, output: output.view(len(output), -1))
    return model


def predict_colors(run):
    images = [make_noisy_image(color) for color in COLORS.values()]
    return [prediction.label for prediction in pestzoo.load(run).predict(images)]


@pytest.mark.parametrize(
    "options",
    [
        *({"loss": loss} for loss in LOSSES),
        {"crop_mode": "center"},
        {"crop_mode": "border"},
        {"recipe": "am-msff", "batch_size": 8},
        {"recipe": "gha-net"},
        {"sampler": "class-balanced", "loss": "logit"},
        {"model": "view_net"},
    ],
    ids=str,
)
def test_finetune_learns_and_does_not_modify_the_data(options, shared_images, tmp_path):
    contents = read_directory_contents(shared_images)
    assert predict_colors(train_tiny(shared_images, tmp_path, epochs=4, **options)) == list(COLORS)
    assert read_directory_contents(shared_images) == contents


def test_gha_net_recipe_applies_the_paper_settings_to_any_model(shared_images, tmp_path):
    trainers = []
    callback = EpochEndCallback(lambda trainer, _: trainers.append(trainer))
    options = {"recipe": "gha-net", "epochs": 1, "img_size": 32, "callbacks": [callback]}
    pestzoo.finetune(shared_images, "tiny_net", out=tmp_path, **options)
    (trainer,) = trainers
    groups = trainer.optimizer.param_groups
    assert type(trainer.task.criterion) is pestzoo.GroupLoss
    assert type(trainer.optimizer) is torch.optim.SGD
    assert {(g["initial_lr"], g["momentum"], g["nesterov"]) for g in groups} == {(1e-3, 0.9, False)}
    assert {group["weight_decay"] for group in groups} == {0, 1e-3}
    batches = trainer.loader.iter_micro_batches(1)
    assert {tuple(batch.targets.bincount().tolist()) for batch in batches} == {(4, 4, 4)}


def test_seed_determines_the_weights_but_not_the_split(shared_images, tmp_path):
    first = train_tiny(shared_images, tmp_path / "a", seed=1, workers=0).folder
    repeated = train_tiny(shared_images, tmp_path / "b", seed=1, workers=3).folder
    reseeded = train_tiny(shared_images, tmp_path / "c", seed=2).folder
    assert load_weights(first) == load_weights(repeated) != load_weights(reseeded)
    assert read_csv(first / "split.csv") == read_csv(reseeded / "split.csv")


def test_checkpoint_holds_the_best_epoch(shared_images, tmp_path):
    scores, states = iter([(0.1, 0.5), (0.4, 0.9), (0.3, 0.9), (0.35, 0.9), (0.2, 0.7)]), []

    def override_scores(trainer, row):
        states.append({key: value.clone() for key, value in trainer.model.state_dict().items()})
        row["val_loss"], row["val_accuracy"] = next(scores)

    callbacks = [EpochEndCallback(override_scores)]
    result = train_tiny(shared_images, tmp_path, epochs=5, callbacks=callbacks)
    assert (result.best_epoch, result.validation["loss"]) == (3, 0.3)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), states[2], rtol=0, atol=0)
    assert [row["epoch"] for row in read_csv(tmp_path / "history.csv")] == list("12345")


@pytest.mark.parametrize(("image_count", "batch_size"), [(17, 16), (3, 2), (5, 16)])
@pytest.mark.parametrize("model", ["tiny_net", "am_msff_mnv3"])
def test_batch_norm_never_gets_a_batch_of_one(model, image_count, batch_size, tmp_path):
    counts = {"train/red": image_count - 1, "train/blue": 1, "val/red": 1}
    data = make_images(tmp_path / "data", counts)
    result = train_tiny(data, tmp_path / "run", model=model, batch_size=batch_size, lr=1e-4)
    assert result.history[0]["train_loss"] > 0


def test_validation_labels_are_matched_by_name(tmp_path):
    counts = {f"train/{color}": 16 for color in COLORS} | {"val/blue": 3, "val/red": 3}
    result = train_tiny(make_images(tmp_path / "data", counts), tmp_path / "run", epochs=8)
    assert result.validation["accuracy"] == 1
    assert result.validation["loss"] < 0.5


def test_unreadable_image_is_reported_before_training_and_skipped(
    image_directory, tmp_path, capsys
):
    (image_directory / "red/3.png").write_bytes((image_directory / "red/3.png").read_bytes()[:500])
    train_tiny(image_directory, tmp_path / "run")
    log = capsys.readouterr().err
    assert log.index("3.png") < log.index("Epoch 1/1") < log.index(" left")
    paths = [row["path"] for row in read_csv(tmp_path / "run/split.csv")]
    assert len(paths) == 59
    assert "red/3.png" not in paths


@pytest.mark.parametrize(
    ("counts", "options", "pattern"),
    [
        ({"train/red": 4, "train/blue": 4, "val/redd": 1}, {}, "'redd'.*mean 'red'"),
        ({"test/red": 4, "test/blue": 4}, {}, "no train"),
        (
            {"train/a": 4, "train/b": 4, "test/a": 1},
            {"test_fraction": 0.1},
            "own test.*test_fraction",
        ),
        ({"red": 0}, {}, "no images"),
        (None, {"epochs": -1}, "epochs must be .* -1"),
        (None, {"epochs": 0, "recipe": "am-msff"}, "epochs must be .* at least 1, got 0"),
        (None, {"frozen": 1}, "frozen must be"),
        (None, {"batch_size": 1}, "batch_size must be"),
        (None, {"lr": float("nan")}, "lr must be"),
        (None, {"img_size": 100_000}, "img_size must be"),
        (None, {"img_size": (16, 48), "crop_mode": "center"}, "img_size must be square"),
        (None, {"test_fraction": 0.9}, "test_fraction must be"),
        (None, {"loss": "hinge"}, "loss must be one of cross-entropy"),
        (None, {"recipe": "gha-net", "batch_size": 10}, "batch_size must be a multiple of 4"),
        (None, {"sampler": "even"}, "sampler must be one of shuffle"),
        (None, {"recipe": "best"}, "recipe must be .*'best'"),
        (None, {"device": "gpu"}, "device.*'gpu'"),
        (None, {"model_kwargs": {"key": object()}}, "model_kwargs must .*'key'"),
        (None, {"model": torch.nn.Identity()}, "model must be .*Identity"),
        (None, {"workers": -1}, "workers must be"),
        (None, {"lr": 1e30, "epochs": 3}, r"diverged.* step \d of epoch 1. Try an lr below 1e"),
        (None, {"model": "infinite_net"}, "step 1 of epoch 1.*initial weights"),
        (None, {"precision": "half"}, "precision must be one of float32"),
        (None, {"precision": "float16", "device": "cpu"}, "precision='float16' needs a GPU"),
        (None, {"accumulate": 0}, "accumulate must be"),
        (None, {"accumulate": 9}, "batch_size=16 .*accumulate=9.*at least 18"),
        (None, {"recipe": "gha-net", "accumulate": 3}, "at least 24 and a multiple of 12"),
        (None, {"log_with": "tensorbored"}, "log_with must be .*'tensorbored'"),
        (None, {"log_with": ["dvclive"]}, "pip install dvclive"),
    ],
)
def test_invalid_input_names_its_cause_and_writes_nothing(
    counts, options, pattern, shared_images, tmp_path
):
    data = make_images(tmp_path / "data", counts) if counts else shared_images
    with pytest.raises(PestzooError, match=pattern):
        train_tiny(data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_class_without_a_readable_image_is_refused(image_directory, tmp_path):
    shutil.rmtree(image_directory / "red")
    (image_directory / "red").mkdir()
    (image_directory / "red/empty.jpg").touch()
    with pytest.raises(PestzooError, match=r"No training image of 'red'"):
        train_tiny(image_directory, tmp_path / "run")


@pytest.mark.slow
def test_finetune_learns_real_bean_leaves(real_data, tmp_path):
    run = pestzoo.finetune(real_data / "beans", "am_msff_r18", out=tmp_path, epochs=1, img_size=96)
    result = pestzoo.evaluate(run, real_data / "beans")
    assert (result["split"], result["photos"], result["trained_on"]) == ("test", 128, 0)
    assert result["accuracy"] > 0.75


def test_recipe_refuses_an_unknown_optimizer():
    with pytest.raises(PestzooError, match="optimizer must be"):
        pestzoo.Recipe(optimizer="adamm")


@pytest.mark.parametrize("exhaust_memory", OUT_OF_MEMORY.values(), ids=OUT_OF_MEMORY)
def test_out_of_memory_error_suggests_accumulate(
    exhaust_memory, shared_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: exhaust_memory())
    with pytest.raises(PestzooError, match="`accumulate`"):
        train_tiny(shared_images, tmp_path)


def test_non_square_input_size_is_saved(shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path, img_size=(16, 48))
    assert pestzoo.load(run).transform(make_textured_image(0)).shape == (3, 16, 48)


def test_calibration_after_each_epoch_decodes_no_image_again(shared_images, tmp_path, monkeypatch):
    target = "pestzoo.training.stages.fine_tune.select_best_row"
    monkeypatch.setattr(target, lambda history: history[-1])
    with mock.patch("pestzoo.data.dataset.load_image", wraps=load_image) as decode:
        train_tiny(shared_images, tmp_path, epochs=3, batch_size=17)
    assert decode.call_count == 60


def test_gradient_accumulation_matches_whole_batches(shared_images, tmp_path):
    for accumulate in (1, 4):
        out = tmp_path / str(accumulate)
        train_tiny(shared_images, out, accumulate=accumulate, **DETERMINISTIC_OPTIONS)
    assert_same_training(tmp_path / "4", tmp_path / "1")


def test_tensorboard_logs_each_epoch_and_leaves_accelerate_configurable(shared_images, tmp_path):
    result = train_tiny(shared_images, tmp_path, epochs=2, log_with="tensorboard")
    (log_directory,) = tmp_path.glob("logs/*/pestzoo")
    events = EventAccumulator(str(log_directory)).Reload()
    for name in ("train_loss", "val_accuracy"):
        logged = {event.step: event.value for event in events.Scalars(name)}
        assert logged == pytest.approx({row["epoch"]: row[name] for row in result.history})
    assert not accelerate.state.is_initialized()
    assert not accelerate.PartialState._shared_state


def test_validation_accuracy_is_reported_with_count_and_interval(shared_images, tmp_path, capsys):
    result = train_tiny(shared_images, tmp_path, epochs=8)
    # Without errors, the lower bound of Wilson's interval is n / (n + 1.96²).
    score = f"100.0% (9 of 9 images; 95% interval {9 / (9 + 1.96**2):.1%} to 100.0%)"
    log = capsys.readouterr().err
    for text in (result.summary, log, (tmp_path / "README.md").read_text("utf-8")):
        assert score in text
    # The classes are plain colors, so the only warning is that the border predicts them.
    (warning,) = [line for line in log.splitlines() if "Warning" in line]
    assert "border" in warning


@pytest.mark.parametrize(("majority_count", "chance"), [(20, "50.0%"), (100, "83.3%")])
def test_chance_level_accuracy_gets_a_warning(majority_count, chance, tmp_path, capsys):
    train_tiny(make_images(tmp_path / "data", {"a": majority_count, "b": 20}), tmp_path / "run")
    warning = capsys.readouterr().err.splitlines()[-1]
    assert "better than chance" in warning
    assert f"scores {chance}" in warning


def test_untrained_added_modules_are_reported_in_log_and_card(tmp_path, capsys):
    data = make_images(tmp_path / "data", {"train/red": 2, "train/blue": 2, "val/red": 1})

    def is_reported(name, model, **options):
        run = train_tiny(data, tmp_path / name, model=model, **{"epochs": 0} | options)
        is_in_card = "are untrained" in (run.folder / "README.md").read_text("utf-8")
        assert ("added modules are untrained" in capsys.readouterr().err) == is_in_card
        return is_in_card

    without_modules = {"rga": False, "msff": False, "global_pool": "avg"}
    assert is_reported("probe", "am_msff_mnv3")
    assert not is_reported("without modules", "am_msff_mnv3", model_kwargs=without_modules)
    assert is_reported("probe again", tmp_path / "probe")
    assert not is_reported("tuned", tmp_path / "probe", epochs=1, lr=1e-4)
    assert not is_reported("probe of tuned", tmp_path / "tuned")


def test_callback_sets_learning_rates_and_observes_each_save(shared_images, tmp_path):
    class ZeroLearningRate(pestzoo.Callback):
        def on_setup(self, model, groups):
            self.initial_weight, self.saves = model[0].weight.clone(), []
            for group in groups:
                group["lr"] = 0.0

        def on_save(self, row):
            self.saves.append((row["epoch"], len(read_csv(tmp_path / "history.csv"))))

    callback = ZeroLearningRate()
    train_tiny(shared_images, tmp_path, epochs=2, callbacks=[callback])
    assert callback.saves == [(1, 1), (2, 2)]
    assert load_file(tmp_path / "model.safetensors")["0.weight"].equal(callback.initial_weight)


def test_callback_value_becomes_a_history_column(shared_images, tmp_path):
    callback = EpochEndCallback(
        lambda _, row: row.update({"extra": 7} if row["epoch"] == 2 else {})
    )
    result = train_tiny(shared_images, tmp_path, epochs=2, callbacks=[callback])
    rows = [(row["extra"], float(row["seconds"])) for row in read_csv(tmp_path / "history.csv")]
    assert rows == [("", result.history[0]["seconds"]), ("7", result.history[1]["seconds"])]
