"""The suite "trust": the calibration and abstention rates of the two small offline models."""

import pestzoo
from benchmarks.accuracy.datasets import WORK_DIRECTORY, get_data_directory, load_split
from benchmarks.accuracy.scores import format_rate
from benchmarks.result_files import Row
from examples.strangers import generate_ood_images

# The model of each dataset.
OFFLINE_MODELS = {dataset: f"am_msff_mnv3.{dataset}" for dataset in ("beans", "coffee")}
TEST_DATASETS = ("beans", "coffee", "forest99")
METRICS = ("accuracy", "answered_accuracy", "calibration_error")


def evaluate_offline_model(dataset: str) -> Row:
    """Evaluate the offline model of `dataset`, and write its HTML report to `WORK_DIRECTORY`.

    Returns:
        The `METRICS` on the model's test split, and its abstention rate on each of `TEST_DATASETS`
        and on each category of synthetic out-of-distribution images.
    """
    model_name = OFFLINE_MODELS[dataset]
    report_path = WORK_DIRECTORY / f"{dataset}-{model_name}.html"
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    report_path.unlink(missing_ok=True)
    evaluation: Row = dict(
        pestzoo.evaluate(model_name, get_data_directory(dataset), split="test", report=report_path)
    )
    row = {metric: f"{evaluation[metric]:.4f}" for metric in METRICS}

    classifier = pestzoo.load(model_name)
    for test_dataset in TEST_DATASETS:
        if test_dataset == dataset:
            row[test_dataset] = f"{1 - evaluation['answered']:.4f}"
        else:
            paths = [record.path for record in load_split(test_dataset, "test")]
            row[test_dataset] = format_rate(p.unsure for p in classifier.predict(paths))
    for category, images in generate_ood_images().items():
        row[category] = format_rate(p.unsure for p in classifier.predict(images))
    return row
