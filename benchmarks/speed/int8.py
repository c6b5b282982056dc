"""The speed, accuracy and size of `pestzoo export --int8` against float32, in ONNX Runtime."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import fmean

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from onnxruntime import InferenceSession

import pestzoo
from benchmarks.accuracy.datasets import load_split
from benchmarks.insect_groups import list_insect_images
from benchmarks.result_files import Row
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.timing import compare_with_baseline, time_interleaved
from examples.predict_onnx import load_pixels
from scripts.crop_zoo.taxonomy import SOURCE_CLASSES

MODEL_NAMES = ("tomato", "pests")
CALIBRATION_IMAGE_COUNT = 32
ROUND_COUNT, IMAGES_PER_ROUND = 10, 30


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Export each of `MODEL_NAMES` in both precisions, and compare the two files."""
    for model_name in MODEL_NAMES:
        directory = options.work_directory / f"int8-{model_name}"
        shutil.rmtree(directory, ignore_errors=True)
        calibration_directory = directory / "images"
        calibration_directory.mkdir(parents=True)
        samples = _sample_images(model_name, "val", CALIBRATION_IMAGE_COUNT)
        for index, (path, _) in enumerate(samples):
            shutil.copy(path, calibration_directory / f"{index}{path.suffix}")

        exports, durations = {}, {}
        for precision, data in {"float32": None, "int8": calibration_directory}.items():
            start = time.perf_counter()
            exports[precision] = pestzoo.export(
                model_name, directory / f"{precision}.onnx", int8=precision == "int8", data=data
            )
            durations[precision] = [time.perf_counter() - start]
        yield from _compare_exports(model_name, exports, options)
        yield from compare_with_baseline(f"`{model_name}`", "export time", "s", durations, "int8")


def _sample_images(model_name: str, split: str, count: int) -> Sequence[tuple[Path, list[str]]]:
    """Return `count` evenly spaced image paths of `split`, each with its correct labels."""
    if model_name == "pests":
        samples = list_insect_images("forest99", [split])
    else:
        samples = [
            (record.path, [SOURCE_CLASSES[f"tom2024/{record.label}"].get_label(model_name)])
            for record in load_split(model_name, split)
        ]
    return [samples[round(index)] for index in np.linspace(0, len(samples) - 1, count)]


def _compare_exports(
    model_name: str, exports: Mapping[str, pestzoo.Export], options: SuiteOptions
) -> Iterator[Row]:
    """Compare the inference time, accuracy, abstention rate and size of `exports`."""
    sessions = {precision: InferenceSession(export.path) for precision, export in exports.items()}
    metadata = json.loads(exports["float32"].metadata_path.read_bytes())
    samples = _sample_images(model_name, "test", ROUND_COUNT * IMAGES_PER_ROUND)
    inputs = [{"pixels": load_pixels(path, metadata["resize"])[None]} for path, _ in samples]
    # Each round takes the next chunk of images, so the timed calls also score every image once.
    chunks = {precision: batched(inputs, IMAGES_PER_ROUND) for precision in exports}
    outputs: dict[str, list[list[np.ndarray]]] = {precision: [] for precision in exports}

    def predict_next_chunk(precision: str) -> None:
        outputs[precision] += [sessions[precision].run(None, x) for x in next(chunks[precision])]

    functions = {precision: partial(predict_next_chunk, precision) for precision in exports}
    durations = time_interleaved(functions, ROUND_COUNT, options.device)

    accuracies, abstention_rates = {}, {}
    for precision, results in outputs.items():
        predicted = [metadata["labels"][probabilities.argmax()] for probabilities, _ in results]
        pairs = zip(predicted, samples, strict=True)
        accuracies[precision] = [100 * fmean(label in correct for label, (_, correct) in pairs)]
        abstention_rates[precision] = [100 * fmean(unsure.item() for _, unsure in results)]
    sizes = {precision: [export.path.stat().st_size / 1e6] for precision, export in exports.items()}
    for metric, unit, values in [
        (f"time for {IMAGES_PER_ROUND} images", "s", durations),
        ("top-1", "%", accuracies),
        ("abstention rate", "%", abstention_rates),
        ("size", "MB", sizes),
    ]:
        yield from compare_with_baseline(f"`{model_name}`", metric, unit, values, "int8")
