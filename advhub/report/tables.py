"""The tables that every kind of run has."""

from collections.abc import Sequence
from typing import Any

from advhub.report.audit_tables import build_accuracy_tables
from advhub.report.comparison import Comparison
from advhub.report.comparison_tables import build_comparison_table
from advhub.report.formatting import (
    format_attack,
    format_budget,
    format_class_name,
    format_percent,
    format_target,
)
from advhub.report.table import Table, TableCell, make_number_cell
from advhub.results.run import Run
from advhub.results.schema import NO_DEFENSE, WORST_CASE

_MAX_CLASS_TABLES = 6
_MAX_CLASSES = 10
_MIN_CLASS_IMAGES = 10  # eligible ones; with fewer, a class's 95% interval spans over 50 points


def build_main_tables(run: Run, comparisons: Sequence[Comparison]) -> list[Table]:
    """Return the tables of the `comparisons` of `run`, followed by its accuracy tables if it is an audit."""
    tables = list(map(build_comparison_table, comparisons))
    return tables + build_accuracy_tables(run) if run.is_audit else tables


def select_held_out_rows(run: Run) -> Any:
    """Return the undefended rows of `run` whose target is not in the source or, without any, all of them."""
    undefended = run.results[run.results.defense == NO_DEFENSE]
    return undefended if undefended.white_box.all() else undefended[~undefended.white_box]


def _format_attack(run: Run, row: Any) -> str:
    return f"{row.attack if run.is_audit else format_attack(row)}, {format_budget(row)}"


def build_detector_tables(run: Run) -> list[Table]:
    """Return each detector's rates in `run` and, for fitted detectors, tested attack × fitting attack."""
    if "detection_rate" not in run.results:
        return []
    rows: Any = run.results[run.results.false_alarms.notna() & (run.results.attack != WORST_CASE)]
    tables = []
    for _, detector_rows in rows.groupby(["target", "defense"], sort=False):
        columns = ["attack", "detected", "false alarms", "detected or correct", "ROC AUC"]
        table = Table(f"Detection by {format_target(detector_rows.iloc[0])}", columns)
        for row in detector_rows.itertuples():
            rates = map(format_percent, (row.detection_rate, row.false_alarms, row.detected_or_correct))
            cells = map(TableCell, (_format_attack(run, row), *rates))
            table.rows.append([*cells, make_number_cell(row.roc_auc, ".2f")])
        tables.append(table)
    for target, fitted_rows in rows[(rows.fitted_on != "") & ~rows.adaptive].groupby("target", sort=False):
        fitting_attacks = fitted_rows.drop_duplicates("defense").fitted_on
        table = Table(f"{target}: share detected", ["tested on \\ fitted on", *fitting_attacks])
        for _, case_rows in fitted_rows.groupby("case", sort=False):
            rates = map(format_percent, case_rows.detection_rate)
            table.rows.append(list(map(TableCell, (_format_attack(run, case_rows.iloc[0]), *rates))))
        tables.append(table)
    return tables


def build_class_tables(run: Run) -> list[Table]:
    """Return the most fooled classes in each target's worst row of `run`, if several have enough images."""
    if run.is_certification:
        return []
    rows: Any = run.headline if run.is_audit else select_held_out_rows(run)
    worst = rows.sort_values("rate", ascending=False, kind="stable").drop_duplicates(["target", "defense"])
    tables = [_build_class_table(run, row) for row in worst.head(_MAX_CLASS_TABLES).itertuples()]
    return [table for table in tables if len(table.rows) > 1]


def _build_class_table(run: Run, row: Any) -> Table:
    records = run.record_table.select_records(row, ["label", "prediction", "eligible", "success"])
    classes: Any = records.groupby("label", as_index=False).agg(
        images=("label", "size"), eligible=("eligible", "sum"), successes=("success", "sum")
    )
    classes = classes[classes.eligible >= _MIN_CLASS_IMAGES]
    classes = classes.assign(rate=classes.successes / classes.eligible)
    classes = classes.sort_values(["rate", "successes"], ascending=False)
    title = f"{format_target(row)}: {_format_attack(run, row)}"
    if len(classes) > _MAX_CLASSES:
        title += f"; the {_MAX_CLASSES} most fooled of {len(classes)} classes with enough images"
    table = Table(title, ["class", "most often becomes", "images", "fooled"], text_column_count=2)
    for counts in classes.head(_MAX_CLASSES).itertuples():
        predictions = records.prediction[records.success & (records.label == counts.label)]
        table.rows.append(
            [
                TableCell(format_class_name(run, counts.label)),
                TableCell(format_class_name(run, predictions.mode().iloc[0]) if len(predictions) else ""),
                TableCell(str(counts.images)),
                TableCell(
                    format_percent(counts.rate),
                    count=f"{counts.successes}/{counts.eligible}",
                    severity=counts.rate,
                ),
            ]
        )
    return table
