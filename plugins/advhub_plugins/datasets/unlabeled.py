"""Images without labels, as attack libraries save them. Pixel values are not validated here."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from advhub import InputError
from advhub.data import Dataset
from advhub_plugins.datasets.arrays import convert_to_numpy, has_channel_axis
from advhub_plugins.datasets.image_decoding import decode_image, describe_image
from advhub_plugins.datasets.image_folder import list_image_files
from advhub_plugins.datasets.paths import resolve_data_path

_NUMPY_SUFFIXES = (".npy", ".npz")
_ARRAY_SUFFIXES = (*_NUMPY_SUFFIXES, ".pt", ".pth", ".safetensors")
_NAME_KEYS = ("names", "filenames", "file_names", "files", "paths")
_LOAD_ERRORS = (OSError, ValueError, EOFError, RuntimeError, LookupError, zipfile.BadZipFile, zlib.error)
_RANGE_SAMPLE_COUNT = 64
_MAX_NORMALIZED_VALUE = 8  # floats above it are on the 0–255 scale; normalized pixels stay below 3


def _load_array_file(path: Path) -> Any:
    """Load arrays without running code from the file. A .npy file is memory-mapped."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".safetensors":
            return load_file(path)
        if suffix not in _NUMPY_SUFFIXES:
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except (*_LOAD_ERRORS, pickle.UnpicklingError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, pickle.UnpicklingError) or "pickle" in reason:  # they advise an unsafe load
            reason = (
                "it is damaged, or holds pickled Python objects, whose loading could run code. Save plain "
                "tensors with torch.save, or numeric arrays with numpy.save"
            )
        raise InputError(f"Cannot read {path}: {reason}.") from None


def _count_axes(value: Any) -> int:
    return int(getattr(value, "ndim", 0))


def _is_single_image(value: Any) -> bool:
    if _count_axes(value) == 3:
        return has_channel_axis(value.shape)
    return _count_axes(value) == 2 or (_count_axes(value) == 4 and len(value) == 1)


def _convert_to_chw(value: Any) -> Any:
    array = convert_to_numpy(value) if _count_axes(value) else np.empty(0)
    if not (_is_single_image(array) and array.size and array.dtype.kind in "fiu"):
        raise InputError(f"it is not one image of numbers, but {array.dtype} of the shape {array.shape}")
    image = array.reshape((1, *array.shape) if array.ndim == 2 else array.shape[-3:])
    if not has_channel_axis(image.shape):
        raise InputError(f"its shape {array.shape} has no axis of 1 or 3 channels")
    return image if len(image) in (1, 3) else image.transpose(2, 0, 1)


def _uses_255_scale(images: Sequence[Any]) -> bool:
    maxima = [np.nan_to_num(_convert_to_chw(image)).max() for image in images[:_RANGE_SAMPLE_COUNT]]
    return bool(np.median(maxima) > _MAX_NORMALIZED_VALUE)


def _convert_to_tensor(value: Any, uses_255_scale: bool) -> Tensor:
    image = _convert_to_chw(value)
    if image.dtype == np.uint8:
        return torch.from_numpy(np.array(image))
    pixels = torch.from_numpy(np.array(image, np.float32))
    return pixels / 255 if uses_255_scale or image.dtype.kind != "f" else pixels


class _FileDataset(Dataset):
    """One file for each image."""

    threads = True

    def __init__(self, root: Path, names: list[str]) -> None:
        self._root = root.absolute()
        self.names = names
        self.labels = [""] * len(names)

    def read(self, index: int) -> Tensor:
        path = self._root / self.names[index]
        if path.suffix.lower() not in _ARRAY_SUFFIXES:
            return decode_image(path)
        image = _load_array_file(path)
        return _convert_to_tensor(image, _uses_255_scale([image]))

    def describe(self, index: int) -> str:
        path = self._root / self.names[index]
        if path.suffix.lower() in _ARRAY_SUFFIXES:
            return str(_load_array_file(path).dtype)
        return describe_image(path)


