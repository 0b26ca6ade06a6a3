"""The findings, tables and curves of a black-box audit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from advhub.metrics import Array, compute_wilson_interval
from advhub.report import charts, formatting
from advhub.report.comparison import Comparison
from advhub.report.comparison_tables import build_comparison_table
from advhub.report.formatting import format_interval, format_percent, format_target, format_threat
from advhub.report.table import Table, TableCell, make_number_cell
from advhub.results.run import Run

LEGEND = (
    "The share fooled within each number of queries, of the images that the victim gets right when clean. "
    "Small figures are 95% intervals. In the mean and median, a failure counts with all that it spent."
)
LIMITATION = (
    "A stronger attack, or closer surrogates, may need fewer queries. An attacker who knows the victim can "
    "do better; advhub audit measures that."
)

_PANEL_COLUMNS = ["target", "defense", "norm", "eps", "targets"]  # one table and one chart for each value


def _group_rows(run: Run) -> list[list[Any]]:
    return [list(rows.itertuples()) for _, rows in run.results.groupby(_PANEL_COLUMNS, sort=False)]


def _format_title(rows: Sequence[Any]) -> str:
    widest = max(rows, key=lambda row: row.max_queries)
    return f"{format_target(widest)}: {format_threat(widest)}"


def _list_success_queries(run: Run, row: Any) -> tuple[Array, int]:
    """Return the sorted query counts of the successes of `row`, and the number of eligible images."""
    records = run.record_table.select_records(row, ["queries", "eligible", "success"])
    return np.sort(records.queries[records.success].to_numpy()), int(records.eligible.sum())


def _make_rate_cell(success_count: int, eligible_count: int) -> TableCell:
    if not eligible_count:
        return TableCell("–")
    rate = success_count / eligible_count
    interval = format_interval(*compute_wilson_interval(success_count, eligible_count))
    return TableCell(
        format_percent(rate), count=f"{success_count}/{eligible_count}", severity=rate, interval=interval
    )


def _build_query_table(run: Run, rows: Sequence[Any]) -> Table:
    max_queries = int(max(row.max_queries for row in rows))
    budgets = sorted({10**power for power in range(len(str(max_queries)))} | {max_queries})
    headings = ["1 query", *(f"{budget:,} queries" for budget in budgets[1:])]
    table = Table(_format_title(rows), ["attack", *headings, "mean queries", "median"])
    for row in rows:
        queries, eligible_count = _list_success_queries(run, row)
        cells = [TableCell(row.attack, f"{row.errors} errors" if row.errors else "")]
        cells += [_make_rate_cell(int((queries <= budget).sum()), eligible_count) for budget in budgets]
        table.rows.append(
            [*cells, make_number_cell(row.queries_mean, ".1f"), make_number_cell(row.queries_median, "g")]
        )
    return table


def _build_total_table(run: Run) -> Table:
    table = Table("Queries sent", ["victim", "in the records", "checks and repeats", "total"])
    for name, counts in run.manifest["queries"].items():
        values = (counts["attacks"], counts["total"] - counts["attacks"], counts["total"])
        table.rows.append([TableCell(name), *(TableCell(f"{value:,}") for value in values)])
    return table


def build_main_tables(run: Run, comparisons: Sequence[Comparison]) -> list[Table]:
    """Return each victim's success against queries in `run`, its `comparisons`, and the queries sent."""
    query_tables = [_build_query_table(run, rows) for rows in _group_rows(run)]
    comparison_tables = [build_comparison_table(item) for item in comparisons if item.methods[1:]]
    return [*query_tables, *comparison_tables, _build_total_table(run)]


def list_findings(run: Run, comparisons: Sequence[Comparison]) -> list[str]:
    """Return the best attack on each victim of `run` under each threat. `comparisons` is not read."""
    findings = []
    for rows in _group_rows(run):
        eligible_rows = [row for row in rows if row.eligible]
        if eligible_rows:
            best = max(eligible_rows, key=lambda row: (row.rate, -row.queries_mean))
            findings.append(
                f"{formatting.describe_transfer_row(best)} Queries for each image: mean "
                f"{best.queries_mean:.1f}, median {best.queries_median:g}."
            )
    return findings or ["No image was eligible, so there is no finding."]


def describe_threat(run: Run) -> str:
    """Return the attacker's access, surrogates, budgets and goal in `run`."""
    access = run.results.access.iloc[0]
    visible = {"scores": "all class scores", "labels": "the predicted class"}.get(
        access, f"the {access} probabilities"
    )
    surrogates = ", ".join(run.manifest["surrogates"])
    knowledge = (
        f"The attacker may send {run.results.max_queries.max():,} queries per image, and sees {visible}. "
        + (f"It owns the surrogates {surrogates}." if surrogates else "It has no surrogate.")
    )
    return formatting.describe_threat(run, knowledge)


def draw_charts(run: Run) -> Iterator[charts.Chart]:
    """Yield success against queries, for each victim of `run` under each threat."""
    for rows in _group_rows(run):
        curves = [(row.attack, row.max_queries, *_list_success_queries(run, row)) for row in rows]
        figure = charts.draw_query_curves(_format_title(rows), curves)
        yield charts.Chart("queries", "Success against queries", figure)
