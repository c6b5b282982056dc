"""The CPU cores and the memory that this process may use, within a container or a cluster job."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def count_cpu_cores() -> int:
    """Return the number of cores that this process's affinity and its CPU quota allow."""
    return math.ceil(min(os.process_cpu_count() or 1, _read_cpu_quota()))


def count_local_processes() -> int:
    """Return the number of processes that a distributed launcher has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def count_cores_per_process() -> int:
    """Return `count_cpu_cores`, divided among this machine's processes, and at least 1."""
    return max(1, count_cpu_cores() // count_local_processes())


@contextmanager
def limit_threads_to_quota() -> Iterator[None]:
    """Run torch with no more threads than the CPU quota has cores. Its default ignores a quota."""
    thread_count = torch.get_num_threads()
    exceeds_quota = thread_count > _read_cpu_quota()
    if exceeds_quota:
        torch.set_num_threads(count_cores_per_process())
    try:
        yield
    finally:
        if exceeds_quota:
            torch.set_num_threads(thread_count)


def get_total_memory() -> int:
    """Return the bytes of memory of the machine, or the cgroup's limit if that is lower."""
    import psutil

    return min([psutil.virtual_memory().total, *_read_memory_limits()])


def get_free_memory() -> int:
    """Return the bytes that this machine's processes of a run can still allocate together."""
    import psutil

    # A cgroup's own usage counter includes the page cache, which the kernel frees on demand.
    used_bytes = psutil.Process().memory_info().rss * count_local_processes()
    return max(0, min(psutil.virtual_memory().available, get_total_memory() - used_bytes))


def _read_cpu_quota() -> float:
    """Return the strictest quota in cores, from cgroup v2 or v1, or infinity without one."""
    limits = [*_read_limits("cpu", "cpu.max")]
    limits += _read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((quota / period for quota, period in limits), default=math.inf)


def _read_memory_limits() -> list[int]:
    file_names = ("memory.max", "memory.limit_in_bytes")
    return [limit for name in file_names for (limit,) in _read_limits("memory", name)]


def _read_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names`, for each of this process's cgroups that sets a limit."""
    for directory in _list_cgroup_directories(controller):
        with suppress(OSError):
            fields = [
                field for name in file_names for field in (directory / name).read_bytes().split()
            ]
            if all(map(bytes.isdigit, fields)):  # "max" and "-1" mean that there is no limit.
                yield list(map(int, fields))


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, on one of which Slurm sets its limits."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in os.fsdecode(CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            path = Path(group.lstrip("/"))
            yield from (root / ancestor for ancestor in (path, *path.parents))
