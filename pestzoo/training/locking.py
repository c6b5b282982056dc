"""Exclusive access to a run's directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option

LOCK_FILE = ".pestzoo-lock"


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create and lock the directory `path`. If it is new and stays empty, it is removed on exit.

    Raises:
        PestzooError: Another run holds the lock, or `path` is not writable.
    """
    require_writable_directory(path, "out")
    created = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    # The operating system releases the lock of a killed process, so a stale file blocks nothing.
    lock = FileLock(path / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise PestzooError(
            f"Another run is training in {path}. Wait for it to end, or choose another "
            f"{format_option('out')}."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # On Windows, releasing the lock removes the file.
            (path / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # The directory is not empty.
            for directory in created:
                directory.rmdir()


def require_writable_directory(path: Path, option: str) -> None:
    """Raise a `PestzooError` that names `option` unless `path` can be created or written to."""
    ancestor = next(parent for parent in (path, *path.absolute().parents) if parent.exists())
    if not ancestor.is_dir():
        raise PestzooError(f"{ancestor} is a file. Choose a directory for {format_option(option)}.")
    if not os.access(ancestor, os.W_OK):
        raise PestzooError(f"Cannot write in {ancestor}. Choose another {format_option(option)}.")
