"""Prints a run's tables to a terminal."""

import re
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.text import Text

from advhub.report.comparison import build_comparisons
from advhub.report.findings import describe_verdict
from advhub.report.formatting import AUDIT_LEGEND, format_target, list_findings
from advhub.report.kinds import build_summary_tables, get_report_kind
from advhub.report.table import Table, TableCell
from advhub.results.run import Run

_STYLES = {"muted": "dim italic", "strong": "bold", "error": "bold magenta", "": ""}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _make_text(content: str, style: str = "") -> Text:
    """Users' text may contain markup or control codes, which must not be interpreted."""
    return Text(_CONTROL_CHARACTER.sub("?", content), style)


def print_run(run: Run, console: Console | None = None) -> None:
    """Print a run's tables and findings and, for an audit, its sanity checks.

    Args:
        run: A finished run.
        console: The destination. Default: standard output.
    """
    console = console or Console()
    comparisons = build_comparisons(run)
    for table in build_summary_tables(run, comparisons):
        print_table(table, console)
    if not run.is_audit:
        report_kind = get_report_kind(run)
        console.print(Text(report_kind.legend, "dim"))
        console.print()
        for finding in report_kind.list_findings(run, comparisons):
            console.print(_make_text(finding, "bold"))
        console.print(_make_text(describe_verdict(run, comparisons)))
        return
    console.print()
    for _, checks in run.checks.groupby(["target", "defense"], sort=False):
        counts = ", ".join(f"{count} {status}" for status, count in checks.status.value_counts().items())
        console.print(_make_text(f"Sanity checks of {format_target(checks.iloc[0])}: {counts}."))
        for check in checks[checks.status == "failed"].itertuples():
            console.print(_make_text(f"  Failed, {check.check}: {check.detail}", "yellow"))
    methods = dict.fromkeys(method for log in run.manifest.get("tried", {}).values() for method in log)
    if methods:
        console.print(_make_text(f"Tried: {'; '.join(methods)}.", "dim"))
    for finding in list_findings(run):
        console.print(_make_text(finding, "bold"))
    console.print(Text(AUDIT_LEGEND, "dim"))


def _get_cell_style(cell: TableCell) -> str:
    if cell.severity is None:
        return _STYLES[cell.style]
    color = "red" if cell.severity >= 0.5 else "yellow" if cell.severity >= 0.1 else "green"
    return f"bold underline {color}" if cell.style == "strong" else color


def _render_cell(cell: TableCell) -> Text:
    text = Text.assemble(_make_text(cell.text, _get_cell_style(cell)))
    if cell.deviation:
        text.append(f" ±{cell.deviation}")
    annotation_lines = cell.annotation.replace(", ", ",\n")
    return text + _make_text(f"\n{annotation_lines}", "dim") if annotation_lines else text


def _create_grid(table: Table, column_indices: list[int], console: Console) -> tuple[rich.table.Table, int]:
    """Return the columns of `table` at `column_indices` at their full width, and that width."""
    grid = rich.table.Table(box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    for index in column_indices:
        justify: Any = "left" if index < table.text_column_count else "right"
        grid.add_column(_make_text(table.columns[index]), justify=justify, max_width=36, overflow="fold")
    for row in table.all_rows:
        grid.add_row(*(_render_cell(row[index]) for index in column_indices))
    width = Measurement.get(console, console.options.update_width(10_000), grid).maximum
    grid.width = width
    return grid, width


def _split_columns(table: Table, console: Console) -> list[list[int]]:
    """Group the columns so that each group fits a terminal. Every group starts with the text columns."""
    text_indices = list(range(table.text_column_count))
    groups = [list(text_indices)]
    for index in range(table.text_column_count, len(table.columns)):
        is_too_wide = (
            console.is_terminal and _create_grid(table, [*groups[-1], index], console)[1] > console.width
        )
        if is_too_wide and groups[-1] != text_indices:
            groups.append(list(text_indices))
        groups[-1].append(index)
    return groups


def print_table(table: Table, console: Console | None = None) -> None:
    """Print one table. It is split between columns to fit a terminal, and never truncated.

    Args:
        table: The table.
        console: The destination. Default: standard output.
    """
    console = console or Console()
    console.print()
    console.print(_make_text(table.title, "bold"))
    for column_indices in _split_columns(table, console):
        console.print(_create_grid(table, column_indices, console)[0], crop=False)
    for note in table.notes:
        console.print(_make_text(note))
