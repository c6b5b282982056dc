"""Data-parallel training: joining a launcher's processes, and communicating between them."""

import atexit
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from pestzoo._utils.devices import can_use_cuda, resolve_device
from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option, logger

# The other processes wait this long while the main process decodes every image once.
PROCESS_GROUP_TIMEOUT = timedelta(hours=2)
# `accelerate launch` sets ACCELERATE_USE_<name> for these, all of which shard the model.
_SHARDING_BACKENDS = ("DEEPSPEED", "FSDP", "MEGATRON_LM")


@dataclass(frozen=True)
class DistributedContext:
    """One of a run's processes. Every process must call its methods in the same order.

    Attributes:
        device: This process's device.
        rank: This process's index. The main process has rank 0.
        world_size: The number of processes.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this process has rank 0."""
        return self.rank == 0

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return every `world_size`-th of `items`, from `rank` on. Shards are not padded."""
        return items[self.rank :: self.world_size]

    def gather[T](self, item: T) -> list[T]:
        """Return the `item` of every process, in rank order."""
        items = [item] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(items, item)
        return items

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all processes in place, and return it."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` in place with those of the main process."""
        if self.world_size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, src=0)

    def run_on_main[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` in the main process only, and return its result in every process.

        Raises:
            PestzooError: In every process, if `function` raises that or an `OSError`.
        """
        if self.world_size == 1:
            return function(*args, **kwargs)
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = function(*args, **kwargs)
            except (PestzooError, OSError) as error:
                outcome[1] = str(error)
        distributed.broadcast_object_list(outcome)
        result, message = outcome
        if message is not None:
            raise PestzooError(message)
        return result


@contextmanager
def join_processes(device_name: str | None) -> Iterator[DistributedContext]:
    """Join a launcher's processes, if any, and suppress messages on all ranks but 0.

    Args:
        device_name: The `device` option.

    Yields:
        This process's context.
    """
    for backend in _SHARDING_BACKENDS:
        if _is_flag_set(f"ACCELERATE_USE_{backend}"):
            raise PestzooError(f"Each process must hold the whole model. Launch without {backend}.")
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    is_cpu_launch = _is_flag_set("ACCELERATE_USE_CPU")  # With MPI, it does not set WORLD_SIZE.
    device_name = device_name or ("cpu" if is_cpu_launch else None)
    device = select_process_device(device_name) if world_size > 1 else resolve_device(device_name)
    is_launched = world_size > 1 or is_cpu_launch
    context = _init_process_group(device, world_size) if is_launched else DistributedContext(device)
    level = logger.level
    if not context.is_main:
        logger.setLevel(logging.ERROR)
    try:
        yield context
    except BaseException:
        if device.type == "cuda":  # NCCL would wait for processes that wait for our gradients.
            atexit.unregister(_close_process_group)
        raise
    finally:
        if not context.is_main:
            logger.setLevel(level)


def select_process_device(name: str | None) -> torch.device:
    """Return this process's device for the `device` option `name`.

    All processes on one machine get the same device type.
    """
    if name not in (None, "cpu", "cuda"):
        raise PestzooError(
            f"{format_option('device', name)} cannot be used with several processes, as each takes "
            "its own GPU. Omit it, or pass cpu."
        )
    gpu_count = torch.cuda.device_count()
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if name is None:  # Processes cannot share an MPS device.
        name = "cuda" if can_use_cuda(range(min(process_count, gpu_count))) else "cpu"
    if name == "cpu" or not torch.cuda.is_available():
        return resolve_device(name)
    if process_count > gpu_count:
        raise PestzooError(
            f"{process_count} processes need a GPU each, but this machine has {gpu_count}. Launch "
            "fewer processes."
        )
    return resolve_device(f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % gpu_count}")


def _init_process_group(device: torch.device, world_size: int) -> DistributedContext:
    """Join through Accelerate, which reads the variables of torchrun, MPI and its own launcher."""
    from accelerate import PartialState

    had_group = distributed.is_available() and distributed.is_initialized()
    try:
        state = PartialState(cpu=device.type == "cpu", timeout=PROCESS_GROUP_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        raise PestzooError(
            f"Cannot join the other processes (WORLD_SIZE={world_size}): {summarize_error(error)}"
        ) from error
    if state.num_processes < world_size:
        raise PestzooError(
            f"WORLD_SIZE={world_size}, but Accelerate was initialized for one process. On CPUs, "
            "create your own Accelerator with cpu=True."
        )
    if state.use_distributed and not had_group:
        # The group lives until the process exits, so that a script can train more than once.
        atexit.register(_close_process_group)
    return DistributedContext(device, state.process_index, state.num_processes)


def _close_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _is_flag_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")
