"""The IDX files of MNIST and its relatives."""

import gzip
import math
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from advhub import InputError
from advhub.data import Dataset
from advhub_plugins.datasets.arrays import read_arrays
from advhub_plugins.datasets.paths import resolve_data_path

_UINT8_MAGIC = b"\0\0\x08"  # the fourth byte is the number of dimensions


def _read_bytes(path: Path, max_size: int = -1) -> bytes:
    """Read a file, decompressing it if it is gzipped."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
            return gzip.GzipFile(fileobj=file).read(max_size) if is_gzipped else file.read(max_size)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def is_idx_file(path: Path) -> bool:
    """Return whether the file at `path` starts with the header of a uint8 IDX array."""
    magic = _read_bytes(path, 4)
    return magic[:3] == _UINT8_MAGIC and magic[3:] in (b"\1", b"\2", b"\3", b"\4")


def _load_idx_array(path: Path) -> Any:
    if not is_idx_file(path):
        raise InputError(f"{path} is not an IDX file of unsigned bytes.")
    content = _read_bytes(path)
    header_size = 4 + 4 * content[3]
    shape = struct.unpack(f">{content[3]}I", content[4:header_size].ljust(header_size - 4, b"\0"))
    expected_size = header_size + math.prod(shape)
    if len(content) != expected_size:
        raise InputError(
            f"The IDX file {path} has {len(content):,} bytes, but its shape {shape} needs {expected_size:,}."
        )
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _find_label_file(image_path: Path) -> Path:
    name = re.sub(r"idx[34]", "idx1", image_path.name.replace("images", "labels")).removesuffix(".gz")
    for label_path in (image_path.with_name(name), image_path.with_name(f"{name}.gz")):
        if label_path != image_path and label_path.is_file():
            return label_path
    raise InputError(f"{image_path} holds IDX images without labels. Set labels to their IDX label file.")


def read_idx(source: str, labels: Any) -> Dataset:
    """Open IDX images.

    Args:
        source: The path of an image file, such as `t10k-images-idx3-ubyte.gz`.
        labels: The path of an IDX or .npy label file, or an array. Default: the label file beside `source`.

    Returns:
        The dataset.

    Raises:
        InputError: A file is truncated or not an IDX file, or there are no labels.
    """
    path = resolve_data_path(source)
    images = _load_idx_array(path)
    if images.ndim < 3:
        raise InputError(f"{path} holds IDX labels of shape {images.shape}. Set data to the image file.")
    if labels is None:
        labels = _find_label_file(path)
    if isinstance(labels, str | os.PathLike) and Path(labels).suffix.lower() != ".npy":
        labels = _load_idx_array(Path(labels).expanduser())
    return read_arrays(images, labels)
