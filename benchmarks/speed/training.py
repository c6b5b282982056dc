"""The time of training with pestzoo, timm and fastai."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

from benchmarks.result_files import Row
from benchmarks.speed import trainers
from benchmarks.speed.datasets import create_large_dataset
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import run_python
from benchmarks.speed.timing import compare_with_baseline, run_interleaved

RESNET, MOBILENET = "resnet18.a1_in1k", "mobilenetv4_conv_small.e2400_r224_in1k"
BATCH_SIZE = 16
# Each reduces the seconds of a run's epochs to one value.
METRICS: Mapping[str, Callable[[Sequence[float]], float]] = {
    "whole call": sum,
    "later epochs": lambda durations: fmean(durations[1:]),
}


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Time three epochs on the small images of "beans", and two on 12-megapixel images."""
    large_dataset = create_large_dataset(options.beans_directory, options.work_directory)
    for name, directory, model_name, epochs in [
        ("`beans`", options.beans_directory, RESNET, 3),
        ("`beans`", options.beans_directory, MOBILENET, 3),
        ("12-megapixel images", large_dataset, RESNET, 2),
    ]:
        workload = trainers.Workload(str(directory), model_name, BATCH_SIZE, epochs, options.device)
        yield from compare_trainers(name, workload, trainers.TRAINERS, options.command_rounds)


def compare_trainers(
    data_name: str, workload: trainers.Workload, libraries: Iterable[str], round_count: int
) -> Iterator[Row]:
    """Run `workload` with each of `libraries`, and compare their `METRICS` with pestzoo's."""
    timers = {library: partial(_time_epochs, library, workload) for library in libraries}
    runs = run_interleaved(timers, round_count)
    case = f"{data_name}, `{workload.model_name.split('.')[0]}`, {workload.epochs} epochs"
    for metric, reduce_epochs in METRICS.items():
        durations = {library: list(map(reduce_epochs, runs[library])) for library in runs}
        yield from compare_with_baseline(case, metric, "s", durations, "pestzoo")


def _time_epochs(library: str, workload: trainers.Workload) -> list[float]:
    """Run `benchmarks.speed.trainers` in a new process, and return each epoch's seconds."""
    output = run_python("-m", trainers.__name__, library, *workload)
    return json.loads(output.splitlines()[-1])
