"""The tables of an audit."""

import math
from typing import Any

from advhub.report.formatting import (
    compute_robust_interval,
    format_budget,
    format_distance,
    format_interval,
    format_percent,
    format_target,
)
from advhub.report.table import CellStyle, Table, TableCell, append_error_count, make_number_cell
from advhub.report.verdicts import read_verdict
from advhub.results.run import Run
from advhub.results.schema import IGNORING_DEFENSE_SUFFIX, WORST_CASE

_EMPTY_CELL = TableCell("")


def _get_attack_style(attack: str) -> CellStyle:
    if attack == WORST_CASE:
        return "strong"
    return "muted" if attack.endswith(IGNORING_DEFENSE_SUFFIX) else ""


def _make_accuracy_cell(row: Any) -> TableCell:
    if row.errors == row.images:
        return TableCell("no result", style="error")
    detail = append_error_count(format_interval(*compute_robust_interval(row)), row.errors)
    return TableCell(format_percent(row.robust_accuracy), detail, style=_get_attack_style(row.attack))


def _format_title(row: Any) -> str:
    goal = "targeted attack" if row.targeted else "attack"
    title = (
        f"{format_target(row)}: accuracy under {goal}; "
        f"{format_percent(row.clean_accuracy)} of {row.images} images when clean"
    )
    median_distance = getattr(row, "median_distance", math.nan)
    if math.isnan(median_distance):
        return title
    if math.isinf(median_distance):
        return f"{title}; most images stay unbroken"
    return f"{title}; median distance to break one {format_distance(median_distance, row.norm)}"


def _append_certified_accuracy(table: Table, worst_cases: dict[str, Any]) -> None:
    accuracies = [getattr(row, "certified_accuracy", math.nan) for row in worst_cases.values()]
    if not all(map(math.isnan, accuracies)):
        cells = [TableCell(format_percent(accuracy), style="strong") for accuracy in accuracies]
        table.rows.append([TableCell("certified lower bound", style="strong"), *cells, _EMPTY_CELL])


def _append_verdicts(table: Table, worst_cases: dict[str, Any]) -> None:
    verdicts = {budget: verdict for budget, row in worst_cases.items() if (verdict := read_verdict(row))}
    if not verdicts:
        return
    verdict_cells = dict.fromkeys(worst_cases, _EMPTY_CELL)
    estimate_cells = dict.fromkeys(worst_cases, _EMPTY_CELL)
    for budget, verdict in verdicts.items():
        verdict_cells[budget] = TableCell(verdict.verdict, style="" if verdict.is_converged else "error")
        estimate = "unknown" if math.isnan(verdict.breakable_count) else f"{verdict.breakable_count:.1f}"
        estimate_cells[budget] = TableCell(estimate)
        table.notes.append(f"At {budget}: {verdict}")
    table.rows.append([TableCell("verdict"), *verdict_cells.values(), _EMPTY_CELL])
    table.rows.append([TableCell("breakable survivors", "estimated"), *estimate_cells.values(), _EMPTY_CELL])


def build_accuracy_tables(run: Run) -> list[Table]:
    """Return one table of attack × eps, with the verdicts, for each model and defense of the audit `run`."""
    tables = []
    rows: Any
    for _, rows in run.results.groupby(["target", "defense", "norm", "targets"], sort=False):
        worst_rows = rows[rows.attack == WORST_CASE]
        worst_cases = {format_budget(row): row for row in worst_rows.itertuples()}
        table = Table(_format_title(worst_rows.iloc[0]), ["attack", *worst_cases, "gradients"])
        bounded_rows = rows.dropna(subset="eps") if worst_rows.eps.notna().any() else rows
        for attack, attack_rows in bounded_rows.groupby("attack", sort=False):
            cells = {format_budget(row): _make_accuracy_cell(row) for row in attack_rows.itertuples()}
            # A worst case's cost already includes the smaller budgets.
            cost = attack_rows.gradients.max() if attack == WORST_CASE else attack_rows.gradients.sum()
            table.rows.append(
                [
                    TableCell(attack, style="strong" if attack == WORST_CASE else ""),
                    *(cells.get(budget, _EMPTY_CELL) for budget in worst_cases),
                    make_number_cell(cost, ".0f"),
                ]
            )
        _append_certified_accuracy(table, worst_cases)
        _append_verdicts(table, worst_cases)
        tables.append(table)
    return tables


def build_stage_tables(run: Run) -> list[Table]:
    """Return one table of the stages' results and total cost, for each model, defense and eps of `run`."""
    count_columns = ["attacked", "broken", "queries", "gradients"]
    tables = []
    stages: Any = run.stages.astype({"eps": float})
    for _, rows in stages.groupby(["target", "defense", "norm", "eps", "targeted"], sort=False, dropna=False):
        first_row = rows.iloc[0]
        goal = ", targeted" if first_row.targeted else ""
        title = f"{format_target(first_row)}: stages at {format_budget(first_row)}{goal}"
        table = Table(title, ["stage", *count_columns, "seconds"])
        for row in rows.itertuples():
            counts = [make_number_cell(getattr(row, column), ",.0f") for column in count_columns]
            table.rows.append([TableCell(row.stage), *counts, make_number_cell(row.seconds, ".2f")])
        tables.append(table)
    return tables
