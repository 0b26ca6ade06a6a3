"""Transforms from scikit-image. Their gradient is the identity."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from scipy import ndimage
from skimage import filters, morphology, restoration, segmentation, transform

from advhub.defenses import Defense
from advhub_plugins.transforms.per_image import map_over_images

Count = Annotated[int, Field(ge=1, le=10_000)]


def _map_over_channels(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda image: np.stack([function(plane.copy()) for plane in np.moveaxis(image, 2, 0)], 2)


def create_denoise(
    method: Literal["total-variation", "wavelet", "non-local-means"] = "total-variation",
    strength: PositiveFloat = 0.05,
) -> Defense:
    """Denoise each image.

    Args:
        method: `total-variation` (default), `wavelet` or `non-local-means`.
        strength: The method's `weight`, `sigma` or `h`, for pixels in [0, 1]. Default: 0.05.

    Returns:
        The defense.
    """
    methods = {
        "total-variation": lambda image: restoration.denoise_tv_chambolle(image, strength, channel_axis=2),
        "wavelet": lambda image: restoration.denoise_wavelet(image, strength, channel_axis=2),
        "non-local-means": lambda image: restoration.denoise_nl_means(image, 5, 6, strength, channel_axis=2),
    }
    return map_over_images(methods[method])


def create_entropy(radius: Annotated[int, Field(ge=1, le=15)] = 2) -> Defense:
    """Replace each value by the entropy of its neighborhood, scaled to [0, 1].

    Args:
        radius: The radius of the circular neighborhood, in pixels. Default: 2.

    Returns:
        The defense.
    """
    footprint = morphology.disk(radius)
    max_entropy = math.log2(min(footprint.sum(), 256))

    def compute_entropy(plane: Any) -> Any:
        return filters.rank.entropy(np.uint8(plane * 255), footprint) / max_entropy

    return map_over_images(_map_over_channels(compute_entropy))


def create_cartoon(levels: Count = 8, outline: PositiveFloat = 0.1) -> Defense:
    """Smooth and quantize each image, and draw its edges in black.

    Args:
        levels: The number of intensity steps in each channel. Default: 8.
        outline: The Sobel magnitude, for pixels in [0, 1], above which a pixel becomes black. Default: 0.1.

    Returns:
        The defense.
    """

    def stylize_image(image: Any) -> Any:
        smoothed = restoration.denoise_tv_chambolle(image, 0.1, channel_axis=2)
        is_flat = filters.sobel(smoothed.mean(2)) <= outline
        return np.where(is_flat[..., None], np.round(smoothed * levels) / levels, 0)

    return map_over_images(stylize_image)


def create_radon(angles: Count = 60) -> Defense:
    """Reconstruct each channel from its Radon transform, by filtered back projection.

    Args:
        angles: The number of projections over 180 degrees. Default: 60.

    Returns:
        The defense.
    """
    theta = np.linspace(0, 180, angles, endpoint=False)

    def reconstruct_plane(plane: Any) -> Any:
        height, width = plane.shape
        size = max(height, width)
        square = np.pad(plane, [(0, size - height), (0, size - width)])
        projections = transform.radon(square, theta, circle=False)
        return transform.iradon(projections, theta, size, circle=False)[:height, :width]

    return map_over_images(_map_over_channels(reconstruct_plane))


def create_segment(segments: Count = 200) -> Defense:
    """Replace each SLIC superpixel by its mean color.

    Args:
        segments: The approximate number of superpixels. Default: 200.

    Returns:
        The defense.
    """

    def average_segments(image: Any) -> Any:
        labels = segmentation.slic(image, segments, 0.3, convert2lab=False, start_label=0)
        label_range = range(labels.max() + 1)
        return _map_over_channels(lambda plane: ndimage.mean(plane, labels, label_range)[labels])(image)

    return map_over_images(average_segments)
