"""Parsing of any table or JSON file into rows of values, independent of the exporting tool."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from pestzoo._utils.errors import PestzooError
from pestzoo.data.readers.columns import get_column_name, has_image_suffix, split_header
from pestzoo.data.readers.table_io import TABLE_SUFFIXES, read_sheets, read_text

# A (heading, value) pair. In JSON, the heading is the dotted path of its keys.
Cell = tuple[str, str]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".geojson", ".manifest")
READABLE_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
_NON_SPACE = re.compile(r"\S")


def read_generic_rows(path: Path) -> list[list[Cell]]:
    """Return the non-empty cells of each row, or no rows if the file cannot be read.

    In JSON, a row is an item of an outermost list, an entry of an object that is keyed by ids or
    file names, or a whole document.
    """
    try:
        # An undecodable byte changes a value, but not the file's structure.
        if path.suffix.lower() in JSON_SUFFIXES:
            rows = list(_read_json_rows(read_text(path, None, "replace")))
        else:
            rows = list(_read_table_rows(path))
    except PestzooError, OSError, RecursionError:
        return []
    return [[(heading, value) for heading, value in row if value] for row in rows]


def _read_table_rows(path: Path) -> Iterator[list[Cell]]:
    for sheet in read_sheets(path, None, "replace", delimiters=",;\t| "):
        headings, rows = split_header(sheet.rows, {})
        for row in rows:
            yield [(get_column_name(headings, i), cell) for i, cell in enumerate(row.cells)]


def _read_json_rows(text: str) -> Iterator[list[Cell]]:
    """Yield the rows of one or more JSON documents, or the strings of malformed JSON."""
    decoder, index = json.JSONDecoder(), 0
    try:
        while start := _NON_SPACE.search(text, index):
            document, index = decoder.raw_decode(text, start.start())
            yield from _split_rows(document, ())
    except ValueError:
        for value in re.findall(r'"([^"]*)"', text[index:]):
            yield [("file" if has_image_suffix(value) else "(malformed JSON)", value)]


def _split_rows(node: object, keys: tuple[str, ...]) -> Iterator[list[Cell]]:
    """Yield the rows of `node`. Keys may be data: {"1.jpg": "rust"} or {"rust": ["1.jpg"]}."""
    key_heading = ".".join((*keys, "key"))
    if isinstance(node, list):
        yield from (list(_flatten_json(item, keys)) for item in node)
    elif isinstance(node, dict) and all(re.search(r"\d|\.\w{3}", key) for key in node):
        for key, value in node.items():
            yield [(key_heading, key), *_flatten_json(value, (*keys, "*"))]
    elif isinstance(node, dict):
        row: list[Cell] = []
        for key, value in node.items():
            if isinstance(value, list) and value and has_image_suffix(str(value[0])):
                yield from ([(key_heading, key), ("file", str(item))] for item in value)
            elif isinstance(value, list | dict) and len(value) > 1:
                yield from _split_rows(value, (*keys, key))
            else:
                row += _flatten_json(value, (*keys, key))
        yield row


def _flatten_json(node: object, keys: tuple[str, ...]) -> Iterator[Cell]:
    """Yield each scalar under the path of its keys. A key whose value is true is itself a value."""
    if isinstance(node, list):
        for item in node:
            yield from _flatten_json(item, keys)
    elif isinstance(node, dict):
        for key, value in node.items():
            yield from _flatten_json(value, (*keys, key))
    elif node is True and keys[1:]:
        yield ".".join(keys[:-1]), keys[-1]
    elif node is not None:
        yield ".".join(keys), str(node)
