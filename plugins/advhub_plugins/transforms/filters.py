"""Differentiable filters and noise. Borders are reflected, as in SciPy."""

from functools import cache, reduce
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from advhub.defenses import Defense
from advhub.models import run_deterministically

WindowSize = Annotated[int, Field(ge=1, le=15)]
Fraction = Annotated[float, Field(ge=0, le=1)]

_CPU_CACHE_VALUES = 2**16  # values that the sorting network processes together


def _pad_by_reflection(x: Tensor, window_size: int) -> Tensor:
    def pad_images(images: Tensor) -> Tensor:
        if window_size == 3:
            return F.pad(images, (1, 1, 1, 1), "replicate")
        leading_count = window_size // 2
        trailing_count = (window_size - 1) // 2
        for axis in (2, 3):
            size = images.shape[axis]
            positions = torch.arange(-leading_count, size + trailing_count, device=images.device) % (2 * size)
            indices = positions.minimum(2 * size - 1 - positions)
            leading, _, trailing = indices.split([leading_count, size, trailing_count])
            images = torch.cat(
                [images.index_select(axis, leading), images, images.index_select(axis, trailing)], axis
            )
        return images

    return run_deterministically(pad_images, x)


def _list_shifted_views(x: Tensor, axis: int, window_size: int) -> list[Tensor]:
    return [x.narrow(axis, start, x.shape[axis] - window_size + 1) for start in range(window_size)]


def _convolve_separably(x: Tensor, vertical_kernel: Tensor, horizontal_kernel: Tensor) -> Tensor:
    # All planes become channels of one image, which fills the CPU's vector lanes.
    planes = _pad_by_reflection(x, len(vertical_kernel)).flatten(0, 1)[None]
    plane_count = planes.shape[1]
    for kernel in (vertical_kernel[:, None], horizontal_kernel[None]):
        weight = kernel.to(x, non_blocking=x.is_cuda).expand(plane_count, 1, -1, -1)
        planes = F.conv2d(planes, weight, groups=plane_count)
    return planes.reshape(x.shape)


def create_gaussian_blur(sigma: Annotated[float, Field(gt=0, le=25)] = 1.0) -> Defense:
    """Blur with a Gaussian kernel, truncated at four standard deviations.

    Args:
        sigma: The standard deviation, in pixels. Default: 1.

    Returns:
        The defense.
    """
    radius = int(4 * sigma + 0.5)
    kernel = (torch.arange(-radius, radius + 1) / sigma).square().div(-2).softmax(0)
    return lambda x: _convolve_separably(x, kernel, kernel).clamp(0, 1)


def create_edges() -> Defense:
    """Replace each channel by the magnitude of its Sobel gradient. It has no parameters.

    Returns:
        The defense.
    """
    smoothing_kernel = torch.tensor([0.25, 0.5, 0.25])
    derivative_kernel = torch.tensor([1.0, 0, -1])

    def compute_magnitude(x: Tensor) -> Tensor:
        horizontal = _convolve_separably(x, smoothing_kernel, derivative_kernel)
        vertical = _convolve_separably(x, derivative_kernel, smoothing_kernel)
        return ((horizontal**2 + vertical**2) / 2 + 1e-12).sqrt()

    return compute_magnitude


@cache
def _list_comparators(value_count: int, rank: int) -> list[tuple[int, int]]:
    """List the comparators of Batcher's sorting network (Knuth's algorithm 5.2.2M) that decide one rank."""
    comparators = []
    bit_count = (value_count - 1).bit_length()
    for stride in (2**power for power in reversed(range(bit_count))):
        merge_size = 2 ** (bit_count - 1)
        required_bit = 0
        distance = stride
        while distance:
            indices = range(value_count - distance)
            comparators += [(index, index + distance) for index in indices if index & stride == required_bit]
            distance = merge_size - stride
            merge_size //= 2
            required_bit = stride
    required_indices = {rank}
    required_comparators = []
    for comparator in reversed(comparators):
        if required_indices.intersection(comparator):
            required_indices.update(comparator)
            required_comparators.append(comparator)
    return required_comparators[::-1]


def _select_by_sorting_network(planes: Tensor, window_size: int, rank: int) -> Tensor:
    values = [
        view
        for shifted in _list_shifted_views(planes, 1, window_size)
        for view in _list_shifted_views(shifted, 2, window_size)
    ]
    for low_index, high_index in _list_comparators(window_size**2, rank):
        minimum = values[low_index].minimum(values[high_index])
        values[high_index] = values[low_index].maximum(values[high_index])
        values[low_index] = minimum
    return values[rank]


