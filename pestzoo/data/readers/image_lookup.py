"""Lookup of the image files that a label file names.

One strategy resolves all paths of a label file. A missing image therefore stays missing, and is
not replaced by a file of the same name in another directory.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import log_warning
from pestzoo.data.files import find_images, list_directory
from pestzoo.data.label_matching import match_labels, normalize_label
from pestzoo.data.readers.columns import has_image_suffix
from pestzoo.data.readers.path_names import (
    decode_directory_name,
    find_outermost_split,
    find_split_names,
)
from pestzoo.data.records import Record, Split, get_labels

# The components of a path.
Parts = tuple[str, ...]
# For each entry, the files that it may refer to.
Matches = list[list[Path]]

# Label Studio refers to an image by one of these two URLs, and prefixes an upload with a hash.
_LOCAL_FILE_URL = re.compile(r".*/data/local-files/?\?d=/*(.+)")
_UPLOAD_URL = re.compile(r".*/data/upload/(?:\d+/)?([0-9a-f]{8}-.+)")
UPLOAD_HASH = re.compile("(?<![^/])[0-9a-f]{8}-")
# Coincidental name matches are rare. More matches than this in unusual directories are genuine.
_MAX_OUTLIER_MATCHES = 3


class Entry(NamedTuple):
    """One image in a label file, with its path as written there."""

    file: str
    label: str
    split: Split | None = None
    group: str | None = None


def locate_images(
    entries: Sequence[Entry],
    directory: Path,
    label_file_name: str,
    name_by_number: Mapping[str, str] | None = None,
) -> list[Record]:
    """Resolve the path of each entry.

    Args:
        entries: The entries of a label file.
        directory: The label file's directory.
        label_file_name: The label file's name, for messages.
        name_by_number: The class name of each numeric label, since a class directory may be named
            after either.

    Returns:
        One record per entry. A missing image keeps its written path, relative to `directory`.

    Raises:
        PestzooError: No image is found, or an entry matches several files.
    """
    label_by_key = {normalize_label(name): label for label, name in (name_by_number or {}).items()}
    label_by_key |= {normalize_label(label): label for label in {entry.label for entry in entries}}
    files = [_strip_label_studio_url(entry.file).replace("\\", "/") for entry in entries]
    matches = _find_best_matches(entries, files, directory, label_by_key)
    if not all(matches) and (renamed_files := _rename_to_disk_names(files, directory)) != files:
        files = renamed_files
        matches = _find_best_matches(entries, files, directory, label_by_key)
    if not all(matches):
        _warn_about_same_name_files(files, matches, directory, label_file_name)
    if not any(matches):
        raise PestzooError(
            f"None of the {len(entries)} images of {label_file_name} is in {directory} or below "
            f"it. The first is {entries[0].file!r}."
        )
    records = []
    for entry, file, paths in zip(entries, files, matches, strict=True):
        if len(paths) > 1:
            raise PestzooError(
                f"{entry.file!r} in {label_file_name} could be {paths[0]} or {paths[1]}. Write "
                "each image's directory and extension in the label file."
            )
        path = paths[0] if paths else directory / file
        records.append(Record(path, entry.label, entry.split, group=entry.group))
    return records


def report_unlisted_images(records: Sequence[Record], directory: Path) -> None:
    """Warn about the images below `directory` that are not among the `records` of a label file.

    Raises:
        PestzooError: Directories named after the classes hold more unlisted images than there are
            records, so the label file may not be the intended source of labels.
    """
    # Unlike `Path.resolve`, `os.path.abspath` removes ".." without accessing the disk.
    listed = {os.path.abspath(record.path) for record in records}  # noqa: PTH100
    images = find_images(directory, log_skipped=True)
    unlisted = [path for path in images if os.path.abspath(path) not in listed]  # noqa: PTH100
    parent_names = [decode_directory_name(path.parent.name) for path in unlisted]
    class_directories = match_labels(parent_names, get_labels(records))
    if sum(name in class_directories for name in parent_names) > len(records):
        raise PestzooError(
            f"{directory} has class directories, and a label file that lists fewer than half of "
            "their images. Pass that file's own path, or move it out of the dataset."
        )
    if unlisted:
        log_warning(
            f"Left out {len(unlisted)} images in total that have no label: "
            f"{format_truncated_list(unlisted, 3)}"
        )


def _strip_label_studio_url(file: str) -> str:
    """Return the path in a Label Studio URL, or any other `file` unchanged."""
    if match := _LOCAL_FILE_URL.fullmatch(file):
        # The path is relative to an unknown root, like an absolute path from another computer.
        return f"/{unquote(match[1])}"
    return match[1] if (match := _UPLOAD_URL.fullmatch(file)) else file


def _split_path(file: str) -> Parts:
    return tuple(part for part in file.split("/") if part not in ("", "."))


def _fold_name(name: str) -> str:
    """Return a key for `name` that ignores letter case and Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold()


