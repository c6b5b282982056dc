"""Record seeded training runs and predictions, to show that a refactoring changes no result.

    python -m scripts.regression record DIRECTORY [CASE...]
    python -m scripts.regression compare EXPECTED_DIRECTORY ACTUAL_DIRECTORY

Floating-point results depend on the CPU and the thread count, so record both commits on one
machine. Only the public API is used: copy this file into a checkout of the earlier commit.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from cyclopts import App

import pestzoo
from examples.drawn_leaves import draw_leaves

RESULT_FILE = "result.safetensors"
_DEFAULT_MODEL = {"img_size": 64, "val_fraction": 0.2}
_FINE_TUNED = _DEFAULT_MODEL | {"epochs": 2}
_PAPER = {"img_size": 64, "epochs": 2, "batch_size": 16, "model_kwargs": {"wiring": "paper"}}
TRAINING_CASES: dict[str, dict[str, Any]] = {
    "cross-validated": {"img_size": 64},
    "probe": _DEFAULT_MODEL | {"model": "resnet18", "recipe": "probe"},
    "branch": _DEFAULT_MODEL | {"recipe": "probe", "views": 1},
    "fine-tuned": _FINE_TUNED,
    "resumed": _FINE_TUNED,
    "two-processes": _FINE_TUNED,
    "ensemble": {"model": "convnext_t_dinov2_s", "img_size": 56, "epochs": 1},
    "am-msff": _PAPER | {"model": "am_msff_r18", "recipe": "am-msff"},
    "gha-net": _PAPER | {"model": "gha_net_r18", "recipe": "gha-net"},
}

app = App(help=__doc__)


class InterruptAfterFirstEpoch(pestzoo.Callback):
    """A callback that simulates Ctrl+C, so that the run can be resumed."""

    def on_save(self, row: dict[str, Any]) -> None:
        """Raise `KeyboardInterrupt` if `row` belongs to epoch 1."""
        if row["epoch"] == 1:
            raise KeyboardInterrupt


@app.command
def record(directory: Path, *cases: str) -> None:
    """Run `cases` (by default all), and write each one's results under `directory`."""
    data = draw_leaves(directory / "data", per_class=30)
    images = sorted(data.glob("*/drawn_00[0-3].jpg"))
    for case in cases or [*TRAINING_CASES, *_list_ready_models()]:
        run = directory / case / "run"
        shutil.rmtree(run.parent, ignore_errors=True)
        run.parent.mkdir()
        arrays = {}
        if case in TRAINING_CASES:
            _train_case(case, data, run)
            arrays = _read_run(run)
        classifier = pestzoo.load(run if case in TRAINING_CASES else case, device="cpu")
        predictions = classifier.predict(images)
        arrays["probabilities"] = np.array([list(p.probabilities.values()) for p in predictions])
        arrays["abstention"] = np.array([(p.unsure, p.unfamiliar) for p in predictions], np.uint8)
        safetensors.numpy.save_file(arrays, run.parent / RESULT_FILE)
        shutil.rmtree(run, ignore_errors=True)
        print(f"Recorded {case}: {len(arrays)} arrays.", flush=True)


@app.command(show=False)
def train(case: str, data: Path, run: Path) -> None:
    """Train `case` on `data` into the directory `run`. torchrun calls this in each process."""
    pestzoo.finetune(data, out=run, device="cpu", **TRAINING_CASES[case])


@app.command
def compare(expected_directory: Path, actual_directory: Path) -> None:
    """Print the differences between two recordings, and exit with status 1 if there are any."""
    paths = sorted(expected_directory.glob(f"*/{RESULT_FILE}"))
    if not paths:
        sys.exit(f"{expected_directory} holds no recorded case.")
    is_identical = True
    for path in paths:
        actual_path = actual_directory / path.relative_to(expected_directory)
        differences = list(find_differences(path, actual_path))
        is_identical &= not differences
        detail = f"{len(differences)} differences, such as {'; '.join(differences[:3])}"
        print(f"{path.parent.name}: {detail if differences else 'identical'}")
    sys.exit(0 if is_identical else 1)


def find_differences(expected_path: Path, actual_path: Path) -> Iterator[str]:
    """Describe each array that is not bit for bit the same in two result files."""
    if not actual_path.exists():
        yield f"{actual_path} is missing"
        return
    expected, actual = map(safetensors.numpy.load_file, (expected_path, actual_path))
    for name in sorted(expected.keys() | actual.keys()):
        if name not in expected or name not in actual:
            yield f"{name} is in only one recording"
        elif expected[name].shape != actual[name].shape:
            yield f"{name} has shape {actual[name].shape}, not {expected[name].shape}"
        elif not np.array_equal(expected[name], actual[name]):
            yield f"{name} by up to {abs(expected[name].astype(float) - actual[name]).max():.2g}"


def _list_ready_models() -> list[str]:
    return [info.short_name for info in pestzoo.list_models() if info.short_name]


def _train_case(case: str, data: Path, run: Path) -> None:
    if case == "two-processes":
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        launcher += ["--master-addr", "127.0.0.1", "-m", "scripts.regression"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([*launcher, "train", case, data, run], check=True, env=environment)
    elif case == "resumed":
        callbacks = [InterruptAfterFirstEpoch()]
        try:
            pestzoo.finetune(
                data, out=run, device="cpu", callbacks=callbacks, **TRAINING_CASES[case]
            )
        except KeyboardInterrupt:
            pestzoo.finetune(data, out=run, device="cpu", resume=True)
    else:
        train(case, data, run)


def _read_run(run: Path) -> dict[str, np.ndarray]:
    """Return a run's weights, calibration and history."""
    arrays = {
        f"{stem}/{name}": array
        for stem in ("model", "calibration")
        for name, array in safetensors.numpy.load_file(run / f"{stem}.safetensors").items()
    }
    calibration = json.loads((run / "config.json").read_bytes())["pestzoo"]["calibration"]
    arrays["temperature"] = np.array([calibration["temperature"]])
    thresholds = calibration["limits"].values()
    arrays["thresholds"] = np.array([(pair["confidence"], pair["distance"]) for pair in thresholds])
    # The saved weights may be the probe's, so only the losses show that the epochs are unchanged.
    rows = csv.DictReader((run / "history.csv").read_text("utf-8-sig").splitlines())
    columns = ("epoch", "train_loss", "val_loss", "val_accuracy")
    arrays["history"] = np.array([[float(row[name]) for name in columns] for row in rows])
    return arrays


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
