"""The tables and sentences of a certification."""

from collections.abc import Sequence
from typing import Any

from advhub.report.comparison import Comparison
from advhub.report.formatting import format_interval, format_percent, format_target
from advhub.report.table import Table, TableCell, append_error_count, make_number_cell
from advhub.results.run import Run

LEGEND = (
    "Certified accuracy: the share of all images that the smoothed model classifies correctly everywhere "
    "within the radius, and its 95% interval. An abstention counts as wrong."
)
LIMITATION = (
    "The certificates hold for the majority vote under noise, as the defense smoothing computes it, and not "
    "for the model alone. An image without a certificate may still be robust; audits give an upper bound."
)


def _group_rows(run: Run) -> list[Any]:
    return [rows for _, rows in run.results.groupby(["target", "defense", "sigma"], sort=False)]


def _format_model(row: Any) -> str:
    return f"{format_target(row)}, smoothed with sigma {row.sigma:g}"


def _make_accuracy_cell(row: Any) -> TableCell:
    if row.errors == row.images:
        return TableCell("no result", style="error")
    detail = append_error_count(format_interval(row.certified_low, row.certified_high), row.errors)
    return TableCell(format_percent(row.certified_accuracy), detail)


def build_main_tables(run: Run, comparisons: Sequence[Comparison]) -> list[Table]:
    """Return one table of model × radius for each sigma of `run`. `comparisons` is not read."""
    tables = []
    rows: Any
    for sigma, rows in run.results.groupby("sigma", sort=False):
        radii = [f"radius {radius:g}" for radius in rows.radius.unique()]
        title = f"Certified accuracy with sigma {sigma:g}, on {rows.images.iloc[0]} images"
        table = Table(title, ["model", *radii, "abstains", "votes"])
        for _, model_rows in rows.groupby(["target", "defense"], sort=False):
            first_row = model_rows.iloc[0]
            table.rows.append(
                [
                    TableCell(format_target(first_row)),
                    *map(_make_accuracy_cell, model_rows.itertuples()),
                    TableCell(format_percent(first_row.abstention_rate)),
                    make_number_cell(first_row.queries_mean, ",.0f"),
                ]
            )
        if rows.radius.max() >= first_row.max_radius:
            table.notes.append(
                f"{first_row.max_votes:,} votes certify no radius above {max(first_row.max_radius, 0):.3g}, "
                "whatever the model."
            )
        tables.append(table)
    return tables


def list_findings(run: Run, comparisons: Sequence[Comparison]) -> list[str]:
    """Return each model's accuracy in `run` at its largest certified radius. `comparisons` is not read."""
    findings = []
    for rows in _group_rows(run):
        certified_rows = rows[rows.certified_accuracy > 0]
        if certified_rows.empty:
            findings.append(f"{_format_model(rows.iloc[0])}, has no certified image at these radii.")
            continue
        row = certified_rows.iloc[-1]
        findings.append(
            f"{_format_model(row)}, has a certified accuracy of {format_percent(row.certified_accuracy)} "
            f"(95% interval {format_interval(row.certified_low, row.certified_high)}%) at the L2 radius "
            f"{row.radius:g}, against {format_percent(row.clean_accuracy)} when clean."
        )
    return findings


def describe_threat(run: Run) -> str:
    """Return what the certificates of `run` cover, as a paragraph."""
    return (
        "The attacker may know everything, and change an image in any way within the L2 radius. For each "
        "image, the probability of a false certificate at any radius is at most "
        f"{run.results.alpha.iloc[0]:g}."
    )
