"""Encodes results as strict JSON, for scripts."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from advhub.redaction import redact_nested
from advhub.report.comparison import Comparison
from advhub.report.comparison_summary import summarize_method
from advhub.report.comparison_tables import format_title


def _to_json_value(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        items = {str(key): _to_json_value(item) for key, item in value.items()}
        return items | {key: redact_nested(items[key]) for key in items.keys() & {"error", "errors"}}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def encode_json(value: Any) -> str:
    """Return `value` as JSON. A DataFrame becomes a list of rows, and NaN and infinity become `null`."""
    return json.dumps(_to_json_value(value), indent=2, allow_nan=False, default=str) + "\n"


def summarize_comparisons(comparisons: Iterable[Comparison]) -> list[dict[str, Any]]:
    """Return the `title`, `dimension` and `rows` of each of `comparisons`."""
    return [
        {
            "title": format_title(comparison),
            "dimension": comparison.dimension,
            "rows": [summarize_method(comparison, method) for method in comparison.methods],
        }
        for comparison in comparisons
    ]
