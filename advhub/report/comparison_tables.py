"""Formats comparisons as tables."""

import math
from collections.abc import Mapping
from dataclasses import replace

from advhub.report.comparison import Comparison, list_labels
from advhub.report.estimates import Estimate
from advhub.report.formatting import compute_robust_interval, format_interval, format_percent
from advhub.report.methods import Method, MethodCell
from advhub.report.table import Table, TableCell, make_number_cell
from advhub.results.schema import NO_DEFENSE, WORST_CASE

_MIN_IMAGES_FOR_DECIMAL = 100
_TIE_TOLERANCE = 1e-9
_EMPTY_CELL = TableCell("")
_METRIC_TITLES = {"rate": "Success rate", "robust_accuracy": "Robust accuracy"}
_COST_FORMATS = {"gradients": ",.0f", "seconds": ".3f", "rmsd": ".1f"}


def format_title(comparison: Comparison) -> str:
    """Return the metric of `comparison`, and all that its rows have in common."""
    method = comparison.methods[0]
    preposition = "from" if "attack" in comparison.varying_fields else "on"
    labels = {
        "attack": f" of {method.attack}",
        "source": f" {preposition} {method.source}" if method.source else "",
        "threat": f", {method.threat}",
        "defense": "" if method.defense == NO_DEFENSE else f", defense {method.defense}",
    }
    if comparison.metric == "robust_accuracy":
        labels["attack"] = " in the worst case" if method.attack == WORST_CASE else f" under {method.attack}"
    common_labels = "".join(text for field, text in labels.items() if field not in comparison.varying_fields)
    image_counts = sorted({row.images for method in comparison.methods for row in method.rows})
    return f"{_METRIC_TITLES[comparison.metric]}{common_labels}, {' or '.join(map(str, image_counts))} images"


def count_decimals(comparison: Comparison) -> int:
    """Return the decimals of percentages in `comparison`: 1 with seeds or many images, else 0."""
    has_seeds = hasattr(comparison.methods[0].rows[0], "seed")
    return int(has_seeds or comparison.methods[0].rows[0].images >= _MIN_IMAGES_FOR_DECIMAL)


def _make_estimate_cell(estimate: Estimate, comparison: Comparison) -> TableCell:
    decimals = count_decimals(comparison)
    deviation = estimate.standard_deviation
    return TableCell(
        format_percent(estimate.value, decimals),
        deviation="" if math.isnan(deviation) else f"{100 * deviation:.1f}",
        interval=format_interval(*estimate.compute_interval()),
        severity=estimate.value if comparison.metric == "rate" else 1 - estimate.value,
    )


def _make_target_cell(cell: MethodCell, comparison: Comparison) -> TableCell:
    if cell.is_empty:
        return TableCell("none eligible", style="muted")
    if math.isnan(cell.estimate.value):
        return TableCell("error", style="error")
    warnings = [cell.verdict_warning, f"{cell.error_count} errors" if cell.error_count else ""]
    result = replace(_make_estimate_cell(cell.estimate, comparison), detail=", ".join(filter(None, warnings)))
    row = cell.rows[0]
    if len(cell.rows) == 1 and comparison.metric == "rate":  # the interval that results.csv has
        interval = format_interval(row.rate_low, row.rate_high)
        result = replace(result, interval=interval, count=f"{row.successes}/{row.eligible}")
    elif len(cell.rows) == 1:
        result = replace(result, interval=format_interval(*compute_robust_interval(row)))
    if cell.is_white_box:
        return replace(result, text=f"[{result.text}]", severity=None, style="muted")
    return result


def _emphasize_best(cells: list[TableCell], values: Mapping[int, float]) -> list[TableCell]:
    """Set the highest of `values`, by row index, in bold. A cell with a warning does not compete."""
    candidates = {
        index: value for index, value in values.items() if not (cells[index].detail or math.isnan(value))
    }
    if len(candidates) < 2:
        return cells
    threshold = max(candidates.values()) - _TIE_TOLERANCE
    return [
        replace(cell, style="strong") if candidates.get(index, -1) >= threshold else cell
        for index, cell in enumerate(cells)
    ]


def _are_ranked(comparison: Comparison) -> bool:
    return len(list_labels(comparison.methods, "threat")) == 1


def _build_target_column(comparison: Comparison, target: str) -> list[TableCell]:
    cells = [
        _make_target_cell(method.cells[target], comparison) if target in method.cells else _EMPTY_CELL
        for method in comparison.methods
    ]
    values = {
        index: method.cells[target].estimate.value
        for index, method in enumerate(comparison.methods)
        if target in comparison.select_cells(method)
    }
    return _emphasize_best(cells, values) if _are_ranked(comparison) else cells


def _have_same_targets(comparison: Comparison) -> bool:
    target_sets = {frozenset(comparison.select_cells(method)) for method in comparison.methods}
    return len(target_sets - {frozenset()}) <= 1


def _build_mean_column(comparison: Comparison) -> list[TableCell]:
    means = list(map(comparison.compute_mean, comparison.methods))
    cells = [
        replace(_make_estimate_cell(mean, comparison), detail=", ".join(comparison.list_warnings(method)))
        if mean
        else TableCell("–", style="muted")
        for method, mean in zip(comparison.methods, means, strict=True)
    ]
    if not (_are_ranked(comparison) and _have_same_targets(comparison)):
        return cells
    return _emphasize_best(cells, {index: mean.value for index, mean in enumerate(means) if mean})


