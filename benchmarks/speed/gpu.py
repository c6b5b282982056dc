"""Prediction and training against a timm loop that is tuned for a GPU, on generated images.

It needs no dataset. On a CPU it runs the same code on fewer images, in float32.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pestzoo
from benchmarks.result_files import Row
from benchmarks.speed import timm_loop, trainers, training
from benchmarks.speed.datasets import generate_dataset
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.timing import compare_with_baseline, time_interleaved
from pestzoo.data.files import find_images
from pestzoo.models.hub_backbone import BACKBONE

IMAGE_SIZES = ((500, 375), (2000, 1500))
# The number of images, the training batch size, and the baseline's candidate batch
# sizes in prediction.
GPU_SETTINGS, CPU_SETTINGS = (4096, 64, (32, 128)), (64, 16, (4,))
EPOCHS = 3
BASELINE = "timm's loop"


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Time `predict` with the default model and epochs of ResNet-18, at each of `IMAGE_SIZES`."""
    device = options.device
    image_count, batch_size, candidates = CPU_SETTINGS if device.type == "cpu" else GPU_SETTINGS
    for width, height in IMAGE_SIZES:
        directory = options.work_directory / f"generated-{image_count}-{width}"
        generate_dataset(directory, image_count, (width, height))
        name = f"{image_count:,} images of {width}×{height}"
        yield from _measure_prediction(name, list(find_images(directory)), candidates, options)
        workload = trainers.Workload(str(directory), training.RESNET, batch_size, EPOCHS, device)
        libraries = ("pestzoo", "timm")
        yield from training.compare_trainers(name, workload, libraries, options.command_rounds)


def _measure_prediction(
    case: str, paths: list[Path], batch_sizes: tuple[int, ...], options: SuiteOptions
) -> Iterator[Row]:
    """Compare `predict` with the baseline at the fastest of `batch_sizes`, after a warm-up."""
    device = options.device
    classifier = pestzoo.load("beans", device=device)
    backbone = timm_loop.load_backbone(BACKBONE, device)
    functions = {
        size: partial(timm_loop.classify_with_workers, backbone, paths, size, device)
        for size in batch_sizes
    }
    durations = time_interleaved(functions, 2, device)
    classifier.predict(paths[: 2 * max(batch_sizes)])
    contestants = {
        BASELINE: functions[min(durations, key=lambda size: durations[size][-1])],
        "`predict`": partial(classifier.predict, paths),
    }
    results = time_interleaved(contestants, options.step_rounds, device)
    return compare_with_baseline(f"{case}, `beans`", "time", "s", results, "`predict`")