def _list_name_keys(name: str) -> list[str]:
    """List the folded names by which a label file may refer to a file: with or without suffix."""
    key = _fold_name(name)
    return [key, key.rpartition(".")[0]] if has_image_suffix(name) else [key]


def _rename_to_disk_names(files: Sequence[str], directory: Path) -> list[str]:
    """Replace each file name that is absent from `directory` with its form on disk.

    Upload servers such as KoboToolbox and Label Studio turn spaces into underscores, drop
    punctuation and may add a hash. A name on disk that another row lists is never a replacement.
    """

    def sanitize_name(name: str) -> str:
        return re.sub(r"[^-\w.]", "", re.sub(r"\s", "_", _fold_name(unquote(name))))

    listed_keys = {_fold_name(file.rpartition("/")[2]) for file in files}
    disk_keys, unlisted_names = set(), defaultdict(set)
    for name in {path.name for path in find_images(directory)}:
        disk_keys.update(keys := _list_name_keys(name))
        for key in keys if listed_keys.isdisjoint(keys) else ():
            unlisted_names[sanitize_name(key)].add(name)

    def rename_file(file: str) -> str:
        parent, separator, name = file.rpartition("/")
        key = sanitize_name(name)
        names = unlisted_names.get(key) or unlisted_names.get(UPLOAD_HASH.sub("", key), set())
        is_replaced = len(names) == 1 and _fold_name(name) not in disk_keys
        return f"{parent}{separator}{min(names)}" if is_replaced else file

    return list(map(rename_file, files))


def _warn_about_same_name_files(
    files: Sequence[str], matches: Matches, directory: Path, label_file_name: str
) -> None:
    """Warn about unmatched images below `directory` that have the name of a missing image."""
    missing_keys = {
        _fold_name(parts[-1])
        for parts, paths in zip(map(_split_path, files), matches, strict=True)
        if parts and not paths
    }
    matched_paths = {path for paths in matches for path in paths}
    candidates = [
        path
        for path in find_images(directory)
        if path not in matched_paths and not missing_keys.isdisjoint(_list_name_keys(path.name))
    ]
    if candidates:
        log_warning(
            f"Some images of {label_file_name} are missing. Files with the same names exist in "
            "other directories, but may be different images: "
            f"{format_truncated_list(candidates, 3)}. To use one, write its directory in the "
            "label file."
        )


def _find_best_matches(
    entries: Sequence[Entry], files: Sequence[str], directory: Path, label_by_key: Mapping[str, str]
) -> Matches:
    """Return the matches of the first strategy that finds over half, or else of the best one."""
    best_matches: Matches = [[] for _ in entries]
    best_count = 0
    for matches in _iter_strategy_matches(entries, files, directory, label_by_key):
        if (count := sum(map(bool, matches))) > best_count:
            best_matches, best_count = matches, count
        if 2 * best_count > len(entries):
            break
    return best_matches


