"""`ClassBalancedSampler`, in one process and distributed."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

from pestzoo import ClassBalancedSampler
from tests.support import run_in_subprocess

LABELS = [0] * 200 + [1] * 30 + [2] * 7 + [3] * 2 + [4]
DISTRIBUTED_LABELS = [0, 1, 2] * 18


@pytest.mark.parametrize("seed", range(3))
def test_sampler_balances_classes_and_samples_within_an_epoch(seed):
    sampler = ClassBalancedSampler(LABELS, 3, seed=seed)
    batches = list(sampler)
    assert len(batches) == len(sampler) == 20
    for batch in batches:
        assert list(Counter(LABELS[i] for i in batch).values()) == [4, 4, 4]
        for label in {LABELS[i] for i in batch}:
            assert len({i for i in batch if LABELS[i] == label}) == min(4, LABELS.count(label))
    draw_counts = Counter(index for batch in batches for index in batch)
    for label in range(5):
        class_draw_counts = [draw_counts[i] for i in range(len(LABELS)) if LABELS[i] == label]
        assert sum(class_draw_counts) == 48
        assert max(class_draw_counts) - min(class_draw_counts) <= 1


@pytest.mark.parametrize(
    "convert", [np.array, torch.tensor, lambda x: list(torch.tensor(x)), lambda x: [*map(str, x)]]
)
def test_sampler_accepts_array_tensor_and_string_labels(convert):
    assert list(ClassBalancedSampler(convert(LABELS), np.int64(2))) == list(
        ClassBalancedSampler(LABELS, 2)
    )


def test_sampler_advances_epoch_per_iteration_and_set_epoch_repeats_it():
    sampler = ClassBalancedSampler(LABELS, 8)
    loader = DataLoader(range(len(LABELS)), batch_sampler=sampler)
    first_epoch, second_epoch = torch.stack(list(loader)), torch.stack(list(loader))
    assert first_epoch.shape == (
        12,
        20,
    )  # The batches have 5 classes, because there are fewer than 8.
    assert not torch.equal(first_epoch, second_epoch)
    sampler.set_epoch(1)
    assert list(sampler) == second_epoch.tolist()
    assert list(ClassBalancedSampler(LABELS, 8, seed=1)) != first_epoch.tolist()


def write_rank_batches(rank):
    """Iterate over the sampler as one of two ranks, and write the batches to `{rank}.json`."""
    store = distributed.FileStore("store", 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    batches = []
    for batch in ClassBalancedSampler(DISTRIBUTED_LABELS, 2):
        distributed.all_reduce(torch.ones(1))
        batches.append(batch)
    Path(f"{rank}.json").write_text(json.dumps(batches), "utf-8")
    # Otherwise gloo's threads outlive the interpreter, which can abort the process.
    distributed.destroy_process_group()


def launch_two_ranks():
    start_method = "fork" if sys.platform == "linux" else "spawn"  # Forking skips the imports.
    torch.multiprocessing.start_processes(write_rank_batches, nprocs=2, start_method=start_method)


def test_sampler_gives_distributed_ranks_disjoint_batches_of_equal_count(tmp_path):
    run_in_subprocess(launch_two_ranks, cwd=tmp_path)
    batches = [json.loads((tmp_path / f"{rank}.json").read_bytes()) for rank in range(2)]
    assert len(batches[0]) == len(batches[1]) == 4
    assert set(map(tuple, batches[0])).isdisjoint(map(tuple, batches[1]))
    assert batches[1] == list(ClassBalancedSampler(DISTRIBUTED_LABELS, 2, num_replicas=2, rank=1))


@pytest.mark.parametrize(
    "options",
    [
        {"labels": []},
        {"labels": torch.eye(3)},
        {"classes_per_batch": 0},
        {"per_class": 0.5},
        {"rank": 2, "num_replicas": 2},
        {"num_replicas": 2},
    ],
)
def test_sampler_rejects_invalid_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ClassBalancedSampler(**{"labels": LABELS, "classes_per_batch": 2} | options)
