"""A run calibrates in full once, and leaves a usable checkpoint however it ends."""

import json
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image

import pestzoo
from pestzoo._utils.errors import DivergenceError
from pestzoo.training.calibration import Calibrator
from pestzoo.training.run_directory import RunDirectory
from pestzoo.training.validation import Validator
from tests.support import make_images, read_directory_contents, train_tiny
from tests.training.support import EpochEndCallback

CHECKPOINT_FILES = ("config.json", "model.safetensors", "calibration.safetensors", "README.md")
OPTIONS = {"epochs": 4, "lr": 0.03}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    counts = {f"{split}/{x}": 16 for split in ("train", "val") for x in ("blue", "green", "red")}
    return make_images(tmp_path_factory.mktemp("final") / "data", counts)


@pytest.fixture(autouse=True)
def _make_epoch_2_best(monkeypatch):
    compute_columns = Validator.compute_columns

    def override_accuracy(validator, logits, targets, epoch):
        accuracy = {1: 0.8, 2: 1.0}.get(epoch, 0.5)
        return compute_columns(validator, logits, targets, epoch) | {"val_accuracy": accuracy}

    monkeypatch.setattr(Validator, "compute_columns", override_accuracy)


@pytest.fixture
def expected_files(data, tmp_path):
    """The checkpoint of a run that calibrates each best epoch in full."""
    with mock.patch("pestzoo.training.provisional_calibration.MIN_SAMPLE_SIZE", 1000):
        return read_checkpoint(train_tiny(data, tmp_path / "expected", **OPTIONS).folder)


def read_checkpoint(directory):
    return {name: (directory / name).read_bytes() for name in CHECKPOINT_FILES}


class CopyAfterSave(pestzoo.Callback):
    """Copies the run directory after each save, which is what a kill at that time would leave."""

    def __init__(self, directory):
        self.directory = directory

    def on_save(self, row):
        shutil.copytree(self.directory, self.directory.with_name(f"epoch-{row['epoch']}"))


def test_run_calibrates_once_and_as_if_after_each_best_epoch(data, tmp_path, expected_files):
    with mock.patch.object(
        Calibrator, "update_scorers", autospec=True, side_effect=Calibrator.update_scorers
    ) as update_scorers:
        result = train_tiny(data, tmp_path / "run", **OPTIONS)
    assert (result.best_epoch, update_scorers.call_count) == (2, 1)
    assert read_checkpoint(result.folder) == expected_files


def test_killed_run_abstains_on_ood_images_and_resumes(data, tmp_path, expected_files, capsys):
    train_tiny(data, tmp_path / "run", callbacks=[CopyAfterSave(tmp_path / "run")], **OPTIONS)
    for epoch in (2, 3, 4):
        directory = tmp_path / f"epoch-{epoch}"
        assert (directory / "model.safetensors").read_bytes() == expected_files["model.safetensors"]
        assert "thresholds are provisional" in (directory / "README.md").read_text("utf-8")
        capsys.readouterr()
        classifier = pestzoo.load(directory)
        assert "had not ended" in capsys.readouterr().err
        assert classifier.predict(Image.new("RGB", (48, 40), "yellow"))[0].unfamiliar
        predictions = classifier.predict(sorted(data.glob("train/*/*.png")))
        assert sum(prediction.unfamiliar for prediction in predictions) <= 4
        pestzoo.finetune(data, out=directory, resume=True)
        assert read_checkpoint(directory) == expected_files


def raise_interrupt(trainer):
    raise KeyboardInterrupt


def corrupt_weights(trainer):
    torch.nn.init.constant_(trainer.model[0].weight, torch.nan)


@pytest.mark.parametrize(
    ("action", "error"), [(raise_interrupt, KeyboardInterrupt), (corrupt_weights, DivergenceError)]
)
def test_interrupt_or_divergence_completes_the_calibration(
    action, error, data, tmp_path, expected_files
):
    callback = EpochEndCallback(lambda trainer, row: row["epoch"] == 3 and action(trainer))
    with pytest.raises(error):
        train_tiny(data, tmp_path / "run", callbacks=[callback], **OPTIONS)
    assert read_checkpoint(tmp_path / "run") == expected_files


def test_interrupt_in_a_save_callback_completes_the_calibration(data, tmp_path, expected_files):
    callback = pestzoo.Callback()
    callback.on_save = lambda row: row["epoch"] == 2 and raise_interrupt(None)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(data, tmp_path / "run", callbacks=[callback], **OPTIONS)
    assert read_checkpoint(tmp_path / "run") == expected_files


def test_interrupt_within_a_save_keeps_the_earlier_checkpoint(data, tmp_path):
    save = RunDirectory.save

    def raise_on_second_save(directory, state, serialize_files):
        if len(state.history) == 2:
            raise KeyboardInterrupt
        save(directory, state, serialize_files)

    with (
        mock.patch.object(RunDirectory, "save", raise_on_second_save),
        pytest.raises(KeyboardInterrupt),
    ):
        train_tiny(data, tmp_path, **OPTIONS)
    assert json.loads((tmp_path / "config.json").read_bytes())["pestzoo"]["epoch"] == 1


def test_class_with_one_validation_image_gets_no_provisional_calibration(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    for path in sorted(data.glob("val/red/*"))[1:]:
        path.unlink()
    train_tiny(data, tmp_path / "run", callbacks=[CopyAfterSave(tmp_path / "run")], **OPTIONS)
    assert read_checkpoint(tmp_path / "epoch-2") == read_checkpoint(tmp_path / "run")


def test_replaced_weights_are_neither_calibrated_nor_overwritten(data, tmp_path):
    def replace_weights(_, row):
        if row["epoch"] == 4:
            (tmp_path / "model.safetensors").write_bytes(b"edited")

    with pytest.raises(pestzoo.PestzooError, match=r"model\.safetensors is missing or has changed"):
        train_tiny(data, tmp_path, callbacks=[EpochEndCallback(replace_weights)], **OPTIONS)
    assert b"edited" in read_directory_contents(tmp_path).values()
    assert json.loads((tmp_path / "config.json").read_bytes())["pestzoo"]["provisional_calibration"]
