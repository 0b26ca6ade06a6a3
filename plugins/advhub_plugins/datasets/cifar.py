"""CIFAR batches. The Python version is a pickle, which is parsed without importing anything that it names."""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from advhub import InputError
from advhub.data import Dataset
from advhub_plugins.datasets.arrays import ArrayDataset
from advhub_plugins.datasets.paths import resolve_data_path

_IMAGE_BYTES = 3 * 32 * 32
_PICKLE_PREFIXES = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", b"(d", b"}q")


def _decode_text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class _PickledDtype:
    """Takes the place of `numpy.dtype`. It admits numbers only, so no array can hold object pointers."""

    def __init__(self, code: Any, *_flags: Any) -> None:
        self.dtype = np.dtype(_decode_text(code))
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of dtype {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _decode_text(state[1]) == ">" else "<")


class _PickledArray:
    """Takes the place of NumPy's `_reconstruct`, and builds the array from its raw bytes."""

    def __init__(self, *_arguments: Any) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran_order, buffer = state
        self.array = _create_array(buffer, dtype, shape, "F" if is_fortran_order else "C")


def _create_array(buffer: bytes, dtype: _PickledDtype, shape: tuple[int, ...], order: Any, *_: Any) -> Any:
    return np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order)


class _DataUnpickler(pickle.Unpickler):
    """Builds containers, numbers, text and plain arrays, and refuses every other global."""

    def find_class(self, module: str, name: str) -> Any:
        replacements = {
            ("numpy", "dtype"): _PickledDtype,
            ("numpy", "ndarray"): _PickledArray,
            ("numpy", "_reconstruct"): _PickledArray,
            ("numpy", "_frombuffer"): lambda *arguments: _create_array(*arguments),
            ("numpy", "scalar"): lambda dtype, buffer: _create_array(buffer, dtype, (), "C").item(),
            ("_codecs", "encode"): lambda text, _encoding: text.encode("latin-1"),  # bytes in protocol 2
        }
        key = (module.partition(".")[0], name)
        if key not in replacements:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and pickled code is never run")
        return replacements[key]


def _load_pickled_dict(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _DataUnpickler(file, encoding="bytes").load()
        if not isinstance(content, dict):
            raise pickle.UnpicklingError(f"it holds a {type(content).__name__}, not a dictionary")
        return {
            _decode_text(key): value.array if isinstance(value, _PickledArray) else value
            for key, value in content.items()
        }
    except Exception as error:  # the pickle module documents no closed set of exceptions
        raise InputError(f"Cannot read {path} as a CIFAR batch: {error}") from None


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() != ".bin" and file.read(2) in _PICKLE_PREFIXES


def _count_label_bytes(path: Path) -> int | None:
    """Return 1 for binary CIFAR-10, 2 for binary CIFAR-100, and `None` if the size fits neither."""
    size = path.stat().st_size
    return next((count for count in (1, 2) if size and size % (_IMAGE_BYTES + count) == 0), None)


def is_cifar_batch(path: Path) -> bool:
    """Return whether the file at `path` is a pickle, or a .bin file of whole CIFAR records."""
    return _is_pickle(path) or (path.suffix.lower() == ".bin" and _count_label_bytes(path) is not None)


def _reshape_rows(pixels: Any, path: Path) -> Any:
    """Convert rows of consecutive color planes to square NCHW images."""
    if pixels.ndim != 2:
        return pixels
    for channel_count in (3, 1):
        size = math.isqrt(pixels.shape[1] // channel_count)
        if channel_count * size**2 == pixels.shape[1]:
            return pixels.reshape(len(pixels), channel_count, size, size)
    raise InputError(f"The rows of {path} have {pixels.shape[1]} values, which fit no square image.")


def _read_python_batch(path: Path, labels: Any) -> Dataset:
    batch = _load_pickled_dict(path)
    if labels is None:
        labels = batch.get("labels", batch.get("fine_labels"))
    if labels is None or not isinstance(batch.get("data"), np.ndarray):
        raise InputError(
            f"{path} is a pickle with the keys {list(batch)[:10]}. A CIFAR batch has an array named data, "
            "and labels or fine_labels."
        )
    dataset = ArrayDataset(_reshape_rows(batch["data"], path), labels)
    name_key = "label_names" if "labels" in batch else "fine_label_names"
    metadata_path = path.with_name("batches.meta" if "labels" in batch else "meta")
    if metadata_path.is_file():
        dataset.class_names = list(map(_decode_text, _load_pickled_dict(metadata_path).get(name_key, ())))
    return dataset


def read_cifar(source: str, labels: Any) -> Dataset:
    """Open one batch of CIFAR-10 or CIFAR-100.

    Args:
        source: The path of a batch, such as `test_batch` or `test_batch.bin`.
        labels: An array that replaces the batch's labels. Default: its labels; for CIFAR-100, the fine ones.

    Returns:
        The dataset.

    Raises:
        InputError: The file is not a CIFAR batch, or its pickle refers to code.
    """
    path = resolve_data_path(source)
    if path.is_dir():
        raise InputError(f"{path} is a directory. The cifar reader takes one batch file, such as test_batch.")
    if _is_pickle(path):
        return _read_python_batch(path, labels)
    label_bytes = _count_label_bytes(path)
    if label_bytes is None:
        raise InputError(f"{path} is neither a pickle nor a whole number of binary CIFAR records.")
    records = np.memmap(path, np.uint8, "r").reshape(-1, label_bytes + _IMAGE_BYTES)
    images = _reshape_rows(records[:, label_bytes:], path)
    return ArrayDataset(images, records[:, label_bytes - 1] if labels is None else labels)
