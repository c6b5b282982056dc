"""The suite "unsure": how often models on the default backbone abstain on other datasets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import pestzoo
from benchmarks.accuracy.datasets import (
    CROP_DATASETS,
    WORK_DIRECTORY,
    get_data_source,
    load_records,
    load_split,
    sample_test_records,
)
from benchmarks.accuracy.precision import CPU
from benchmarks.accuracy.scores import format_rate
from benchmarks.result_files import Row
from examples.strangers import generate_ood_images
from pestzoo.checkpoint.sources import open_model
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.decoding.images import load_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.inference.module import InferenceModule
from pestzoo.models.adapters import TimmAdapter, create_member_adapter
from pestzoo.models.features import Features
from pestzoo.training.calibration import Calibrator
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.uncertainty import relative
from pestzoo.uncertainty.calibration import Calibration

OOD_DATASETS = (*CROP_DATASETS, "forest99")


@dataclass(frozen=True)
class _CachingExtractor(FeatureExtractor):
    """Extracts each list of records only once. The model and the options must stay the same."""

    _cache: dict[tuple[Record, ...], Features] = field(default_factory=dict)

    def extract(self, member: TimmAdapter, records: Sequence[Record], **options: Any) -> Features:
        if (key := tuple(records)) not in self._cache:
            self._cache[key] = super().extract(member, records, **options)
        return self._cache[key]


class LeaveOneCropOut:
    """Repeats a model's calibration with one crop removed from the OOD score's background centers.

    This estimates the abstention rate on a crop for which pestzoo ships no centers.

    Args:
        model: The name or directory of the model.
        dataset: The name of the dataset that it was trained on.
    """

    def __init__(self, model: str | Path, dataset: str) -> None:
        _, checkpoint = open_model(model)
        self._preprocessing = Preprocessing(**checkpoint.preprocessing)
        self._member = create_member_adapter(checkpoint.model, self._preprocessing.input_size)
        images = ImageDataset(
            load_records(dataset),
            checkpoint.labels,
            self._preprocessing,
            view_count=checkpoint.training["recipe"]["views"],
        )
        batch_size = pestzoo.Recipe().batch_size
        self._extractor = _CachingExtractor(images, DistributedContext(CPU), batch_size)
        self._calibrator = Calibrator(self._extractor, Calibration())

    @torch.no_grad()
    def predict_abstentions(self, crop: str, paths: Sequence[Path]) -> list[bool]:
        """Calibrate without the centers of `crop`, and return which of `paths` are rejected."""
        calibration = self._calibrate_without(crop)
        module = InferenceModule(self._member.model, self._preprocessing, calibration)
        outputs = [module(self._preprocessing.resize(load_image(path))[None]) for path in paths]
        logits, ood_scores = map(torch.cat, zip(*outputs, strict=True))
        thresholds = calibration.get_thresholds(None)
        is_low_confidence, is_ood = thresholds.find_rejections(logits.softmax(dim=1), ood_scores)
        return (is_low_confidence | is_ood).tolist()

    def _calibrate_without(self, crop: str) -> Calibration:
        member, extractor, calibrator = self._member, self._extractor, self._calibrator
        sample = [r for r in extractor.dataset.train_records if r in calibrator.probe_sample]
        centers = {name: x for name, x in relative.load_crop_centers().items() if name != crop}
        with mock.patch.object(relative, "load_crop_centers", return_value=centers):
            calibrator.fit_scorers(member, extractor.extract(member, sample))
        val_features = extractor.extract(member, extractor.dataset.val_records)
        return calibrator.calibrate([member], val_features)


def evaluate_ood_detection(dataset: str) -> Row:
    """Evaluate a probe that is trained on `dataset`.

    Returns:
        The accuracy and abstention rates on the model's own test split, and its abstention rate on
        synthetic images ("drawn") and on each other one of `OOD_DATASETS`. A column that ends in
        "_left_out" is the rate after a calibration without that crop's centers.
    """
    model = _ensure_probe(dataset)
    classifier, records = pestzoo.load(model), load_split(dataset, "test")
    predictions = classifier.predict(record.path for record in records)
    pairs = list(zip(predictions, records, strict=True))
    synthetic_images = [image for images in generate_ood_images().values() for image in images]
    row = {
        "accuracy": format_rate(p.label == r.label for p, r in pairs),
        "answered_accuracy": format_rate(p.label == r.label for p, r in pairs if not p.unsure),
        "unsure": format_rate(p.unsure for p in predictions),
        "unfamiliar": format_rate(p.unfamiliar for p in predictions),
        "drawn": format_rate(p.unsure for p in classifier.predict(synthetic_images)),
    }
    leave_one_out = LeaveOneCropOut(model, dataset)
    for name in OOD_DATASETS:
        if dataset in (name, CROP_DATASETS.get(name)):  # These images are in-distribution.
            continue
        paths = [record.path for record in sample_test_records(name)]
        row[name] = format_rate(p.unsure for p in classifier.predict(paths))
        if name in CROP_DATASETS:
            row[f"{name}_left_out"] = format_rate(leave_one_out.predict_abstentions(name, paths))
    return row


def _ensure_probe(dataset: str) -> Path:
    """Return the directory of a probe on `dataset`, after training it if it is missing."""
    directory = WORK_DIRECTORY / f"{dataset}-unsure"
    if not (directory / "config.json").exists():
        pestzoo.finetune(get_data_source(dataset), out=directory, recipe="probe")
    return directory
