"""Generate edited duplicates of images, as they occur in public datasets."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

AXIS_ALIGNED_EDITS = ("resized", "recompressed", "flipped", "cropped", "all four")
EDITS = (*AXIS_ALIGNED_EDITS, "rotated")
MAX_ANGLE, MAX_BRIGHTNESS_CHANGE = 15, 0.25
SOLID_FILLS = ("black", "white", "gray")
CORNER_MODES = (*SOLID_FILLS, "reflected", "cropped")
STRETCH_MODES = ("never", "before", "after")
VERSION_COUNT = 3


@dataclass(frozen=True)
class ExportSettings:
    """The settings that all images of one augmented export have in common.

    Attributes:
        corners: One of `CORNER_MODES`: how the corners that a rotation uncovers are handled.
        expand: Whether the canvas grows to hold the whole rotated image. Cropping overrides it.
        stretch: One of `STRETCH_MODES`: when the image is stretched to a square, relative to the
            rotation.
    """

    corners: str = "black"
    expand: bool = False
    stretch: str = "never"


def sample_export_settings(generator: random.Random) -> ExportSettings:
    """Draw each setting uniformly at random from `generator`."""
    return ExportSettings(
        generator.choice(CORNER_MODES), generator.random() < 0.5, generator.choice(STRETCH_MODES)
    )


def rotate_image(image: Image.Image, angle: float, settings: ExportSettings) -> Image.Image:
    """Rotate an RGB image about its center by `angle` degrees, in its own pixel space."""
    square_size = (min(image.size),) * 2
    if settings.stretch == "before":
        image = image.resize(square_size)
    width, height = image.size
    cosine, sine = math.cos(math.radians(angle)), abs(math.sin(math.radians(angle)))
    expanded_size = np.array([width * cosine + height * sine, height * cosine + width * sine])
    output_size = expanded_size if settings.expand else np.array(image.size)
    if settings.corners == "cropped":
        # The largest centered rectangle of the same aspect ratio that contains no fill.
        output_size = np.array(image.size) / (expanded_size / image.size).max()

    margin = max(image.size) // 3
    if settings.corners == "reflected":
        padding = ((margin, margin), (margin, margin), (0, 0))
        image = Image.fromarray(np.pad(np.asarray(image), padding, "reflect"))
    elif settings.corners in SOLID_FILLS:
        image = ImageOps.expand(image, margin, settings.corners)
    start = (image.size - output_size) / 2
    image = image.rotate(angle, Image.Resampling.BILINEAR).crop((*start, *(start + output_size)))
    return image.resize(square_size) if settings.stretch == "after" else image


def augment_image(
    image: Image.Image, settings: ExportSettings, generator: random.Random
) -> Image.Image:
    """Apply random flips, a random rotation and a random brightness factor, with clipping."""
    for flip in (ImageOps.mirror, ImageOps.flip):
        if generator.random() < 0.5:
            image = flip(image)
    image = rotate_image(image, generator.uniform(-MAX_ANGLE, MAX_ANGLE), settings)
    factor = 1 + generator.uniform(-MAX_BRIGHTNESS_CHANGE, MAX_BRIGHTNESS_CHANGE)
    return ImageEnhance.Brightness(image).enhance(factor)


def write_duplicate(source: Path, target: Path, edit: str, generator: random.Random) -> None:
    """Apply `edit`, one of `EDITS`, to the image at `source`, and save a JPEG at `target`."""
    image = Image.open(source).convert("RGB")
    if edit == "rotated":
        image = augment_image(image, sample_export_settings(generator), generator)
    if edit in ("cropped", "all four"):
        # Remove 5% to 20% of each axis, divided between its two ends at random.
        crop_amounts = [generator.uniform(0.05, 0.2) * side for side in image.size]
        left, top = (generator.uniform(0, amount) for amount in crop_amounts)
        right, bottom = left + image.width - crop_amounts[0], top + image.height - crop_amounts[1]
        image = image.crop((left, top, right, bottom))
    if edit in ("flipped", "all four"):
        image = generator.choice([ImageOps.mirror, ImageOps.flip])(image)
    if edit in ("resized", "all four"):
        image = ImageOps.scale(image, generator.uniform(0.35, 0.8))
    is_low_quality = edit in ("recompressed", "all four")
    image.save(target, quality=generator.randint(25, 60) if is_low_quality else 90)


def write_duplicates(
    paths: Sequence[Path], output_directory: Path, count: int, edits: Sequence[str], seed: int = 1
) -> list[tuple[Path, Path, str]]:
    """Write one duplicate of each of `count` images, cycling through `edits`.

    Returns:
        The source path, the duplicate's path and the edit, for each duplicate.
    """
    generator = random.Random(seed)
    duplicates = []
    for index, source in enumerate(generator.sample(paths, count)):
        edit = edits[index % len(edits)]
        duplicates.append((source, output_directory / f"{edit} {index}.jpg", edit))
        write_duplicate(*duplicates[-1], generator)
    return duplicates


def write_augmented_export(
    paths: Sequence[Path], output_directory: Path, settings: ExportSettings, seed: int = 1
) -> list[list[Path]]:
    """Write `VERSION_COUNT` augmented versions of each image, under random file names.

    Returns:
        The paths of the versions of each image in `paths`.
    """
    generator = random.Random(seed)
    versions = []
    for source in paths:
        image = Image.open(source).convert("RGB")
        names = [f"{generator.getrandbits(64):016x}.jpg" for _ in range(VERSION_COUNT)]
        versions.append([output_directory / name for name in names])
        for target in versions[-1]:
            augment_image(image, settings, generator).save(target)
    return versions
