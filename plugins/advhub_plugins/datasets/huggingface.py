"""Hugging Face datasets: objects, and directories written by `save_to_disk`."""

from typing import Any

import datasets

from advhub import InputError
from advhub.data import Dataset
from advhub_plugins.datasets.iterable import CachedIterableDataset, reject_separate_labels, select_field_names
from advhub_plugins.datasets.parquet import BATCH_ROWS, iterate_arrow_rows
from advhub_plugins.datasets.paths import resolve_data_path, select_split

_UNLABELED = -1  # in test splits whose labels are withheld


def _load_directory(source: str) -> Any:
    path = resolve_data_path(source)
    try:
        return datasets.load_from_disk(str(path.absolute()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {source} as a saved Hugging Face dataset: {error}") from None


def _select_evaluation_split(splits: dict[str, Any]) -> Any:
    split_name = next(iter(splits)) if len(splits) == 1 else select_split(splits)
    if split_name is None:
        raise InputError(f"The Hugging Face dataset has the splits {list(splits)}. Set data to one of them.")
    return splits[split_name]


def _get_class_names(features: Any) -> list[str]:
    class_labels = {
        name: feature
        for name, feature in (features or {}).items()
        if isinstance(feature, datasets.ClassLabel)
    }
    if not class_labels:
        return []
    _, label_name, *_ = select_field_names(["image", *features])
    return list(class_labels[label_name].names) if label_name in class_labels else []


def read_huggingface(source: Any, labels: Any, max_count: int | None = None) -> Dataset:
    """Open a Hugging Face dataset with an image column and a label column.

    Args:
        source: A `Dataset`, an `IterableDataset`, a dictionary of splits, or the path of a saved one. Of
            several splits, the test or else the validation split is read.
        labels: Must be `None`.
        max_count: The number of rows to read. Default: all.

    Returns:
        The dataset. A transform set with `with_transform` is applied.

    Raises:
        InputError: `labels` is set, a column is missing, or the split is ambiguous or unlabeled.
    """
    reject_separate_labels(labels)
    if isinstance(source, str):
        source = _load_directory(source)
    if isinstance(source, dict):
        source = _select_evaluation_split(source)
    rows = source
    if isinstance(source, datasets.Dataset) and source.format["type"] != "custom":
        # Arrow batches keep the images encoded, so they are decoded exactly as files are.
        batches = source.with_format("arrow").iter(BATCH_ROWS)
        rows = iterate_arrow_rows(batches, select_field_names(source.column_names))
    dataset = CachedIterableDataset(rows, max_count, _get_class_names(source.features), is_batched=False)
    if _UNLABELED in dataset.labels:
        raise InputError(
            f"This split of the Hugging Face dataset has unlabeled rows (label {_UNLABELED}). Set data to a "
            "labeled split, such as validation."
        )
    return dataset
