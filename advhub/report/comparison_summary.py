"""The rows of comparisons as numbers, for JSON, DataFrames and charts."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from advhub.report.comparison import Comparison
from advhub.report.methods import Method


def summarize_method(comparison: Comparison, method: Method) -> dict[str, Any]:
    """Return the row of `method` in `comparison` as numbers, with the targets' values under `targets`."""
    row = method.rows[0]
    mean = comparison.compute_mean(method)
    low, high = mean.compute_interval() if mean else (math.nan, math.nan)
    baseline = comparison.find_baseline(method)
    difference = baseline and comparison.compute_difference(method, baseline)
    difference_low, difference_high = (
        difference.compute_difference_interval() if difference else (math.nan, math.nan)
    )
    return {
        **({"run": method.run} if method.run else {}),
        "attack": method.attack,
        "source": method.source,
        "defense": method.defense,
        "eps": row.eps,
        "norm": row.norm,
        "targeted": row.targeted,
        "images": row.images,
        "seeds": max(len(cell.estimate.values_by_seed) for cell in method.cells.values()),
        "metric": comparison.metric,
        "targets": {target: cell.estimate.value for target, cell in method.cells.items()},
        "white_box": [target for target, cell in method.cells.items() if cell.is_white_box],
        "mean": mean.value if mean else math.nan,
        "std": mean.standard_deviation if mean else math.nan,
        "mean_low": low,
        "mean_high": high,
        "baseline": comparison.format_label(baseline) if baseline else "",
        "difference": difference.value if difference else math.nan,
        "difference_low": difference_low,
        "difference_high": difference_high,
        **{name: method.average_column(name) for name in ("clean_accuracy", "gradients", "seconds", "rmsd")},
        "warnings": ", ".join(comparison.list_warnings(method)),
    }


def build_comparison_frame(comparisons: Iterable[Comparison]) -> pd.DataFrame:
    """Return the rows of all `comparisons`. A target named like another column becomes `target:NAME`."""
    summaries = [summarize_method(item, method) for item in comparisons for method in item.methods]
    frame = pd.DataFrame(summaries)
    values = pd.DataFrame(frame.pop("targets").tolist())
    values = values.rename(columns=lambda name: f"target:{name}" if name in (*frame, "differs") else name)
    frame["white_box"] = frame.white_box.map(", ".join)
    return pd.concat([frame.loc[:, :"metric"], values, frame.loc[:, "white_box":]], axis=1)
