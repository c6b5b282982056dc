"""Generate out-of-distribution images that show no plant, to test whether a model abstains.

python examples/strangers.py OUTPUT_DIRECTORY
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = IMAGE_SIZE = (400, 300)
# The colors of leaves and soil are included because they are the hardest to reject.
COLORS = ("black", "white", "gray", "green", "olivedrab", "saddlebrown", "tan", "skyblue", "red")


def generate_blank_images() -> Iterator[Image.Image]:
    """Yield a uniform image in each of `COLORS`."""
    for color in COLORS:
        yield Image.new("RGB", IMAGE_SIZE, color)


def generate_noise_images(rng: np.random.Generator) -> Iterator[Image.Image]:
    """Yield colored, gray and green noise from `rng`, at grain sizes from 1 to 16 pixels."""
    for grain_size in (1, 2, 4, 16):
        shape = (HEIGHT // grain_size, WIDTH // grain_size)
        for pixels in (
            rng.integers(0, 256, (*shape, 3)),
            rng.integers(0, 256, (*shape, 1)).repeat(3, axis=2),
            rng.normal((70, 130, 50), 30, (*shape, 3)).clip(0, 255),
        ):
            yield Image.fromarray(pixels.astype(np.uint8)).resize(IMAGE_SIZE)


def generate_diagrams(rng: np.random.Generator) -> Iterator[Image.Image]:
    """Yield bar, line, pie and flow charts of random values from `rng`, three of each type."""
    for figure_index, chart_type in enumerate(["bar", "line", "pie", "flow"] * 3):
        image = Image.new("RGB", IMAGE_SIZE, "white" if figure_index < 8 else "midnightblue")
        draw = ImageDraw.Draw(image)
        values = rng.integers(40, 240, 6).tolist()
        colors = rng.permutation(COLORS[2:]).tolist()
        draw.text((150, 8), f"Figure {figure_index + 1}", "gray", font_size=18)
        for index, (value, color) in enumerate(zip(values, colors, strict=False)):
            x = 40 + 55 * index
            match chart_type:
                case "bar":
                    draw.rectangle((x, 270 - value, x + 40, 270), color)
                case "line":
                    draw.line((x, values[index - 1], x + 55, value), colors[0], width=3)
                    draw.line((40, 30, 40, 270, 380, 270), "gray")
                case "pie":
                    angle = 60 * index
                    draw.pieslice((90, 50, 310, 270), angle + value / 8, angle + 75, color)
                case "flow":
                    draw.line((x, values[index - 1], x + 25, value), "gray", width=2)
                    draw.rounded_rectangle((x, value, x + 50, value + 30), 6, color, "gray")
        yield image


def generate_ood_images() -> dict[str, list[Image.Image]]:
    """Return 33 deterministic images, grouped under "blank", "noise" and "diagram"."""
    rng = np.random.default_rng(0)
    return {
        "blank": list(generate_blank_images()),
        "noise": list(generate_noise_images(rng)),
        "diagram": list(generate_diagrams(rng)),
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True)
    for category, images in generate_ood_images().items():
        for index, image in enumerate(images):
            image.save(output_directory / f"{category}_{index:02}.png")
