"""Drawing an attribution map over its image."""

import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import Tensor

from pestzoo.data.preprocessing import Preprocessing

# The overlay stays translucent, so that a lesion under it is still visible.
MAX_OPACITY = 0.55
IMAGE_BRIGHTNESS = 0.75
# The side up to which the map is transformed directly. Beyond it, the result is enlarged.
MAX_TRANSFORM_SIDE = 1024
# A 64-megapixel image keeps its size. Drawing takes 16 bytes per pixel.
MAX_HEATMAP_PIXELS = 65_000_000
MAX_JPEG_SIDE = 65_500
# Cyan to magenta, because yellow or red could be mistaken for a symptom.
_PALETTE = [channel for level in range(256) for channel in (level, 255 - level, 255)]


@dataclass(frozen=True)
class Heatmap:
    """The regions of an image that are evidence for a class.

    Attributes:
        label: The class.
        image: The upright image at its own size, dimmed, with the evidence overlaid in color. It
            has none of the original's metadata. An image of over 65 megapixels is halved in each
            side.
        weights: A uint8 array of the same height and width, with 255 at the strongest evidence.
            It is 0 outside the crop that the model received.
    """

    label: str
    image: Image.Image
    weights: np.ndarray

    def _repr_jpeg_(self) -> bytes:
        """Encode `image` as JPEG, for notebooks and files. It is shrunk if a side does not fit."""
        factor = math.ceil(max(self.image.size) / MAX_JPEG_SIDE)
        image = self.image.reduce(factor) if factor > 1 else self.image
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()


def draw_heatmap(
    label: str, attribution: Tensor, image: Image.Image, preprocessing: Preprocessing
) -> Heatmap:
    """Overlay an attribution map on its image.

    Args:
        label: The class that the map belongs to.
        attribution: A map (h, w) from 0 to 1 that spans the model's input.
        image: The upright RGB image, before resizing and cropping.
        preprocessing: The preprocessing that produced the model's input from `image`.
    """
    weights = _project_to_image(attribution, image.size, preprocessing)
    overlay = weights.copy()
    overlay.putpalette(_PALETTE)
    canvas = image.point(lambda level: level * IMAGE_BRIGHTNESS)
    canvas.info.clear()  # Pillow copies the original's EXIF data.
    canvas.paste(overlay.convert("RGB"), mask=weights.point(lambda level: level * MAX_OPACITY))
    return Heatmap(label, canvas, np.asarray(weights))


def _project_to_image(
    attribution: Tensor, image_size: tuple[int, int], preprocessing: Preprocessing
) -> Image.Image:
    """Invert the resize and crop of `preprocessing`, to a grayscale image of `image_size`."""
    input_size = np.array(preprocessing.input_size[:0:-1])  # (W, H), as in Pillow.
    upsampled = Image.fromarray(attribution.numpy()).resize(tuple(input_size.tolist()))
    values = np.asarray(upsampled).clip(0)
    levels = Image.fromarray((255 * values / max(values.max(), 1e-6)).round().astype(np.uint8))
    # Every crop mode of timm scales the image and then keeps its center.
    scales = input_size / image_size / preprocessing.crop_pct
    if preprocessing.crop_mode != "squash":
        scales = scales.min() if preprocessing.crop_mode == "border" else scales.max()
    top_left = (input_size - scales * np.array(image_size)) / 2
    extent = (*top_left, *(input_size - top_left))
    # Pillow enlarges several times faster than it transforms, and the map has no fine detail.
    # An elongated image needs more samples, as its center crop is a small part of it.
    max_side = MAX_TRANSFORM_SIDE * max(1, max(image_size) // (4 * min(image_size)))
    reduced_size = (min(image_size[0], max_side), min(image_size[1], max_side))
    bilinear = Image.Resampling.BILINEAR
    reduced = levels.transform(reduced_size, Image.Transform.EXTENT, extent, bilinear)
    return reduced.resize(image_size, bilinear)
