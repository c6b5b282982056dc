"""Conversion of 16-bit images to 8 bits, according to how many of their bits are significant.

Machine-vision cameras store 10, 12 or 14 bits in the low bits of each 16-bit sample, so the high
byte alone is almost black.
"""

import os
import re
import struct
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageChops

BIT_DEPTHS = (8, 10, 12, 14, 16)
_STRIP_HEIGHT = 256
_NATIVE_BYTE_ORDER = sys.byteorder[0].upper()
# Pillow has no 16-bit color mode. These raw modes keep the high byte of each sample.
_COLOR_RAW_MODE = re.compile(r"(?:RGB[AaX]?|LA|[RGBA]);16[BLN]")
_GRAY_ALPHA_RAW_MODE = "LA;16B"


def is_unloaded_16_bit(image: Any) -> bool:
    """Return whether `image` has 16-bit samples in an open file that is not yet decoded."""
    if not (getattr(image, "tile", None) and image.fp):
        return False
    tile = image.tile[0]
    is_color = _COLOR_RAW_MODE.fullmatch(_get_raw_mode(tile))
    return bool(image.mode.startswith("I") or is_color or _is_16_bit_ppm(tile))


def reopen_image(image: Any, file: IO[bytes]) -> Any:
    """Return a second, unloaded image for the current frame of `image`, which is in `file`."""
    reopened = Image.open(file, formats=[image.format])
    reopened.seek(image.tell())
    return reopened


def load_8_bit_pixels(image: Any) -> Image.Image:
    """Load `image`, and return it, or its 8-bit version if it has 16-bit samples."""
    if image.mode.startswith("I"):
        declared_bits = _read_declared_bits(image)
        high, low = _split_gray_bytes(image)
        return _scale_samples(high, lambda: low, declared_bits) or high
    if not is_unloaded_16_bit(image):
        image.load()
        return image
    declared_bits, file, is_ppm = _read_declared_bits(image), image.fp, image.format == "PPM"
    image.load()
    # Pillow rounds a PPM file's samples, instead of keeping their high byte.
    high = _decode_color_bytes(image, file, low_byte=False) if is_ppm else image
    scaled = _scale_samples(
        high, lambda: _decode_color_bytes(image, file, low_byte=True), declared_bits
    )
    return scaled or image


def require_supported_tiff_depth(file: IO[bytes]) -> None:
    """Raise `ValueError` if `file`, which Pillow cannot open, is a TIFF with packed samples."""
    tags = Image.Exif()
    try:
        file.seek(0)
        tags.load_from_fp(file)
        bits = int(np.max(tags[ExifTags.Base.BitsPerSample]))
    except Exception:  # A corrupt or non-TIFF file raises many exception types.
        return
    if 8 < bits < 16:
        raise ValueError(f"its packed {bits}-bit samples are not supported. Save it with 16 bits.")


def _scale_samples(
    high: Image.Image, load_low_bytes: Callable[[], Image.Image], declared_bits: int | None
) -> Image.Image | None:
    """Combine the samples' high and low bytes into their 8 most significant bits.

    Args:
        high: The high byte of each sample.
        load_low_bytes: Returns the low byte of each sample.
        declared_bits: The bit depth in the file's tags. Without one, it is the smallest of
            `BIT_DEPTHS` that holds every sample.

    Returns:
        The 8-bit image, or None if all 16 bits are significant.
    """
    maxima = np.reshape(high.getextrema(), (-1, 2))[:, 1].tolist()
    band_bits = [8 + maximum.bit_length() for maximum in maxima]
    used_bits = max(band_bits[:3])
    bits = declared_bits or min(depth for depth in BIT_DEPTHS if depth >= used_bits)
    # A conforming PNG file scales its significant bits to the full range.
    if bits >= 16 or used_bits > bits:
        return None
    low = load_low_bytes()
    if not declared_bits and not ImageChops.difference(high, low).getbbox(alpha_only=False):
        return None  # Equal bytes are 8-bit values times 257: a dark image with the full range.
    if not declared_bits and not low.point(lambda level: level & 3).getbbox(alpha_only=False):
        return None  # The lowest bits are unused, so the samples are left-justified and dark.
    # An alpha band can have the full range although the color bands do not.
    shifts = [16 - bits if band <= bits else 0 for band in band_bits]
    low = low.point([level >> (8 - shift) for shift in shifts for level in range(256)])
    high = high.point([min(255, level << shift) for shift in shifts for level in range(256)])
    return ImageChops.add(high, low)


