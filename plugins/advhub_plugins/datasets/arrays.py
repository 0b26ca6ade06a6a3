"""Images that are already arrays. A memory-mapped array stays on disk."""

import os
import zlib
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, BadZipFile

import numpy as np
import torch
from torch import Tensor

from advhub import InputError
from advhub.data import Dataset, Label
from advhub.models import validate_pixel_range
from advhub_plugins.datasets.class_names import IndexedDataset

_CHANNEL_COUNTS = (1, 3)
# The image and label arrays of a .npz file, in lower case and in order of preference.
_NPZ_KEYS = (
    ("x", "y"),
    ("images", "labels"),
    ("data", "labels"),
    ("x_test", "y_test"),
    ("test_images", "test_labels"),
    ("arr_0", "arr_1"),
)
_NUMPY_ERRORS = (OSError, ValueError, EOFError, BadZipFile, zlib.error)
_BLOCK_VALUE_COUNT = 2**16  # checked at once, so that a memory-mapped array is never copied whole
_ZIP_HEADER_BYTES = 30  # its last four bytes are the lengths of the two fields that follow it


def convert_to_numpy(value: Any) -> Any:
    """Convert a tensor on any device, an array or a sequence to a NumPy array.

    Args:
        value: The values. A string is a value, not a path.

    Returns:
        The array, which may share memory with `value`.

    Raises:
        InputError: The elements of `value` differ in shape.
    """
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return np.stack([convert_to_numpy(element) for element in value])
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"The elements of an array must all have one shape: {error}") from None


def is_one_hot(array: Any) -> bool:
    """Return whether each row along the last axis of `array` has one 1, and zeros elsewhere."""
    return bool(array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all() and (array.sum(-1) == 1).all())


def has_channel_axis(shape: tuple[int, ...]) -> bool:
    """Return whether the 3-D `shape` can be that of one CHW or HWC image."""
    return shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS


def convert_labels(value: Any, image_count: int) -> list[Label]:
    """Convert indices, names or one-hot rows to one label for each image.

    Args:
        value: An array, a tensor or a sequence.
        image_count: The expected number of labels.

    Returns:
        Integers or strings.

    Raises:
        InputError: The shape is wrong, or a label is neither an integer nor a name.
    """
    array = convert_to_numpy(value)
    if array.ndim == 2 and array.shape[1] > 1 and is_one_hot(array):
        array = array.argmax(1)
    if array.shape not in ((image_count,), (image_count, 1)):
        raise InputError(
            f"Give one class or one one-hot row for each of the {image_count} images. The labels have "
            f"the shape {array.shape}, and are not one-hot rows of that number."
        )
    return [_convert_label(label) for label in array.ravel().tolist()]


def _convert_label(label: Any) -> Label:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, str):
        return label
    if isinstance(label, int | float | np.number) and float(label).is_integer():
        return int(label)
    raise InputError(f"A label must be an integer or a class name, not {label!r:.80}.")


