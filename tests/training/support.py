"""Helpers for the training tests."""

from unittest import mock

import numpy as np
import pytest
import torch

import pestzoo
from pestzoo import Recipe
from pestzoo.data import training_set
from pestzoo.data.decoding.images import load_image
from pestzoo.data.records import add_digest
from pestzoo.training.model_factory import create_network
from pestzoo.training.options import TrainingOptions
from pestzoo.training.plan import resolve_training_plan
from pestzoo.training.summaries import DataSummary, Hardware, ModelSummary
from tests.support import read_csv, train_tiny

CPU = torch.device("cpu")
TWO_CORES = Hardware("cpu", thread_count=2)
# None of these is a default, so a resumed run that did not restore one would differ.
RESUME_OPTIONS = {
    "epochs": 4,
    "seed": 3,
    "lr": np.float64(0.03),
    "loss": "focal",
    "model_kwargs": {"width": 8},
}


class EpochEndCallback(pestzoo.Callback):
    """Calls `function(trainer, row)` before each epoch is saved."""

    def __init__(self, function):
        self.on_epoch_end = function


def interrupt_run(data, out, epoch=3, **options):
    """Train on `data`, interrupt the run before `epoch` is saved, and return `out`."""

    def raise_interrupt(_, row):
        if row["epoch"] == epoch:
            raise KeyboardInterrupt

    options["callbacks"] = [*options.get("callbacks", ()), EpochEndCallback(raise_interrupt)]
    with pytest.raises(KeyboardInterrupt):
        train_tiny(data, out, **RESUME_OPTIONS | options)
    return out


def strip_seconds(history):
    return [row | {"seconds": 0} for row in history]


def load_validation_batch(run_directory, image_directory):
    """Return a run's preprocessed validation images, and their class indices."""
    classifier = pestzoo.load(run_directory, device="cpu")
    rows = [row for row in read_csv(run_directory / "split.csv") if row["split"] == "val"]
    images = [classifier.transform(load_image(image_directory / row["path"])) for row in rows]
    targets = [classifier.labels.index(row["label"]) for row in rows]
    return torch.stack(images), torch.tensor(targets)


def create_small_network(name, labels=("a", "b"), pretrained=True, **model_kwargs):
    """Create the network `name` for inputs of 32 px."""
    options = TrainingOptions(Recipe(img_size=32), name, model_kwargs, pretrained)
    return create_network(labels, options, CPU)


def create_plan(recipe, model=None, train_count=100, hardware=TWO_CORES):
    """Resolve `recipe` for the `ModelSummary` `model`, with the default validation fraction."""
    data = DataSummary(train_count, val_count=train_count // 7)
    return resolve_training_plan(recipe, data, model or ModelSummary((1e6,)), hardware)


def cache_data_inspection():
    """Return a patch that searches a dataset for duplicates and shortcuts once, not in each run."""

    def cache_by_file_contents(function):
        results = {}

        def call_once(records, *args):
            key = tuple(map(add_digest, records))
            if key not in results:
                results[key] = function(records, *args)
            return results[key]

        return call_once

    return mock.patch.multiple(
        training_set,
        inspect_images=cache_by_file_contents(training_set.inspect_images),
        find_shortcuts=cache_by_file_contents(training_set.find_shortcuts),
    )
