"""Repair of JPEG files that have complete pixel data, but a corrupt ending or EXIF segment."""

import os
import re
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

# Matches any marker except those that occur within a scan: stuffed zeros, padding and restarts.
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
_START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN, _END_OF_IMAGE, _APP1 = 0xDA, 0xD9, 0xE1
# The fraction of pixel rows that may be missing, in addition to the last, partial row of blocks.
MAX_MISSING_ROW_FRACTION = 0.02
_TRUNCATED_MESSAGE = "the file is truncated, and part of the image is missing"


class RepairedJpeg(NamedTuple):
    """The result of `repair_jpeg`.

    Attributes:
        content: A JPEG file without EXIF segments, with an end marker right after its last scan.
        exif: The first EXIF segment of the original file, if it has one.
        is_truncated: Whether the original's last scan lacked the end marker, so that rows may be
            missing.
    """

    content: bytes
    exif: bytes | None
    is_truncated: bool


def is_zero_padded(file: BinaryIO) -> bool:
    """Return whether the last 64 bytes of `file` are zeros.

    An interrupted download or a recovered file can end in zeros, which libjpeg would decode as
    pixel data without an error.
    """
    file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
    return not any(file.read())


def repair_jpeg(content: bytes) -> RepairedJpeg:
    """Remove the EXIF data and any trailing bytes from JPEG `content`, and add the end marker.

    Raises:
        ValueError: `content` ends before its last scan begins.
    """
    chunks, exif, chunk_start, position = [], None, 0, 2
    # The (component, coefficient) pairs whose least significant bit no scan has covered yet. A
    # progressive JPEG that lacks entire scans would otherwise decode to a blurred image.
    pending: set[tuple[int, int]] | None = None
    while pending != set():
        match = _MARKER.search(content, position)
        if not match or match[0][1] == _END_OF_IMAGE:
            raise ValueError(_TRUNCATED_MESSAGE)
        marker, segment_start = match[0][1], match.end() + 2
        position = match.end() + int.from_bytes(content[match.end() : segment_start])
        if position > len(content):
            raise ValueError(_TRUNCATED_MESSAGE)
        segment = content[segment_start:position]
        if marker in _START_OF_FRAME_MARKERS:
            pending = {(component, index) for component in segment[6::3] for index in range(64)}
        elif marker == _START_OF_SCAN and pending and not segment[-1] & 0x0F:
            band = range(segment[-3], segment[-2] + 1)
            pending -= {(component, index) for component in segment[1:-3:2] for index in band}
        elif marker == _APP1 and segment.startswith(b"Exif\0\0"):
            chunks.append(content[chunk_start : match.start()])
            exif, chunk_start = exif or segment, position
    scan_end = _MARKER.search(content, position)
    is_truncated = not scan_end or scan_end[0][1] != _END_OF_IMAGE
    last_chunk = content[chunk_start : scan_end.start() if scan_end else None]
    chunks.append(last_chunk.rstrip(b"\x00\xff") if is_truncated else last_chunk)
    return RepairedJpeg(b"".join([*chunks, b"\xff\xd9"]), exif, is_truncated)


def require_complete_rows(image: Image.Image) -> None:
    """Check that a repaired JPEG `image` lacks at most `MAX_MISSING_ROW_FRACTION` of its rows.

    Raises:
        ValueError: More rows at the bottom are mid-gray, which is how libjpeg fills missing data.
    """
    top = image.height - int(MAX_MISSING_ROW_FRACTION * image.height) - 1
    bottom_rows = np.asarray(image.crop((0, top, image.width, image.height)))
    if np.isin(bottom_rows, (127, 128)).all():
        raise ValueError(_TRUNCATED_MESSAGE)
