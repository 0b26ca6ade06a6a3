"""Chunks, the units in which results are cached, and groups of them, the units in which work is executed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from advhub import keys
from advhub.metrics import Array

_PHOTO_PIXELS = 224**2
_MAX_GPU_IMAGES = 2048  # however small they are
_GPU_GROUP_PIXELS = 256 * _PHOTO_PIXELS
_GPU_BYTES_PER_PHOTO = 2**28  # about twice what a gradient of ViT-B takes in float32
_MIN_GPU_BATCH_PHOTOS = 64
_MAX_GPU_BATCH_PHOTOS = 256


@dataclass(frozen=True)
class Chunk:
    """A fixed list of images whose results are cached together.

    Attributes:
        sample_indices: The images' indices in the dataset.
        key: A digest of their pixels.
    """

    sample_indices: list[int]
    key: str


@dataclass(frozen=True)
class ChunkGroup:
    """Consecutive chunks that one attack call, or one scoring call, processes together.

    Attributes:
        chunks: The chunks, by their indices in the run.
    """

    chunks: dict[int, Chunk]

    @property
    def sample_indices(self) -> list[int]:
        """The dataset indices of all its images."""
        return [index for chunk in self.chunks.values() for index in chunk.sample_indices]

    @property
    def key(self) -> str:
        """A digest of its pixels, which seeds random choices. For one chunk, it is that chunk's key."""
        chunk_keys = [chunk.key for chunk in self.chunks.values()]
        return chunk_keys[0] if len(chunk_keys) == 1 else keys.compute_digest(chunk_keys)

    def split_arrays(self, arrays: dict[str, Array]) -> list[dict[str, Array]]:
        """Split arrays with one row for each image of the group into views for each chunk."""
        bounds = np.cumsum([len(chunk.sample_indices) for chunk in self.chunks.values()])
        return [
            {name: array[end - len(chunk.sample_indices) : end] for name, array in arrays.items()}
            for chunk, end in zip(self.chunks.values(), bounds, strict=True)
        ]


def concatenate_arrays(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """Concatenate the per-sample arrays of several chunks, name by name.

    Args:
        parts: The arrays of each chunk. Each has at least one.

    Returns:
        The arrays of all images. Where a chunk lacks a name, its rows are NaN.
    """
    templates = {name: array for arrays in parts for name, array in arrays.items()}

    def get_or_fill(arrays: dict[str, Array], name: str) -> Array:
        if name in arrays:
            return arrays[name]
        return np.full((len(next(iter(arrays.values()))), *templates[name].shape[1:]), np.nan)

    return {name: np.concatenate([get_or_fill(arrays, name) for arrays in parts]) for name in templates}


def get_max_group_size(device: torch.device, image_shape: Sequence[int]) -> int:
    """Return the maximum number of images in a group of several chunks.

    It does not depend on the device's memory, so that shards on different GPUs form the same groups.

    Args:
        device: The device that the models run on.
        image_shape: The CHW shape of an image.

    Returns:
        The number of images; 0 on a CPU, where each chunk is its own group.
    """
    if device.type == "cpu":
        return 0
    return min(_GPU_GROUP_PIXELS // math.prod(image_shape[1:]), _MAX_GPU_IMAGES)


def group_chunks(chunks: Iterable[Chunk], max_group_size: int) -> list[ChunkGroup]:
    """Combine consecutive chunks. A group's bounds do not depend on the chunks that follow it.

    Args:
        chunks: All chunks of a run, in order.
        max_group_size: The maximum number of images in a group of more than one chunk.

    Returns:
        The groups, in order.
    """
    groups: list[ChunkGroup] = []
    image_count = 0
    for chunk_index, chunk in enumerate(chunks):
        if not groups or image_count + len(chunk.sample_indices) > max_group_size:
            groups.append(ChunkGroup({}))
            image_count = 0
        groups[-1].chunks[chunk_index] = chunk
        image_count += len(chunk.sample_indices)
    return groups


def choose_gpu_batch_size(memory_bytes: int, image_shape: Sequence[int], network_count: int) -> int:
    """Choose the number of images in one forward pass on a GPU.

    Args:
        memory_bytes: The GPU's total memory. Unlike its free memory, it is the same when a run resumes.
        image_shape: The CHW shape of an image.
        network_count: The number of networks whose activations are held at once.

    Returns:
        A power of two.
    """
    photo_count = memory_bytes // (_GPU_BYTES_PER_PHOTO * network_count)
    photo_count = min(max(photo_count, _MIN_GPU_BATCH_PHOTOS), _MAX_GPU_BATCH_PHOTOS)
    image_count = min(photo_count * _PHOTO_PIXELS // math.prod(image_shape[1:]), _MAX_GPU_IMAGES)
    return 1 << (max(image_count, 1).bit_length() - 1)
