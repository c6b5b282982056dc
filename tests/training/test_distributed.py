"""Training in two real processes, on the loopback address."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file
from torch.nn import functional as F

import pestzoo
from pestzoo import PestzooError
from pestzoo.models.features import Features
from pestzoo.training.feature_extraction import merge_shards
from tests.support import (
    DETERMINISTIC_OPTIONS,
    ROOT,
    assert_same_training,
    load_weights,
    make_images,
    read_csv,
    run_python_preloaded,
    save_small_ensemble,
    train_tiny,
)
from tests.training.support import load_validation_batch, strip_seconds

LAUNCHERS = {
    # With these options torchrun forks its processes, so that they need not import torch again.
    "torchrun": "torch.distributed.run --run-path --start-method fork --nproc-per-node 2 "
    "--master-addr 127.0.0.1 --master-port {port} tests/training/launched_runs.py",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
    "--main_process_port {port} -m tests.training.launched_runs",
}


@pytest.fixture(
    scope="module", params=["torchrun", pytest.param("accelerate", marks=pytest.mark.slow)]
)
def launch(request, shared_images, shared_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("launch")
    make_images(directory / "one_val_image", {"train/red": 4, "train/blue": 3, "val/red": 1})
    save_small_ensemble(directory / "ensemble")
    shutil.copytree(shared_run, directory / "teacher")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = ["-m", *LAUNCHERS[request.param].format(port=port).split()]
    process = run_python_preloaded(*command, shared_images, directory / "runs", cwd=ROOT)
    reports = [json.loads((directory / f"{rank}.json").read_bytes()) for rank in (0, 1)]
    return SimpleNamespace(
        runs=directory / "runs", reports=reports, stdout=process.stdout, stderr=process.stderr
    )


def test_two_processes_train_and_calibrate_like_one(launch, shared_images, tmp_path):
    single = train_tiny(shared_images, tmp_path, **DETERMINISTIC_OPTIONS)
    assert_same_training(launch.runs / "plain", single.folder)
    actual, expected = (
        load_file(run / "calibration.safetensors") for run in (launch.runs / "plain", tmp_path)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_two_processes_distill_like_one(launch, shared_images, tmp_path):
    # The loss is about 30 times a classifier's, so this rate gives steps of the usual size.
    teacher = launch.runs.parent / "teacher"
    train_tiny(shared_images, tmp_path, teacher=teacher, lr=1e-3, **DETERMINISTIC_OPTIONS)
    assert_same_training(launch.runs / "student", tmp_path)


def test_reported_metrics_match_the_checkpoint(launch, shared_images):
    run = launch.runs / "uninterrupted"
    reported = json.loads((run / "config.json").read_bytes())["pestzoo"]["validation"]
    images, targets = load_validation_batch(run, shared_images)
    assert len(targets) % 2  # With uneven shards, a repeated or dropped image changes the loss.
    loss = F.cross_entropy(pestzoo.load(run, device="cpu").model(images), targets).item()
    assert reported.pop("loss") == pytest.approx(loss, rel=1e-4)
    assert reported.items() <= pestzoo.evaluate(run, shared_images).items()
    main_history, other_history = (strip_seconds(report["history"]) for report in launch.reports)
    assert main_history == other_history


def test_two_processes_fit_the_same_probes_as_one(launch, shared_images, tmp_path):
    model = f"local-dir:{launch.runs.parent}/ensemble"
    single_history = train_tiny(shared_images, tmp_path, model=model, epochs=0).history
    *probe_rows, epoch_row = read_csv(launch.runs / "probe/history.csv")
    for key in ("train_loss", "val_loss"):
        expected = [row[key] for row in single_history]
        assert [float(row[key]) for row in probe_rows] == pytest.approx(expected, rel=0.02)
    assert epoch_row["step"] == "fine-tune"


def test_two_processes_resume_to_the_same_weights(launch):
    assert load_weights(launch.runs / "resumed") == load_weights(launch.runs / "uninterrupted")


def test_only_rank_zero_writes_and_logs(launch):
    assert [bool(report["accessed_paths"]) for report in launch.reports] == [True, False]
    assert launch.stdout.count("Saved ") == 1
    assert launch.stderr.count("Training am_msff_mnv3") == 1


def test_class_balanced_batches_have_equal_sizes_and_differ_between_ranks(launch):
    main_steps, other_steps = (report["balanced_steps"] for report in launch.reports)
    assert len(main_steps) == len(other_steps) == 4
    for (main_batch,), (other_batch,) in zip(main_steps, other_steps, strict=True):
        assert len(main_batch) == len(other_batch) == 8
        assert set(main_batch) != set(other_batch)


def test_errors_reach_every_rank(launch):
    assert [report["exit_statuses"] for report in launch.reports] == [[0, 1], [0, 1]]
    assert launch.stderr.count("--overwrite") == 2
    assert [report["divergence_error"] for report in launch.reports] == ["DivergenceError"] * 2


def test_process_group_is_released_before_exit(launch):
    # A DDP wrapper holds the group, whose threads can abort a process that is exiting.
    for report in launch.reports:
        assert not report["has_process_group"]
        assert report["ddp_count"] == 0


def test_incomplete_launch_environment_is_refused(shared_images, tmp_path, monkeypatch):
    # Accelerate adds the missing variables to the environment, and keeps a failed state.
    monkeypatch.setattr("os.environ", {"WORLD_SIZE": "2"})
    monkeypatch.setattr(PartialState, "_shared_state", {})
    with pytest.raises(PestzooError, match=r"Cannot join .*WORLD_SIZE=2"):
        train_tiny(shared_images, tmp_path, device="cpu")
    with pytest.raises(PestzooError, match="device='cuda:1'"):
        train_tiny(shared_images, tmp_path, device="cuda:1")


def test_more_processes_than_gpus_are_refused(shared_images, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(PestzooError, match=r"2 processes .* has 1"):
        train_tiny(shared_images, tmp_path)


@pytest.mark.parametrize("backend", ["DEEPSPEED", "FSDP", "MEGATRON_LM"])
def test_sharding_launchers_are_refused(backend, shared_images, tmp_path, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{backend}", "true")
    with pytest.raises(PestzooError, match=backend):
        train_tiny(shared_images, tmp_path)


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_merge_shards_restores_dataset_order(world_size):
    is_sampled = torch.tensor([True, False, True, True, False, False, True])
    has_maps = torch.tensor([False, True, True, False, False, True, False])
    pooled, maps, logits = torch.randn(7, 4), torch.randn(7, 2, 3, 3), torch.randn(7, 5)

    def select_features(is_selected):
        sample, map_rows = is_selected & is_sampled, is_selected & has_maps
        return Features(
            pooled[is_selected],
            [maps[map_rows]] if map_rows.any() else [],
            logits[sample],
            torch.arange(7)[sample],
            {"last": -pooled[sample]},
        )

    shards = [select_features(torch.arange(7) % world_size == rank) for rank in range(world_size)]
    merged = merge_shards(shards, is_sampled.tolist(), has_maps.tolist())
    torch.testing.assert_close(vars(merged), vars(select_features(torch.ones(7).bool())))