def format_points(fraction: float, decimals: int) -> str:
    """Format `fraction` as signed percentage points with `decimals`."""
    return f"{100 * fraction:+z.{decimals}f}"


def format_difference_interval(difference: Estimate, decimals: int) -> str:
    """Format the 95% interval of `difference` in percentage points with `decimals`."""
    return " to ".join(format_points(bound, decimals) for bound in difference.compute_difference_interval())


def _make_difference_cell(comparison: Comparison, method: Method) -> TableCell:
    baseline = comparison.find_baseline(method)
    if baseline is None:
        return TableCell("baseline", style="muted")
    difference = comparison.compute_difference(method, baseline)
    if difference is None:
        return TableCell("–", style="muted")
    decimals = count_decimals(comparison)
    details = [format_difference_interval(difference, decimals)]
    shared_targets = list(comparison.pair_cells(method, baseline))
    if len(shared_targets) < max(len(comparison.select_cells(item)) for item in (method, baseline)):
        details.append(
            f"on {shared_targets[0] if len(shared_targets) == 1 else f'{len(shared_targets)} targets'}"
        )
    if len(comparison.baseline_methods) > 1:
        details.append(f"against {comparison.format_label(baseline)}")
    return TableCell(format_points(difference.value, decimals), ", ".join(details))


def _build_cost_columns(comparison: Comparison) -> dict[str, list[TableCell]]:
    columns = {}
    if comparison.metric == "robust_accuracy":
        accuracies = [method.average_column("clean_accuracy") for method in comparison.methods]
        columns["clean"] = [
            TableCell(format_percent(value, count_decimals(comparison))) for value in accuracies
        ]
    for name, format_spec in _COST_FORMATS.items():
        values = [method.average_column(name) for method in comparison.methods]
        if not all(map(math.isnan, values)) and (name != "rmsd" or comparison.metric == "rate"):
            columns["RMSD" if name == "rmsd" else name] = [
                make_number_cell(value, format_spec) for value in values
            ]
    return columns


def _build_accuracy_row(comparison: Comparison) -> list[TableCell]:
    """Return each target's clean accuracy, or nothing if the methods differ in it."""
    cells = []
    for target in comparison.targets:
        methods = [method for method in comparison.methods if target in method.cells]
        texts = {format_percent(method.cells[target].rows[0].clean_accuracy) for method in methods}
        if len(texts) > 1:
            return []
        cells.append(TableCell(texts.pop()))
    return cells


def _list_notes(comparison: Comparison, has_differences: bool) -> list[str]:
    cells = [cell for method in comparison.methods for cell in method.cells.values()]
    sentences = []
    if comparison.is_white_box:
        sentences.append("[Brackets]: white-box. No target is held out.")
    elif any(cell.is_white_box for cell in cells):
        sentences.append("[Brackets]: white-box, left out of the mean.")
    if len({row.source for row in comparison.methods[0].rows}) > 1 and comparison.methods[0].source:
        sentences.append("Each cell averages the sources that hold its target out.")
    if not _have_same_targets(comparison):
        sentences.append("The means cover different targets; a difference covers those that both rows share.")
    seed_count = max(len(cell.estimate.values_by_seed) for cell in cells)
    if seed_count > 1:
        sentences.append(f"±: standard deviation over up to {seed_count} seeds; rows without it ran once.")
    if has_differences:
        sentences.append("Difference: points from the baseline, with a 95% interval paired by image.")
    return [" ".join([*sentences, "Costs are per image."])] if sentences else []


def build_comparison_table(comparison: Comparison) -> Table:
    """Return `comparison` with methods as rows, and as columns the targets, mean, difference and costs."""
    methods = comparison.methods
    fields = comparison.varying_fields
    columns = [(field, [TableCell(getattr(method, field)) for method in methods]) for field in fields]
    columns += [(target, _build_target_column(comparison, target)) for target in comparison.targets]
    if len(comparison.targets) > 1:
        has_white_box = any(cell.is_white_box for method in methods for cell in method.cells.values())
        is_held_out = has_white_box and not comparison.is_white_box
        columns.append(("held-out mean" if is_held_out else "mean", _build_mean_column(comparison)))
    differences = [_make_difference_cell(comparison, method) for method in methods]
    has_differences = any(cell.detail for cell in differences)
    if has_differences:
        columns.append(("difference", differences))
    summary_start = len(fields) + len(comparison.targets)
    summary_columns = tuple(range(summary_start, len(columns))) if comparison.targets[1:] else ()
    columns += _build_cost_columns(comparison).items()
    rows = [[cells[index] for _, cells in columns] for index in range(len(methods))]
    accuracy_cells = _build_accuracy_row(comparison) if comparison.metric == "rate" else []
    footer = []
    if accuracy_cells:
        footer = [TableCell("clean accuracy"), *[_EMPTY_CELL] * (len(fields) - 1), *accuracy_cells]
        footer += [_EMPTY_CELL] * (len(columns) - len(footer))
    notes = _list_notes(comparison, has_differences)
    return Table(
        format_title(comparison),
        [name for name, _ in columns],
        rows,
        len(fields),
        notes,
        footer,
        summary_columns,
    )
