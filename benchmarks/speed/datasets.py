"""Generate the speed suites' datasets, or derive them from real images."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from pestzoo.data.files import find_images
from pestzoo.data.threads import map_with_prefetch

LARGE_WIDTH, LARGE_HEIGHT = LARGE_SIZE = (4000, 3000)
LARGE_SPLIT_SIZES = {"train": 255, "validation": 45}


def copy_to_class_directories(paths: Iterable[Path], output_directory: Path) -> None:
    """Copy each of `paths` into the subdirectory of `output_directory` named after its class."""
    for path in paths:
        class_directory = output_directory / path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory)


def create_large_dataset(beans_directory: Path, work_directory: Path) -> Path:
    """Upscale 300 images of `beans_directory` to 12 megapixels, unless `work_directory` has them.

    Added noise makes them as slow to decode as a phone's JPEG files of 2 to 3 MB.

    Returns:
        The directory of the new dataset, which has the same layout as `beans_directory`.
    """
    output_directory = work_directory / "large"
    noise = np.random.default_rng(0).normal(0, 4, (LARGE_HEIGHT, LARGE_WIDTH, 1)).astype(np.int16)
    for split, image_count in LARGE_SPLIT_SIZES.items():
        paths = list(find_images(beans_directory / split))
        for index in np.linspace(0, len(paths) - 1, image_count, dtype=int):
            output_path = output_directory / paths[index].relative_to(beans_directory)
            if output_path.exists():
                continue
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with Image.open(paths[index]) as image:
                pixels = np.asarray(image.convert("RGB").resize(LARGE_SIZE)) + noise
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(output_path, quality=90)
    return output_directory


def generate_dataset(output_directory: Path, image_count: int, size: tuple[int, int]) -> None:
    """Write distinct JPEG textures of `size` in three classes, unless `output_directory` exists.

    An eighth of the images is in the split "validation", and the rest in "train".
    """
    if output_directory.exists():
        return
    noise = np.random.default_rng(0).normal(0, 4, (size[1], size[0], 1)).astype(np.int16)

    def write_image(index: int) -> None:
        split, label = "train" if index % 8 else "validation", index % 3
        colors = np.random.default_rng(index).integers(40, 200, (24, 32, 3), np.uint8)
        colors[..., label] += 30
        pixels = np.asarray(Image.fromarray(colors).resize(size)) + noise
        path = output_directory / split / f"class-{label}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)

    list(map_with_prefetch(write_image, range(image_count), workers=None))
