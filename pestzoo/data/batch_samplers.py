"""Batch samplers: which training images each process gets in each optimizer step."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option
from pestzoo.sampler import ClassBalancedSampler

# Batch normalization cannot train on one sample.
MIN_MICRO_BATCH_SIZE = 2
# K in a class-balanced batch of P classes × K samples.
SAMPLES_PER_CLASS = 4


@dataclass(frozen=True)
class BatchPartition:
    """How a batch is divided into `world_size * accumulate` micro-batches.

    Attributes:
        rank: This process's index.
        world_size: The number of processes.
        accumulate: The number of micro-batches in each process.
    """

    rank: int = 0
    world_size: int = 1
    accumulate: int = 1

    @property
    def micro_batch_count(self) -> int:
        """The number of micro-batches in all processes."""
        return self.world_size * self.accumulate

    def validate_batch_size(self, batch_size: int, *, is_class_balanced: bool) -> None:
        """Raise a `PestzooError` if a batch of `batch_size` cannot be divided in this way."""
        multiple = SAMPLES_PER_CLASS * self.micro_batch_count if is_class_balanced else 1
        min_size = MIN_MICRO_BATCH_SIZE * (
            multiple if is_class_balanced else self.micro_batch_count
        )
        if batch_size < min_size or batch_size % multiple:
            condition = f" and a multiple of {multiple}" if is_class_balanced else ""
            raise PestzooError(
                f"{format_option('batch_size', batch_size)} cannot be divided into "
                f"{self.micro_batch_count} micro-batches (world size {self.world_size}, "
                f"{format_option('accumulate', self.accumulate)}). Make it at least "
                f"{min_size}{condition}, or use fewer micro-batches."
            )


class Step(NamedTuple):
    """The samples of one optimizer step.

    Attributes:
        micro_batches: The sample indices of each of this process's forward passes.
        sample_count: The number of samples in all processes.
    """

    micro_batches: list[list[int]]
    sample_count: int


class BatchSampler(ABC):
    """The steps of each epoch, for one process.

    Attributes:
        partition: How each batch is divided.
        batch_size: The size of a full batch over all processes.
        steps_per_epoch: The number of optimizer steps in an epoch.
        samples_per_epoch: The number of samples in an epoch, over all processes.
        class_counts: How often each label is sampled, up to a common factor.
    """

    partition: BatchPartition
    batch_size: int
    steps_per_epoch: int
    samples_per_epoch: int
    class_counts: Counter[str]

    @property
    def micro_batch_size(self) -> int:
        """The maximum number of samples in one forward pass."""
        return ceil(self.batch_size / self.partition.micro_batch_count)

    @abstractmethod
    def iter_steps(self, epoch: int) -> Iterator[Step]:
        """Yield the steps of `epoch`, which depend only on it and on the seed."""


class ShuffledBatchSampler(BatchSampler):
    """Samples each image once per epoch. The batches are the same for every partition.

    Args:
        labels: The label of each training image.
        batch_size: The batch size over all processes.
        seed: The seed of the shuffle.
        partition: How each batch is divided.
    """

    def __init__(
        self, labels: Sequence[str], batch_size: int, seed: int, partition: BatchPartition
    ) -> None:
        self.batch_size, self.partition, self._seed = batch_size, partition, seed
        self.class_counts = Counter(labels)
        full_batch_count, remainder = divmod(len(labels), batch_size)
        is_too_small = remainder < MIN_MICRO_BATCH_SIZE * partition.world_size
        if is_too_small and not full_batch_count:
            raise PestzooError(
                f"{remainder} training images are too few for {partition.world_size} processes: "
                f"each needs {MIN_MICRO_BATCH_SIZE}."
            )
        # A small last batch would give batch normalization noisy statistics.
        drops_last = full_batch_count and (is_too_small or 2 * remainder <= batch_size)
        self.samples_per_epoch = len(labels) - (remainder if drops_last else 0)
        self.steps_per_epoch = ceil(self.samples_per_epoch / batch_size)

    def iter_steps(self, epoch: int) -> Iterator[Step]:
        rank, world_size = self.partition.rank, self.partition.world_size
        order = np.random.default_rng([self._seed, epoch]).permutation(self.class_counts.total())
        for start in range(0, self.samples_per_epoch, self.batch_size):
            batch = order[start : start + self.batch_size]
            max_count = len(batch) // (MIN_MICRO_BATCH_SIZE * world_size)
            shard = np.array_split(batch, world_size)[rank]
            micro_batches = np.array_split(shard, min(self.partition.accumulate, max_count))
            yield Step([indices.tolist() for indices in micro_batches], len(batch))


class BalancedBatchSampler(BatchSampler):
    """Makes every micro-batch class-balanced. It takes the arguments of `ShuffledBatchSampler`."""

    def __init__(
        self, labels: Sequence[str], batch_size: int, seed: int, partition: BatchPartition
    ) -> None:
        self.partition, count = partition, partition.micro_batch_count
        self._samplers = [
            ClassBalancedSampler(
                labels,
                batch_size // (SAMPLES_PER_CLASS * count),
                SAMPLES_PER_CLASS,
                seed=seed,
                num_replicas=count,
                rank=partition.rank * partition.accumulate + index,
            )
            for index in range(partition.accumulate)
        ]
        self.batch_size = self._samplers[0].batch_size * count
        # The counts are uniform, so that a class-balancing loss does not correct a second time.
        self.class_counts = Counter(set(labels))
        self.steps_per_epoch = len(self._samplers[0])
        self.samples_per_epoch = self.steps_per_epoch * self.batch_size

    def iter_steps(self, epoch: int) -> Iterator[Step]:
        for sampler in self._samplers:
            sampler.set_epoch(epoch)
        for micro_batches in zip(*self._samplers, strict=True):
            yield Step(list(micro_batches), self.batch_size)


BATCH_SAMPLERS: dict[str, type[ShuffledBatchSampler | BalancedBatchSampler]] = {
    "shuffle": ShuffledBatchSampler,
    "class-balanced": BalancedBatchSampler,
}
