"""Reads the `mask` setting, and brings it to the size at which the images are attacked."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from advhub import keys
from advhub.errors import InputError, make_aggregate_error, prefix_errors
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.threats import ThreatModel, convert_mask


def _read_mask_file(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data and np.array(upright.convert("RGBA"))[..., 3].min() < 255:
                raise ValueError("it has transparent pixels; save it in black and white")
            return np.array(upright if upright.mode.startswith(("I", "F")) else upright.convert("L"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read mask={str(path)!r} as an image or a .npy file: {error}") from None


def _match_mask_files(directory: Path, image_names: list[str]) -> list[Path]:
    """Find each image's file by its relative path without the suffix, or else by its stem."""
    files_by_name = defaultdict(set)
    for path in directory.rglob("*.*"):
        files_by_name[path.relative_to(directory).with_suffix("").as_posix()].add(path)
        files_by_name[f"*/{path.stem}"].add(path)
    names = list(map(PurePosixPath, image_names))
    stems = [name.stem for name in names]
    has_unique_stems = len(set(stems)) == len(stems)
    matches = [
        files_by_name[str(name.with_suffix(""))]
        or (files_by_name[f"*/{name.stem}"] if has_unique_stems else set())
        for name in names
    ]
    problems = [
        f"{name}: {len(files)} files" for name, files in zip(names, matches, strict=True) if len(files) != 1
    ]
    if problems:
        raise make_aggregate_error(
            f"mask={str(directory)!r} needs exactly one file for each image:", problems, 5
        )
    return [next(iter(files)) for files in matches]


def _resize_mask(mask: Tensor, images: ImageCache, image_indices: range) -> Tensor:
    """Resize a CHW mask as the images at `image_indices` are, if it has their stored size."""
    if mask.shape[1:] == images.shape[1:]:
        return mask
    for index in image_indices:
        stored_size = images.dataset.read(index).shape[1:]
        if mask.shape[1:] != stored_size:
            mask_size, attacked_size, image_size = (
                f"{height}x{width}" for height, width in (mask.shape[1:], images.shape[1:], stored_size)
            )
            raise InputError(
                f"mask is {mask_size}, but {images.dataset.names[index]} is stored at {image_size} and "
                f"attacked at {attacked_size}. Give the mask one of those sizes."
            )
    levels = mask.byte() * 255
    padding = images.resize_image(torch.zeros_like(levels))
    return (images.resize_image(levels).int() - padding > 127)[: len(mask)]


def _load_mask_directory(directory: Path, images: ImageCache) -> Tensor:
    masks = []
    for index, path in enumerate(_match_mask_files(directory, list(images.dataset.names[: len(images)]))):
        values = _read_mask_file(path)
        with prefix_errors(path.name):
            is_empty = not values.any()  # one image may have no region
            mask = convert_mask(np.ones_like(values) if is_empty else values, 1, images.shape[0])[0]
        masks.append(_resize_mask(mask & (not is_empty), images, range(index, index + 1)))
    return torch.stack(torch.broadcast_tensors(*masks))


def load_mask(setting: Any, images: ImageCache, full_image_count: int) -> Tensor | None:
    """Load a run's mask.

    Args:
        setting: What `convert_mask` accepts; the path of such a .npy file, or of an image; the path of a
            directory with a file for each image; or `None`.
        images: The images that were read.
        full_image_count: The number of images that the run evaluates. An array may have one row for each of
            those, or for each image of the dataset.

    Returns:
        A mask of the images' size, with one row or one for each of `images`; `None` without a setting.

    Raises:
        InputError: The mask cannot be read, or does not fit the images.
    """
    if setting is None:
        return None
    if isinstance(setting, str | os.PathLike):
        path = Path(setting).expanduser()
        if path.is_dir():
            return convert_mask(_load_mask_directory(path, images), len(images), images.shape[0])
        setting = _read_mask_file(path)
    has_evaluated_rows = hasattr(setting, "__len__") and len(setting) == full_image_count
    image_count = full_image_count if has_evaluated_rows else len(images.dataset.names)
    mask = convert_mask(setting, image_count, images.shape[0]).cpu()
    if len(mask) == 1:
        rows = [_resize_mask(mask[0], images, range(len(images)))]
    else:
        rows = [_resize_mask(mask[index], images, range(index, index + 1)) for index in range(len(images))]
    return convert_mask(torch.stack(rows), len(images), images.shape[0])


def compute_mask_digest(threat_model: ThreatModel) -> str:
    """Return a digest of the mask of `threat_model`, or an empty string if it has none."""
    mask = threat_model.mask
    return "" if mask is None else keys.compute_array_digest(mask.cpu().numpy())