class _ArrayDataset(Dataset):
    """One array for each image. Without stored names, each name is empty."""

    def __init__(self, images: Sequence[Any], names: Sequence[str] | None = None) -> None:
        if not len(images):
            raise InputError("It holds no images.")
        self._images = images
        self._uses_255_scale = _uses_255_scale(images)
        self.labels = [""] * len(images)
        self.names = [""] * len(images) if names is None else names
        if len(self.names) != len(images):
            raise InputError(f"It holds {len(images)} images, but {len(self.names)} names.")

    def read(self, index: int) -> Tensor:
        return _convert_to_tensor(self._images[index], self._uses_255_scale)

    def describe(self, index: int) -> str:
        return str(self._images[index].dtype)


def _detach_from_device(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else convert_to_numpy(value)


def _list_images(content: Any) -> Sequence[Any]:
    """Accept a batch, a list of images or of batches, or a tuple of one batch with its labels."""
    if _count_axes(content) in (3, 4):
        images: Sequence[Any] = _detach_from_device(content)
        return images
    if not isinstance(content, list | tuple):
        shape = f" of the shape {tuple(content.shape)}" if _count_axes(content) else ""
        raise InputError(f"It holds a {type(content).__name__}{shape}, not NCHW, NHWC or NHW images.")
    batches = [item for item in content if _count_axes(item) >= 3]
    if len(batches) == 1 < len(content):
        return _list_images(batches[0])
    if batches and (
        len(batches) < len(content) or (isinstance(content, tuple) and _count_axes(batches[0]) == 4)
    ):
        raise InputError(
            f"It holds {len(batches)} batches of images in a tuple. Save only the adversarial ones."
        )
    arrays = map(_detach_from_device, content)
    return [image for array in arrays for image in (array if array.ndim == 4 else [array])]


def _read_mapping(content: Mapping[Any, Any]) -> Dataset:
    """Accept images by name, or one batch among other entries, as torchattacks and AutoAttack save it."""
    if len(content) > 1 and all(map(_is_single_image, content.values())):
        return _ArrayDataset(list(map(_detach_from_device, content.values())), list(map(str, content)))
    batch_keys = [key for key, value in content.items() if _count_axes(value) >= 3]
    if len(batch_keys) > 1:
        batch_keys = [key for key in batch_keys if "adv" in str(key).lower()]
    if len(batch_keys) != 1:
        raise InputError(
            f"It holds the entries {list(content)[:10]}. Exactly one must be the batch of adversarial "
            "images; name it x_adv."
        )
    names = next((list(map(str, content[key])) for key in _NAME_KEYS if key in content), None)
    return _ArrayDataset(_list_images(content[batch_keys[0]]), names)


def _read_directory(root: Path) -> Dataset:
    names = list_image_files(root) or sorted(
        path.relative_to(root).as_posix()
        for path in root.rglob("*")
        if path.suffix.lower() in _ARRAY_SUFFIXES and not path.name.startswith(".")
    )
    if not names:
        raise InputError(f"There are no images in {root}. Expected files such as .png, .npy or .pt.")
    return _FileDataset(root, names)


def read_unlabeled_images(source: Any, labels: None) -> Dataset:
    """Open images that have no labels.

    Args:
        source: A directory of image or array files; a .npy, .npz, .pt or .safetensors file; or what such a
            file holds. Arrays are channels-first or channels-last, on the 0–1 or the 0–255 scale.
        labels: Always `None`.

    Returns:
        A dataset with empty labels. Its names are empty if the source has none. `read` may return floats
        outside [0, 1].

    Raises:
        InputError: The source cannot be read without running code, or holds no images.
    """
    if isinstance(source, str | os.PathLike):
        path = resolve_data_path(os.fspath(source))
        if path.is_dir():
            return _read_directory(path)
        if path.suffix.lower() not in _ARRAY_SUFFIXES:
            raise InputError(f"{source} is neither a directory nor a {', '.join(_ARRAY_SUFFIXES)} file.")
        source = _load_array_file(path)
    return _read_mapping(source) if isinstance(source, Mapping) else _ArrayDataset(_list_images(source))