def _apply_rank_filter(x: Tensor, window_size: int, rank: int) -> Tensor:
    """Select the value at index `rank` of each sorted window."""
    padded = _pad_by_reflection(x, window_size)
    if rank in (0, window_size**2 - 1):
        select_extreme = torch.maximum if rank else torch.minimum
        column_extremes = reduce(select_extreme, _list_shifted_views(padded, 2, window_size))
        return reduce(select_extreme, _list_shifted_views(column_extremes, 3, window_size))
    max_network_size = 3 if x.requires_grad else 7  # autograd would store the output of every comparator
    if window_size <= max_network_size:
        planes = padded.flatten(0, 1)
        groups = planes.split(max(1, _CPU_CACHE_VALUES // planes[0].numel())) if x.is_cpu else [planes]
        return torch.cat([_select_by_sorting_network(group, window_size, rank) for group in groups]).view(
            x.shape
        )
    windows = padded.unfold(2, window_size, 1).unfold(3, window_size, 1)
    return torch.cat([image.flatten(4).kthvalue(rank + 1).values for image in windows.split(1)])


def create_median(size: WindowSize = 3) -> Defense:
    """Replace each value by the median of its window.

    Args:
        size: The window's height and width, in pixels. Default: 3.

    Returns:
        The defense.
    """
    return lambda x: _apply_rank_filter(x, size, size**2 // 2)


def create_rank(size: WindowSize = 3, quantile: Fraction = 0.25) -> Defense:
    """Replace each value by a quantile of its window.

    Args:
        size: The window's height and width, in pixels. Default: 3.
        quantile: From 0, the minimum, to 1, the maximum. Default: 0.25.

    Returns:
        The defense.
    """
    return lambda x: _apply_rank_filter(x, size, round(quantile * (size**2 - 1)))


def create_morphology(
    operation: Literal["erosion", "dilation", "opening", "closing", "gradient"] = "opening",
    size: WindowSize = 3,
) -> Defense:
    """Apply a grayscale morphological operation to each channel.

    Args:
        operation: `erosion`, `dilation`, `opening` (default), `closing`, or `gradient`, which is dilation
            minus erosion.
        size: The square structuring element's width, in pixels. Default: 3.

    Returns:
        The defense.
    """
    erode = create_rank(size, 0)
    dilate = create_rank(size, 1)
    operations: dict[str, Defense] = {
        "erosion": erode,
        "dilation": dilate,
        "opening": lambda x: dilate(erode(x)),
        "closing": lambda x: erode(dilate(x)),
        "gradient": lambda x: dilate(x) - erode(x),
    }
    return operations[operation]


def create_standardise(mean: Fraction = 0.5, std: Fraction = 0.25) -> Defense:
    """Give each image the same mean and standard deviation, and clip it to [0, 1].

    Args:
        mean: The new mean, for pixels in [0, 1]. Default: 0.5.
        std: The new standard deviation, in the same unit. Default: 0.25.

    Returns:
        The defense.
    """

    def standardize_images(x: Tensor) -> Tensor:
        variance, image_mean = torch.var_mean(x, (1, 2, 3), correction=0, keepdim=True)
        return ((x - image_mean) * (std * (variance + 1e-8).rsqrt()) + mean).clamp(0, 1)

    return standardize_images


def create_noise(
    kind: Literal["gaussian", "speckle", "salt-and-pepper"] = "gaussian", amount: Fraction = 0.05
) -> Defense:
    """Add new random noise in each call, and clip to [0, 1].

    Args:
        kind: `gaussian` (default), `speckle`, which scales with each value, or `salt-and-pepper`.
        amount: The standard deviation for pixels in [0, 1] or, for `salt-and-pepper`, the fraction of values
            that become 0 or 1. Default: 0.05.

    Returns:
        The defense.
    """

    def add_noise(x: Tensor) -> Tensor:
        if kind == "salt-and-pepper":
            uniform = torch.rand(x.shape, device=x.device)
            return x.where(uniform >= amount, (uniform < amount / 2).to(x))
        noise = amount * torch.randn(x.shape, device=x.device)
        return (x + (noise * x if kind == "speckle" else noise)).clamp(0, 1)

    return add_noise
