"""Parquet files, and the Arrow batches that they share with Hugging Face datasets."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from advhub import InputError
from advhub.data import Dataset
from advhub_plugins.datasets.iterable import CachedIterableDataset, reject_separate_labels, select_field_names
from advhub_plugins.datasets.paths import resolve_data_path, select_split_files

BATCH_ROWS = 64


def _get_element_dtype(column_type: Any) -> Any:
    """Return the NumPy dtype of a column of nested lists, or `None` for any other column."""
    element_type = getattr(column_type, "storage_type", column_type)
    if not hasattr(element_type, "value_type"):
        return None
    while hasattr(element_type, "value_type"):
        element_type = element_type.value_type
    return element_type.to_pandas_dtype()


def iterate_arrow_rows(batches: Iterable[Any], field_names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Convert Arrow tables or record batches to examples.

    Args:
        batches: The tables or record batches.
        field_names: The columns of the image, the label and optionally the target.

    Yields:
        One tuple for each row. Nested lists of pixels keep their dtype.
    """
    for batch in batches:
        images, *classes = (batch.column(name).to_pylist() for name in field_names)
        dtype = _get_element_dtype(batch.column(field_names[0]).type)
        if dtype is not None:
            images = [np.asarray(image, dtype) for image in images]
        yield from zip(images, *classes, strict=True)


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = select_split_files(sorted(path.rglob("[!.]*.parquet")), path)
    if not files:
        raise InputError(f"There are no .parquet files in {path}.")
    if files[0].parent != files[-1].parent:
        raise InputError(
            f"{path} holds Parquet files in several directories, such as {files[0].parent} and "
            f"{files[-1].parent}. Set data to one of them."
        )
    return files


def _get_class_names(schema: Any, label_name: str) -> list[str]:
    """Return the names of a `ClassLabel` column, which Hugging Face writes into the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return list(metadata.get("info", {}).get("features", {}).get(label_name, {}).get("names", ()))


def _iterate_batches(files: Sequence[Path], field_names: Sequence[str]) -> Iterator[Any]:
    for path in files:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from file.iter_batches(BATCH_ROWS, columns=field_names)


def read_parquet(source: str, labels: Any, max_count: int | None = None) -> Dataset:
    """Open Parquet files with an image column and a label column.

    Args:
        source: A file, or a directory of them. Of several splits, the test or else the validation split
            is read.
        labels: Must be `None`.
        max_count: The number of rows to read. Default: all.

    Returns:
        The dataset.

    Raises:
        InputError: `labels` is set, a file cannot be read, or a column is missing.
    """
    reject_separate_labels(labels)
    files = _list_files(resolve_data_path(source))
    try:
        schema = pyarrow.parquet.read_schema(files[0])
        field_names = select_field_names(schema.names)
        rows = iterate_arrow_rows(_iterate_batches(files, field_names), field_names)
        return CachedIterableDataset(rows, max_count, _get_class_names(schema, field_names[1]), False)
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read the Parquet data {source}: {error}") from None
