"""Draw synthetic leaves with lesions, so that the examples run without a dataset.

python examples/drawn_leaves.py OUTPUT_DIRECTORY
"""

import math
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("blight", "healthy", "rust")
IMAGE_SIZE = 192
BLADE_COLOR, VEIN_COLOR, SOIL_COLOR = (60, 135, 50), (130, 185, 105), (115, 95, 75)
BLIGHT_COLOR, HALO_COLOR, RUST_COLOR = (70, 45, 25), (195, 185, 70), (215, 120, 30)


def jitter_color(color: tuple[int, int, int], rng: random.Random) -> tuple[int, ...]:
    """Add a random offset from -15 to 15 to each channel of `color`."""
    return tuple(channel + rng.randint(-15, 15) for channel in color)


def draw_leaf(label: str, rng: random.Random) -> Image.Image:
    """Draw one randomly rotated leaf on soil.

    Args:
        label: "blight" for a few large dark lesions, "rust" for many small orange ones, or
            "healthy" for none.
        rng: The source of all random variation.

    Returns:
        An RGB image of `IMAGE_SIZE` × `IMAGE_SIZE` pixels.
    """
    leaf = Image.new("RGBA", (IMAGE_SIZE, IMAGE_SIZE))
    draw = ImageDraw.Draw(leaf)
    center, half_length, half_width = IMAGE_SIZE / 2, rng.uniform(75, 92), rng.uniform(42, 58)

    def to_pixel(u: float, v: float) -> tuple[float, float]:
        """Convert `u` (along the blade) and `v` (across it), both from -1 to 1, to pixels."""
        return center + u * half_length, center + v * half_width * math.cos(u * math.pi / 2)

    positions = [step / 20 for step in range(-20, 21)]
    outline = [to_pixel(u, 1) for u in positions] + [to_pixel(-u, -1) for u in positions]
    draw.polygon(outline, fill=jitter_color(BLADE_COLOR, rng))
    vein_color = jitter_color(VEIN_COLOR, rng)
    draw.line([to_pixel(-1, 0), to_pixel(1, 0)], fill=vein_color, width=2)
    for u in (-0.7, -0.4, -0.1, 0.2, 0.5):
        side_veins = [to_pixel(u + 0.2, -0.9), to_pixel(u, 0), to_pixel(u + 0.2, 0.9)]
        draw.line(side_veins, fill=vein_color)

    lesion_count = {"blight": rng.randint(2, 4), "healthy": 0, "rust": rng.randint(15, 35)}[label]
    for _ in range(lesion_count):
        position = to_pixel(rng.uniform(-0.7, 0.7), rng.uniform(-0.7, 0.7))
        if label == "blight":
            radius = rng.uniform(8, 14)
            draw.circle(position, radius, jitter_color(BLIGHT_COLOR, rng), HALO_COLOR, width=2)
        else:
            draw.circle(position, rng.uniform(2, 3.5), jitter_color(RUST_COLOR, rng))

    image = Image.new("RGBA", leaf.size, jitter_color(SOIL_COLOR, rng))
    image.alpha_composite(leaf.rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC))
    return image.convert("RGB").filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9)))


def draw_leaves(output_directory: Path, per_class: int) -> Path:
    """Write a deterministic dataset of drawn leaves. Existing files are kept.

    Args:
        output_directory: The directory that gets one subdirectory for each of `CLASSES`.
        per_class: The number of images of each class.

    Returns:
        `output_directory`.
    """
    for label in CLASSES:
        (output_directory / label).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            path = output_directory / label / f"drawn_{index:03}.jpg"
            if not path.exists():
                image = draw_leaf(label, random.Random(f"{label} {index}"))
                image.save(path, quality=100, subsampling=0)
    return output_directory


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw_leaves(Path(sys.argv[1]), per_class=40)
