"""Loaders, which stack a dataset's uint8 images into batches and transfer them to a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pestzoo._utils.devices import copy_to_device, stack_images
from pestzoo.data.augmentation import BatchAugmentation
from pestzoo.data.batch_samplers import BatchSampler
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.records import Record


class MicroBatch(NamedTuple):
    """The input of one training forward pass.

    Attributes:
        pixels: Augmented float32 images (B, 3, H, W) from 0 to 255, on the device.
        targets: Their class indices (B,), on the device.
        indices: Their indices in the dataset's `train_records`.
        matrices: The geometry (B, 3, 3) of their augmentation, as in `AugmentedBatch`.
        step_sample_count: The number of samples in the whole step, over all processes.
        is_last_in_step: Whether the optimizer steps after this micro-batch.
    """

    pixels: Tensor
    targets: Tensor
    indices: Sequence[int]
    matrices: np.ndarray
    step_sample_count: int
    is_last_in_step: bool


@dataclass(frozen=True)
class TrainingLoader:
    """Loads this process's micro-batches of the training split.

    Attributes:
        dataset: The images.
        sampler: Selects the images of each step.
        augmentation: The random transform of each micro-batch.
        seed: The seed of the augmentation.
        device: The device that the batches are transferred to, and augmented on.
        cache: Add the images to the dataset's cache, for later epochs.
    """

    dataset: ImageDataset
    sampler: BatchSampler
    augmentation: BatchAugmentation
    seed: int
    device: torch.device
    cache: bool = True

    def iter_micro_batches(self, epoch: int) -> Iterator[MicroBatch]:
        """Yield the micro-batches of `epoch`. They are the same for any number of workers."""
        steps, records = list(self.sampler.iter_steps(epoch)), self.dataset.train_records
        order = [records[i] for step in steps for indices in step.micro_batches for i in indices]
        # The last number separates this stream from the sampler's, whose seed is padded with 0.
        generator = np.random.default_rng([self.seed, epoch, self.sampler.partition.rank, 1])
        images = self.dataset.iter_images(
            order,
            cache=self.cache,
            batch_size=self.sampler.micro_batch_size,
            resize=self.augmentation.resize,
        )
        for step in steps:
            for indices in step.micro_batches:
                targets = self.dataset.get_targets(records[index] for index in indices)
                resized = list(islice(images, len(indices)))
                pixels, matrices = self.augmentation(resized, generator, self.device)
                yield MicroBatch(
                    pixels,
                    copy_to_device(torch.tensor(targets), self.device),
                    indices,
                    matrices,
                    step.sample_count,
                    is_last_in_step=indices is step.micro_batches[-1],
                )


def iter_evaluation_batches(
    dataset: ImageDataset,
    records: Sequence[Record],
    batch_size: int,
    device: torch.device,
    *,
    cache: bool,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of `records` without augmentation, in order.

    Args:
        dataset: The images.
        records: The records to load.
        batch_size: The maximum size of a batch.
        device: The device that the batches are transferred to.
        cache: Add the images to the dataset's cache.

    Yields:
        uint8 images (B, 3, H, W) on `device`, and their class indices (B,) on the CPU.
    """
    images = dataset.iter_images(records, cache=cache, batch_size=batch_size)
    for targets in batched(dataset.get_targets(records), batch_size):
        pixels = stack_images(list(islice(images, len(targets))), device)
        yield copy_to_device(pixels, device), torch.tensor(targets)
