"""Run and score one `pestzoo.finetune` experiment, resuming it if it was interrupted."""

import json
import re
import shutil
import time
from pathlib import Path
from typing import Any

import torch

import pestzoo
from benchmarks.accuracy.datasets import WORK_DIRECTORY, get_data_directory, load_split
from benchmarks.accuracy.scores import score_predictions
from benchmarks.result_files import Row
from pestzoo.checkpoint.history import select_best_row


class ProbeCheckpointCopier(pestzoo.Callback):
    """Copy a run's epoch-0 checkpoint, which is the model that `--recipe probe` produces.

    Attributes:
        run_directory: The run's output directory.
        probe_directory: The directory of the copy.
    """

    def __init__(self, run_directory: Path) -> None:
        self.run_directory = run_directory
        self.probe_directory = run_directory.with_name(f"{run_directory.name}-probe")

    def on_save(self, row: dict[str, Any]) -> None:
        """Copy the checkpoint, without its resume state, if `row` belongs to epoch 0."""
        if row["epoch"] == 0:
            ignore = shutil.ignore_patterns("resume.pt", ".*")
            shutil.copytree(
                self.run_directory, self.probe_directory, ignore=ignore, dirs_exist_ok=True
            )


def train_and_score(
    dataset: str,
    name: str,
    seed: int,
    split: str,
    model: str | None = None,
    *,
    score_probe: bool = False,
    **recipe_fields: Any,
) -> Row:
    """Train a model, and return its settings, training times and scores as a result row.

    Args:
        dataset: The name of the dataset.
        name: The name of the experiment, which is part of the run directory's name.
        seed: The recipe's seed.
        split: The split to score.
        model: The `model` argument of `finetune`.
        score_probe: Also score the epoch-0 checkpoint, and keep both checkpoints on disk.
        **recipe_fields: Other fields of the `Recipe`.
    """
    run_directory = WORK_DIRECTORY / re.sub(r"\W+", "-", f"{dataset} {split} {name} {seed}")
    resume = (run_directory / "resume.pt").exists()
    copier = ProbeCheckpointCopier(run_directory)
    start = time.monotonic()
    run = pestzoo.finetune(
        get_data_directory(dataset),
        model,
        out=run_directory,
        recipe=pestzoo.Recipe(seed=seed, **recipe_fields),
        resume=resume,
        overwrite=not resume,
        callbacks=[copier] if score_probe else [],
    )
    # The wall time of a resumed run lacks the steps before the interruption.
    seconds = sum(row["seconds"] for row in run.history) if resume else time.monotonic() - start

    row = _summarize_run(run, seconds) | _score_checkpoint(run_directory, dataset, split)
    if not score_probe:
        shutil.rmtree(run_directory)
    elif run.best_epoch == 0:
        row["probe_accuracy"] = row["accuracy"]
    else:
        probe_scores = _score_checkpoint(copier.probe_directory, dataset, split)
        row["probe_accuracy"] = probe_scores["accuracy"]
    return row


def _summarize_run(run: pestzoo.TrainingResult, seconds: float) -> Row:
    config = json.loads((run.folder / "config.json").read_bytes())
    probe_rows = [row for row in run.history if row["epoch"] == 0]
    probe_accuracy = f"{select_best_row(probe_rows)['val_accuracy']:.4f}" if probe_rows else ""
    return {
        "model": config["architecture"],
        "precision": config["pestzoo"]["precision"],
        "threads": torch.get_num_threads(),
        "epochs": config["pestzoo"]["recipe"]["epochs"],
        "epochs_run": run.history[-1]["epoch"],
        "best_epoch": run.best_epoch,
        "best_step": select_best_row(run.history)["step"],
        "seconds": round(seconds),
        # This overestimates the time to the first checkpoint, because it includes the later saves.
        "first_seconds": round(seconds - sum(row["seconds"] for row in run.history[1:])),
        "train_loss": f"{run.history[-1]['train_loss']:.4f}",
        "val_accuracy": f"{run.validation['accuracy']:.4f}",
        "val_macro_f1": f"{run.validation['macro_f1']:.4f}",
        "val_loss": f"{run.validation['loss']:.4f}",
        "probe_val_accuracy": probe_accuracy,
    }


def _score_checkpoint(checkpoint_directory: Path, dataset: str, split: str) -> Row:
    records = load_split(dataset, split)
    predictions = pestzoo.load(checkpoint_directory).predict([record.path for record in records])
    return score_predictions(
        [record.label for record in records],
        [prediction.label for prediction in predictions],
        [record.label for record in load_split(dataset, "train")],
    )
