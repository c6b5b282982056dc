"""Detection of a file that labels a directory's images and that no reader has used.

Without this check, site or date directories would become the classes.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from pestzoo._utils.logging import format_option
from pestzoo.data.files import find_files
from pestzoo.data.label_matching import normalize_label
from pestzoo.data.readers.columns import has_image_suffix, matches_role, normalize_heading
from pestzoo.data.readers.errors import UnusedLabelFileError
from pestzoo.data.readers.generic_rows import (
    JSON_SUFFIXES,
    READABLE_SUFFIXES,
    Cell,
    read_generic_rows,
)
from pestzoo.data.readers.image_lookup import UPLOAD_HASH
from pestzoo.data.readers.options import format_columns_option
from pestzoo.data.readers.path_names import is_label_file_name, is_submission_file, parse_split_name
from pestzoo.data.records import UNLABELED, Record, get_labels

# The normalized labels in use for each image's normalized stem. Stems repeat between directories.
LabelsByStem = Mapping[str, set[str]]

_ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
# pestzoo cannot parse these, so only the file's name can show that it holds labels.
_UNPARSED_SUFFIXES = (*_ARROW_SUFFIXES, ".xls", ".ods", ".numbers", ".xml")
# The columns that identify predictions, a run's split.csv and an audit.
_PESTZOO_OUTPUT_HEADINGS = (
    {"confidence", "unsure"},
    {"label", "split", "sha256"},
    {"photos", "counts"},
)
_IDENTIFIER_HEADING = re.compile(".*(id|name|key|number)|no|nr")
_METADATA_HEADING = re.compile(
    ".*(width|height|size|bytes|date|time|timestamp|licen[cs]e|author|photographer|url)"
    "|k?fold|source|iso|make|model|camera|orientation|format|mimetype|filetype"
)
_METADATA_VALUE = re.compile(r"[-+]?\d+[.,]\d*[1-9]\d*|\d+[-/.:]\d+[-/.:]\d+.*")


def require_no_unused_label_file(
    root: Path, records: Sequence[Record], used_files: Collection[Path] = ()
) -> None:
    """Raise `UnusedLabelFileError` if `describe_unused_label_file` finds a file."""
    if description := describe_unused_label_file(root, records, used_files):
        raise UnusedLabelFileError(description)


def describe_unused_label_file(
    root: Path, records: Sequence[Record] = (), used_files: Collection[Path] = ()
) -> str | None:
    """Find a file below `root` that labels its images differently from `records`.

    Args:
        root: The dataset's directory.
        records: The records that were read, if any.
        used_files: The tables that they were read from, or none for class directories.

    Returns:
        An error message with the file's path and the possible fixes, or None.
    """
    files = list(find_files(root))
    suffixes = (*READABLE_SUFFIXES, *_UNPARSED_SUFFIXES)
    candidates = [
        path for path in files if path.name.lower().endswith(suffixes) and path not in used_files
    ]
    if not candidates:
        return None
    images = (path for path in files if has_image_suffix(path.name))
    labels_by_stem: dict[str, set[str]] = {normalize_label(path.stem): set() for path in images}
    keys = {label: normalize_label(label) for label in get_labels(records)}
    for record in (record for record in records if record.label != UNLABELED):
        labels_by_stem.setdefault(normalize_label(record.path.stem), set()).add(keys[record.label])

    for path in candidates:
        is_sidecar = _parse_stem(path.stem) in labels_by_stem
        if is_sidecar or is_submission_file(path):
            continue
        if message := _describe_file(path, labels_by_stem, len(keys), bool(used_files)):
            if used_files:
                message += (
                    f" If {min(used_files)} has the correct labels, move this file out of {root}."
                )
            elif len(keys) > 1:
                depth = format_option("class_depth", max(label.count("/") for label in keys) + 1)
                message += f" If the directories are the classes, pass {depth}."
            return message
    return None


def _describe_file(
    path: Path, labels_by_stem: LabelsByStem, class_count: int, has_label_table: bool
) -> str | None:
    """Return why `path` may hold other labels and how to use it, or None if it cannot."""
    suffix = path.suffix.lower()
    hint = (
        f"pestzoo reads no labels from {suffix} files: export or convert it to a CSV table with "
        "the columns file and label, and pass that table's path."
    )
    if suffix in READABLE_SUFFIXES:
        heading = _find_unused_column(read_generic_rows(path), labels_by_stem, has_label_table)
        if suffix not in JSON_SUFFIXES:
            hint = f"To read it, pass its own path, with {format_columns_option('file', 'label')}."
        return heading and f"{path} names the images, and its {heading!r} may label them. {hint}"
    if has_label_table:
        return None
    has_label_file_name = is_label_file_name(path) or path.name == "metadata.parquet"
    if suffix in _ARROW_SUFFIXES and (has_label_file_name or class_count < 2):
        return (
            f"{path} is a {suffix[1:].title()} file, which pestzoo does not read. Write any images "
            "in it to files, and the labels to a CSV table with the columns file and label."
        )
    return (
        f"{path} has the name of a label file. {hint}"
        if has_label_file_name and labels_by_stem
        else None
    )


def _find_unused_column(
    rows: Sequence[Sequence[Cell]], labels_by_stem: LabelsByStem, requires_label_heading: bool
) -> str | None:
    """Return the heading of a column that may label the images differently, if there is one."""
    columns = defaultdict(list)
    for heading, value in (cell for row in rows for cell in row):
        columns[heading].append(value)
    words = {normalize_heading(word) for heading in columns for word in heading.split(".")}
    file_headings = [
        heading for heading in columns if _is_file_column(heading, columns[heading], labels_by_stem)
    ]
    if not file_headings or any(headings <= words for headings in _PESTZOO_OUTPUT_HEADINGS):
        return None

    # An id column can match numbered images by chance, so a column of file names is preferred.
    file_heading = max(file_headings, key=lambda heading: "." in columns[heading][0])
    other_headings = [heading for heading in columns if heading not in file_headings]
    label_headings = [
        heading
        for heading in other_headings
        if any(matches_role(word, "label") for word in heading.split("."))
    ]
    # COCO's class names are in other rows than its file names, so only the sets are compared.
    labels = set().union(*labels_by_stem.values())
    if len(labels) > 1 and labels <= set(map(normalize_label, columns["categories.name"])):
        return None
    # A camera trap's detector gives every image one label, and its other columns are metadata.
    is_trap_table = any(
        matches_role(heading, "label") and len(set(columns[heading])) == 1
        for heading in label_headings
    )
    heading_groups = [label_headings]
    if not (requires_label_heading or is_trap_table):
        heading_groups.append(other_headings)
    for headings in heading_groups:
        candidates = [
            heading
            for heading in headings
            if _is_categorical(heading, columns[heading], heading in label_headings)
        ]
        unused = [
            heading
            for heading in candidates
            if not _matches_labels(rows, file_heading, heading, labels_by_stem)
        ]
        # If one label column agrees with the labels in use, the file is consistent with them.
        if headings is label_headings and unused != candidates:
            return None
        if unused:
            return unused[0]
    return None


def _parse_stem(value: str) -> str:
    """Return the normalized stem of the image that a path, URL, file name or id may name."""
    names = re.split(r"[\\/=?&#]", unquote(value))
    name = next(filter(has_image_suffix, reversed(names)), None)
    return normalize_label(names[-1] if name is None else name.rpartition(".")[0])


def _find_stem(value: str, stems: Collection[str]) -> str | None:
    """Return the one of `stems` that `value` names, with or without an upload hash."""
    candidates = (_parse_stem(value), _parse_stem(UPLOAD_HASH.sub("", value)))
    return next((stem for stem in candidates if stem in stems), None)


def _is_file_column(heading: str, values: Sequence[str], stems: Collection[str]) -> bool:
    """Return whether the values name half of the images, or half of them name an image."""
    distinct = set(values)
    has_ids = 2 * len(distinct) > len(values) and (
        matches_role(heading, "file") or _IDENTIFIER_HEADING.fullmatch(normalize_heading(heading))
    )
    # Any column of small integers would match the images 1.jpg, 2.jpg and so on.
    names = distinct if has_ids else (v for v in distinct if not normalize_label(v).isdecimal())
    match_count = sum(_find_stem(name, stems) is not None for name in names)
    return match_count >= max(2, min(len(distinct), len(stems)) / 2)


def _is_categorical(heading: str, values: Sequence[str], has_label_heading: bool) -> bool:
    """Return whether a column has repeated values, and is not metadata such as dates or sizes."""
    distinct = set(values)
    is_metadata = (
        _METADATA_HEADING.fullmatch(normalize_heading(heading.rpartition(".")[2]))
        or any(map(_METADATA_VALUE.fullmatch, distinct))
        or all(map(parse_split_name, distinct))
    )
    return 1 < len(distinct) < len(values) and (has_label_heading or not is_metadata)


def _matches_labels(
    rows: Sequence[Sequence[Cell]], file_heading: str, heading: str, labels_by_stem: LabelsByStem
) -> bool:
    """Return whether a column divides the images into the classes in use, under any names."""
    labels_by_value: dict[str, set[str]] = {}
    for row in rows:
        stem = _find_stem(dict(row).get(file_heading, ""), labels_by_stem)
        for value in (normalize_label(value) for name, value in row if name == heading):
            if labels := labels_by_stem.get(stem or ""):
                labels_by_value[value] = labels_by_value.get(value, labels) & labels
    return all(labels_by_value.values()) and (
        1 < len(labels_by_value) <= len(set().union(*labels_by_value.values()))
    )
