"""Compare a default student in 8 bits with its teacher, and with training on the labels alone.

    python -m benchmarks.distillation [beans] [coffee] [tom2024] [forest99]

The benchmark needs PESTZOO_DATA, and trains on a GPU if there is one. Runs and float32 scores in
runs/distillation/ are reused. It updates the table in docs/how-to/deploy.md.
"""

import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pestzoo
from benchmarks.accuracy.datasets import get_data_directory, write_label_table
from benchmarks.result_files import ROOT, Row, read_results, write_results
from benchmarks.speed.timing import describe_hardware
from benchmarks.tables import format_table, update_page
from pestzoo._utils.devices import resolve_device
from pestzoo.checkpoint.format import read_config
from pestzoo.data.readers import read_layout
from pestzoo.training.plan import DEFAULT_STUDENT
from scripts.crop_zoo.taxonomy import ALL_CROPS, SOURCE_CLASSES
from scripts.zoo_files import ensure_finetuned

PAGE = ROOT / "docs/how-to/deploy.md"
SUITE = "distillation"
WORK_DIRECTORY = ROOT / "runs/distillation"
# The ready model that teaches each dataset's student. None stands for a run of `--recipe probe`.
TEACHERS = {"beans": "beans", "coffee": "coffee", "tom2024": ALL_CROPS, "forest99": None}
LEAF_DATASETS = ("beans", "coffee", "tom2024")
MAX_OOD_IMAGES = 250
COLUMN_TITLES = {
    "epochs": "Epochs",
    "teacher": "Teacher",
    "labels_only": "Labels alone",
    "student": "Student",
    "int8_student": "Student in 8 bits",
    "unsure": "Abstains: own images",
    "ood_unsure": "Abstains: other crops",
    "megabytes": "MB",
    "int8": "8 bits for",
}


def get_data(dataset: str) -> Path:
    """Return the directory of `dataset`, or for tom2024 a table with the labels of `crops`."""
    directory, table_path = get_data_directory(dataset), WORK_DIRECTORY / dataset / "labels.csv"
    if TEACHERS[dataset] != ALL_CROPS:
        return directory
    records = [
        replace(record, label=SOURCE_CLASSES[f"{dataset}/{record.label}"].get_label(ALL_CROPS))
        for record in read_layout(directory).records
    ]
    write_label_table(records, table_path)
    return table_path


def ensure_student(dataset: str) -> tuple[str | Path, Path]:
    """Return the teacher and the student of `dataset`, after training any that is missing."""
    data, directory = get_data(dataset), WORK_DIRECTORY / dataset
    teacher = TEACHERS[dataset] or ensure_finetuned(data, directory / "teacher", recipe="probe")
    return teacher, ensure_finetuned(data, directory / "student", teacher=teacher)


def measure_float_models(dataset: str) -> Row:
    """Train the student if needed, and return its test accuracy and those to compare it with.

    Where the teacher is trained here, so is the student's architecture on the labels alone, for as
    many epochs.
    """
    data, directory = get_data(dataset), WORK_DIRECTORY / dataset
    if (path := directory / "scores.json").exists():
        return json.loads(path.read_bytes())
    teacher, student = ensure_student(dataset)
    models = {"teacher": teacher, "student": student}
    epochs = read_config(student)["pestzoo"]["recipe"]["epochs"]
    if not TEACHERS[dataset]:
        options = {"model": DEFAULT_STUDENT, "epochs": epochs}
        models["labels_only"] = ensure_finetuned(data, directory / "labels_only", **options)
    row = {"dataset": dataset, "device": describe_hardware(resolve_device(None)), "epochs": epochs}
    for name, model in models.items():
        row[name] = _format_percent(pestzoo.evaluate(model, data, split="test")["accuracy"])
    path.write_text(json.dumps(row), "utf-8")
    return row


def measure_export(dataset: str) -> Row:
    """Export the student of `dataset` in 8 bits, and score the file."""
    data = get_data(dataset)
    with tempfile.TemporaryDirectory() as directory:
        student, path = WORK_DIRECTORY / dataset / "student", Path(directory, "student.onnx")
        export = pestzoo.export(student, path, int8=True, data=data)
        scores = pestzoo.evaluate(path, data, split="test")
        classifier = pestzoo.load(path)
        ood_rates = [
            fmean(prediction.unsure for prediction in classifier.predict(list_test_paths(name)))
            for name in LEAF_DATASETS
            if name != dataset
        ]
        return {
            "int8_student": _format_percent(scores["accuracy"]),
            "unsure": _format_percent(1 - scores["answered"]),
            "ood_unsure": _format_percent(fmean(ood_rates)),
            "megabytes": f"{path.stat().st_size / 1e6:.1f}",
            "int8": json.loads(export.metadata_path.read_bytes())["int8"],
        }


def list_test_paths(dataset: str) -> list[Path]:
    """Return at most `MAX_OOD_IMAGES` evenly spaced test images of `dataset`."""
    records = read_layout(get_data_directory(dataset)).records
    paths = [record.path for record in records if record.split == "test"]
    return paths[:: math.ceil(len(paths) / MAX_OOD_IMAGES)]


def render_table(suite: str) -> str:
    """Render the recorded rows of `suite`."""
    rows = [
        [f"`{row['dataset']}`", *(row.get(column, "") for column in COLUMN_TITLES)]
        for row in read_results(suite)
    ]
    return format_table([["Dataset", *COLUMN_TITLES.values()], *rows])


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


if __name__ == "__main__":
    results = {row["dataset"]: row for row in read_results(SUITE)}
    for dataset_name in sys.argv[1:] or TEACHERS:
        results[dataset_name] = measure_float_models(dataset_name) | measure_export(dataset_name)
        write_results(SUITE, [results[name] for name in TEACHERS if name in results])
    update_page(PAGE, render_table)
