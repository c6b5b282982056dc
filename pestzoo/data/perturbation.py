"""Seeded, label-preserving perturbations that simulate another camera or photographer."""

import io
import math
import random

from PIL import Image, ImageEnhance, ImageFilter, ImageOps, ImageStat

# The blur radius is specified for an image with this short side, and scaled for other sizes.
BLUR_REFERENCE_SIDE = 224


def perturb_image(image: Image.Image, seed: str) -> Image.Image:
    """Apply a random crop, orientation, blur, exposure change, padding and JPEG compression.

    The orientation is one of the 8 flips and 90° rotations, including the identity. Each other
    step is applied with a probability of 0.3 or 0.5.

    Args:
        image: An RGB image, which is not modified.
        seed: Determines every random draw.

    Returns:
        An RGB image, whose size may differ. It is `image` itself if no step was applied.
    """
    generator = random.Random(seed)
    if generator.random() < 0.5:
        # Crop at most 12% per edge: the label may depend on a single lesion near the border.
        left, top, right, bottom = (
            round(generator.uniform(0, 0.12) * side) for side in image.size * 2
        )
        image = ImageOps.crop(image, (left, top, right, bottom))
    if orientation := generator.randrange(8):
        image = image.transpose(Image.Transpose(orientation - 1))
    if generator.random() < 0.3:
        radius = generator.uniform(0.4, 1.8) * min(image.size) / BLUR_REFERENCE_SIDE
        image = image.filter(ImageFilter.GaussianBlur(radius))
    if generator.random() < 0.5:
        image = ImageEnhance.Brightness(image).enhance(math.exp(generator.uniform(-0.45, 0.35)))
    if generator.random() < 0.3:
        mean_color = tuple(map(round, ImageStat.Stat(image).mean))
        fill_color = generator.choice([(0, 0, 0), (255, 255, 255), (128, 128, 128), mean_color])
        axis = generator.randrange(2)
        padding = round(generator.uniform(0.05, 0.28) * image.size[axis])
        image = ImageOps.expand(image, (0, padding) if axis else (padding, 0), fill_color)
    if generator.random() < 0.3:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=generator.randint(25, 70))
        image = Image.open(buffer).convert("RGB")
    return image
