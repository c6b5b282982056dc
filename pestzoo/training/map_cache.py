"""`MapCache`: the branch's input maps of many images, in memory or else in a temporary file."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Self

import torch
from torch import Tensor

MAP_DTYPE = torch.bfloat16
# A larger cache moves to disk. This is about 4,400 images for ConvNeXt-T at 224 px.
MAX_MEMORY_BYTES = 1_350_000_000
MAX_FREE_DISK_FRACTION = 0.5


def compute_cache_capacity(directory: Path, image_numel: int) -> int:
    """Return how many images of `image_numel` map elements fit in a cache in `directory`."""
    disk_bytes = int(MAX_FREE_DISK_FRACTION * shutil.disk_usage(directory).free)
    return max(MAX_MEMORY_BYTES, disk_bytes) // (MAP_DTYPE.itemsize * image_numel)


class MapCache:
    """Stores feature maps as one row per image. As a context manager, it frees them on exit.

    Rows are read into new tensors. A memory-mapped file would count toward the process's memory.

    Args:
        directory: The directory of the temporary file, which is deleted even if the process is
            killed. The system's temporary directory is unsuitable, since it is often in memory.
    """

    def __init__(self, directory: Path) -> None:
        self._file = SpooledTemporaryFile(MAX_MEMORY_BYTES, dir=str(directory))  # noqa: SIM115
        self._shapes: list[torch.Size] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, maps: Sequence[Tensor]) -> None:
        """Add the images of `maps`, each (B, C, H, W). Call it only before the first `read`."""
        levels = [x.to(MAP_DTYPE).permute(0, 2, 3, 1) for x in maps]
        self._shapes = [level.shape[1:] for level in levels]
        rows = torch.cat([level.flatten(1) for level in levels], dim=1)
        self._file.write(rows.view(torch.uint8).numpy().data)

    def read(self, indices: Tensor) -> list[Tensor]:
        """Return the maps, each (B, C, H, W), of the images at `indices` (B,)."""
        sizes = [math.prod(shape) for shape in self._shapes]
        rows = torch.empty(len(indices), sum(sizes), dtype=MAP_DTYPE)
        for index, row in zip(indices.tolist(), rows.view(torch.uint8).numpy(), strict=True):
            self._file.seek(index * row.nbytes)
            self._file.readinto(row)
        levels = zip(rows.split(sizes, dim=1), self._shapes, strict=True)
        return [level.unflatten(1, shape).permute(0, 3, 1, 2) for level, shape in levels]
