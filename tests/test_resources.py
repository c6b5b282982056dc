"""A container's or a cluster job's limits, and the allocator's settings."""

import os
import platform

import psutil
import pytest
import torch

from pestzoo._utils import resources
from pestzoo.data.threads import resolve_worker_count
from tests.support import run_python_preloaded, train_tiny
from tests.training.support import EpochEndCallback

GIB = 1 << 30
CGROUPS = {
    "container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 4 * GIB}),
    "slurm": (
        "0::/slurm/job_7/step_0",
        {
            "slurm/job_7/step_0/cpu.max": "max 100000",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/cpu.max": "300000 100000",
            "slurm/job_7/memory.max": 4 * GIB,
            "slurm/memory.max": 5 * GIB,
        },
    ),
    "version 1": (
        "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/",
        {
            "cpu/docker/cpu.cfs_quota_us": -1,
            "cpu/docker/cpu.cfs_period_us": 100000,
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": 4 * GIB,
        },
    ),
}


@pytest.fixture
def join_cgroup(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{content}\n", "ascii")

    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup/membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    return write_files


@pytest.mark.parametrize("name", CGROUPS)
def test_strictest_cgroup_limits_apply(name, join_cgroup, monkeypatch):
    memory = psutil.virtual_memory()._replace(total=512 * GIB, available=400 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert (resources.count_cpu_cores(), resources.get_free_memory()) == (64, 400 * GIB)
    join_cgroup(*CGROUPS[name])
    assert resources.count_cpu_cores() == resolve_worker_count(None) == 3
    assert resources.get_total_memory() == 4 * GIB
    expected = max(0, 4 * GIB - psutil.Process().memory_info().rss)
    assert resources.get_free_memory() == pytest.approx(expected, abs=GIB / 50)


def test_training_uses_no_more_threads_than_the_quota(join_cgroup, shared_images, tmp_path):
    join_cgroup("0::/", {"cpu.max": "100000 100000"})
    previous_count, counts = torch.get_num_threads(), []
    callback = EpochEndCallback(lambda *_: counts.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        train_tiny(shared_images, tmp_path / "run", callbacks=[callback])
        assert (counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(previous_count)


RETENTION_SCRIPT = """
import psutil, torch
from pestzoo._utils.allocator import enable_memory_reuse

def print_megabytes_after_allocation():
    torch.ones(200_000_000, dtype=torch.uint8)
    print((psutil.Process().memory_info().rss - initial_bytes) // 1_000_000)

initial_bytes = psutil.Process().memory_info().rss
with enable_memory_reuse():
    print_megabytes_after_allocation()
print_megabytes_after_allocation()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_retained_only_within_the_context(monkeypatch):
    for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"):  # The test suite sets these.
        monkeypatch.delenv(name)
    inside, after = map(int, run_python_preloaded("-c", RETENTION_SCRIPT).stdout.split())
    assert after < 50 < 150 < inside
