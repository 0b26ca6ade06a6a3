"""The charts of the HTML report and of the figure files. Matplotlib is imported when one is drawn."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from advhub.component_spec import parse_number
from advhub.errors import InputError
from advhub.metrics import Array, compute_wilson_interval
from advhub.report.comparison import Comparison
from advhub.report.comparison_summary import summarize_method
from advhub.report.comparison_tables import format_title
from advhub.report.formatting import (
    compute_robust_interval,
    format_attack,
    format_budget,
    format_distance,
    format_target,
)
from advhub.report.methods import Method
from advhub.report.sweeps import Sweep
from advhub.report.tables import select_held_out_rows
from advhub.results.run import Run
from advhub.results.schema import WORST_CASE

_METRIC_LABELS = {"rate": "success rate", "robust_accuracy": "robust accuracy"}
_MARKERS = "osD^vP<>X*"
_MAX_SERIES = len(_MARKERS)
_MAX_EPS_TICKS = 7
_MAX_LABEL_LENGTH = 70
_MIN_LOG_SCALE_RATIO = 16


class Chart(NamedTuple):
    """A Matplotlib `figure`, with the stem of its file's name and the heading of its section."""

    name: str
    heading: str
    figure: Any


def _create_axes(height: float) -> Any:
    from advhub.figures import create_subplots

    return create_subplots(size=(5.2, height))[1][0]


def _create_chart(row_groups: Iterable[Any]) -> tuple[Any, list[Any]]:
    """Return the axes of a new figure, and the groups of rows that fit in its legend."""
    series = list(islice(row_groups, _MAX_SERIES))
    return _create_axes(3.2 + 0.18 * len(series)), series


def _format_label(text: str, targeted: bool = False, max_length: int = _MAX_LABEL_LENGTH) -> str:
    from advhub.figures import escape_label

    return escape_label(f"{text}, targeted" if targeted else text, max_length)


def _format_as_percent(axis: Any) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:.0%}")


def _finish_chart(axes: Any) -> Any:
    axes.figure.legend(loc="outside lower center", frameon=False, fontsize=8)
    axes.grid(alpha=0.25)
    _format_as_percent(axes.yaxis)
    axes.set_ylim(-0.02, 1.02)
    return axes.figure


def encode_figure(figure: Any, file_format: str = "svg") -> bytes:
    """Return the Matplotlib `figure` as a reproducible file in `file_format`: `svg` or `pdf`."""
    import matplotlib

    buffer = io.BytesIO()
    # Publishers reject Type 3 fonts, Matplotlib's default for PDF.
    parameters: Any = {"svg.fonttype": "none", "svg.hashsalt": "advhub", "pdf.fonttype": 42}
    with matplotlib.rc_context(parameters), warnings.catch_warnings():
        if file_format == "svg":  # the viewer renders the text, so a glyph that Matplotlib lacks is no loss
            warnings.simplefilter("ignore")
        figure.savefig(
            buffer, format=file_format, metadata={"Date" if file_format == "svg" else "CreationDate": None}
        )
    return buffer.getvalue()


def _set_title(axes: Any, comparison: Comparison) -> None:
    axes.figure.suptitle(textwrap.fill(_format_label(format_title(comparison), max_length=160), 70), size=9)


def _list_means(comparison: Comparison, methods: Iterable[Method]) -> Any:
    """Return three arrays: the means of `methods`, and the bounds of their 95% intervals."""
    summaries = [summarize_method(comparison, method) for method in methods]
    return np.array([[summary[name] for summary in summaries] for name in ("mean", "mean_low", "mean_high")])


def draw_comparison(comparison: Comparison) -> Any:
    """Return a figure with each method's mean and 95% interval in `comparison`."""
    methods = comparison.methods
    axes = _create_axes(1.2 + 0.28 * len(methods))
    means, lows, highs = _list_means(comparison, methods)
    positions = range(len(methods))
    axes.hlines(positions, lows, highs, alpha=0.5)
    axes.plot(means, positions, "o", clip_on=False)
    axes.set_yticks(
        positions, [_format_label(comparison.format_label(method), max_length=40) for method in methods]
    )
    axes.set(xlim=(0, 1), ylim=(len(methods) - 0.5, -0.5))
    axes.set_xlabel(f"mean {_METRIC_LABELS[comparison.metric]}, with 95% intervals")
    axes.grid(alpha=0.25, axis="x")
    _format_as_percent(axes.xaxis)
    _set_title(axes, comparison)
    return axes.figure


