"""Measure the time and memory of reading and auditing 10,000 and 100,000 images.

    python -m benchmarks.data_scale

The images are random 128 px textures in 100 classes, and one in twenty is an edited duplicate.
The benchmark runs on Linux and macOS.
"""

import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import pestzoo
from benchmarks.synthetic_duplicates import AXIS_ALIGNED_EDITS, write_duplicate
from benchmarks.tables import format_header, format_row
from pestzoo.data.readers import read_layout

SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT = 10_000, 100_000
CLASS_COUNT, IMAGES_PER_DUPLICATE = 100, 20
MAX_TIME_RATIO, MAX_GIGABYTES, MAX_READ_SECONDS = 13, 4, 20


class Measurement(NamedTuple):
    """The results on one dataset, in the order of the table's columns."""

    read_directories_seconds: float
    read_table_seconds: float
    audit_seconds: float
    peak_gigabytes: float
    duplicate_set_count: int


def write_dataset(root: Path, image_count: int) -> None:
    """Write `image_count` images to class directories in `root`/images, and `root`/labels.csv."""
    pixel_generator, edit_generator = np.random.default_rng(0), random.Random(0)
    paths = [root / f"images/class {n % CLASS_COUNT}/{n}.jpg" for n in range(image_count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if (index + 1) % IMAGES_PER_DUPLICATE == 0:
            edit = edit_generator.choice(AXIS_ALIGNED_EDITS)
            write_duplicate(paths[index - 1], path, edit, edit_generator)
            continue
        shapes, grain = (
            Image.fromarray(pixel_generator.integers(0, 256, shape, np.uint8)).resize((128, 128))
            for shape in [(5, 5, 3), (24, 24)]
        )
        Image.blend(shapes, grain.convert("RGB"), 0.2).save(path)
    # File names without a directory are the slowest to resolve.
    rows = [f"{path.name},{path.parent.name}\n" for path in paths]
    (root / "labels.csv").write_text("file,label\n" + "".join(rows), "utf-8")


def _time_reading(source: Path) -> float:
    start = time.perf_counter()
    read_layout(source)
    return time.perf_counter() - start


def measure_dataset(root: Path) -> Measurement:
    """Read and audit the dataset in `root`. The peak memory is that of the whole process."""
    import resource  # Windows lacks this module, and other benchmarks import `write_dataset`.

    directories_seconds = _time_reading(root / "images")
    table_seconds = _time_reading(root / "labels.csv")
    start = time.perf_counter()
    duplicate_sets = pestzoo.audit(root / "images")["copies"]
    audit_seconds = time.perf_counter() - start
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9
    return Measurement(
        directories_seconds, table_seconds, audit_seconds, peak_gigabytes, len(duplicate_sets)
    )


def main() -> None:
    """Print the table, and exit with an error if the large dataset exceeds a limit."""
    time_titles = ["Read directories (s)", "Read table (s)", "Audit (s)"]
    print(format_header(["Images", *time_titles, "Peak memory (GB)", "Sets found"]))
    measurements = []
    for image_count in (SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            write_dataset(Path(directory), image_count)
            # Each size runs in a new process, so that its peak memory is measured separately.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                measurements.append(pool.submit(measure_dataset, Path(directory)).result())
        *values, set_count = measurements[-1]
        cells = [f"{image_count:,}", *(f"{value:.1f}" for value in values)]
        print(format_row([*cells, f"{set_count} of {image_count // IMAGES_PER_DUPLICATE}"]))

    small, large = measurements
    time_ratio = large.audit_seconds / small.audit_seconds
    print(f"The audit took {time_ratio:.1f} times as long.")
    read_seconds = max(large.read_directories_seconds, large.read_table_seconds)
    for name, value, limit in [
        ("The ratio of the audit times", time_ratio, MAX_TIME_RATIO),
        ("The read time in seconds", read_seconds, MAX_READ_SECONDS),
        ("The peak memory in GB", large.peak_gigabytes, MAX_GIGABYTES),
    ]:
        if value > limit:
            sys.exit(f"{name} is {value:.1f}, which exceeds the limit of {limit}.")


if __name__ == "__main__":
    main()
