"""Selects a reader from the type of a source or the contents of a path."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from advhub import InputError
from advhub.data import Dataset, open_data
from advhub_plugins.datasets.arrays import read_arrays
from advhub_plugins.datasets.cifar import is_cifar_batch, read_cifar
from advhub_plugins.datasets.idx import is_idx_file, read_idx
from advhub_plugins.datasets.image_folder import create_directory_dataset, list_image_files
from advhub_plugins.datasets.iterable import read_iterable
from advhub_plugins.datasets.paths import resolve_data_path, select_split_files

_SUPPORTED_FORMATS = (
    "a directory of images, a saved Hugging Face dataset, or a .npz, .npy, Parquet, IDX or CIFAR batch file"
)
_CIFAR_TEST_BATCHES = ("test_batch", "test_batch.bin", "test", "test.bin")


def read_any_format(source: Any, labels: Any, max_count: int | None = None) -> Dataset:
    """Open a source with the reader that matches it.

    Args:
        source: A path, a tuple of arrays, or a list or an iterator of `(image, label)` examples.
        labels: A label table or an array of labels, for a source that has none.
        max_count: The number of images needed. Default: all.

    Returns:
        The dataset.

    Raises:
        InputError: The path does not exist, or no reader accepts it.
    """
    if not isinstance(source, str):
        is_example_list = isinstance(source, list) and all(isinstance(row, tuple | Mapping) for row in source)
        if is_example_list or isinstance(source, Iterator):
            return read_iterable(source, labels, max_count)
        return read_arrays(source, labels)
    path = resolve_data_path(source)
    try:
        read = _read_directory if path.is_dir() else _read_file
        return read(path, labels, max_count)
    except OSError as error:
        raise InputError(f"Cannot read the data {source}: {error}") from None


def _read_directory(directory: Path, labels: Any, max_count: int | None) -> Dataset:
    is_saved_split = (directory / "state.json").is_file() and any(directory.glob("*.arrow"))
    if is_saved_split or (directory / "dataset_dict.json").is_file():
        return open_data(f"huggingface:{directory}", labels, max_count)
    image_names = list_image_files(directory)
    if image_names:
        return create_directory_dataset(directory, image_names, labels)
    if any(directory.rglob("*.parquet")):
        return open_data(f"parquet:{directory}", labels, max_count)
    idx_files = select_split_files(sorted(directory.rglob("*images?idx3*")), directory)
    # torchvision keeps each archive beside the file that it extracted.
    candidates = [path for path in idx_files if path.suffix != ".gz" or path.with_suffix("") not in idx_files]
    candidates += [path for name in _CIFAR_TEST_BATCHES for path in directory.rglob(name) if path.is_file()]
    if len(candidates) > 1:
        raise InputError(
            f"{directory} holds several datasets, such as {candidates[0]} and {candidates[1]}. "
            "Set data to one of these files."
        )
    if not candidates:
        raise InputError(f"There are no images in {directory}. Set data to {_SUPPORTED_FORMATS}.")
    return _read_file(candidates[0], labels, max_count)


def _read_file(path: Path, labels: Any, max_count: int | None) -> Dataset:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        magic = file.read(6)
    if suffix in (".npy", ".npz") or magic == b"\x93NUMPY":
        return read_arrays(str(path), labels)
    if magic.startswith(b"PAR1"):
        return open_data(f"parquet:{path}", labels, max_count)
    if is_idx_file(path):
        return read_idx(str(path), labels)
    if suffix in (".csv", ".tsv", ".xlsx"):
        advice = "If it is a label table, pass it as labels, and the directory of its images as data."
    elif suffix in (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"):
        advice = "It is an archive: extract it, and pass the extracted directory."
    elif is_cifar_batch(path):
        return read_cifar(str(path), labels)
    else:
        advice = f"Set data to {_SUPPORTED_FORMATS}."
    raise InputError(f"The file {path} is not in a supported data format. {advice}")
