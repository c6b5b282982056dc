"""The default model against a batched float32 timm loop over its backbone alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import timm
import torch
from torch import nn

import pestzoo
from benchmarks.result_files import Row
from benchmarks.speed import timm_loop
from benchmarks.speed.datasets import copy_to_class_directories
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import run_pestzoo, run_python
from benchmarks.speed.timing import compare_with_baseline, time_interleaved
from pestzoo._utils.devices import get_fastest_precision
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.files import find_images
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.models.adapters import create_member_adapter
from pestzoo.models.hub_backbone import BACKBONE
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor

MODEL_NAME, BASELINE = "beans", "timm's loop"
COMMAND_IMAGE_COUNT, IN_PROCESS_IMAGE_COUNT = 1000, 100
CANDIDATE_BATCH_SIZES = (4, 16)


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Time prediction in Python and as a whole command, and check bfloat16 against float32."""
    device, directory = options.device, options.work_directory / "default-model"
    source_paths = list(find_images(options.beans_directory / "train"))
    copy_to_class_directories(source_paths[:COMMAND_IMAGE_COUNT], directory)
    all_paths = list(find_images(directory))
    paths = all_paths[:: COMMAND_IMAGE_COUNT // IN_PROCESS_IMAGE_COUNT][:IN_PROCESS_IMAGE_COUNT]
    backbone = timm_loop.load_backbone(BACKBONE, device)
    classifier = pestzoo.load(MODEL_NAME, device=device)
    batch_size = _select_batch_size(backbone, paths[:32], device)

    functions: dict[str, Callable[[], object]] = {
        BASELINE: partial(timm_loop.classify_images, backbone, paths, batch_size, device),
        "`predict`": partial(classifier.predict, paths),
        "feature extraction": _prepare_feature_extraction(classifier, paths),
    }
    durations = time_interleaved(functions, options.step_rounds, device)
    case = f"{IN_PROCESS_IMAGE_COUNT} images in Python, batch {batch_size}"
    yield from compare_with_baseline(case, "time", "s", durations, BASELINE)

    functions = {
        BASELINE: partial(timm_loop.classify_images, backbone, paths[:1], 1, device),
        "`predict`": partial(classifier.predict, paths[0]),
    }
    durations = time_interleaved(functions, 8 * options.step_rounds, device)
    yield from compare_with_baseline("1 image in Python", "time", "s", durations, BASELINE)

    yield from _measure_forward_pass(backbone, batch_size, options)
    yield from _measure_commands(directory, batch_size, options)
    if device.type == "cpu" and get_fastest_precision(device) == "bfloat16":
        yield from _compare_precisions(classifier, all_paths)


def _select_batch_size(backbone: nn.Module, paths: Sequence[Path], device: torch.device) -> int:
    """Return the one of `CANDIDATE_BATCH_SIZES` at which the baseline is fastest."""
    functions = {
        batch_size: partial(timm_loop.classify_images, backbone, paths, batch_size, device)
        for batch_size in CANDIDATE_BATCH_SIZES
    }
    durations = time_interleaved(functions, 3, device)
    return min(durations, key=lambda batch_size: min(durations[batch_size]))


def _prepare_feature_extraction(
    classifier: pestzoo.Classifier, paths: Sequence[Path]
) -> Callable[[], object]:
    """Return a function that extracts features from `paths`, as training does for the probe."""
    preprocessing = Preprocessing(**timm.data.resolve_model_data_config(classifier.model))
    records = [Record(path, path.parent.name, "train") for path in paths]
    dataset = ImageDataset(records, classifier.labels, preprocessing)
    context = DistributedContext(classifier.device)
    return partial(
        FeatureExtractor(dataset, context, pestzoo.Recipe().batch_size).extract,
        create_member_adapter(classifier.model, preprocessing.input_size),
        records,
        sample=set(records),
        map_records=set(records),
        precision=get_fastest_precision(classifier.device),
    )


def _measure_forward_pass(
    backbone: nn.Module, batch_size: int, options: SuiteOptions
) -> Iterator[Row]:
    images = torch.randn(batch_size, 3, 224, 224, device=options.device)
    images = images.contiguous(memory_format=torch.channels_last)
    model = timm.create_model("gha_net", num_classes=3).eval().to(options.device)
    functions = {"backbone": partial(backbone, images), "`gha_net`": partial(model, images)}
    with torch.inference_mode():
        durations = time_interleaved(functions, 4 * options.step_rounds, options.device)
    return compare_with_baseline("Forward pass, eager", "time", "s", durations, "backbone")


def _measure_commands(directory: Path, batch_size: int, options: SuiteOptions) -> Iterator[Row]:
    device, module = options.device, timm_loop.__name__
    functions = {
        BASELINE: partial(run_python, "-m", module, BACKBONE, directory, batch_size, device),
        "`predict`": partial(run_pestzoo, "predict", MODEL_NAME, directory, "--device", device),
        "`eval`": partial(run_pestzoo, "eval", MODEL_NAME, directory, "--device", device),
    }
    durations = time_interleaved(functions, options.command_rounds, device)
    case = f"{COMMAND_IMAGE_COUNT:,} images"
    return compare_with_baseline(case, "wall time", "s", durations, BASELINE)


def _compare_precisions(classifier: pestzoo.Classifier, paths: Sequence[Path]) -> Iterator[Row]:
    """Count the images whose label and abstention are the same in bfloat16 as in float32."""
    bfloat16_predictions = classifier.predict(paths)
    with mock.patch.dict(os.environ, PESTZOO_CPU_BF16="0"):
        float32_predictions = classifier.predict(paths)
    pairs = zip(bfloat16_predictions, float32_predictions, strict=True)
    match_count = sum((a.label, a.unsure) == (b.label, b.unsure) for a, b in pairs)
    counts = {"float32": [len(paths)], "bfloat16": [match_count]}
    case = f"{len(paths):,} images"
    return compare_with_baseline(case, "agreement with float32", "images", counts, "float32")
