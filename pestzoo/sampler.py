"""A batch sampler that draws every class equally often."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from numbers import Integral

import numpy as np
from torch import Tensor, distributed
from torch.utils.data import Sampler


class ClassBalancedSampler(Sampler[list[int]]):
    """A sampler of batches of P classes × K samples, for the `batch_sampler` of a `DataLoader`.

    Classes are drawn in shuffled cycles, and so are the samples of each class. An epoch draws as
    many samples as the dataset has, summed over all processes, so rare classes are oversampled
    and frequent classes are undersampled.

    Args:
        labels: The class label of each sample in the dataset.
        classes_per_batch: The number of classes P in a batch. If the dataset has fewer classes, a
            batch contains all of them and is smaller.
        per_class: The number of samples K of each class in a batch. A class with fewer samples
            repeats some of them within the batch.
        seed: The random seed, which must be the same in every process.
        num_replicas: The number of processes that share an epoch. Defaults to the world size of
            `torch.distributed`.
        rank: The index of this process. Defaults to its rank in `torch.distributed`.

    Raises:
        ValueError: `labels` is empty or not one-dimensional, a count is not a positive integer,
            or `rank` is missing or out of range.
    """

    def __init__(
        self,
        labels: Sequence[Hashable] | np.ndarray | Tensor,
        classes_per_batch: int,
        per_class: int = 4,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        is_distributed = distributed.is_available() and distributed.is_initialized()
        if num_replicas is None:
            num_replicas = distributed.get_world_size() if is_distributed else 1
        if rank is None:
            if num_replicas > 1 and not is_distributed:
                raise ValueError(
                    f"num_replicas={num_replicas} requires rank, "
                    "because torch.distributed is not initialized"
                )
            rank = distributed.get_rank() if num_replicas > 1 else 0
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank must be in [0, {num_replicas}), got {rank}")
        if not all(isinstance(n, Integral) and n >= 1 for n in (classes_per_batch, per_class)):
            raise ValueError(
                "classes_per_batch and per_class must be positive integers, "
                f"got classes_per_batch={classes_per_batch} and per_class={per_class}"
            )
        if not len(labels) or getattr(labels, "ndim", 1) != 1:
            shape = tuple(getattr(labels, "shape", [len(labels)]))
            raise ValueError(
                f"labels must be non-empty, with one class per sample, got the shape {shape}"
            )

        indices_by_label = defaultdict(list)
        for index, label in enumerate(labels):
            # Tensors hash by identity, so equal tensors would become separate classes.
            indices_by_label[label.item() if isinstance(label, Tensor) else label].append(index)
        self._indices_by_class = list(indices_by_label.values())
        self.classes_per_batch = min(int(classes_per_batch), len(indices_by_label))
        self.per_class = int(per_class)
        self.batch_size = self.classes_per_batch * self.per_class
        self.seed, self.num_replicas, self.rank = seed, num_replicas, rank
        self.epoch = 0
        self._batch_count = math.ceil(len(labels) / (self.batch_size * num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that seeds the next iteration, for example when resuming.

        Without this call, the epoch increases by one with each iteration over the sampler.

        Args:
            epoch: The zero-based index of the next epoch.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[list[int]]:
        generator = random.Random(f"{self.seed}/{self.epoch}")
        self.epoch += 1
        class_streams = [
            _generate_shuffled_groups(indices, self.per_class, generator)
            for indices in self._indices_by_class
        ]
        stream_groups = _generate_shuffled_groups(class_streams, self.classes_per_batch, generator)
        # Every process generates all batches, and yields only those of its rank.
        for batch_index in range(self._batch_count * self.num_replicas):
            batch = [index for stream in next(stream_groups) for index in next(stream)]
            if batch_index % self.num_replicas == self.rank:
                yield batch


def _generate_shuffled_groups[T](
    items: Sequence[T], group_size: int, generator: random.Random
) -> Iterator[list[T]]:
    """Yield groups of `items` indefinitely, and reshuffle whenever all items have been drawn.

    A group contains an item twice only if `group_size` exceeds the number of items.
    """
    remaining: list[T] = []
    while True:
        group: list[T] = []
        while len(group) < group_size:
            if not remaining:
                remaining = generator.sample(items, len(items))
                # Items that are already in the group move to the front, so they are popped last.
                remaining.sort(key=group.__contains__, reverse=True)
            group.append(remaining.pop())
        yield group
