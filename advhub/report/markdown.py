"""Renders tables as GitHub-flavored Markdown."""

import re
from collections.abc import Iterable

from advhub.report.table import Table, TableCell


def escape_markdown(text: str) -> str:
    """Return `text` on one line, such that it is shown literally and mentions no user."""
    escaped = re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(text.split()))
    return escaped.replace("@", "@&#8203;")


def _render_cell(cell: TableCell) -> str:
    text = escape_markdown(cell.text)
    if cell.style == "strong":
        text = f"**{text}**"
    if cell.deviation:
        text += f" ± {cell.deviation}"
    return f"{text} ({escape_markdown(cell.annotation)})" if cell.annotation else text


def _render_table(table: Table) -> str:
    rows = [
        list(map(escape_markdown, table.columns)),
        ["---" if index < table.text_column_count else "---:" for index in range(len(table.columns))],
        *(list(map(_render_cell, row)) for row in table.all_rows),
    ]
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([f"**{escape_markdown(table.title)}**", body, *map(escape_markdown, table.notes)])


def render_markdown(tables: Iterable[Table]) -> str:
    """Return `tables` as Markdown."""
    return "\n\n".join(map(_render_table, tables)) + "\n"
