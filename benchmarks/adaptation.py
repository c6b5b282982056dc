"""Measure `pestzoo train my-field --model CROP` with five images per class of an unseen collection.

    python -m benchmarks.adaptation

It applies the run's estimators to the features and the models that `scripts.train_zoo` has cached,
and updates the table in docs/how-to/adapt.md.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.result_files import ROOT, Row, read_results, write_results
from benchmarks.tables import format_table, update_page
from pestzoo.data.records import Record
from pestzoo.training.adaptation import create_prior_weights, fit_correction
from pestzoo.training.logistic_regression import LinearWeights, fit_probe_weights
from scripts.crop_zoo.experiments import create_shipped_experiment, iter_left_out_experiments
from scripts.crop_zoo.heads import POOLED_WIDTH
from scripts.crop_zoo.image_collections import (
    COLLECTIONS,
    TRAINING_COLLECTIONS,
    get_source_class,
    list_training_collections,
    select_records,
)
from scripts.crop_zoo.scoring import TrainedModel

PAGE = ROOT / "docs/how-to/adapt.md"
SUITE = "adaptation"
IMAGES_PER_CLASS = 5
TRIAL_COUNT = 10
# The collection that each shipped model is adapted to, besides those that are left out.
UNSEEN_COLLECTIONS = {"maize": "plantvillage", "tomato": "plantvillage", "cassava": "icassava"}
TITLES = {
    "ready": "Ready model",
    "local": "New images alone",
    "adapted": "Adapted",
    "adapted_all": "Adapted, among all classes",
    "kept_before": "Kept classes: before",
    "kept_after": "After",
}


def evaluate_adaptation(model: TrainedModel, collection: str) -> Row:
    """Return the mean accuracies under `TITLES`, over `TRIAL_COUNT` samples of `collection`."""
    name, old_labels = model.experiment.model, model.experiment.labels
    old_collections = [other for other in list_training_collections(name) if other != collection]
    # A collection that may not ship has only test images. Those that a trial takes are not scored.
    pool_split = "train" if collection in TRAINING_COLLECTIONS else "test"
    records = [
        replace(record, label=get_source_class(record).get_label(name), group=record_collection)
        for record_collection in [collection, *old_collections]
        for record in select_records(name, [record_collection], pool_split, "test")
        if record_collection == collection or record.split == "test"
    ]
    local_labels = sorted({record.label for record in records if record.group == collection})
    labels = [*old_labels, *(label for label in local_labels if label not in old_labels)]
    features = model.head.compute_features(records)
    targets = torch.tensor([labels.index(record.label) for record in records])
    local_classes = torch.tensor(sorted(map(labels.index, local_labels)))
    classifier = LinearWeights(*(x.detach() for x in model.head.classifier.parameters()))
    prior = create_prior_weights(classifier, model.calibration.temperature, len(labels))
    prior_logits, pooled = F.linear(features, *prior), features[:, :POOLED_WIDTH]
    ready_logits = prior_logits.index_fill(
        1, torch.arange(len(old_labels), len(labels)), -torch.inf
    )
    kept_rows = [row for row, record in enumerate(records) if record.label not in local_labels]

    def compute_accuracy(predictions: Tensor, rows: list[int]) -> float:
        return (predictions == targets)[rows].float().mean().item()

    def predict_local_class(logits: Tensor) -> Tensor:
        return local_classes[logits[:, local_classes].argmax(dim=1)]

    accuracies = defaultdict(list)
    for rows in _sample_trials(records, collection, pool_split):
        train_records = [records[row] for row in rows]
        identities = {record.identity for record in train_records}
        test_rows = [
            row
            for row, r in enumerate(records)
            if (r.group, r.split) == (collection, "test") and r.identity not in identities
        ]
        probe_inputs = features[:, : 2 * POOLED_WIDTH]
        local_targets = torch.searchsorted(local_classes, targets[rows])
        probe = fit_probe_weights(probe_inputs[rows], local_targets, train_records, POOLED_WIDTH)
        correction = fit_correction(
            pooled[rows],
            prior_logits[rows],
            targets[rows],
            train_records,
            model.head.scorer.centers,
        )
        logits = prior_logits + F.linear(pooled, *correction)
        for column, predictions, scored_rows in [
            ("ready", predict_local_class(ready_logits), test_rows),
            ("local", local_classes[F.linear(probe_inputs, *probe).argmax(dim=1)], test_rows),
            ("adapted", predict_local_class(logits), test_rows),
            ("adapted_all", logits.argmax(dim=1), test_rows),
            ("kept_before", ready_logits.argmax(dim=1), kept_rows),
            ("kept_after", logits.argmax(dim=1), kept_rows),
        ]:
            accuracies[column].append(compute_accuracy(predictions, scored_rows))
    means = {column: f"{fmean(values):.4f}" for column, values in accuracies.items()}
    return {"model": name, "collection": collection} | means


def _sample_trials(records: list[Record], collection: str, split: str) -> Iterator[list[int]]:
    """Yield the rows of each trial's training images."""
    rows_by_label, rng = defaultdict(list), random.Random(0)
    for row, record in enumerate(records):
        if (record.group, record.split) == (collection, split):
            rows_by_label[record.label].append(row)
    for _ in range(TRIAL_COUNT):
        yield [row for rows in rows_by_label.values() for row in rng.sample(rows, IMAGES_PER_CLASS)]


def render_table(_: str) -> str:
    """Render the recorded results, with their mean."""
    results = read_results(SUITE)
    table = [["Model", "Collection", *TITLES.values()]]
    for row in results:
        percentages = (f"{100 * float(row[column]):.1f}" for column in TITLES)
        table.append([f"`{row['model']}`", COLLECTIONS[row["collection"]].title, *percentages])
    means = (fmean(float(row[column]) for row in results) for column in TITLES)
    return format_table([*table, ["Mean", "", *(f"{100 * mean:.1f}" for mean in means)]])


def main() -> None:
    """Run every trial, record the results and update the page."""
    results = [
        evaluate_adaptation(TrainedModel(experiment), experiment.held_out)
        for name in ("maize", "tomato")
        for experiment in iter_left_out_experiments(name)
    ]
    for name, collection in UNSEEN_COLLECTIONS.items():
        model = TrainedModel(create_shipped_experiment(name))
        results.append(evaluate_adaptation(model, collection))
    write_results(SUITE, results)
    update_page(PAGE, render_table)


if __name__ == "__main__":
    main()
