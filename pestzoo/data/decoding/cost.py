"""A repeatable estimate of the time that decoding an image takes, from its header."""

from pathlib import Path

from pestzoo.data.decoding.images import read_image_header

# These are times on one core, and include the resize. `python -m benchmarks.speed reading` compares
# the estimate with a measurement.
SECONDS_PER_IMAGE = 5e-3
# A JPEG is decoded at a reduced scale, so that entropy decoding takes most of its time.
SECONDS_PER_JPEG_BYTE = 18e-9
SECONDS_PER_PIXEL = {"HEIF": 60e-9}
DEFAULT_SECONDS_PER_PIXEL = 30e-9


def estimate_decode_seconds(path: Path) -> float:
    """Return the approximate time to decode and resize the readable image at `path` on one core."""
    image_format, width, height = read_image_header(path)
    if image_format in ("JPEG", "MPO"):
        return SECONDS_PER_IMAGE + SECONDS_PER_JPEG_BYTE * path.stat().st_size
    seconds_per_pixel = SECONDS_PER_PIXEL.get(image_format, DEFAULT_SECONDS_PER_PIXEL)
    return SECONDS_PER_IMAGE + seconds_per_pixel * width * height
