"""Format Markdown tables, and insert them between the markers of a docs page."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

_MARKED_BLOCK = re.compile(r"(?P<start><!-- (?P<words>[\w ]+) -->\n).*?(?P<end><!-- end -->)", re.S)


def format_row(cells: Iterable[object]) -> str:
    """Format `cells` as one row of a Markdown table, without a trailing newline."""
    return f"| {' | '.join(map(str, cells))} |"


def format_header(titles: Sequence[object]) -> str:
    """Format `titles` as a table's header and delimiter rows, without a trailing newline."""
    return f"{format_row(titles)}\n{'|---' * len(titles)}|"


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows`, of which the first is the header, as a table with a trailing newline."""
    header, *body = rows
    return "\n".join([format_header(header), *map(format_row, body), ""])


def fill_tables(page: Path, render_table: Callable[..., str]) -> str:
    """Return the text of `page` with its generated tables rendered again.

    Args:
        page: A Markdown file. Each generated table starts after a line `<!-- WORDS -->` and ends
            before `<!-- end -->`.
        render_table: Takes the words of a start marker as arguments, and returns that table.
    """
    return _MARKED_BLOCK.sub(
        lambda match: match["start"] + render_table(*match["words"].split()) + match["end"],
        page.read_text("utf-8"),
    )


def update_page(page: Path, render_table: Callable[..., str]) -> None:
    """Overwrite the generated tables of `page` with the output of `render_table`."""
    page.write_text(fill_tables(page, render_table), "utf-8")
