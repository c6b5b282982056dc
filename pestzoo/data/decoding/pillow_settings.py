"""A temporary override of Pillow's process-wide settings, for the duration of a decode."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image, ImageFile

# This admits the images of a 200-megapixel phone, which Pillow's default limit rejects.
MAX_PIXELS = 250_000_000
# Resizing needs memory in proportion to the long side, however few pixels the image has.
MAX_SIDE = 100_000
# glibc retains freed blocks of Pillow's default 16 MB in each thread's arena, but returns larger
# ones to the OS immediately.
BLOCK_BYTES = 1 << 30


class _Settings(NamedTuple):
    max_pixels: int | None
    load_truncated_images: bool
    block_bytes: int


_lock = threading.Lock()
# The application's original settings, repeated once for each active override.
_saved_settings: list[_Settings] = []


@contextmanager
def override_pillow_settings() -> Iterator[None]:
    """Apply `MAX_PIXELS` and `BLOCK_BYTES`, and make Pillow reject truncated files.

    Some libraries set `ImageFile.LOAD_TRUNCATED_IMAGES` at import. Contexts may overlap across
    threads: the application's settings are restored when the last one exits.
    """
    with _lock:
        _saved_settings.append(_saved_settings[0] if _saved_settings else _get_settings())
        _apply_settings(_Settings(MAX_PIXELS, False, BLOCK_BYTES))
    try:
        yield
    finally:
        with _lock:
            original_settings = _saved_settings.pop()
            if not _saved_settings:
                _apply_settings(original_settings)


def _get_settings() -> _Settings:
    block_bytes = Image.core.get_block_size()
    return _Settings(Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, block_bytes)


def _apply_settings(settings: _Settings) -> None:
    Image.MAX_IMAGE_PIXELS = settings.max_pixels
    ImageFile.LOAD_TRUNCATED_IMAGES = settings.load_truncated_images
    # The public equivalent, the variable PILLOW_BLOCK_SIZE, is read only when Pillow is imported.
    Image.core.set_block_size(settings.block_bytes)
