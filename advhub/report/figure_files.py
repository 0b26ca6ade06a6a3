"""Writes figures as PDF or SVG files, for a paper."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from advhub.report import charts
from advhub.report.comparison import Comparison, build_comparisons
from advhub.report.kinds import get_report_kind
from advhub.report.sweeps import find_sweeps
from advhub.results.file_names import UniqueNameAllocator
from advhub.results.paths import write_atomic
from advhub.results.run import Run


def draw_comparison_figures(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, Any]]:
    """Yield the name and Matplotlib figure of each of `comparisons`, and of each sweep in them."""
    for comparison in comparisons:
        yield "comparison", charts.draw_comparison(comparison)
    for sweep in find_sweeps(comparisons):
        yield f"sweep-{sweep.parameter}", charts.draw_sweep(sweep)


def _draw_run_figures(run: Run) -> Iterator[tuple[str, Any]]:
    for chart in get_report_kind(run).draw_charts(run):
        yield chart.name, chart.figure
    for rows in charts.group_curve_rows(run) or ([run.headline] if run.is_audit else []):
        yield "robustness", charts.draw_accuracy_curves(run, rows)
    if charts.has_cost_chart(run):
        yield "cost", charts.draw_cost_chart(run)
    for rows in charts.group_detector_rows(run):
        yield "roc", charts.draw_roc_curves(run, rows)


def write_figure_files(figures: Iterable[tuple[str, Any]], directory: Path, file_format: str) -> list[Path]:
    """Write the named `figures` into `directory` as `file_format` files, and return their paths."""
    allocator = UniqueNameAllocator()
    paths = []
    for name, figure in figures:
        paths.append(directory / f"{allocator.allocate_name(name)}.{file_format}")
        write_atomic(paths[-1], charts.encode_figure(figure, file_format))
    return paths


def write_figures(run: Run, directory: Path, file_format: str = "pdf") -> list[Path]:
    """Write all charts of a run.

    Args:
        run: A finished run.
        directory: The destination. It is created if it is missing.
        file_format: `pdf` (default) or `svg`.

    Returns:
        The files.
    """
    figures = chain(draw_comparison_figures(build_comparisons(run)), _draw_run_figures(run))
    return write_figure_files(figures, directory, file_format)
