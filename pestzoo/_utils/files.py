"""Atomic file writes, which by default replace no existing file."""

import errno
import glob
import os
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pestzoo._utils.errors import PestzooError

# In bytes. File systems allow 255, and the rest is reserved for a number and a suffix.
MAX_NAME_LENGTH = 200

# A file's bytes, or a function that writes them to an open file.
Content = bytes | Callable[[BinaryIO], object]


def validate_output_path(path: str | os.PathLike[str]) -> Path:
    """Check that a new file can be created at `path`, and return `path` with `~` expanded.

    Raises:
        PestzooError: `path` exists, or its parent directory does not.
    """
    path = Path(path).expanduser()
    if os.path.lexists(path):
        raise PestzooError(f"{path} already exists. Remove it, or choose another name.")
    if not path.parent.is_dir():
        raise PestzooError(f"The directory {path.parent} does not exist. Create it first.")
    return path


def validate_output_paths(*paths: str | os.PathLike[str] | None) -> list[Path | None]:
    """Apply `validate_output_path` to each of `paths`, and pass None through.

    Raises:
        PestzooError: A path is invalid, or two paths refer to the same file.
    """
    validated_paths = [None if path is None else validate_output_path(path) for path in paths]
    resolved_paths = [path.resolve() for path in validated_paths if path]
    if len(set(resolved_paths)) < len(resolved_paths):
        raise PestzooError(
            f"Two outputs would both be written to {resolved_paths[0]}. Choose different paths."
        )
    return validated_paths


def write_new_files(files: Mapping[Path, Content]) -> None:
    """Create all of `files` or none. An existing path raises `FileExistsError`."""
    write_atomically(files, commit_new_files)


def write_atomically(
    files: Mapping[Path, Content], commit: Callable[[Mapping[Path, Path]], None]
) -> None:
    """Write each file to a hidden temporary path, and commit them once all are on disk.

    A killed process leaves a complete file or none under each final path.

    Args:
        files: The content for each final path.
        commit: Moves the files to their final paths, given the temporary path for each final path.
    """
    temporary_paths = {path: make_temporary_path(path) for path in files}
    try:
        for path, content in files.items():
            write_and_sync(temporary_paths[path], content, "xb")
        commit(temporary_paths)
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()


def commit_new_files(temporary_paths: Mapping[Path, Path]) -> None:
    """Give every temporary file its final path, or none of them if a final path exists."""
    created_paths = []
    try:
        for path, temporary_path in temporary_paths.items():
            try:
                path.hardlink_to(temporary_path)  # Unlike a POSIX rename, a link never replaces.
            except OSError:  # The path exists, or the file system has no hard links.
                if os.path.lexists(path):
                    raise FileExistsError(errno.EEXIST, "File exists", str(path)) from None
                temporary_path.rename(path)
            created_paths.append(path)
    except BaseException:
        for path in created_paths:
            path.unlink()
        raise


def make_temporary_path(path: Path) -> Path:
    """Return a unique sibling of `path`. It is hidden, so no search for images finds it."""
    return path.with_name(f".{_truncate_name(path.name)}.{secrets.token_hex(4)}.part")


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files for `path` that a killed process left behind."""
    pattern = f".{glob.escape(_truncate_name(path.name))}.{'[0-9a-f]' * 8}.part"
    for temporary_path in path.parent.glob(pattern):
        temporary_path.unlink(missing_ok=True)


def write_and_sync(path: Path, content: Content, mode: str) -> None:
    """Write `content` to `path`, opened in `mode`, and flush it to disk. This is not atomic."""
    try:
        with path.open(mode) as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                content(file)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # torch.save wraps the OSError of a failed write in a RuntimeError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path.parent)) from error


def _truncate_name(name: str) -> str:
    return name.encode(errors="replace")[:MAX_NAME_LENGTH].decode(errors="ignore")


class NumberedFileWriter:
    """Creates files under the requested name or, if that exists, with a number appended."""

    def __init__(self) -> None:
        self._attempt_counts: Counter[Path] = Counter()

    def write(self, directory: Path, stem: str, suffix: str, content: bytes) -> Path:
        """Write `content` to a new file in `directory`, and return its path."""
        directory.mkdir(parents=True, exist_ok=True)
        stem = _truncate_name(stem)
        while True:
            self._attempt_counts[directory / (stem + suffix)] += 1
            number = self._attempt_counts[directory / (stem + suffix)]
            path = directory / f"{stem}{f'-{number}' * (number > 1)}{suffix}"
            if not os.path.lexists(path):
                with suppress(FileExistsError):  # Another process created it after the check.
                    write_new_files({path: content})
                    return path
