"""Test helpers: small models and images for fast training, file readers and child processes."""

import csv
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load
from timm.models import build_model_with_cfg, register_model
from timm.models._hub import save_for_hf
from torch import nn

import pestzoo
from pestzoo.models import Ensemble
from tests import forkserver_child

ROOT = Path(__file__).parent.parent
COLORS = {"red": (200, 50, 50), "green": (50, 200, 50), "blue": (50, 50, 200)}
# For each backend, a callable that raises that backend's out-of-memory error.
OUT_OF_MEMORY = {
    "CUDA": mock.Mock(side_effect=torch.OutOfMemoryError),
    "Apple": mock.Mock(side_effect=RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")),
    "CPU": lambda: torch.empty(1 << 60),
}
# Options for comparing runs that divide their batches differently. The 51 training images of the
# shared dataset give batches of 18, 18 and 15, none divisible by 4 and the last not even by 2.
DETERMINISTIC_OPTIONS = {
    "model": "plain_net",
    "recipe": pestzoo.Recipe(augment="crop", optimizer="momentum", batch_size=18),
    "epochs": 2,
    "precision": "float32",
    "img_size": 8,  # Rounding in short sums barely depends on the CPU and the thread count.
}

SUBPROCESS_TIMEOUT = 900
PRELOADED_MODULES = ["tests.forkserver_preload"]
# Variables that the interpreter or a preloaded module reads only once, when it starts.
STARTUP_VARIABLE_PATTERN = re.compile(r"OMP_|MKL_|ONEDNN_|LC_|PYTHON(?!PATH)")
INITIAL_ENVIRONMENT = dict(os.environ)


@register_model
def tiny_net(pretrained=False, num_classes=1000, width=16, **_):
    """Create a minimal user-registered model, with no pretrained config and no timm methods."""
    return nn.Sequential(
        nn.Conv2d(3, width, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.BatchNorm1d(width, momentum=0.5),  # Raises on a training batch of one sample.
        nn.Dropout(0.1),
        nn.Linear(width, num_classes),
    )


@register_model
def plain_net(pretrained=False, num_classes=1000, **_):
    """Create a model without batch norm or dropout, so micro-batching keeps its gradients."""
    model = nn.Sequential(nn.Conv2d(3, num_classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.never_used = nn.Parameter(torch.zeros(1))
    return model


@register_model
def small_ensemble(pretrained=False, **options):
    """Create an ensemble of two of timm's test models."""

    def create_ensemble(**arguments):
        member_names = ("test_resnet", "test_convnext")
        return Ensemble(*(timm.create_model(name, **arguments) for name in member_names))

    return build_model_with_cfg(create_ensemble, "small_ensemble", pretrained, **options)


def save_small_ensemble(directory):
    """Save a random two-class ensemble as mock pretrained weights, and return its model name."""
    torch.manual_seed(0)
    model = timm.create_model("small_ensemble", num_classes=2)
    for weight in model.parameters():
        if not weight.any():  # timm zero-initializes residual branches, which disables them.
            nn.init.normal_(weight, std=0.1)
    model.pretrained_cfg["classifier"] = ("main.fc", "partner.head.fc")
    save_for_hf(model, directory, {"label_names": ["x", "y"]}, safe_serialization=True)
    return f"local-dir:{directory}"


def load_weights(run_directory):
    """Return the bytes of a run's weights file."""
    return (run_directory / "model.safetensors").read_bytes()


def assert_same_training(actual_run, expected_run):
    """Assert that two runs have equal weights and histories, up to summation-order rounding."""
    torch.testing.assert_close(
        load(load_weights(actual_run)), load(load_weights(expected_run)), atol=1e-6, rtol=0
    )
    actual_history, expected_history = (
        [
            float(row[key])
            for row in read_csv(run / "history.csv")
            for key in row
            if key not in ("seconds", "step")
        ]
        for run in (actual_run, expected_run)
    )
    np.testing.assert_allclose(actual_history, expected_history, rtol=1e-5)


def make_noisy_image(color, seed=0, size=(40, 48)):
    """Return a uint8 array of shape `(*size, 3)`: one RGB color plus uniform noise."""
    noise = np.random.default_rng(seed).integers(-40, 40, (*size, 3))
    return (noise + color).clip(0, 255).astype(np.uint8)


def make_textured_image(seed):
    """Return a random 160×120 PIL image with both coarse shapes and fine detail."""
    generator = np.random.default_rng(seed)
    shapes, detail = (
        Image.fromarray(generator.integers(40, 256, (side, side, 3), np.uint8)).resize((160, 120))
        for side in (5, 24)
    )
    return Image.blend(shapes, detail, 0.3)


def create_empty_files(directory, *names):
    """Create an empty file, and its parent directories, at each relative path in `names`."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def make_images(directory, counts):
    """Write distinct noisy PNG images into subdirectories, and return `directory`.

    Args:
        directory: The dataset root. Its name is part of each image's random seed.
        counts: The number of images for each relative subdirectory. Images are gray unless the
            subdirectory is named after one of `COLORS`.
    """
    for name, count in counts.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        color = COLORS.get(Path(name).name, (128, 128, 128))
        for index in range(count):
            seed = zlib.crc32(f"{directory.name}/{name}/{index}".encode())
            Image.fromarray(make_noisy_image(color, seed)).save(directory / name / f"{index}.png")
    return directory


def train_tiny(data, out, **options):
    """Call `pestzoo.finetune` with `tiny_net` for one epoch, unless `options` override that."""
    defaults = {"model": "tiny_net", "epochs": 1, "img_size": 32, "lr": 0.03}
    defaults["workers"] = 0  # For such small images, threads cost more than they save.
    return pestzoo.finetune(data, out=out, **defaults | options)


def read_csv(path):
    """Return the rows of a CSV file as dictionaries."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_directory_contents(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_code_blocks(page, language):
    """Return the fenced code blocks of one language in the Markdown file `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def run_python(*arguments, cwd=None, env=None, check=True):
    """Run a new Python interpreter, and return its `subprocess.CompletedProcess`.

    Importing torch and timm takes several seconds, so prefer `run_python_preloaded` unless the
    test depends on interpreter startup or on a cold import.

    Args:
        *arguments: The interpreter's command-line arguments.
        cwd: The child's working directory.
        env: Environment variables to add to the current ones.
        check: Whether to assert that the exit status is 0.
    """
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=SUBPROCESS_TIMEOUT,
    )
    if check:
        assert result.returncode == 0, result.stderr
    return result


def run_python_preloaded(*arguments, cwd=None, env=None, check=True):
    """Replace `run_python` with a process that has imported torch and timm already.

    `arguments` start with `-c CODE`, `-m MODULE` or a script's path. See `run_in_subprocess`
    for the other parameters and the limits.
    """
    return run_in_subprocess(
        forkserver_child.run_as_main, *map(str, arguments), cwd=cwd, env=env, check=check
    )


def run_in_subprocess(function, *arguments, cwd=None, env=None, check=True):
    """Call `function(*arguments)` in a new process that has imported torch and timm already.

    The process is forked from a `multiprocessing` fork server, which imports those libraries once
    per pytest worker. It inherits no mocks or other state from the test, has not imported pestzoo,
    and may be killed. Where there is no fork server (Windows), it is spawned instead.

    Args:
        function: A module-level function. It reports by printing, writing files or raising.
        *arguments: Picklable arguments for `function`.
        cwd: The child's working directory.
        env: Environment variables to add to the current ones. If an `HF_*` variable changes, the
            child imports huggingface_hub and timm again.
        check: Whether to assert that the exit status is 0.

    Returns:
        A `subprocess.CompletedProcess` with the exit status and the text of stdout and stderr.

    Raises:
        ValueError: If the test changed a variable that is read only at startup, such as
            `OMP_NUM_THREADS` or `LC_ALL`. The child would ignore it, so use `run_python`.
    """
    environment = os.environ | (env or {})
    changed_names = {name for name, _ in environment.items() ^ INITIAL_ENVIRONMENT.items()}
    if startup_names := sorted(filter(STARTUP_VARIABLE_PATTERN.match, changed_names)):
        raise ValueError(f"{startup_names} are read only at startup: use run_python.")
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
    else:
        context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, name) for name in ("stdout", "stderr")]
        for path in output_paths:
            path.touch()
        process = context.Process(
            target=forkserver_child.call_with_redirected_output,
            args=(function, arguments, cwd or Path.cwd(), environment, *output_paths),
        )
        # The first call starts the server, which must not keep that test's environment.
        with mock.patch.dict(os.environ, INITIAL_ENVIRONMENT, clear=True):
            process.start()
        try:
            process.join(SUBPROCESS_TIMEOUT)
            if process.is_alive():
                raise subprocess.TimeoutExpired(function.__name__, SUBPROCESS_TIMEOUT)
        finally:
            process.kill()
            process.join()
        stdout, stderr = (path.read_text("utf-8", "replace") for path in output_paths)
    if check:
        assert process.exitcode == 0, stderr
    return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)
