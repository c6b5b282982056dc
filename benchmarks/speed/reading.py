"""The cost of reading unusual files: huge PNGs, wide-gamut JPEG, HEIC and sparse workbooks."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from openpyxl import Workbook
from openpyxl.styles import PatternFill
from PIL import Image

from benchmarks.result_files import Row
from benchmarks.speed.datasets import create_large_dataset
from benchmarks.speed.options import SuiteOptions
from benchmarks.speed.processes import measure_command_megabytes
from benchmarks.speed.timing import compare_with_baseline, run_interleaved, time_interleaved
from pestzoo.data.augmentation import BatchAugmentation
from pestzoo.data.decoding.cost import estimate_decode_seconds
from pestzoo.data.decoding.images import load_image
from pestzoo.data.files import find_images
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.readers import read_layout
from tests.profiles import COLOR_SPACES, create_icc_profile

# This is the `min_decode_size` of a model with a 224 px input.
MIN_DECODE_SIZE = 650


def run_suite(options: SuiteOptions) -> Iterator[Row]:
    """Measure each unusual file against an ordinary file of the same type."""
    yield from _measure_png_memory(options)
    yield from _measure_decoding(options)
    yield from _compare_decode_estimates(options)
    yield from _measure_workbook_reading(options)


def _measure_png_memory(options: SuiteOptions) -> Iterator[Row]:
    """Measure the peak memory of `pestzoo audit` on very large RGBA PNGs."""
    image = load_image(next(find_images(options.beans_directory))).convert("RGBA")

    def write_dataset(size: tuple[int, int], image_count: int) -> Path:
        class_directory = options.work_directory / f"png-{size[0]}" / "leaves"
        class_directory.mkdir(parents=True, exist_ok=True)
        image.resize(size).save(class_directory / "0.png", compress_level=1)
        for index in range(1, image_count):
            shutil.copyfile(class_directory / "0.png", class_directory / f"{index}.png")
        return class_directory.parent

    large_dataset, baseline = write_dataset((8000, 6000), 8), "1 small image"
    cases = {
        baseline: (write_dataset((400, 300), 1), 1),
        "8 × 48 megapixels, 1 thread": (large_dataset, 1),
        "8 × 48 megapixels, 8 threads": (large_dataset, 8),
        "1 × 240 megapixels": (write_dataset((20000, 12000), 1), 1),
    }
    functions = {
        name: partial(measure_command_megabytes, "audit", directory, "--workers", worker_count)
        for name, (directory, worker_count) in cases.items()
    }
    peaks = run_interleaved(functions, options.command_rounds)
    return compare_with_baseline("`audit` of RGBA PNGs", "peak memory", "MB", peaks, baseline)


def _measure_decoding(options: SuiteOptions) -> Iterator[Row]:
    """Time the decoding of a 12-megapixel image as plain JPEG, Display P3 JPEG and HEIC."""
    large_dataset = create_large_dataset(options.beans_directory, options.work_directory)
    image = Image.open(next(find_images(large_dataset)))
    paths = {name: options.work_directory / f"{name}.jpg" for name in ("JPEG", "Display P3")}
    profile = create_icc_profile(*COLOR_SPACES["Display P3"])
    image.save(paths["JPEG"], quality=90)
    image.save(paths["Display P3"], quality=90, icc_profile=profile)
    if options.heic_path:  # The user supplies this file, because the usual encoder is GPL-licensed.
        paths["HEIC"] = options.heic_path
    functions = {
        name: partial(load_image, path, min_decode_size=MIN_DECODE_SIZE)
        for name, path in paths.items()
    }
    durations = time_interleaved(functions, 3 * options.step_rounds, options.device)
    case = "12-megapixel image, 224 px"
    return compare_with_baseline(case, "decode time", "s", durations, "JPEG")


def _compare_decode_estimates(options: SuiteOptions) -> Iterator[Row]:
    """Compare the time to decode and resize a training image with the plan's estimate."""
    large_dataset = create_large_dataset(options.beans_directory, options.work_directory)
    paths = {
        "A `beans` image": next(find_images(options.beans_directory)),
        "12-megapixel JPEG": next(find_images(large_dataset)),
        "12-megapixel PNG": options.work_directory / "large.png",
    }
    Image.open(paths["12-megapixel JPEG"]).save(paths["12-megapixel PNG"])
    preprocessing = Preprocessing((3, 224, 224), "bicubic", (0,) * 3, (1,) * 3, 1.0, "squash")
    resize = BatchAugmentation(preprocessing, "zoom-flip", 0.5).resize

    def decode_and_resize(path: Path) -> None:
        resize(load_image(path, min_decode_size=MIN_DECODE_SIZE))

    for case, path in paths.items():
        functions = {"measured": partial(decode_and_resize, path)}
        seconds = time_interleaved(functions, 3 * options.step_rounds, options.device)
        seconds["estimated"] = [estimate_decode_seconds(path)] * len(seconds["measured"])
        yield from compare_with_baseline(case, "decode and resize", "s", seconds, "measured")


def _measure_workbook_reading(options: SuiteOptions) -> Iterator[Row]:
    """Time the reading of a small label workbook, with and without a fill in the last row."""
    workbook = Workbook()
    for path in list(find_images(options.beans_directory))[::100]:
        workbook.active.append([str(path), path.parent.name])
    workbook.save(plain_path := options.work_directory / "plain.xlsx")
    workbook.active["E1048576"].fill = PatternFill("solid", fgColor="FFFF00")
    workbook.save(colored_path := options.work_directory / "colored.xlsx")
    functions = {
        "plain": partial(read_layout, plain_path),
        "E1048576 colored": partial(read_layout, colored_path),
    }
    durations = time_interleaved(functions, options.step_rounds, options.device)
    return compare_with_baseline("Workbook with 13 rows", "read time", "s", durations, "plain")
