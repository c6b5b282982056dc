"""Helpers that write label tables and summarize what `read_layout` reads from them."""

import csv
import io

from pestzoo.data.readers import read_layout


def format_csv(rows, delimiter=",", **options):
    """Return `rows` as CSV text. `options` are passed to `csv.writer`."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return buffer.getvalue()


def write_table(directory, content, name="labels.csv"):
    """Write text or bytes to `directory / name`, creating its parents, and return that path."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_rows(data, **columns):
    """Return the relative path, label, split and group of each record of `data`."""
    layout = read_layout(data, columns)
    return [
        [layout.format_relative_path(record.path), record.label, record.split, record.group or ""]
        for record in layout.records
    ]


def read_labels(data, **options):
    """Return the label of each file name in `data`. `options` are passed to `read_layout`."""
    return {record.path.name: record.label for record in read_layout(data, **options).records}
