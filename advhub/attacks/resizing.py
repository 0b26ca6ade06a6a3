"""Resizes and pads each image of a batch by its own amounts, in two matrix products."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub.models import Interpolation, as_tensor_like


def resize_and_pad(
    images: Tensor,
    scales: np.ndarray,
    rates: float | np.ndarray,
    rng: np.random.Generator,
    interpolation: Interpolation = "bilinear",
    restores_size: bool = True,
) -> Tensor:
    """Resize each image, pad it with black at a uniformly random offset, and resize it back.

    Both resizes equal `torch.nn.functional.interpolate` without antialiasing.

    Args:
        images: NCHW images.
        scales: For each image, its resized size relative to its size. At most its rate.
        rates: The padded size relative to the image's size: one value, or one for each image.
        rng: Draws the offsets.
        interpolation: The method of both resizes.
        restores_size: Whether to resize back. If false, `rates` must be one value.

    Returns:
        The transformed images.
    """
    size = np.array(images.shape[2:])
    resized_sizes = (size * scales[:, None]).astype(int).clip(1)
    padded_sizes = np.broadcast_to((size * np.reshape(rates, (-1, 1))).astype(int), resized_sizes.shape)
    offsets = rng.integers(padded_sizes - resized_sizes + 1)

    def make_axis_matrices(axis: int) -> Tensor:
        """Return, for each image, the weight of each input pixel in each output pixel along `axis`."""
        resized, padded, offset = (values[:, axis, None] for values in (resized_sizes, padded_sizes, offsets))
        output_length = size[axis] if restores_size else padded[0, 0]
        padded_position = _locate_in_input(np.arange(output_length), output_length, padded, interpolation)
        # An output pixel blends two adjacent pixels of the padded image.
        lower_index = np.floor(padded_position)
        indices = np.stack([lower_index, lower_index + 1]) - offset
        upper_weight = padded_position - lower_index
        weights = np.stack([1 - upper_weight, upper_weight]) * ((indices >= 0) & (indices < resized))
        positions = _locate_in_input(indices, resized, size[axis], interpolation)
        device_positions, device_weights = as_tensor_like(images, np.stack([positions, weights]))[..., None]
        distances = (device_positions - torch.arange(size[axis], device=images.device)).abs_()
        bilinear_weights: Tensor = (1 - distances).clamp_min_(0)
        return bilinear_weights.mul_(device_weights).sum(0)[:, None]

    return make_axis_matrices(0) @ images @ make_axis_matrices(1).mT


def _locate_in_input(
    indices: np.ndarray, output_length: Any, input_length: Any, interpolation: Interpolation
) -> np.ndarray:
    """Return the coordinates in the input of a 1-D resize that the output pixels at `indices` sample."""
    if interpolation == "nearest":
        return np.asarray(indices * input_length // output_length)
    return np.asarray((indices + 0.5) * input_length / output_length - 0.5).clip(0, input_length - 1)
