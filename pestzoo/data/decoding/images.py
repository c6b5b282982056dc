"""`load_image`, the decoder that training and prediction share."""

import inspect
import io
import math
import os
from collections.abc import Buffer, Iterable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from pestzoo._utils.errors import PhotoError, summarize_error
from pestzoo.data.decoding.bit_depth import (
    is_unloaded_16_bit,
    reopen_image,
    require_supported_tiff_depth,
)
from pestzoo.data.decoding.color import convert_to_upright_srgb
from pestzoo.data.decoding.jpeg import is_zero_padded, repair_jpeg, require_complete_rows
from pestzoo.data.decoding.pillow_settings import MAX_PIXELS, MAX_SIDE, override_pillow_settings
from pestzoo.data.threads import MemoryBudget

ImageSource = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray
)

IMAGE_SUFFIXES = frozenset(
    [
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"),
        *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
    ]
)
IMAGE_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
# All decoding threads share this budget. An image that needs more is decoded alone.
_MEMORY_BUDGET = MemoryBudget(512 << 20)
# Pillow stores 4 bytes per pixel. The decoders of these formats allocate additional buffers.
_BYTES_PER_PIXEL = {"WEBP": 16, "HEIF": 12, "AVIF": 12, "TIFF": 8}


def load_image(
    source: ImageSource,
    *,
    bgr: bool = False,
    min_decode_size: int | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Image.Image:
    """Decode an image to upright 8-bit sRGB.

    Args:
        source: A path, bytes, a binary file object, a Pillow image, or a uint8 array of shape
            (H, W), (H, W, 3) or (H, W, 4).
        bgr: Whether an array is in OpenCV's channel order. It is ignored for other sources.
        min_decode_size: If given, an encoded image may be downscaled as long as its short side
            keeps at least this many pixels, which saves time and memory.
        max_pixels: A larger image is downscaled by an integer factor to fit this pixel count.

    Returns:
        A new RGB image without metadata.

    Raises:
        PhotoError: `source` has an unsupported type, or is missing, corrupt or too large.
    """
    source = read_file_object(source)
    if isinstance(source, np.ndarray):
        source = _convert_array(source, bgr)
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise PhotoError(
            "An image must be a path, bytes, a binary file object, a Pillow image or an array, "
            f"not {type(source).__name__}."
        )
    name = source if isinstance(source, str | os.PathLike) else "an image in memory"
    try:
        with override_pillow_settings():
            if isinstance(source, Image.Image):
                return _convert_image(source, max_pixels)
            if isinstance(source, bytes):
                return _decode_file(io.BytesIO(source), min_decode_size, max_pixels)
            with Path(source).open("rb") as file:
                # The decoders read parts of the file twice, which a pipe does not allow.
                seekable_file = file if file.seekable() else io.BytesIO(file.read())
                return _decode_file(seekable_file, min_decode_size, max_pixels)
    except Image.DecompressionBombError as error:
        limit = f"the limit of {MAX_PIXELS // 10**6} megapixels"
        raise PhotoError(f"Cannot read {name}: it is larger than {limit}.") from error
    except UnidentifiedImageError as error:
        raise PhotoError(f"Cannot read {name}: it is empty, damaged or not an image.") from error
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file.
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise PhotoError(f"Cannot read {name}: {cause}") from error


def has_image_header(path: Path) -> bool:
    """Return whether the file at `path` starts like an image in one of `IMAGE_FORMATS`."""
    try:
        with override_pillow_settings(), path.open("rb") as file, _open_image(file):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # The file may be a corrupt image, whose error `load_image` will report.
        return True


def read_image_header(path: Path) -> tuple[str, int, int]:
    """Return the format, width and height of the file at `path`, which `load_image` can decode."""
    try:
        with override_pillow_settings(), path.open("rb") as file, _open_image(file) as image:
            return image.format or "", *image.size
    except OSError:  # Only a repaired JPEG can be decoded although its header cannot be parsed.
        return "JPEG", *load_image(path).size


def is_single_image(source: object) -> bool:
    """Return whether `source` is one image, as opposed to a collection of images.

    Strings, buffers, file objects and arrays are iterable, but count as one image, except for a
    4-dimensional array.
    """
    if isinstance(source, np.ndarray):
        return source.ndim != 4
    # A camera or a dataset may have a `read` method too, but no stream position.
    is_file_object = hasattr(source, "read") and hasattr(source, "tell")
    return is_file_object or isinstance(source, str | Buffer) or not isinstance(source, Iterable)


def read_file_object(source: ImageSource) -> ImageSource:
    """Return the bytes of a file object or a mutable buffer, and any other `source` unchanged.

    A seekable file is read from its start, and its position is restored.

    Raises:
        PhotoError: The file object is in text mode or cannot be read.
    """
    stream = _find_stream(source)
    try:
        if stream is None:
            return bytes(source) if isinstance(source, bytearray | memoryview) else source
        if isinstance(stream, io.TextIOBase):
            raise ValueError("it is open in text mode. Open it with mode='rb'.")
        try:
            position = stream.tell()
            stream.seek(0)
        except AttributeError, OSError:  # A pipe or an HTTP response cannot seek.
            return bytes(stream.read())
        content = bytes(stream.read())
        stream.seek(position)
        return content
    except Exception as error:  # The exception type depends on the stream's class.
        raise PhotoError(
            f"Cannot read the {type(source).__name__}: {summarize_error(error)}"
        ) from error


def _find_stream(source: object) -> Any:
    """Return the object whose synchronous `read` gives the bytes of `source`, or None."""
    if isinstance(source, os.PathLike):
        return None
    # The uploads of Starlette, aiohttp and Bottle keep their synchronous stream in `file`.
    for stream in (getattr(source, "file", None), source):
        read = getattr(stream, "read", None)
        if callable(read) and not inspect.iscoroutinefunction(read):
            return stream
    return None


@cache
def _get_allowed_formats() -> list[str]:
    """Return the Pillow formats for `IMAGE_SUFFIXES`.

    Pillow's other formats are excluded, notably EPS, for which it would run Ghostscript.
    """
    format_by_suffix = Image.registered_extensions()
    formats = {name for suffix, name in format_by_suffix.items() if suffix in IMAGE_SUFFIXES}
    return sorted(formats & set(Image.OPEN))


def _open_image(file: BinaryIO) -> Image.Image:
    """Parse the header of `file`, and return the image without decoding its pixels."""
    try:
        return Image.open(file, formats=_get_allowed_formats())
    except UnidentifiedImageError:
        file.seek(4)
        if not file.read(8).startswith(_HEIC_BRANDS):
            require_supported_tiff_depth(file)
            raise
    return _open_heic(file)


def _open_heic(file: BinaryIO) -> Image.Image:
    """Open a HEIC `file` without registering the plugin, which would affect the whole process."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError(
            "HEIC needs the [heic] extra, whose wheels hold GPL code: install pestzoo[heic], "
            'for example with pip install ".[heic]" in a clone, '
            "or save the image as JPEG."
        ) from None
    file.seek(0)
    try:
        return HeifImageFile(file)
    except SyntaxError as error:  # A Pillow plugin raises this for a file that it cannot identify.
        raise UnidentifiedImageError from error


def _decode_file(file: BinaryIO, min_decode_size: int | None, max_pixels: int) -> Image.Image:
    """Decode a seekable `file`. A JPEG that is zero-padded or fails to decode is repaired."""
    file.seek(0)
    is_jpeg = file.read(len(_JPEG_SIGNATURE)) == _JPEG_SIGNATURE
    try:
        if not (is_jpeg and is_zero_padded(file)):
            return _decode_image(_open_image(file), min_decode_size, max_pixels)
    except OSError:
        if not is_jpeg:
            raise
    file.seek(0)
    repaired = repair_jpeg(file.read())
    image = Image.open(io.BytesIO(repaired.content), formats=["JPEG"])
    image.info["exif"] = repaired.exif
    return _decode_image(image, min_decode_size, max_pixels, is_truncated=repaired.is_truncated)


def _convert_image(image: Image.Image, max_pixels: int) -> Image.Image:
    """Convert a Pillow `image` that belongs to the caller, and may not be loaded yet."""
    file_name, stream = getattr(image, "filename", ""), getattr(image, "fp", None)
    _validate_size(image)
    try:
        # Loading the caller's image would discard its low bytes and tags for a second call.
        if stream and is_unloaded_16_bit(image):
            image = reopen_image(image, stream)
        return convert_to_upright_srgb(image, _compute_shrink_factor(image, max_pixels))
    except OSError:  # Lazy loading failed. Decoding from the file can repair a JPEG.
        if stream is None:
            raise
        with Path(file_name).open("rb") if file_name else nullcontext(stream) as file:
            return _decode_file(file, None, max_pixels)


def _decode_image(
    image: Image.Image, min_decode_size: int | None, max_pixels: int, *, is_truncated: bool = False
) -> Image.Image:
    """Decode an unloaded `image` within `_MEMORY_BUDGET`, at the smallest permitted scale."""
    _validate_size(image)
    # The decoder of a progressive JPEG stores every coefficient, even at a reduced scale.
    byte_count = 6 * math.prod(image.size) if image.info.get("progressive") else 0
    if image.format in ("JPEG", "MPO"):
        side = min_decode_size or min(image.size) // _compute_shrink_factor(image, max_pixels)
        image.draft(None, (side, side))
    shrink_factor = min(image.size) // min_decode_size if min_decode_size else 1
    shrink_factor = max(shrink_factor, _compute_shrink_factor(image, max_pixels))
    is_16_bit = is_unloaded_16_bit(image)
    bytes_per_pixel = 16 if is_16_bit else _BYTES_PER_PIXEL.get(image.format or "", 4)
    byte_count += math.prod(image.size) * (bytes_per_pixel + 8 // shrink_factor**2)
    with _MEMORY_BUDGET.reserve_bytes(byte_count):
        if is_truncated:
            require_complete_rows(image)
        return convert_to_upright_srgb(image, shrink_factor)


def _compute_shrink_factor(image: Image.Image, max_pixels: int) -> int:
    """Return the smallest integer divisor of the sides that fits `image` into `max_pixels`."""
    return max(1, math.ceil(math.sqrt(image.width * image.height / max_pixels)))


def _validate_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(image.size) > MAX_SIDE:
        raise ValueError(
            f"it is {image.width}×{image.height}, over the limit of {MAX_SIDE:,} pixels a side."
        )


def _convert_array(pixels: np.ndarray, bgr: bool) -> Image.Image:
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype != np.uint8 or not has_image_shape or not pixels.size:
        raise PhotoError(
            "An image array must be uint8 with the shape (height, width, 3) and not empty, "
            f"got {pixels.dtype} {pixels.shape}."
        )
    if bgr and pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return Image.fromarray(pixels)