def _iter_strategy_matches(
    entries: Sequence[Entry], files: Sequence[str], directory: Path, label_by_key: Mapping[str, str]
) -> Iterator[Matches]:
    """Yield the matches of each lookup strategy, starting with the most literal one."""
    resolve_path = _create_path_resolver()
    file_parts = list(map(_split_path, files))

    def resolve_all(base: Path, prefix_length: int = 0) -> Matches:
        return [resolve_path(base, parts[prefix_length:]) for parts in file_parts]

    file_system_root = Path("/")
    yield [
        resolve_path(file_system_root if file.startswith("/") else directory, parts)
        for file, parts in zip(files, file_parts, strict=True)
    ]
    # The split's own directory is searched first, since file names often repeat between splits.
    for name, split in find_split_names(list_directory(directory)[0]).items():
        if all(entry.split == split for entry in entries):
            yield _search_recursively(entries, file_parts, directory / name, label_by_key)
    yield resolve_all(directory / "images")
    if all(len(parts) > 1 for parts in file_parts):
        yield resolve_all(directory / "..")
    # If the data has moved or is from another computer, strip ever more of the common prefix.
    is_absolute = PureWindowsPath(files[0]).anchor != ""
    if is_absolute:
        yield resolve_all(directory)
    names_by_level = zip(*(parts[:-1] for parts in file_parts), strict=False)
    for prefix_length, names in enumerate(names_by_level, 1):
        if len(set(names)) > 1:
            break
        if is_absolute or names[0] == directory.resolve().name:
            yield resolve_all(directory, prefix_length)
    yield _search_recursively(entries, file_parts, directory, label_by_key)
    yield resolve_all(directory / "../images")


def _create_path_resolver() -> Callable[[Path, Parts], list[Path]]:
    """Create a function from a base directory and path components to the matching files.

    It ignores letter case and a missing suffix, but prefers an exact name. It caches the directory
    listings for its own lifetime only.
    """

    @cache
    def index_directory(directory: Path) -> dict[tuple[bool, str], list[str]]:
        """Map (is_directory, folded name) to the names in `directory`."""
        index = defaultdict(list)
        subdirectory_names, file_names = list_directory(directory)
        for name in subdirectory_names:
            index[True, _fold_name(name)].append(name)
        for name in file_names:
            for key in _list_name_keys(name):
                index[False, key].append(name)
        return index

    def find_children(parents: list[Path], name: str, *, is_directory: bool) -> list[Path]:
        children = []
        for parent in parents:
            names = index_directory(parent).get((is_directory, _fold_name(name)), [])
            children += [parent / child for child in ([name] if name in names else names)]
        return children

    @cache
    def resolve_directory(base: Path, parts: Parts) -> list[Path]:
        if (exact_path := base.joinpath(*parts)).is_dir():
            return [exact_path]
        if not parts:
            return []
        return find_children(resolve_directory(base, parts[:-1]), parts[-1], is_directory=True)

    def resolve_file(base: Path, parts: Parts) -> list[Path]:
        if not parts:
            return []
        return find_children(resolve_directory(base, parts[:-1]), parts[-1], is_directory=False)

    return resolve_file