def _position_values(texts: list[str]) -> dict[str, float]:
    """Return the x coordinate of each swept value: its number or, unless all are numbers, its index."""
    try:
        return {text: parse_number(text) for text in texts}
    except InputError:
        return {text: index for index, text in enumerate(texts)}


def draw_sweep(sweep: Sweep) -> Any:
    """Return a figure with the mean against the parameter of `sweep`, for up to ten curves."""
    axes, series = _create_chart(sweep.curves.items())
    positions = _position_values(list(dict.fromkeys(value for _, points in series for value in points)))
    for (label, points), marker in zip(series, _MARKERS, strict=False):
        values = sorted(points, key=positions.__getitem__)
        means, lows, highs = _list_means(sweep.comparison, (points[value] for value in values))
        coordinates = [positions[value] for value in values]
        (line,) = axes.plot(coordinates, means, marker=marker, markersize=4, label=_format_label(label))
        axes.vlines(coordinates, lows, highs, color=line.get_color(), alpha=0.35)
    if 0 < _MIN_LOG_SCALE_RATIO * min(positions.values()) <= max(positions.values()):
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(positions) <= _MAX_SERIES:
        axes.set_xticks(list(positions.values()), [_format_label(text, max_length=16) for text in positions])
    metric_label = _METRIC_LABELS[sweep.comparison.metric]
    axes.set(xlabel=_format_label(sweep.parameter), ylabel=f"mean {metric_label}, with 95% intervals")
    _set_title(axes, sweep.comparison)
    return _finish_chart(axes)


def group_curve_rows(run: Run) -> list[Any]:
    """Return the rows of `run` for `draw_accuracy_curves`: a group for each norm that has several eps."""
    rows = run.headline
    if not rows.white_box.all():
        rows = rows[~rows.white_box]
    return [group for _, group in rows.dropna(subset="eps").groupby("norm") if group.eps.nunique() > 1]


def draw_accuracy_curves(run: Run, rows: Any) -> Any:
    """Plot robust accuracy against eps.

    Args:
        run: The run.
        rows: Rows of its results that have one norm.

    Returns:
        The figure, with up to ten curves. Each is the mean over the seeds.
    """
    norm = rows.norm.iloc[0]
    groups = rows.groupby(
        ["attack", "source", "fusion", "weights", "target", "defense", "targets"], sort=False
    )
    axes, series = _create_chart(group for _, group in groups)
    for curve_rows in series:
        first_row = curve_rows.iloc[0]
        curve = curve_rows.groupby("eps", as_index=False)[["robust_accuracy", "images", "errors"]].mean()
        label = format_target(first_row)
        if run.is_certification:
            label += f", certified with sigma {first_row.sigma:g}"
        elif not run.is_audit:
            label += f", {first_row.attack} on {first_row.source}"
        (line,) = axes.plot(
            [0, *curve.eps],
            [first_row.clean_accuracy, *curve.robust_accuracy],
            "o-",
            markersize=4,
            label=_format_label(label, first_row.targeted),
        )
        low, high = np.reshape([compute_robust_interval(row) for row in curve.itertuples()], (-1, 2)).T
        axes.vlines(curve.eps, low, high, color=line.get_color(), alpha=0.35)
    budgets = sorted(set(rows.eps.dropna()))
    if len(budgets) <= _MAX_EPS_TICKS:
        axes.set_xticks([0, *budgets], ["0", *(format_distance(eps, norm) for eps in budgets)])
    axes.set(xlabel=f"eps ({_format_label(norm)})", ylabel="accuracy, with 95% intervals")
    return _finish_chart(axes)


