"""How other commands scale to ten times a typical input."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.result_files import Row
from benchmarks.speed.datasets import copy_to_class_directories, create_large_dataset
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import run_pestzoo
from benchmarks.speed.timing import compare_with_baseline, time_interleaved
from pestzoo.data.files import find_images

SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT, SCALE_FACTOR = 20, 5, 10
# In a command template, {input} is the image directory and {output} is an empty directory.
PREDICT = "predict beans {input}"
HEATMAPS = PREDICT + " --heatmaps {output}"


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Time each command at two input sizes."""
    small = list(find_images(options.beans_directory / "train"))
    large_dataset = create_large_dataset(options.beans_directory, options.work_directory)
    large = list(find_images(large_dataset / "train"))
    cases = [
        ("`audit --report`", small, 100, "audit {input} --report {output}/a.html"),
        ("`predict --sort`", small, SMALL_IMAGE_COUNT, PREDICT + " --sort {output}"),
        ("`predict --heatmaps`", small, SMALL_IMAGE_COUNT, HEATMAPS),
        (
            "`eval --report`",
            small,
            SMALL_IMAGE_COUNT,
            "eval beans {input} --report {output}/a.html",
        ),
        ("`audit`, 12 megapixels", large, LARGE_IMAGE_COUNT, "audit {input}"),
        ("`predict`, 12 megapixels", large, LARGE_IMAGE_COUNT, PREDICT),
        ("`predict --heatmaps`, 12 megapixels", large, LARGE_IMAGE_COUNT, HEATMAPS),
    ]
    if options.heic_path:
        heic_directory = options.work_directory / "heic"
        heic = _duplicate_file(options.heic_path, SCALE_FACTOR * LARGE_IMAGE_COUNT, heic_directory)
        cases.append(("`predict`, 12-megapixel HEIC", heic, LARGE_IMAGE_COUNT, PREDICT))
    for case, paths, base_count, template in cases:
        functions = {}
        for count in (base_count, SCALE_FACTOR * base_count):
            directory = options.work_directory / f"{len(paths)}-{count}"
            copy_to_class_directories(paths[:: len(paths) // count][:count], directory)
            functions[f"{count:,} images"] = partial(_run_template, template, directory)
        durations = time_interleaved(functions, options.command_rounds, options.device)
        yield from compare_with_baseline(case, "wall time", "s", durations, next(iter(functions)))


def _duplicate_file(path: Path, count: int, output_directory: Path) -> list[Path]:
    output_directory.mkdir(parents=True, exist_ok=True)
    return [shutil.copyfile(path, output_directory / f"{i}{path.suffix}") for i in range(count)]


def _run_template(template: str, image_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_pestzoo(*(x.format(input=image_directory, output=directory) for x in template.split()))
