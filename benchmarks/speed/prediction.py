"""`pestzoo predict` against the loop in timm's quickstart, its memory use, and the import time."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pestzoo
from benchmarks.result_files import Row
from benchmarks.speed.datasets import create_large_dataset
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import CLI_WITH_MEMORY_REPORT, parse_peak_megabytes, run_python
from benchmarks.speed.timing import compare_with_baseline, run_interleaved
from pestzoo.data.files import find_images

TIMM_LOOP = "timm's loop"
TIMM_LOOP_SCRIPT = """
import json, pathlib, sys, timm, torch
from PIL import Image

checkpoint_directory, image_directory, device = sys.argv[1:]
model = timm.create_model(f"local-dir:{checkpoint_directory}", pretrained=True).eval().to(device)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
for path in pathlib.Path(image_directory).rglob("*.jpg"):
    with torch.no_grad():
        index = model(transform(Image.open(path))[None].to(device)).argmax()
    print(json.dumps({"path": str(path), "label": model.pretrained_cfg["label_names"][index]}))
"""
IMPORT_SCRIPT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
IMAGE_COUNTS = (1000, 10_000)


class _PredictionRun(NamedTuple):
    seconds: float
    label_by_path: dict[str, str]


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Measure prediction on large images and on many images, and the import time."""
    yield from _measure_large_images(options)
    yield from _measure_reduced_decoding(options)
    yield from _measure_scaling(options)
    timers = {package: partial(_time_import, package) for package in ("timm", "pestzoo")}
    durations = run_interleaved(timers, 2 * options.step_rounds)
    yield from compare_with_baseline("`import`", "time", "s", durations, "timm")


def _measure_large_images(options: SuiteOptions) -> Iterator[Row]:
    directory = create_large_dataset(options.beans_directory, options.work_directory)
    runs = _run_both_predictors(options, 224, directory, options.command_rounds)
    case = "12-megapixel images, 224 px"
    durations = {name: [run.seconds for run in rounds] for name, rounds in runs.items()}
    yield from compare_with_baseline(case, "wall time", "s", durations, "pestzoo")
    yield from _compare_labels(case, runs)


def _measure_reduced_decoding(options: SuiteOptions) -> Iterator[Row]:
    """Count the labels that decoding at a reduced scale changes, on images with fine detail.

    The upscaled images have no fine detail to lose. For a 48 px input, pestzoo decodes the
    original images at half scale.
    """
    directory = options.work_directory / "held-out"
    for split in ("validation", "test"):
        shutil.copytree(options.beans_directory / split, directory / split, dirs_exist_ok=True)
    runs = _run_both_predictors(options, 48, directory, round_count=1)
    yield from _compare_labels("Held-out `beans`, 48 px", runs)


def _measure_scaling(options: SuiteOptions) -> Iterator[Row]:
    """Measure how the peak memory and the time to the first result grow with the image count."""
    checkpoint, functions = _ensure_checkpoint(options, 48), {}
    for image_count in IMAGE_COUNTS:
        directory = options.work_directory / f"{image_count}-images"
        directory.mkdir(exist_ok=True)
        paths = itertools.cycle(find_images(options.beans_directory))
        for index, path in enumerate(itertools.islice(paths, image_count)):
            shutil.copyfile(path, directory / f"{index}.jpg")
        arguments = (checkpoint, directory, "--device", options.device)
        functions[f"{image_count:,} images"] = partial(_measure_memory_and_latency, *arguments)
    results, baseline = run_interleaved(functions, options.command_rounds), next(iter(functions))
    for index, (metric, unit) in enumerate([("peak memory", "MB"), ("time to first result", "s")]):
        values = {name: [pair[index] for pair in rounds] for name, rounds in results.items()}
        yield from compare_with_baseline("Many images, 48 px", metric, unit, values, baseline)


def _time_import(package: str) -> float:
    return float(run_python("-c", IMPORT_SCRIPT.format(package)))


def _ensure_checkpoint(options: SuiteOptions, input_size: int) -> Path:
    """Return the directory of a ResNet-18 for `input_size`, after training it if it is missing."""
    directory = options.work_directory / f"resnet18-{input_size}"
    if not (directory / "config.json").exists():
        recipe = pestzoo.Recipe(epochs=1, img_size=input_size, probe=False, frozen=0.0)
        pestzoo.finetune(options.beans_directory, "resnet18.a1_in1k", out=directory, recipe=recipe)
    return directory


def _run_both_predictors(
    options: SuiteOptions, input_size: int, image_directory: Path, round_count: int
) -> dict[str, list[_PredictionRun]]:
    inputs = (_ensure_checkpoint(options, input_size), image_directory)
    commands = {
        "pestzoo": ("-m", "pestzoo", "predict", *inputs, "--json", "--device", options.device),
        TIMM_LOOP: ("-c", TIMM_LOOP_SCRIPT, *inputs, options.device),
    }
    functions = {name: partial(_run_predictor, *command) for name, command in commands.items()}
    return run_interleaved(functions, round_count)


def _run_predictor(*python_arguments: object) -> _PredictionRun:
    start = time.perf_counter()
    output = run_python(*python_arguments)
    seconds = time.perf_counter() - start
    rows = map(json.loads, output.splitlines())
    return _PredictionRun(seconds, {row["path"]: row["label"] for row in rows})


def _compare_labels(case: str, runs: Mapping[str, list[_PredictionRun]]) -> Iterator[Row]:
    expected = runs[TIMM_LOOP][0].label_by_path.items()
    match_counts = {
        name: [len(rounds[0].label_by_path.items() & expected)] for name, rounds in runs.items()
    }
    return compare_with_baseline(case, "agreement with timm", "images", match_counts, TIMM_LOOP)


def _measure_memory_and_latency(*arguments: object) -> tuple[float, float]:
    """Run `pestzoo predict ARGUMENTS`, and return its peak MB and the seconds to its first line."""
    command = [sys.executable, "-c", CLI_WITH_MEMORY_REPORT, "predict", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout is not None
        process.stdout.readline()
        latency = time.perf_counter() - start
        return parse_peak_megabytes(process.stdout.read()), latency
