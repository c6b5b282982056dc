"""Prefetching in a thread pool."""

import itertools

import pytest

from pestzoo.data.threads import PREFETCH_COUNT, map_with_prefetch


@pytest.mark.parametrize("workers", [0, 3])
def test_map_with_prefetch_preserves_order_and_consumes_its_input_lazily(workers):
    numbers = itertools.count()
    squares = itertools.islice(map_with_prefetch(lambda n: n * n, numbers, workers), 200)
    assert list(squares) == [n * n for n in range(200)]
    assert next(numbers) <= 200 + PREFETCH_COUNT
