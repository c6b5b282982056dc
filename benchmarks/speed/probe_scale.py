"""The time and memory of `pestzoo train --recipe probe` on 2,000 and 20,000 synthetic images."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data_scale import write_dataset
from benchmarks.result_files import Row
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import measure_command_megabytes
from benchmarks.speed.timing import compare_with_baseline

IMAGE_COUNTS = (2000, 20_000)


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Train once at each of `IMAGE_COUNTS`, and compare the runs with the first."""
    durations, peaks = {}, {}
    for image_count in IMAGE_COUNTS:
        name = f"{image_count:,} images"
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            write_dataset(root, image_count)
            arguments = ["--recipe", "probe", "--out", root / "run", "--device", options.device]
            start = time.perf_counter()
            peaks[name] = [measure_command_megabytes("train", root / "images", *arguments)]
            durations[name] = [time.perf_counter() - start]
    case, baseline = "`--recipe probe`", next(iter(durations))
    yield from compare_with_baseline(case, "wall time", "s", durations, baseline)
    yield from compare_with_baseline(case, "peak memory", "MB", peaks, baseline)
