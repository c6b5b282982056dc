"""Conversion of an image in any mode, color space and orientation to upright 8-bit sRGB."""

import io
import math
import struct
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from pestzoo.data.decoding.bit_depth import load_8_bit_pixels

# A large image is converted in strips of this many pixels, to avoid full-size intermediate images.
STRIP_PIXELS = 2_000_000
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MODE_BY_ICC_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def convert_to_upright_srgb(image: Image.Image, shrink_factor: int = 1) -> Image.Image:
    """Apply an image's ICC profile and EXIF orientation, and composite it on white.

    Args:
        image: An image with up to 16 bits per sample. It is loaded if it is not yet.
        shrink_factor: Each side is divided by this factor, and rounded up.

    Returns:
        A new RGB image without metadata.

    Raises:
        ValueError: `image` is empty or has 32-bit samples.
    """
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    is_16_bit_pgm = (image.mode, image.format) == ("I", "PPM")
    if image.mode in ("F", "I") and not is_16_bit_pgm:
        raise ValueError("its samples are 32-bit numbers, whose range is unknown")
    pixels = load_8_bit_pixels(image)
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    profile = image.info.get("icc_profile")
    transform = _build_srgb_transform(profile, mode) if isinstance(profile, bytes) else None

    width, height = (math.ceil(side / shrink_factor) for side in image.size)
    result = Image.new("RGB", (width, height), None)
    strip_height = shrink_factor * max(1, STRIP_PIXELS // (image.width * shrink_factor))
    for top in range(0, image.height, strip_height):
        box = (0, top, image.width, min(top + strip_height, image.height))
        strip = pixels if strip_height >= image.height else pixels.crop(box)
        strip = _composite_on_white(strip, mode)
        strip = strip.reduce(shrink_factor) if shrink_factor > 1 else strip
        result.paste(transform.apply(strip) if transform else strip, (0, top // shrink_factor))
    transpose = _read_exif_transpose(image)
    return result if transpose is None else result.transpose(transpose)


def _composite_on_white(image: Image.Image, mode: str) -> Image.Image:
    """Return `image` in `mode`, with any transparency replaced by a white background."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _read_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `image` upright, or None if its EXIF data gives none.

    `ImageOps.exif_transpose` is not used, because it serializes all other tags again and fails if
    one of them is malformed.
    """
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        orientation = orientation or _scan_exif_orientation(image.info.get("exif") or b"")
        return _TRANSPOSE_BY_ORIENTATION.get(int(orientation))
    except Exception:  # Corrupt EXIF data raises many exception types.
        return None


def _scan_exif_orientation(exif: bytes) -> int:
    """Return the orientation in the first directory of raw `exif` data, or 1 if there is none.

    Pillow stops parsing at the first tag whose offset is out of bounds, and so can miss this tag.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    if byte_order := {b"II": "<", b"MM": ">"}.get(exif[:2]):
        (directory_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
        for index in range(entry_count):
            entry_offset = directory_offset + 2 + 12 * index
            tag, value = struct.unpack_from(f"{byte_order}H6xH", exif, entry_offset)
            if tag == ExifTags.Base.Orientation:
                return value
    return 1


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from an ICC `profile` to sRGB, for images in `mode`.

    Returns:
        None if the profile is equivalent to sRGB, is corrupt, or does not match `mode`.
    """
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODE_BY_ICC_COLOR_SPACE.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ValueError, ImageCms.PyCMSError:
        return None
    # sRGB profiles have many names, so one is recognized by leaving random colors unchanged.
    colors = Image.frombytes(mode, (512, 1), np.random.RandomState(0).bytes(512 * len(mode)))
    difference = np.asarray(transform.apply(colors), int) - np.asarray(colors.convert("RGB"))
    return transform if abs(difference).max() > 2 else None
