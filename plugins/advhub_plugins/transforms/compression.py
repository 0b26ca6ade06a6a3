"""Transforms that discard detail. Their gradient is the identity."""

import io
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from advhub.defenses import Defense, straight_through
from advhub_plugins.transforms.per_image import map_over_images

_MAX_STACKED_HEIGHT = 2**14  # pixels; a JPEG file may have 65,500
_JPEG_BLOCK_SIZE = 8


def create_bit_depth(bits: Annotated[int, Field(ge=1, le=8)] = 4) -> Defense:
    """Round each channel to fewer bits.

    Args:
        bits: Bits for each channel, from 1 to 8. Default: 4.

    Returns:
        The defense.
    """
    max_level = 2**bits - 1
    return straight_through(lambda x: (x * max_level).round_().div_(max_level))


def create_png() -> Defense:
    """Round each channel to 8 bits, as saving a PNG file does. It has no parameters.

    Returns:
        The defense.
    """
    return create_bit_depth(8)


def _convert_to_pillow(pixels: Any) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def create_jpeg(quality: Annotated[int, Field(ge=1, le=100)] = 50) -> Defense:
    """Compress and decompress each image as JPEG.

    Args:
        quality: The encoder's quality, from 1 to 100. Default: 50.

    Returns:
        The defense.
    """

    def compress_image(pixels: Any) -> Any:
        file = io.BytesIO()
        _convert_to_pillow(pixels).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file, formats=["JPEG"]))

    compress_separately = map_over_images(compress_image, uses_uint8=True)

    def compress_batch(x: Tensor) -> Tensor:
        """Stack gray images in one file: its blocks are independent, and JPEG pads by repeating the edge."""
        _, channel_count, height, width = x.shape
        if channel_count > 1 or height > _MAX_STACKED_HEIGHT // 16:
            return compress_separately(x)
        padded = F.pad(x, (0, 0, 0, -height % _JPEG_BLOCK_SIZE), "replicate")
        groups = padded.split(_MAX_STACKED_HEIGHT // padded.shape[2])
        outputs = [compress_separately(group.reshape(1, 1, -1, width)) for group in groups]
        return torch.cat(outputs, 2).view(padded.shape)[:, :, :height]

    return straight_through(compress_batch)


def create_quantise(colours: Annotated[int, Field(ge=2, le=256)] = 16) -> Defense:
    """Reduce each image to a palette of its own, without dithering.

    Args:
        colours: The size of the palette, from 2 to 256. Default: 16.

    Returns:
        The defense.
    """

    def quantize_image(pixels: Any) -> Any:
        image = _convert_to_pillow(pixels)
        return np.asarray(image.quantize(colours, dither=Image.Dither.NONE).convert(image.mode))

    return map_over_images(quantize_image, uses_uint8=True)
