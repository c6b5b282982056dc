"""Locate and load the benchmarks' datasets, which are subdirectories of $PESTZOO_DATA."""

import os
import random
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from benchmarks.result_files import ROOT
from pestzoo import Recipe
from pestzoo._utils.text import serialize_csv
from pestzoo.data.readers import read_layout
from pestzoo.data.records import Record
from pestzoo.data.training_set import validate_and_split

# Holds training runs, label tables and cached features.
WORK_DIRECTORY = ROOT / "runs/accuracy"
# The dataset that contains each crop of the package's crop centers.
CROP_DATASETS = {
    "maize": "tom2024",
    "onion": "tom2024",
    "tomato": "tom2024",
    "beans": "beans",
    "coffee": "coffee",
}


class MissingPrerequisiteError(Exception):
    """An experiment needs a file or an earlier result that does not exist."""


def get_data_directory(dataset: str) -> Path:
    """Return the directory of `dataset`, or exit with an error if PESTZOO_DATA is not set."""
    if "PESTZOO_DATA" not in os.environ:
        raise SystemExit(f"Set PESTZOO_DATA to the directory that holds the dataset {dataset!r}.")
    return Path(os.environ["PESTZOO_DATA"]) / dataset


@cache
def load_records(dataset: str) -> list[Record]:
    """Load and split the records of `dataset`, or of one crop in it, as `finetune` does."""
    if _is_subset(dataset):
        return [r for r in load_records(CROP_DATASETS[dataset]) if r.label.startswith(dataset)]
    records = read_layout(get_data_directory(dataset)).records
    return validate_and_split(records, Recipe().val_fraction, 0, None)


def load_split(dataset: str, split: str) -> list[Record]:
    """Return the records of `dataset` that are in `split`."""
    return [record for record in load_records(dataset) if record.split == split]


def sample_test_records(dataset: str, max_count: int = 200) -> list[Record]:
    """Return a seeded random sample of at most `max_count` test records of `dataset`."""
    # Selecting by digest instead would favor the large classes of tom2024.
    records = load_split(dataset, "test")
    return random.Random(0).sample(records, min(len(records), max_count))


def get_data_source(dataset: str) -> Path:
    """Return the `data` argument of `finetune` and `evaluate` for `dataset`.

    Returns:
        The dataset's directory, or a newly written label table if `dataset` names one crop of a
        larger dataset.
    """
    if not _is_subset(dataset):
        return get_data_directory(dataset)
    table_path = WORK_DIRECTORY / dataset / "labels.csv"
    write_label_table(load_records(dataset), table_path)
    return table_path


def write_label_table(records: Iterable[Record], path: Path) -> None:
    """Write the absolute paths, labels, splits and groups of `records` to the CSV file `path`."""
    rows = [(record.path.resolve(), record.label, record.split, record.group) for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialize_csv(("file", "label", "split", "group"), rows))


def _is_subset(dataset: str) -> bool:
    return CROP_DATASETS.get(dataset, dataset) != dataset
