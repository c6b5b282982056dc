from collections import Counter

import pytest

from pestzoo import PestzooError
from pestzoo.data.batch_samplers import BalancedBatchSampler, BatchPartition, ShuffledBatchSampler


def list_steps_by_rank(
    sampler_class, labels, world_size, accumulate, batch_size=16, seed=0, epoch=1
):
    partitions = [BatchPartition(rank, world_size, accumulate) for rank in range(world_size)]
    samplers = [sampler_class(labels, batch_size, seed, partition) for partition in partitions]
    return [list(sampler.iter_steps(epoch)) for sampler in samplers]


@pytest.mark.parametrize(("world_size", "accumulate"), [(1, 8), (2, 1), (3, 2), (4, 2)])
@pytest.mark.parametrize("image_count", [9, 16, 41, 47, 100])
def test_shuffled_batches_are_the_same_for_every_partition(image_count, world_size, accumulate):
    labels = "a" * image_count
    (expected_steps,) = list_steps_by_rank(ShuffledBatchSampler, labels, 1, 1)
    steps_by_rank = list_steps_by_rank(ShuffledBatchSampler, labels, world_size, accumulate)
    for expected, *steps in zip(expected_steps, *steps_by_rank, strict=True):
        (batch,) = expected.micro_batches
        micro_batches = [indices for step in steps for indices in step.micro_batches]
        assert [index for indices in micro_batches for index in indices] == batch
        assert {step.sample_count for step in steps} == {len(batch)}
        assert len({len(step.micro_batches) for step in steps}) == 1
        assert min(map(len, micro_batches)) >= 2


def test_shuffled_order_depends_on_seed_and_epoch():
    orders = []
    for seed, epoch in [(0, 1), (0, 2), (1, 1)]:
        ((step,),) = list_steps_by_rank(
            ShuffledBatchSampler, "a" * 16, 1, 1, seed=seed, epoch=epoch
        )
        orders += step.micro_batches
    assert all(sorted(order) == list(range(16)) for order in orders)
    assert len(set(map(tuple, orders))) == 3


def test_shuffled_sampler_refuses_too_few_images_for_the_processes():
    with pytest.raises(PestzooError, match=r"^3 .* 2 processes"):
        list_steps_by_rank(ShuffledBatchSampler, "aab", 2, 1)


def test_balanced_micro_batches_are_balanced_and_disjoint():
    labels = "abcdefgh" * 16
    steps_by_rank = list_steps_by_rank(BalancedBatchSampler, labels, 2, 2, batch_size=32)
    micro_batches = [x for steps in steps_by_rank for step in steps for x in step.micro_batches]
    assert [len(steps) for steps in steps_by_rank] == [4, 4]
    for indices in micro_batches:
        assert list(Counter(labels[index] for index in indices).values()) == [4, 4]
    assert sorted(index for indices in micro_batches for index in indices) == list(range(128))
