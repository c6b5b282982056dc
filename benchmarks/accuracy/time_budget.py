"""Train a baseline library for at least as long as pestzoo's default run took.

That run may have been on another machine, so its duration is scaled by the time that a bare
training step of the backbone takes on each machine.
"""

import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch

from benchmarks.accuracy.baselines import BATCH_SIZE, Predictor, link_class_directories
from benchmarks.accuracy.datasets import MissingPrerequisiteError, load_records, load_split
from benchmarks.accuracy.precision import DEVICE, create_autocast
from benchmarks.accuracy.scores import score_predictions
from benchmarks.result_files import Row, read_results, select_rows
from pestzoo.models.ensemble import MAIN

TIMED_STEP_COUNT = 6
MIN_EPOCHS = 2


def measure_seconds_per_image() -> float:
    """Time the backbone's forward and backward pass, which is a lower bound for any library."""
    model = timm.create_model(MAIN).to(DEVICE)
    images = torch.zeros(BATCH_SIZE, 3, 224, 224, device=DEVICE)
    images = images.to(memory_format=torch.channels_last)
    durations = []
    for _ in range(TIMED_STEP_COUNT):
        start = time.monotonic()
        create_autocast()(model)(images).sum().backward()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.monotonic() - start)
    return min(durations) / BATCH_SIZE


def scale_time_budget(default_row: Row, seconds_per_image: float) -> float:
    """Scale the duration in `default_row` to a machine whose step takes `seconds_per_image`."""
    return int(default_row["seconds"]) * seconds_per_image / float(default_row["seconds_per_photo"])


def train_for_duration[T](
    train: Callable[[int], T], min_seconds: float, seconds_per_epoch: float
) -> tuple[T, int, float]:
    """Repeat a training run with more epochs until one run takes at least `min_seconds`.

    Args:
        train: Trains from scratch for a given number of epochs.
        min_seconds: The time budget.
        seconds_per_epoch: An initial estimate, which each run's measured time replaces.

    Returns:
        The last run's return value, number of epochs and duration in seconds.
    """
    while True:
        epochs = max(MIN_EPOCHS, math.ceil(min_seconds / seconds_per_epoch))
        start = time.monotonic()
        result = train(epochs)
        seconds = time.monotonic() - start
        if seconds >= min_seconds:
            return result, epochs, seconds
        seconds_per_epoch = seconds / epochs


def evaluate_baseline(dataset: str, train: Callable[[Path, int], Predictor]) -> Row:
    """Train a baseline on `dataset` for the default run's duration, and score the test split.

    Args:
        dataset: The name of the dataset.
        train: Takes a directory of class directories by split, and a number of epochs.

    Raises:
        MissingPrerequisiteError: The suite "default" has no result for `dataset`.
    """
    default_rows = select_rows(read_results("default"), data=dataset)
    if not default_rows:
        raise MissingPrerequisiteError(f"Run the suite 'default' on {dataset!r} first.")
    training_labels = [record.label for record in load_split(dataset, "train")]
    test_records = load_split(dataset, "test")
    seconds_per_image = measure_seconds_per_image()
    time_budget = scale_time_budget(default_rows[0], seconds_per_image)
    with tempfile.TemporaryDirectory() as directory:
        link_class_directories(load_records(dataset), Path(directory))
        predict, epochs, seconds = train_for_duration(
            partial(train, Path(directory)), time_budget, seconds_per_image * len(training_labels)
        )
        predicted_labels = predict([record.path for record in test_records])
    true_labels = [record.label for record in test_records]
    row = {"epochs": epochs, "seconds": round(seconds), "allowed_seconds": round(time_budget)}
    return row | score_predictions(true_labels, predicted_labels, training_labels)
