"""`pestzoo.audit`, which checks a dataset for problems before training."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pestzoo._utils.errors import require_extra
from pestzoo._utils.files import validate_output_path, write_new_files
from pestzoo.auditing.findings import Audit, DuplicateSet
from pestzoo.auditing.report import render_audit_report
from pestzoo.data.inspection import inspect_images
from pestzoo.data.readers import Data, read_layout
from pestzoo.data.records import Record
from pestzoo.data.shortcuts import find_shortcuts
from pestzoo.data.splits import SPLITS, count_leaked_samples, find_groups_across_splits


def audit(
    data: Data,
    *,
    report: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    class_depth: int | None = None,
    encoding: str | None = None,
    workers: int | None = None,
) -> Audit:
    """Check a dataset for unreadable images, duplicates, leaks, label conflicts and shortcuts.

    Args:
        data: A directory with one subdirectory per class, or a table of files and labels. With
            several sources, a later one overrides the labels of earlier ones. In Python, also
            (path, label) pairs.
        report: The path of a new HTML file that shows the suspected duplicates side by side.
        columns: The names of a table's columns where they are ambiguous, such as
            `{"label": "Species"}`.
        class_depth: The number of directory levels that form a class name: 2 for `crop/disease/`,
            and 1 for `disease/date/`.
        encoding: The text encoding of a label file that is not UTF-8, such as cp1252 or gbk.
        workers: The number of threads that decode images.

    Returns:
        The image counts by split and class, and the problems that were found.

    Raises:
        PestzooError: `data` cannot be read, or `report` already exists or is inside the data.
    """
    require_extra("train", "The audit")
    layout = read_layout(data, columns, class_depth, encoding)
    report_path = None if report is None else validate_output_path(report)
    if report_path:
        layout.require_outside(report_path, "report")
    readable, failures = inspect_images(layout.records, workers)
    result: Audit = {
        "photos": len(layout.records),
        "counts": _count_images(layout.records),
        "unreadable": [
            {"path": str(record.path), "error": str(error)} for record, error in failures
        ],
        "copies": _collect_duplicate_sets(readable),
        "leaked": count_leaked_samples(readable),
        "groups_across_splits": find_groups_across_splits(layout.records),
        "shortcuts": find_shortcuts(readable),
    }
    if report_path:
        write_new_files({report_path: render_audit_report(result, layout, workers)})
    return result


def _count_images(records: Sequence[Record]) -> dict[str, dict[str, int]]:
    """Count `records` by split and then by label. Those without a split are under "all"."""
    pair_counts = Counter((record.split or "all", record.label) for record in records)
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for (split, label), count in sorted(pair_counts.items()):
        counts[split][label] = count
    return {split: counts[split] for split in (*SPLITS, "all") if split in counts}


def _collect_duplicate_sets(records: Sequence[Record]) -> list[DuplicateSet]:
    """Group inspected `records` into sets of duplicates, with leaks and label conflicts first."""
    records_by_id = defaultdict(list)
    for record in records:
        records_by_id[record.duplicate_id].append(record)
    duplicate_sets: list[DuplicateSet] = [
        {
            "photos": [
                {"path": str(record.path), "label": record.label, "split": record.split}
                for record in members
            ],
            "exact": len({record.digest for record in members}) == 1,
            "crosses_splits": len({record.split for record in members}) > 1,
            "conflicting_labels": len({record.label for record in members}) > 1,
        }
        for members in records_by_id.values()
        if len(members) > 1
    ]
    return sorted(
        duplicate_sets,
        key=lambda entry: (not entry["crosses_splits"], not entry["conflicting_labels"]),
    )