def draw_patch_curves(rows: Any) -> Any:
    """Return a figure of success against area, for one group of `artifacts.group_patch_rows`."""
    axes, series = _create_chart(group for _, group in rows.groupby("attack", sort=False))
    for curve, marker in zip(series, _MARKERS, strict=False):
        (line,) = axes.plot(curve.eps, curve.rate, marker=marker, label=_format_label(curve.attack.iloc[0]))
        axes.vlines(curve.eps, curve.rate_low, curve.rate_high, color=line.get_color(), alpha=0.35)
    axes.set(xlabel="area", ylabel="success rate, with 95% intervals", xlim=(0, None))
    _format_as_percent(axes.xaxis)
    return _finish_chart(axes)


def has_cost_chart(run: Run) -> bool:
    """Return whether `run` is a transfer test with several attacks whose cost is known."""
    return run.kind == "transfer" and run.results.dropna(subset="gradients").attack.nunique() > 1


def draw_cost_chart(run: Run) -> Any:
    """Return a figure of mean success against gradients, for up to ten attacks of the transfer `run`."""
    groups = select_held_out_rows(run).groupby(["attack", "eps", "norm", "targets"], sort=False, dropna=False)
    axes, series = _create_chart(rows for _, rows in groups)
    for rows, marker in zip(series, _MARKERS, strict=False):
        first_row = rows.iloc[0]
        label = _format_label(f"{first_row.attack}, {format_budget(first_row)}", first_row.targeted)
        axes.plot(max(rows.gradients.mean(), 1), rows.rate.mean(), marker, label=label, clip_on=False)
    axes.set(xscale="log", xlabel="gradients for each image", ylabel="mean success")
    return _finish_chart(axes)


def draw_query_curves(title: str, curves: Iterable[tuple[str, int, Array, int]]) -> Any:
    """Plot the success rate against the number of queries.

    Args:
        title: The victim and the threat.
        curves: For each of up to ten attacks: its label, its budget, the sorted query counts of its
            successes, and the number of eligible images.

    Returns:
        The figure.
    """
    axes, series = _create_chart(curves)
    for label, max_queries, queries, eligible_count in series:
        budgets = np.unique([1, *queries[queries > 0], max_queries])
        counts = np.searchsorted(queries, budgets, "right")
        rates = counts / (eligible_count or np.nan)
        (line,) = axes.step(budgets, rates, ".-", where="post", markersize=3, label=_format_label(label))
        low, high = np.transpose([compute_wilson_interval(count, eligible_count) for count in counts])
        axes.fill_between(budgets, low, high, step="post", color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="queries for each image", ylabel="success rate, with 95% intervals")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    axes.figure.suptitle(textwrap.fill(_format_label(title, max_length=160), 70), size=9)
    return _finish_chart(axes)


def group_detector_rows(run: Run) -> Iterator[Any]:
    """Yield the rows of the results of each detector of `run`, for `draw_roc_curves`."""
    if "clean_alarm" in run.record_table.blocks.schema.names:
        for _, rows in run.results.groupby(["target", "defense"], sort=False):
            if run.record_table.select_records(rows.iloc[0], ["clean_alarm"]).clean_alarm.notna().any():
                yield rows


def draw_roc_curves(run: Run, detector_rows: Any) -> Any:
    """Return a figure of the ROC curves of up to ten of `detector_rows`, which are results of `run`."""
    has_curve = (detector_rows.errors < detector_rows.images) & (detector_rows.attack != WORST_CASE)
    axes, series = _create_chart(detector_rows[has_curve].itertuples())
    false_alarm_rates = np.linspace(0, 1, 201)
    for row in series:
        columns = ["status", "label", "clean_prediction", "clean_alarm", "alarm"]
        records = run.record_table.select_records(row, columns).dropna(subset="clean_alarm")
        records = records[records.status == "ok"]
        alarms = np.sort(records.alarm[records.clean_prediction == records.label])
        thresholds = np.quantile(records.clean_alarm, 1 - false_alarm_rates, method="higher")
        detection_rates = 1 - np.searchsorted(alarms, thresholds, "right") / max(len(alarms), 1)
        label = format_attack(row)
        if row.eps > 0:
            label += f", eps {row.eps:.3g}"
        axes.step(false_alarm_rates, detection_rates, where="post", label=_format_label(label))
    axes.plot([0, 1], [0, 1], ":", color="grey")
    _format_as_percent(axes.xaxis)
    axes.set(xlabel="false alarms", ylabel="detected")
    return _finish_chart(axes)
