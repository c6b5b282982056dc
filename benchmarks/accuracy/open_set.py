"""The suite "unseen": how often a model abstains on species that it was not trained on."""

import random
import tempfile
from pathlib import Path

import numpy as np

import pestzoo
from benchmarks.accuracy.datasets import load_records, load_split, write_label_table
from benchmarks.accuracy.scores import format_rate
from benchmarks.result_files import Row

UNSEEN_CLASS_COUNT = 20
TARGET_COVERAGES = (0.97, 0.8)


def evaluate_unseen_classes(dataset: str) -> Row:
    """Train a probe on `dataset` without `UNSEEN_CLASS_COUNT` random classes, and test on all.

    Returns:
        For the test images of the unseen ("new") and the known classes: their number, and at each
        of `TARGET_COVERAGES` the rates of abstention ("unsure") and of out-of-distribution flags
        ("unfamiliar").
    """
    records, test_records = load_records(dataset), load_split(dataset, "test")
    labels = sorted({record.label for record in records})
    unseen_labels = set(random.Random(0).sample(labels, UNSEEN_CLASS_COUNT))
    is_unseen = np.array([record.label in unseen_labels for record in test_records])
    row: Row = {"new_photos": is_unseen.sum(), "known_photos": (~is_unseen).sum()}
    with tempfile.TemporaryDirectory() as directory:
        table_path = Path(directory, "labels.csv")
        write_label_table([r for r in records if r.label not in unseen_labels], table_path)
        run = pestzoo.finetune(table_path, out=Path(directory, "run"), recipe="probe")
        for coverage in TARGET_COVERAGES:
            classifier = pestzoo.load(run, answer_share=coverage)
            predictions = classifier.predict([record.path for record in test_records])
            flags_by_name = {
                "unsure": np.array([prediction.unsure for prediction in predictions]),
                "unfamiliar": np.array([prediction.unfamiliar for prediction in predictions]),
            }
            for name, flags in flags_by_name.items():
                row[f"new_{name}_{coverage}"] = format_rate(flags[is_unseen])
                row[f"known_{name}_{coverage}"] = format_rate(flags[~is_unseen])
    return row
