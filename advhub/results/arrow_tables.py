"""Converts the columns of result tables to Arrow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa


def escape_surrogates(value: object) -> str:
    """Return `str(value)` with escapes for what UTF-8 cannot encode, such as an undecodable file name."""
    return str(value).encode(errors="backslashreplace").decode()


def create_arrow_array(values: Any) -> pa.Array:
    """Convert the NumPy array or Series `values`. Anything but numbers and booleans becomes text."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biufU":
        return pa.array(np.asarray(values))
    codes, distinct_values = pd.factorize(values)
    texts = pa.array(map(escape_surrogates, distinct_values.tolist()), pa.string())
    return texts.take(pa.array(codes, mask=codes < 0))


def create_arrow_table(columns: Mapping[str, Any] | pd.DataFrame) -> pa.Table:
    """Convert a DataFrame, or `columns` of which each is an array or one value for all rows."""
    arrays = {
        name: values if isinstance(values, pa.Array) else create_arrow_array(values)
        for name, values in columns.items()
        if isinstance(values, pa.Array) or np.ndim(values)
    }
    row_count = max(map(len, arrays.values()), default=0)

    def repeat_value(value: Any) -> pa.Array:
        return pa.repeat(escape_surrogates(value) if isinstance(value, str) else value, row_count)

    return pa.table(
        {
            escape_surrogates(name): arrays[name] if name in arrays else repeat_value(values)
            for name, values in columns.items()
        }
    )
