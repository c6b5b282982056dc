"""The time until `pestzoo train` saves its first checkpoint, against fastai's recorded run."""

import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.accuracy.datasets import get_data_directory
from benchmarks.result_files import Row, read_results, select_rows
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import run_pestzoo
from benchmarks.speed.timing import compare_with_baseline, time_call


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Time `--recipe probe`, whose model is the default recipe's first checkpoint."""
    for dataset in ("coffee", "forest99"):
        (fastai_row,) = select_rows(read_results("peers"), data=dataset, name="fastai")
        with tempfile.TemporaryDirectory() as run_directory:
            arguments = ["--recipe", "probe", "--out", run_directory, "--device", options.device]
            train = partial(run_pestzoo, "train", get_data_directory(dataset), *arguments)
            seconds = time_call(train, options.device)
        durations = {"pestzoo": [seconds], "fastai": [float(fastai_row["seconds"])]}
        yield from compare_with_baseline(f"`{dataset}`", "time", "s", durations, "pestzoo")
