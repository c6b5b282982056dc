"""Batched inference loops over a timm model, as baselines. They do not import pestzoo.

python -m benchmarks.speed.timm_loop MODEL IMAGE_DIRECTORY BATCH_SIZE DEVICE
"""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

MAX_LOADER_WORKERS = 16
TRANSFORM_OPTIONS = {"crop_pct": 1, "crop_mode": "squash", "interpolation": "bicubic"}


def load_backbone(model_name: str, device: torch.device) -> nn.Module:
    """Load `model_name` on `device` in channels-last format, with a new 3-class classifier."""
    model = timm.create_model(model_name, pretrained=True, num_classes=3)
    return model.eval().to(device).to(memory_format=torch.channels_last)


@torch.inference_mode()
def classify_images(
    model: nn.Module, paths: Sequence[Path], batch_size: int, device: torch.device
) -> list[int]:
    """Return the class index that `model` predicts for each of `paths`, at 224 px."""
    transform = timm.data.create_transform(224, **TRANSFORM_OPTIONS)
    class_indices = []
    # As in pestzoo, threads decode the images, which is faster than worker processes on few cores.
    with ThreadPoolExecutor(2) as pool:
        for batch_paths in batched(paths, batch_size):
            images = pool.map(lambda path: transform(Image.open(path)), batch_paths)
            batch = torch.stack(list(images)).to(device, memory_format=torch.channels_last)
            class_indices += model(batch).argmax(dim=1).tolist()
    return class_indices


def count_loader_workers() -> int:
    """Return the number of worker processes for a baseline's loader: one for each core."""
    return min(MAX_LOADER_WORKERS, os.process_cpu_count() or 1)


class _ImageFiles(Dataset[torch.Tensor]):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._transform = timm.data.create_transform(224, **TRANSFORM_OPTIONS, normalize=False)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._transform(Image.open(self._paths[index]))


@torch.inference_mode()
def classify_with_workers(
    model: nn.Module, paths: Sequence[Path], batch_size: int, device: torch.device
) -> list[int]:
    """Like `classify_images`, with worker processes, and on a GPU pinned memory and float16."""
    is_cuda = device.type == "cuda"
    loader = DataLoader(
        _ImageFiles(paths),
        batch_size,
        num_workers=count_loader_workers(),
        pin_memory=is_cuda,
        multiprocessing_context="fork",
    )
    mean, std = (
        255 * torch.tensor(values, device=device)[:, None, None]
        for values in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    )
    class_indices = []
    with torch.autocast(device.type, enabled=is_cuda):
        for pixels in loader:
            pixels = pixels.to(device, non_blocking=True, memory_format=torch.channels_last)
            class_indices.append(model((pixels - mean) / std).argmax(dim=1))
    return torch.cat(class_indices).tolist()


def main(model_name: str, image_directory: str, batch_size: str, device_name: str) -> None:
    """Classify every JPEG file under `image_directory`."""
    device, paths = torch.device(device_name), sorted(Path(image_directory).rglob("*.jpg"))
    classify_images(load_backbone(model_name, device), paths, int(batch_size), device)


if __name__ == "__main__":
    main(*sys.argv[1:])