def _read_declared_bits(image: Any) -> int | None:
    """Return the bit depth in the tags of `image`, or None if they give none of 8 or more."""
    bits = 0
    if image.format == "TIFF":
        tags = image.tag_v2
        # 65535 is the tag's default, which writers store whatever the sensor's depth.
        bits = (int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0))) % 65535).bit_length()
        if tags.get(ExifTags.Base.BitsPerSample) == (12,):
            bits = 12
    elif image.format == "PNG" and is_unloaded_16_bit(image):
        bits = _read_png_significant_bits(image.fp)
    elif image.format == "PPM" and image.tile:
        arguments = image.tile[0].args
        if not isinstance(arguments, str) and arguments[1] != 65535:
            bits = 16  # Pillow scales the samples by the file's maxval.
    if not bits and image.info.keys() & {"icc_profile", "srgb", "gamma"}:
        return 16  # A color space is defined over the full range.
    return bits if bits >= 8 else None


def _read_png_significant_bits(file: IO[bytes]) -> int:
    """Return the first channel's depth in the sBIT chunk, or 0 if there is no such chunk."""
    file.seek(8)
    while True:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type in (b"sBIT", b"IDAT"):
            return file.read(1)[0] if chunk_type == b"sBIT" else 0
        file.seek(length + 4, os.SEEK_CUR)


def _split_gray_bytes(image: Image.Image) -> tuple[Image.Image, Image.Image]:
    """Return the high and the low bytes of a grayscale image, converted a strip at a time."""
    image.load()
    high, low = Image.new("L", image.size), Image.new("L", image.size)
    for top in range(0, image.height, _STRIP_HEIGHT):
        box = (0, top, image.width, min(top + _STRIP_HEIGHT, image.height))
        samples = np.asarray(image.crop(box)).clip(0, 65535)
        high.paste(Image.fromarray((samples >> 8).astype(np.uint8)), box)
        low.paste(Image.fromarray(samples.astype(np.uint8)), box)
    return high, low


def _decode_color_bytes(image: Image.Image, file: IO[bytes], *, low_byte: bool) -> Image.Image:
    """Decode the high or the low byte of each sample of a 16-bit color `image` from `file`."""
    reopened = reopen_image(image, file)
    first_tile = reopened.tile[0]
    if (
        first_tile.codec_name == "libtiff"
        and reopened.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
    ):
        raise ValueError(
            "its 16-bit samples use at most 14 bits, which cannot be scaled in a compressed TIFF "
            "with separate color planes. Save it with interleaved samples."
        )
    _configure_decoder(reopened, low_byte=low_byte)
    reopened.load()
    if _get_raw_mode(first_tile) == _GRAY_ALPHA_RAW_MODE:
        _, gray, _, alpha = reopened.split()
        return Image.merge("RGBA", (gray, gray, gray, alpha))
    return reopened


def _configure_decoder(image: Any, *, low_byte: bool) -> None:
    """Make an unloaded 16-bit color `image` decode to the high or the low byte of each sample.

    This is the only function that modifies Pillow's tile descriptors, whose type is private. There
    is no public alternative: Pillow has no 16-bit color mode, its plugins select a raw mode that
    discards the low bytes, and neither `Image.open` nor `load` accepts another. `Image.frombytes`
    does, but would require parsing the PNG and TIFF containers here.

    A gray image with alpha has no raw mode for the opposite byte order. It decodes to four bands
    instead, regardless of `low_byte`: the high and low bytes of gray, then those of alpha.
    """
    for index, tile in enumerate(image.tile):
        codec_name, arguments = tile.codec_name, tile.args
        if _is_16_bit_ppm(tile):
            codec_name, arguments = "raw", "RGB;16L" if low_byte else "RGB;16B"
        elif _get_raw_mode(tile) == _GRAY_ALPHA_RAW_MODE:
            arguments = "RGBA"
        elif low_byte:
            raw_mode = _swap_byte_order(_get_raw_mode(tile))
            arguments = raw_mode if isinstance(arguments, str) else (raw_mode, *arguments[1:])
        image.tile[index] = tile._replace(codec_name=codec_name, args=arguments)


def _swap_byte_order(raw_mode: str) -> str:
    """Return the `raw_mode` with the opposite byte order, which keeps each sample's other byte."""
    is_little_endian = raw_mode[-1].replace("N", _NATIVE_BYTE_ORDER) == "L"
    return raw_mode[:-1] + ("B" if is_little_endian else "L")


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_16_bit_ppm(tile: Any) -> bool:
    return tile.codec_name == "ppm" and tile.args == ("RGB", 65535)
