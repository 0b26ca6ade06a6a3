"""Tensor operations that are deterministic on a GPU, and do not synchronize with it."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]  # height, width
Interpolation = Literal["bilinear", "nearest"]


def run_deterministically(operation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an operation that reads a pixel more than once, with a reproducible gradient.

    A GPU sums such a pixel's gradients in any order. In float64, the final rounding hides the order.

    Args:
        operation: The operation.
        x: Its input.

    Returns:
        Its output, in the data type of `x`.
    """
    return operation(x.double()).to(x.dtype) if x.is_cuda and x.requires_grad else operation(x)


def resize_images(x: Tensor, size: Size) -> Tensor:
    """Resize whole images differentiably, by antialiased bilinear interpolation.

    Args:
        x: NCHW images.
        size: The target height and width, in pixels.

    Returns:
        The resized images, or `x` itself if it has that size.
    """
    if x.shape[-2:] == size:
        return x
    return run_deterministically(lambda x: F.interpolate(x, size, mode="bilinear", antialias=True), x)


def sample_grid(
    x: Tensor, grid: Tensor, padding_mode: str = "zeros", interpolation: Interpolation = "bilinear"
) -> Tensor:
    """Sample images at the points of a grid.

    Args:
        x: NCHW images.
        grid: Coordinates (x, y) from −1 to 1, of shape (count, height, width, 2).
        padding_mode: The values outside the images, as in `torch.nn.functional.grid_sample`.
        interpolation: The sampling method.

    Returns:
        NCHW images of the grid's height and width.
    """
    return run_deterministically(
        lambda x: F.grid_sample(x, grid.to(x), interpolation, padding_mode, align_corners=False), x
    )


def gather_pixels(x: Tensor, pixel_indices: Tensor) -> Tensor:
    """Assemble images from selected pixels.

    Args:
        x: NCHW images.
        pixel_indices: Row-major indices into each image, of shape (count, height, width).

    Returns:
        NCHW images of the indices' height and width.
    """
    index = pixel_indices.flatten(1)[:, None].expand(-1, x.shape[1], -1)
    pixels = run_deterministically(lambda x: x.flatten(2).gather(2, index), x)
    return pixels.view(*x.shape[:2], *pixel_indices.shape[1:])


def index_add_deterministic(total: Tensor, indices: Tensor, values: Tensor, alpha: float = 1) -> None:
    """Apply `total.index_add_` along the first axis, in a fixed order of additions.

    Args:
        total: The tensor to update in place.
        indices: Indices that cycle through `total`, so that any `len(total)` consecutive ones are distinct.
        values: One row for each index.
        alpha: The factor of `values`.
    """
    for cycle_indices, cycle_values in zip(indices.split(len(total)), values.split(len(total)), strict=True):
        total.index_add_(0, cycle_indices, cycle_values, alpha=alpha)


def as_tensor_like(x: Tensor, values: Any) -> Tensor:
    """Return `values` as a tensor with the dtype and device of `x`, copied without blocking."""
    return torch.tensor(values, dtype=x.dtype).to(x.device, non_blocking=True)
