"""Directory traversal and the detection of image files."""

import os
from collections.abc import Iterator
from pathlib import Path

from pestzoo._utils.logging import log_warning
from pestzoo.data.decoding.images import IMAGE_SUFFIXES, has_image_header

# Metadata files that are common in datasets. They are skipped without being opened or reported.
NON_IMAGE_SUFFIXES = frozenset(
    (".csv", ".json", ".md", ".pdf", ".tfrec", ".tsv", ".txt", ".xlsx", ".xml", ".xmp", ".yaml")
)
# Pillow identifies these camera raw formats as TIFF, and would decode only their small preview.
_CAMERA_RAW_SUFFIXES = frozenset(
    (".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".kdc", ".nef", ".nrw", ".pef", ".sr2", ".srw")
)
_SYSTEM_FILE_NAMES = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


def is_ignored_file(name: str) -> bool:
    """Return whether `name` is hidden, or was created by the OS, an archiver or Excel."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILE_NAMES


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an image, by its suffix or, if that is unknown, by its header."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    is_excluded = suffix in NON_IMAGE_SUFFIXES or suffix in _CAMERA_RAW_SUFFIXES
    return not is_excluded and path.is_file() and has_image_header(path)


def list_directory(directory: Path, *, log_skipped: bool = False) -> tuple[list[str], list[str]]:
    """List the entries of a directory, except those for which `is_ignored_file` is true.

    Pipes, devices and inaccessible entries, such as a symbolic link to itself, are skipped.

    Args:
        directory: The directory to list. If it cannot be opened, both lists are empty.
        log_skipped: Whether to log a warning for each skipped entry.

    Returns:
        The sorted names of the subdirectories, and the sorted names of the files.
    """
    subdirectory_names: list[str] = []
    file_names: list[str] = []
    errors = []
    try:
        with os.scandir(directory) as listing:
            entries = [entry for entry in listing if not is_ignored_file(entry.name)]
    except (OSError, ValueError) as error:
        entries, errors = [], [(directory, getattr(error, "strerror", error))]
    for entry in sorted(entries, key=lambda entry: entry.name):
        try:
            if entry.is_dir():
                subdirectory_names.append(entry.name)
            # A dangling link is listed, so that it is later reported as a missing file.
            elif entry.is_file() or not Path(entry).exists():
                file_names.append(entry.name)
            else:
                errors.append((Path(entry), "It is a pipe or a device"))
        except OSError as error:
            errors.append((Path(entry), error.strerror))
    if log_skipped:
        for path, cause in errors:
            log_warning(f"Skipped {path}: {cause}.")
    return subdirectory_names, file_names


def find_files(directory: Path, *, log_skipped: bool = False) -> Iterator[Path]:
    """Find files recursively, depth first and sorted by name.

    Args:
        directory: The root of the search. Symbolic links are followed, unless they form a cycle.
        log_skipped: Whether to log a warning for each entry that `list_directory` skips.
    """

    def walk_directory(current: Path, ancestors: frozenset[str]) -> Iterator[Path]:
        real_path = os.path.realpath(current)
        if real_path in ancestors:
            return
        subdirectory_names, file_names = list_directory(current, log_skipped=log_skipped)
        subdirectory_set = set(subdirectory_names)
        for name in sorted(subdirectory_names + file_names):
            if name in subdirectory_set:
                yield from walk_directory(current / name, ancestors | {real_path})
            else:
                yield current / name

    return walk_directory(directory, frozenset())


def find_images(directory: Path, *, log_skipped: bool = False) -> Iterator[Path]:
    """Yield the image files among `find_files(directory, log_skipped=log_skipped)`."""
    return filter(is_image_file, find_files(directory, log_skipped=log_skipped))
