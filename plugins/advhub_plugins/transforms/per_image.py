"""Applies a library's function of one image to a batch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub.defenses import Defense, straight_through

_MAX_SERIAL_PIXELS = 64 * 64  # on smaller images, threads mostly wait for the interpreter lock


def map_over_images(function: Callable[[Any], Any], uses_uint8: bool = False) -> Defense:
    """Make a defense from a function of one image.

    Args:
        function: Takes and returns an HWC NumPy array.
        uses_uint8: Whether the arrays are uint8 rather than floats in [0, 1].

    Returns:
        A defense whose gradient is the identity.
    """

    def transform_batch(x: Tensor) -> Tensor:
        pixels = x.clamp(0, 1).permute(0, 2, 3, 1)
        images = (pixels.mul_(255).byte() if uses_uint8 else pixels).contiguous().cpu().numpy()
        if len(x) > 1 and x.shape[2] * x.shape[3] > _MAX_SERIAL_PIXELS:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                outputs = list(pool.map(function, images))
        else:
            outputs = list(map(function, images))
        output = torch.from_numpy(np.stack(outputs).reshape(images.shape)).to(x.device).permute(0, 3, 1, 2)
        return output / 255 if uses_uint8 else output.float().clamp_(0, 1)

    return straight_through(transform_batch)
