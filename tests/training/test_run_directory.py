"""A run never loses a user's file or an earlier checkpoint."""

import errno
import os
from pathlib import Path

import pytest

import pestzoo
from pestzoo import PestzooError
from pestzoo.training.manifest import FileManifest
from pestzoo.training.trainer import Trainer
from tests.support import make_images, read_directory_contents, run_python_preloaded, train_tiny


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    """A read-only dataset with the classes x and y."""
    return make_images(tmp_path_factory.mktemp("data") / "other", {"x": 4, "y": 4})


def test_earlier_run_is_replaced_only_by_a_successful_overwrite(run, other_data):
    (run / "notes.txt").write_bytes(b"user content")
    contents = read_directory_contents(run)
    with pytest.raises(PestzooError, match=r"earlier run.*overwrite=True"):
        train_tiny(other_data, run)
    with pytest.raises(PestzooError, match="diverged"):
        train_tiny(other_data, run, overwrite=True, lr=1e30, batch_size=2)
    assert read_directory_contents(run) == contents

    train_tiny(other_data, run, overwrite=True)
    assert pestzoo.load(run).labels == ["x", "y"]
    assert read_directory_contents(run).keys() == contents.keys()
    assert (run / "notes.txt").read_bytes() == b"user content"


def test_out_can_be_a_project_directory_with_a_readme(image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "README.md").write_bytes(b"user content")
    contents = read_directory_contents(tmp_path)
    train_tiny(image_directory.name, ".")
    train_tiny(image_directory.name, ".", overwrite=True)
    assert contents.items() < read_directory_contents(tmp_path).items()
    assert b"fine-tuned with pestzoo" in (tmp_path / "MODEL_CARD.md").read_bytes()


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "split.csv", "history.csv", "resume.pt"]
)
@pytest.mark.parametrize("has_earlier_run", [True, False])
def test_user_file_is_never_replaced(name, has_earlier_run, run, other_data, tmp_path):
    out = run if has_earlier_run else tmp_path
    (out / name).write_bytes(b"user content")
    contents = read_directory_contents(out)
    with pytest.raises(PestzooError, match=f"{name} was not written by pestzoo"):
        train_tiny(other_data, out, overwrite=True)
    assert read_directory_contents(out) == contents


def test_manifest_does_not_replace_a_file_of_a_concurrent_manifest(tmp_path):
    first, second = FileManifest(tmp_path), FileManifest(tmp_path)
    first.write({"config.json": b"first"}, is_new_run=True)
    with pytest.raises(PestzooError, match=r"config\.json was not written"):
        second.write({"config.json": b"second"}, is_new_run=True)
    assert (tmp_path / "config.json").read_bytes() == b"first"


def test_manifest_keeps_the_checkpoint_if_the_disk_is_full(run):
    def write_partially(file):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    contents = read_directory_contents(run)
    files = {"model.safetensors": b"new", "resume.pt": write_partially}
    with pytest.raises(OSError, match="No space"):
        FileManifest(run).write(files, is_new_run=True)
    assert read_directory_contents(run) == contents


def test_out_inside_the_data_or_below_a_file_is_refused(image_directory, tmp_path):
    with pytest.raises(PestzooError, match=r"inside the data.*`out`"):
        train_tiny(image_directory, image_directory / "run")
    with pytest.raises(PestzooError, match=r"inside the data.*`state_dir`"):
        train_tiny(image_directory, tmp_path / "run", state_dir=image_directory / "state")
    (tmp_path / "file").touch()
    with pytest.raises(PestzooError, match=r"is a file.*`out`"):
        train_tiny(image_directory, tmp_path / "file/run")


def test_edited_history_file_is_kept_and_the_run_continues(other_data, tmp_path, monkeypatch):
    train_epoch = Trainer.train_epoch

    def overwrite_history_and_train(trainer, epoch, progress_bar):
        if epoch == 2:
            (tmp_path / "history.csv").write_bytes(b"user content")
        return train_epoch(trainer, epoch, progress_bar)

    monkeypatch.setattr(Trainer, "train_epoch", overwrite_history_and_train)
    assert len(train_tiny(other_data, tmp_path, epochs=3).history) == 3
    assert (tmp_path / "history.csv").read_bytes() == b"user content"


def test_concurrent_run_in_the_same_directory_is_refused(
    shared_images, other_data, tmp_path, monkeypatch
):
    train_epoch, error_lines, out = Trainer.train_epoch, [], tmp_path / "run"

    def start_other_runs_and_train(trainer, epoch, progress_bar):
        contents = read_directory_contents(tmp_path)
        for options in ({}, {"overwrite": True}, {"resume": True}):
            with pytest.raises(PestzooError, match="Another run is training in"):
                train_tiny(other_data, out, **options)
        if epoch == 1:
            arguments = ["-m", "pestzoo", "train", other_data, "--out", out]
            error_lines.extend(run_python_preloaded(*arguments, check=False).stderr.splitlines())
        assert read_directory_contents(tmp_path) == contents
        return train_epoch(trainer, epoch, progress_bar)

    monkeypatch.setattr(Trainer, "train_epoch", start_other_runs_and_train)
    assert pestzoo.load(train_tiny(shared_images, out, epochs=2)).labels == ["blue", "green", "red"]
    assert ["Another run is training" in line for line in error_lines] == [True]


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "calibration.safetensors", "config.json"])
def test_failed_replacement_restores_the_old_checkpoint(
    name, has_hard_links, run, other_data, monkeypatch
):
    def read_checkpoint_files():
        state_names = ("resume.pt", ".pestzoo-written", ".pestzoo-started")
        contents = read_directory_contents(run)
        return {path: content for path, content in contents.items() if path.name not in state_names}

    def replace_unless_open(source, target, replace=os.replace):
        if Path(target).name == name:  # Windows cannot replace a file that is open.
            raise PermissionError(errno.EACCES, "In use by another process", str(target))
        replace(source, target)

    def reject_link(*_):
        raise OSError(errno.EPERM, "Hard links are not supported")

    files = read_checkpoint_files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_unless_open)
        if not has_hard_links:
            patch.setattr(os, "link", reject_link)
        with pytest.raises(PestzooError, match=r"Cannot save.*In use"):
            train_tiny(other_data, run, overwrite=True)
    assert read_checkpoint_files() == files
    assert pestzoo.load(train_tiny(other_data, run, overwrite=True)).labels == ["x", "y"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize("model", ["tiny_net", "test_resnet"])
def test_loaded_checkpoint_keeps_no_file_mapped(model, other_data, tmp_path):
    classifier = pestzoo.load(train_tiny(other_data, tmp_path, model=model, pretrained=False))
    assert classifier.predict(other_data / "x/0.png")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text("utf-8")
