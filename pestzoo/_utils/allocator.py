"""Reuse of freed memory by glibc's allocator, from which torch takes its CPU tensors."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameter numbers of mallopt(3).
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
_RETAINING_SETTINGS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# mallopt ends glibc's adjustment of the thresholds, so these are the values that it converges to.
_DEFAULT_SETTINGS = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}


@contextmanager
def enable_memory_reuse() -> Iterator[None]:
    """Keep freed memory in the process until the context exits, and then release it.

    By default glibc returns each large activation to the kernel, and the next training step takes a
    page fault for every 4 kB of it. Other C libraries, and a user's own settings, are left alone.
    """
    has_user_settings = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if has_user_settings or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _RETAINING_SETTINGS.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _DEFAULT_SETTINGS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
