"""Splits images into batches that fit a model and its device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advhub.runtime.context import get_current_context

# Pixels in one forward pass when the user sets no batch size.
_CPU_BATCH_PIXELS = 8 * 224**2
_GPU_BATCH_PIXELS = 64 * 224**2


def get_max_batch_size(x: Tensor) -> int:
    """Return the maximum number of images in one forward pass.

    Args:
        x: NCHW images. Only their size and device are read.

    Returns:
        The context's `max_batch_size` or, without one, a default for the device and image size.
    """
    max_batch_size = get_current_context().max_batch_size
    if max_batch_size:
        return max_batch_size
    pixel_count = _GPU_BATCH_PIXELS if x.is_cuda else _CPU_BATCH_PIXELS
    return max(1, pixel_count // math.prod(x.shape[-2:]))


@torch.no_grad()
def predict_in_batches(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a model to any number of images in bounded memory, without gradients.

    Args:
        model: A function from images to one row for each image.
        x: NCHW images.

    Returns:
        The concatenated outputs.
    """
    return torch.cat([model(batch) for batch in x.split(get_max_batch_size(x))])


def call_with_fixed_batch_size(
    batch_size: int | None, function: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """Call a function that accepts one batch size only. The last batch is padded with zeros.

    Args:
        batch_size: The accepted batch size, or `None` if any is accepted.
        function: A function from a batch to one row for each image.
        x: The inputs.

    Returns:
        One output row for each row of `x`.
    """
    if not batch_size or batch_size == len(x):
        return function(x)
    padded = torch.cat([x, x.new_zeros(-len(x) % batch_size, *x.shape[1:])])
    return torch.cat([function(batch) for batch in padded.split(batch_size)])[: len(x)]
