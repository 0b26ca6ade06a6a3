"""Differentiable transforms that move pixels. Areas from outside the image are black."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from advhub.defenses import Defense
from advhub.models import as_tensor_like, sample_grid

SignedFraction = Annotated[float, Field(gt=-1, lt=1)]


def _create_warp(find_source: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Defense:
    """Resample by a function from output to input coordinates: (x, y) grids, in pixels from the center."""

    def warp_images(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        axes = [torch.arange(size, device=images.device) - (size - 1) / 2 for size in (width, height)]
        source_x, source_y = find_source(*torch.meshgrid(*axes, indexing="xy"))
        grid = torch.stack([2 * source_x / width, 2 * source_y / height], 2)
        return sample_grid(images, grid.expand(len(images), -1, -1, -1))

    return warp_images


def _rotate_coordinates(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


def create_rotate(degrees: float = 10) -> Defense:
    """Rotate about the center.

    Args:
        degrees: The counterclockwise angle. Default: 10.

    Returns:
        The defense.
    """
    return _create_warp(lambda x, y: _rotate_coordinates(x, y, as_tensor_like(x, math.radians(degrees))))


def create_shift(right: SignedFraction = 0.1, down: SignedFraction = 0.0) -> Defense:
    """Translate by whole pixels.

    Args:
        right: The horizontal offset, as a fraction of the width. Default: 0.1.
        down: The vertical offset, as a fraction of the height. Default: 0.

    Returns:
        The defense.
    """
    return _create_warp(lambda x, y: (x - round(right * x.shape[1]), y - round(down * y.shape[0])))


def create_flip(direction: Literal["horizontal", "vertical", "both"] = "horizontal") -> Defense:
    """Mirror each image.

    Args:
        direction: `horizontal` (default), `vertical` or `both`.

    Returns:
        The defense.
    """
    axes = {"horizontal": [3], "vertical": [2], "both": [2, 3]}[direction]
    return lambda images: images.flip(axes)


def create_stretch(width: PositiveFloat = 1.15, height: PositiveFloat = 1.0) -> Defense:
    """Scale the content about the center. The image keeps its size.

    Args:
        width: The horizontal scale factor. Default: 1.15.
        height: The vertical scale factor. Default: 1.

    Returns:
        The defense.
    """
    return _create_warp(lambda x, y: (x / width, y / height))


def create_distort(amplitude: SignedFraction = 0.03, waves: PositiveFloat = 2, rows: bool = True) -> Defense:
    """Displace each row or column along a sine wave.

    Args:
        amplitude: The maximum displacement, as a fraction of a row's or column's length. Default: 0.03.
        waves: The number of periods across the image. Default: 2.
        rows: Whether rows are displaced rather than columns. Default: true.

    Returns:
        The defense.
    """

    def displace_coordinates(parallel: Tensor, perpendicular: Tensor) -> Tensor:
        phase = perpendicular * 2 * math.pi * waves / (2 * perpendicular.max() + 1)
        return parallel + amplitude * (2 * parallel.max() + 1) * phase.sin()

    if rows:
        return _create_warp(lambda x, y: (displace_coordinates(x, y), y))
    return _create_warp(lambda x, y: (x, displace_coordinates(y, x)))


def create_swirl(strength: float = 1.0, radius: PositiveFloat = 1.0) -> Defense:
    """Twist about the center, as scikit-image's `swirl` does.

    Args:
        strength: The angle at the center, in radians. Default: 1.
        radius: The swirl's extent, as a fraction of the shorter side. Default: 1.

    Returns:
        The defense.
    """

    def find_source(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        decay_length = radius * min(x.shape) / 5 * math.log(2)
        return _rotate_coordinates(x, y, strength * (-x.hypot(y) / decay_length).exp())

    return _create_warp(find_source)
