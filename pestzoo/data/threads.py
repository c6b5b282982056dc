"""Prefetching in a thread pool, and a limit on the memory that the threads use together.

Pillow releases the GIL while it decodes and resizes. Unlike worker processes, threads need no
`__main__` guard on Windows and macOS, and work in a notebook.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.resources import count_cores_per_process

PREFETCH_COUNT = 64
MAX_DEFAULT_WORKERS = 8


class MemoryBudget:
    """A weighted semaphore that limits the total bytes reserved by concurrent threads.

    Args:
        capacity: The maximum number of bytes that may be reserved at one time.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = self._available = capacity
        # Only the holder of this lock waits for memory, so small requests cannot starve large ones.
        self._waiter_lock = threading.Lock()
        self._released = threading.Condition()

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` bytes are available, and hold them until the context exits.

        A request above the capacity reserves the whole budget, and so runs alone.
        """
        byte_count = min(byte_count, self._capacity)
        with self._waiter_lock, self._released:
            self._released.wait_for(lambda: self._available >= byte_count)
            self._available -= byte_count
        try:
            yield
        finally:
            with self._released:
                self._available += byte_count
                self._released.notify()


def resolve_worker_count(workers: int | None) -> int:
    """Return `workers`, or for None this process's CPU cores, up to `MAX_DEFAULT_WORKERS`.

    Raises:
        PestzooError: `workers` is negative.
    """
    if workers is not None:
        if workers < 0:
            raise PestzooError(f"workers must be 0 or more, got {workers}.")
        return workers
    return min(MAX_DEFAULT_WORKERS, count_cores_per_process())


def map_with_prefetch[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int | None,
    is_synchronous: Callable[[T], bool] = lambda item: False,
    *,
    batch_size: int = 1,
) -> Iterator[R]:
    """Apply `function` to `items` in threads, a bounded number of items ahead of the consumer.

    Args:
        function: A thread-safe function of one item.
        items: The inputs, which are consumed lazily and may be infinite.
        workers: The number of threads, or None for the default. With 0, `function` runs in the
            calling thread and nothing is prefetched.
        is_synchronous: Returns whether an item must be processed before the next one is requested,
            as for a buffer that the iterator reuses.
        batch_size: The number of results that the consumer takes at a time. The larger of this and
            `PREFETCH_COUNT` is the bound, so that the threads prepare a whole batch meanwhile.

    Yields:
        The results, in the order of `items`.
    """
    worker_count = resolve_worker_count(workers)
    if worker_count == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if is_synchronous(item):
                pending[-1].result()
            if len(pending) > max(PREFETCH_COUNT, batch_size):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