def _is_on_8_bit_grid(x: Any) -> bool:
    block_size = max(1, _BLOCK_VALUE_COUNT // x[0].size)
    blocks = (x[start : start + block_size] * 255 for start in range(0, len(x), block_size))
    return all(np.abs(levels - np.rint(levels)).max() < 1e-3 for levels in blocks)


class ArrayDataset(IndexedDataset):
    """Images and labels in arrays.

    Args:
        images: NCHW, NHWC or NHW pixels: uint8, or floats in [0, 1].
        labels: Indices, names or one-hot rows.
        targets: Target classes in the same forms, or `None`.

    Raises:
        InputError: A shape, a dtype or the pixel range is invalid.
    """

    def __init__(self, images: Any, labels: Any, targets: Any = None) -> None:
        x = convert_to_numpy(images)
        if x.ndim == 3:
            x = x[:, None]
        if x.ndim != 4 or not has_channel_axis(x.shape[1:]) or not x.size or x.dtype.kind not in "fiu":
            raise InputError(
                f"Images must be numbers shaped NCHW or NHWC with 1 or 3 channels, not {x.dtype} {x.shape}."
            )
        self.images = x if x.shape[1] in _CHANNEL_COUNTS else x.transpose(0, 3, 1, 2)
        if x.dtype != np.uint8:
            validate_pixel_range(x.min(), x.max(), x.dtype.name)
        self._is_quantized = x.dtype.kind == "f" and _is_on_8_bit_grid(x)
        digit_count = len(str(len(x)))
        self.names = [f"{index:0{digit_count}}" for index in range(len(x))]
        self.labels = convert_labels(labels, len(x))
        self.targets = None if targets is None else convert_labels(targets, len(x))

    def read(self, index: int) -> Tensor:
        """Copy one image. Floats that are all multiples of 1/255 become uint8."""
        pixels = self.images[index]
        if self._is_quantized:
            return torch.from_numpy(np.rint(pixels.astype(np.float32) * 255).astype(np.uint8))
        image = torch.from_numpy(np.array(pixels, pixels.dtype.newbyteorder("=")))
        return image.float() if image.is_floating_point() else image


def _load_if_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        return np.load(Path(value).expanduser(), mmap_mode="r", allow_pickle=False)
    except _NUMPY_ERRORS as error:
        # NumPy reports every unknown format as a pickle, and advises to load it unsafely.
        reason = "it is not a .npy or .npz file" if "pickle" in str(error) else error
        raise InputError(f"Cannot read {value} as a NumPy array: {reason}") from None


def _load_npz_member(archive: Any, name: str) -> Any:
    """Memory-map a member, unless the archive is compressed."""
    path = archive.fid.name
    try:
        entry = archive.zip.getinfo(f"{name}.npy")
        with archive.zip.open(entry) as file:
            if entry.compress_type != ZIP_STORED or np.lib.format.read_magic(file) != (1, 0):
                return archive[name]
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            npy_header_bytes = file.tell()
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects. Save numbers, or names with dtype=str")
        field_lengths = np.fromfile(path, "<u2", 2, offset=entry.header_offset + _ZIP_HEADER_BYTES - 4)
        offset = entry.header_offset + _ZIP_HEADER_BYTES + int(field_lengths.sum()) + npy_header_bytes
        return np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran_order else "C")
    except (*_NUMPY_ERRORS, KeyError) as error:
        raise InputError(f"Cannot read {name} in {path}: {error}") from None


def _read_npz(archive: Any, labels: Any) -> Dataset:
    names = {name.lower(): name for name in archive.files}
    for image_key, label_key in _NPZ_KEYS:
        if image_key in names and (labels is not None or label_key in names):
            return ArrayDataset(
                _load_npz_member(archive, names[image_key]),
                _load_npz_member(archive, names[label_key]) if labels is None else _load_if_path(labels),
                _load_npz_member(archive, names["targets"]) if "targets" in names else None,
            )
    raise InputError(
        f"{archive.fid.name} holds the arrays {archive.files[:10]}. Name them x, y and optionally targets."
    )


def read_arrays(source: Any, labels: Any) -> Dataset:
    """Open arrays.

    Args:
        source: `(x, y)`, `(x, y, targets)`, the images alone, or the path of a .npy or .npz file.
        labels: The labels or the path of a .npy file, if `source` holds images only.

    Returns:
        The dataset.

    Raises:
        InputError: A file cannot be read, the labels are missing, or an array is invalid.
    """
    source = _load_if_path(source)
    if isinstance(source, np.lib.npyio.NpzFile):
        with source:
            return _read_npz(source, labels)
    arrays = source if labels is None else (source, labels)
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
        raise InputError(
            f"data is a {type(source).__name__} without labels. Give arrays as (x, y) or (x, y, targets), "
            "or set labels."
        )
    return ArrayDataset(*map(_load_if_path, arrays))
