"""Resuming after an interrupt, a kill or a full disk."""

import errno
import io
import json
import os
import shutil
from unittest import mock

import pytest
import torch

import pestzoo
from pestzoo import PestzooError
from pestzoo.training.run_directory import RunDirectory
from tests.support import (
    ROOT,
    load_weights,
    make_images,
    read_csv,
    read_directory_contents,
    run_python_preloaded,
    train_tiny,
)
from tests.training.support import RESUME_OPTIONS, EpochEndCallback, interrupt_run, strip_seconds


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A read-only dataset with two batches in an epoch."""
    counts = {"blue": 12, "green": 12, "red": 12}
    return make_images(tmp_path_factory.mktemp("resume") / "data", counts)


@pytest.fixture(scope="module")
def shared_interrupted_run(data, tmp_path_factory):
    return interrupt_run(data, tmp_path_factory.mktemp("interrupted"))


@pytest.fixture
def interrupted_run(shared_interrupted_run, tmp_path):
    return shutil.copytree(shared_interrupted_run, tmp_path / "interrupted")


@pytest.fixture(scope="module")
def expected_weights(data, tmp_path_factory):
    """The weights of an uninterrupted run."""
    return load_weights(train_tiny(data, tmp_path_factory.mktemp("whole"), **RESUME_OPTIONS).folder)


def resume_and_load_weights(data, out, **options):
    return load_weights(pestzoo.finetune(data, out=out, resume=True, **options).folder)


@pytest.mark.parametrize("recipe", ["default", "gha-net"])
def test_resumed_run_equals_an_uninterrupted_one(recipe, data, tmp_path):
    directory = interrupt_run(data, tmp_path / "resumed", recipe=recipe)
    assert pestzoo.load(directory).labels == ["blue", "green", "red"]
    expected = train_tiny(data, tmp_path / "uninterrupted", recipe=recipe, **RESUME_OPTIONS)
    resumed = pestzoo.finetune(data, out=directory, resume=True)
    assert strip_seconds(resumed.history) == strip_seconds(expected.history)
    for name in ("model.safetensors", "config.json"):
        assert (directory / name).read_bytes() == (expected.folder / name).read_bytes()
    assert not (directory / "resume.pt").exists()


def test_resume_accepts_the_original_options(interrupted_run, data):
    assert len(train_tiny(data, interrupted_run, resume=True, **RESUME_OPTIONS).history) == 4


def test_resume_refuses_other_data_or_options(interrupted_run, data, tmp_path):
    contents, data = read_directory_contents(interrupted_run), shutil.copytree(data, tmp_path / "d")
    for name, value in {"model": "resnet18", "epochs": 9}.items():
        with pytest.raises(PestzooError, match=f"Cannot resume with {name}={value!r}"):
            pestzoo.finetune(data, out=interrupted_run, resume=True, **{name: value})
    with pytest.raises(PestzooError, match="resume=True, overwrite=True"):
        train_tiny(data, interrupted_run)
    (data / "red/0.png").unlink()
    with pytest.raises(PestzooError, match="Cannot resume: `data`"):
        pestzoo.finetune(data, out=interrupted_run, resume=True)
    assert read_directory_contents(interrupted_run) == contents


def test_resume_refuses_a_finished_run(run, shared_images):
    with pytest.raises(PestzooError, match="nothing to resume"):
        pestzoo.finetune(shared_images, out=run, resume=True)


def test_run_interrupted_before_its_first_save_resumes_and_blocks_no_new_run(
    data, tmp_path, expected_weights
):
    interrupt_run(data, tmp_path / "a", epoch=1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert resume_and_load_weights(data, tmp_path / "a") == expected_weights
    assert len(train_tiny(data, tmp_path / "b").history) == 1
    with pytest.raises(PestzooError, match="nothing to resume"):
        pestzoo.finetune(data, out=tmp_path / "b", resume=True)


def test_overwrite_interrupted_before_its_first_save_keeps_the_old_run_resumable(
    interrupted_run, data, expected_weights
):
    interrupt_run(data, interrupted_run, epoch=1, overwrite=True, seed=9)
    assert resume_and_load_weights(data, interrupted_run) == expected_weights


def test_resume_keeps_the_plan_and_reselects_precision_on_other_hardware(
    data, tmp_path, monkeypatch
):
    def resume_copy(name, **options):
        out = shutil.copytree(tmp_path / "interrupted", tmp_path / name)
        pestzoo.finetune(data, out=out, resume=True, **options)
        config = json.loads((out / "config.json").read_bytes())["pestzoo"]
        return config["precision"], config["photos_per_pass"], config["recipe"]["backbone_lr_scale"]

    monkeypatch.setenv("PESTZOO_CPU_BF16", "1")
    options = {"epoch": 1, "epochs": 1, "device": "cpu"}
    interrupt_run(data, tmp_path / "interrupted", precision="float32", accumulate=2, **options)
    monkeypatch.setattr("pestzoo.training.plan.BASE_LR_SCALE", 0.5)
    assert resume_copy("unchanged", device="cpu") == ("float32", 8, 0.1)
    assert resume_copy("explicit", precision="bfloat16", accumulate=4) == ("bfloat16", 4, 0.1)

    interrupt_run(data, tmp_path / "interrupted", **options)
    assert resume_copy("same hardware", device="cpu")[0] == "bfloat16"
    monkeypatch.setenv("PESTZOO_CPU_BF16", "0")
    assert resume_copy("other hardware", device="cpu")[0] == "float32"


def test_runs_share_a_state_dir_and_leave_it_empty(data, tmp_path, expected_weights):
    state_dir = tmp_path / "states"
    first = interrupt_run(data, tmp_path / "a", state_dir=state_dir)
    second = interrupt_run(data, tmp_path / "b", state_dir=state_dir, seed=4)
    assert len(read_directory_contents(state_dir)) == 2
    assert b"exp_avg" not in (first / "resume.pt").read_bytes()
    for directory in (first, second):
        pestzoo.finetune(data, out=directory, resume=True)
        assert not (directory / "resume.pt").exists()
    assert load_weights(first) == expected_weights != load_weights(second)
    assert not read_directory_contents(state_dir)


def test_missing_state_is_named_and_moved_state_is_found(data, tmp_path, expected_weights):
    directory = interrupt_run(data, tmp_path / "run", state_dir=tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(PestzooError, match=r"old.resume-\w+\.pt.*`state_dir`"):
        pestzoo.finetune(data, out=directory, resume=True)
    assert resume_and_load_weights(data, directory, state_dir=tmp_path / "new") == expected_weights
    assert not read_directory_contents(tmp_path / "new")


def test_renamed_run_removes_its_state(data, tmp_path):
    directory = interrupt_run(data, tmp_path / "run", state_dir=tmp_path / "states")
    pestzoo.finetune(data, out=directory.rename(tmp_path / "renamed"), resume=True)
    assert not read_directory_contents(tmp_path / "states")


def test_run_interrupted_after_its_last_save_removes_its_state_on_resume(data, tmp_path):
    directory, state_root = tmp_path / "run", tmp_path / "states"
    patch = mock.patch.object(
        RunDirectory, "_remove_superseded_state", side_effect=KeyboardInterrupt
    )
    with patch, pytest.raises(KeyboardInterrupt):
        train_tiny(data, directory, state_dir=state_root / "old")
    weights = load_weights(directory)
    assert resume_and_load_weights(data, directory, state_dir=state_root / "new") == weights
    assert not read_directory_contents(state_root)
    with pytest.raises(PestzooError, match="nothing to resume"):
        pestzoo.finetune(data, out=directory, resume=True)


def test_failed_overwrite_suggests_overwrite_instead_of_resume(interrupted_run, data):
    # The start file is written, and then the first save fails.
    full_disk = mock.patch("os.fsync", side_effect=[None, OSError(errno.ENOSPC, "No space")])
    with full_disk, pytest.raises(PestzooError, match=r"No space.*again with overwrite=True"):
        train_tiny(data, interrupted_run, overwrite=True)


def test_resuming_a_copy_keeps_the_state_of_the_original(data, tmp_path, expected_weights):
    original = interrupt_run(data, tmp_path / "run", state_dir=tmp_path / "states")
    for directory in (shutil.copytree(original, tmp_path / "copy"), original):
        assert resume_and_load_weights(data, directory) == expected_weights
    assert not read_directory_contents(tmp_path / "states")


@pytest.mark.parametrize("failing_epoch", [1, 3])
def test_full_disk_is_reported_and_loses_only_one_epoch(
    failing_epoch, data, tmp_path, expected_weights, monkeypatch
):
    resource, directory = pytest.importorskip("resource"), tmp_path / "run"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(_, row):
        if row["epoch"] == failing_epoch:  # A write then fails midway, as on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    options = RESUME_OPTIONS | {"callbacks": [EpochEndCallback(limit_file_size)]}
    pattern = f"save epoch {failing_epoch} .*too large.*resume=True"
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", io.StringIO())  # pytest captures it in a file.
        try:
            with pytest.raises(PestzooError, match=pattern):
                train_tiny(data, directory, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(directory.glob("*.part"))
    if failing_epoch > 1:
        assert pestzoo.load(directory).labels == ["blue", "green", "red"]
    assert resume_and_load_weights(data, directory, state_dir=tmp_path / "disk") == expected_weights


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the runs are forked")
@pytest.mark.parametrize("has_state_dir", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_run_killed_at_any_point_resumes_to_the_same_files(has_state_dir, tmp_path):
    data = make_images(tmp_path / "data", {"train/red": 6, "train/blue": 6, "val/red": 2})
    process = run_python_preloaded(
        "-m", "tests.training.killed_runs", data, tmp_path, has_state_dir, cwd=ROOT
    )
    kill_points = process.stdout.split()
    assert kill_points.count("step") >= 4
    assert kill_points.count("os.rename") >= 11

    def read_results(directory):
        contents = read_directory_contents(directory)
        results = {path.relative_to(directory).as_posix(): x for path, x in contents.items()}
        results["run/history.csv"] = strip_seconds(read_csv(directory / "run/history.csv"))
        return results | dict.fromkeys(("run/.pestzoo-written", "run/.pestzoo-lock"))

    expected = read_results(tmp_path / "uninterrupted")
    for index, kill_point in enumerate(kill_points):
        assert read_results(tmp_path / str(index)) == expected, (index, kill_point)


def test_resume_refuses_a_state_with_other_option_names(interrupted_run, data):
    state = torch.load(interrupted_run / "resume.pt", weights_only=True)
    del state["requested"]["zoom"], state["chosen"]["zoom"]
    with (
        mock.patch.object(torch, "load", return_value=state),
        pytest.raises(PestzooError, match="another version"),
    ):
        pestzoo.finetune(data, out=interrupted_run, resume=True)
