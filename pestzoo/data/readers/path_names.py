"""What file and directory names mean: splits, label files, and labels with their escapes."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.files import MAX_NAME_LENGTH
from pestzoo.data.files import is_ignored_file
from pestzoo.data.label_matching import suggest_label
from pestzoo.data.records import Record, Split

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}
# Exports keep all of their images in a directory with one of these names, which is not a class.
IMAGE_DIRECTORY_NAMES = ("images", "imgs", "jpegimages")

_UNLABELED_NAME = re.compile(
    "(nolabels?|(un|not)(labell?ed|sorted|sure|classified|annotated))(data|set|images|photos)?"
)
_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|]|%(?=[0-9A-F]{2})|[. ]\Z')
_WINDOWS_RESERVED_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)")
_SPLIT_AFFIX = "(?:set|data|images?|imgs?|photos|labels?|annotations|list|split| )"
_SPLIT_NAME = re.compile(f"{_SPLIT_AFFIX}{{0,3}}({'|'.join(SPLIT_NAMES)}){_SPLIT_AFFIX}{{0,5}}")
_SPLIT_WORD = re.compile(rf"(?<![^\W_])({'|'.join(SPLIT_NAMES)})(?![^\W_])", re.IGNORECASE)


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> Split | None:
    """Return the split that a name such as "Validation" or "1 train images" denotes, or None."""
    match = _SPLIT_NAME.fullmatch(re.sub(r"[\d\s_.-]+", " ", name.lower()))
    return SPLIT_NAMES[match[1]] if match else None


def find_outermost_split(directory_names: Iterable[str]) -> Split | None:
    """Return the split of the first of `directory_names` that denotes one, or None."""
    return next(filter(None, map(parse_split_name, directory_names)), None)


def find_split_names(names: Collection[str]) -> dict[str, Split]:
    """Map each of `names` that denotes a split to that split.

    Besides the names that `parse_split_name` accepts, this finds groups of names that differ only
    in a split word and include the training split, such as "rice_train" and "rice_test".
    """
    splits = {name: split for name in names if (split := parse_split_name(name))}
    groups: dict[tuple[str, ...], dict[str, Split]] = defaultdict(dict)
    for name in set(names) - splits.keys():
        words = re.split(r"[\W_]+", name.lower())
        if split := next(filter(None, map(SPLIT_NAMES.get, words)), None):
            groups[tuple(word for word in words if word not in SPLIT_NAMES)][name] = split
    for group in groups.values():
        if len(group) > 1 and "train" in group.values():
            splits |= group
    return splits


def is_label_file_name(path: Path) -> bool:
    """Return whether a file or directory is named after a split, labels or annotations."""
    return bool(parse_split_name(path.stem) or re.search("label|annot", path.stem.lower()))


def is_submission_file(path: Path) -> bool:
    """Return whether a file is a competition's submission, whose labels are not ground truth."""
    return bool(re.search("submission(?!s)", path.stem.lower()))


def is_unlabeled_name(name: str) -> bool:
    """Return whether a directory name or label, such as "unsorted", marks unlabeled images."""
    return bool(_UNLABELED_NAME.fullmatch(re.sub(r"[\W\d_]", "", name.lower())))


@lru_cache(maxsize=1024)
def decode_directory_name(name: str) -> str:
    """Return `name` decoded as UTF-8 and in NFC form, independent of locale and file system."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def to_directory_name(label: str) -> str:
    """Return a directory name for `label` that is valid on every platform and reads as a class.

    Unsafe characters are percent-encoded. An empty or overlong name is truncated to
    `MAX_NAME_LENGTH` bytes and gets a hash suffix.
    """
    name = _UNSAFE_CHARACTER.sub(lambda match: _escape_text(match[0]), label)
    # Unescaped, these names would be read back as splits, or as directories without a class.
    name = _SPLIT_WORD.sub(lambda match: _escape_text(match[0][0]) + match[0][1:], name)
    if (
        _WINDOWS_RESERVED_NAME.match(name)
        or is_ignored_file(name)
        or parse_split_name(name)
        or is_unlabeled_name(name)
        or name.lower() in IMAGE_DIRECTORY_NAMES
    ):
        name = _escape_text(name[0]) + name[1:]
    if not 0 < len(name.encode()) <= MAX_NAME_LENGTH:
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]
        name = f"{name.encode()[:MAX_NAME_LENGTH].decode(errors='ignore')}%{digest}"
    return name


def unescape_directory_name(name: str) -> str:
    """Invert `to_directory_name`. A name that it cannot have produced is returned unchanged."""
    label = unquote(name)
    return label if to_directory_name(label) == name else name


def _escape_text(text: str) -> str:
    """Percent-encode every byte of `text`, including letters, which `urllib` would keep."""
    return "".join(f"%{byte:02X}" for byte in text.encode("utf-8", "surrogatepass"))


def require_known_labels(
    records: Iterable[Record], class_names: Collection[str], subject: str, hint: str = ""
) -> None:
    """Check that every label of `records` is one of `class_names`.

    Args:
        records: The records to check.
        class_names: The classes of a model or of a training split.
        subject: The start of the error message, such as "The model has".
        hint: A sentence to append to the error message, with a leading space.

    Raises:
        PestzooError: A label is not in `class_names`.
    """
    unknown_labels = sorted({record.label for record in records}.difference(class_names))
    if unknown_labels:
        raise PestzooError(
            f"{subject} no class {format_truncated_list(map(repr, unknown_labels))}."
            f"{suggest_label(unknown_labels[0], class_names)} Its classes are "
            f"{format_truncated_list(map(repr, class_names), 12)}. Rename the label if it is one "
            f"of those, or move its images out of the data.{hint}"
        )