def _search_recursively(
    entries: Sequence[Entry],
    file_parts: Sequence[Parts],
    directory: Path,
    label_by_key: Mapping[str, str],
) -> Matches:
    """Match the entries anywhere below `directory`, except in another class's or split's directory.

    Args:
        entries: The entries to match.
        file_parts: The components of each entry's path, which must be the end of a file's path.
        directory: The directory to search.
        label_by_key: The label that each normalized directory name denotes.
    """

    @cache
    def find_directory_label(names: Parts) -> str | None:
        keys = (normalize_label(decode_directory_name(name)) for name in reversed(names))
        return next((label_by_key[key] for key in keys if key in label_by_key), None)

    # The key is the folded end of a path, and the label of the class directory above that end.
    index: dict[tuple[Parts, str | None], list[Path]] = defaultdict(list)
    lengths = {len(parts) for parts in file_parts}
    images = list(find_images(directory))
    for path in images:
        *parent_names, name = path.parts[len(directory.parts) :]
        for length in lengths:
            start = max(0, len(parent_names) + 1 - length)
            parent_keys = tuple(map(_fold_name, parent_names[start:]))
            label = find_directory_label(tuple(parent_names[:start]))
            for key in _list_name_keys(name):
                index[(*parent_keys, key), label].append(path)

    keys = [tuple(map(_fold_name, parts)) for parts in file_parts]
    in_class = [index.get((key, entry.label), []) for entry, key in zip(entries, keys, strict=True)]
    outside_classes = [index.get((key, None), []) for key in keys]
    # If most images are in their class directory and names repeat outside the class directories,
    # a match outside them is probably a different image.
    requires_class_directory = 2 * sum(map(bool, in_class)) > len(entries) and any(
        inside and outside for inside, outside in zip(in_class, outside_classes, strict=True)
    )
    matches = [
        inside if requires_class_directory and len(key) == 1 else inside + outside
        for key, inside, outside in zip(keys, in_class, outside_classes, strict=True)
    ]
    matches = _filter_by_split_directory(entries, matches, directory)
    return _drop_outlier_matches(entries, file_parts, matches, images)


def _filter_by_split_directory(
    entries: Sequence[Entry], matches: Matches, directory: Path
) -> Matches:
    """Keep the matches in each entry's own split directory, unless the label file re-splits them.

    The label file re-splits the images if under half of some split are in that split's directory.
    """
    get_split = cache(lambda parent: find_outermost_split(parent.parts[len(directory.parts) :]))
    split_matches = [
        [path for path in paths if entry.split and get_split(path.parent) == entry.split]
        for entry, paths in zip(entries, matches, strict=True)
    ]

    def count_by_split(candidates: Matches) -> Counter[Split | None]:
        pairs = zip(entries, candidates, strict=True)
        return Counter(entry.split for entry, paths in pairs if paths)

    total_counts, inside_counts = count_by_split(matches), count_by_split(split_matches)
    if any(2 * count < total_counts[split] for split, count in inside_counts.items()):
        return matches
    return [
        inside if entry.split in inside_counts else paths
        for entry, inside, paths in zip(entries, split_matches, matches, strict=True)
    ]


def _drop_outlier_matches(
    entries: Sequence[Entry],
    file_parts: Sequence[Parts],
    matches: Matches,
    images: Collection[Path],
) -> Matches:
    """Drop the few matches of bare file names that lie outside the usual directory.

    The usual directory is the most common one overall or per label, whichever leaves fewer
    outliers. `images` are all images in the searched directory.
    """
    parents = {
        index: paths[0].parent
        for index, paths in enumerate(matches)
        if len(paths) == len(file_parts[index]) == 1
    }

    def find_outliers(*, per_label: bool) -> list[int]:
        pairs = {
            index: (entries[index].label if per_label else None, parent)
            for index, parent in parents.items()
        }
        # In reverse order, each label's most common directory is the last to be assigned.
        usual_parents = dict(pair for pair, _ in reversed(Counter(pairs.values()).most_common()))
        return [index for index, (label, parent) in pairs.items() if parent != usual_parents[label]]

    outliers = min(find_outliers(per_label=False), find_outliers(per_label=True), key=len)
    if len(outliers) > min(_MAX_OUTLIER_MATCHES, len(parents) / 5):
        return matches
    # Several matches that make up a whole directory, such as a second memory card, are genuine.
    image_counts = Counter(path.parent for path in images)
    outlier_counts = Counter(parents[index] for index in outliers)
    whole_directories = {
        parent for parent, count in outlier_counts.items() if 1 < count == image_counts[parent]
    }
    dropped = {index for index in outliers if parents[index] not in whole_directories}
    return [[] if index in dropped else paths for index, paths in enumerate(matches)]
