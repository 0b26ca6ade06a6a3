"""Derives a model's input format from the output of its transformers image processor.

Processors give the same setting different meanings, and some steps have no setting. So the settings only
suggest candidates, and the processor's output on test images decides.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advhub import InputError
from advhub.models import EvaluationCrop, ModelConfig, Size, summarize_error

_COLOR_TOLERANCE = 0.05  # in 8-bit levels
# The mean error in 8-bit levels, for resampling by another backend and an offset of half a pixel.
_GEOMETRY_TOLERANCE = 4.0
_FLAT_IMAGE_SIZE = 96
_LEVIT_CROP_FRACTION = 224 / 256


def _make_unsupported_error(processor: Any, behavior: str) -> InputError:
    return InputError(
        f"This model's {type(processor).__name__} {behavior}, which advhub does not reproduce. Wrap the "
        "model and its preprocessing in a torch.nn.Module, and load that."
    )


def _process_image(processor: Any, image: Image.Image) -> Tensor:
    """Return the processor's CHW output as float64."""
    output = processor(image, return_tensors="pt")
    if "pixel_values" not in output or output["pixel_values"].ndim != 4:
        raise _make_unsupported_error(processor, f"returns {', '.join(output)} instead of one image")
    pixels: Tensor = output["pixel_values"][0].double()
    return pixels


def _process_color(processor: Any, color: tuple[int, ...], size: int = _FLAT_IMAGE_SIZE) -> Tensor:
    return _process_image(processor, Image.new("RGB" if len(color) == 3 else "L", (size, size), color))


def _get_center_pixel(image: Tensor) -> Tensor:
    return image[:, image.shape[1] // 2, image.shape[2] // 2]


def _infer_colors(processor: Any, channels: int) -> tuple[Tensor, Tensor, bool]:
    """Return the output for black, its change up to white, and whether the channels are reversed."""
    black = _get_center_pixel(_process_color(processor, (0,) * channels))
    span = _get_center_pixel(_process_color(processor, (255,) * channels)) - black
    color = (200, 100, 30)[:channels]
    levels = (_get_center_pixel(_process_color(processor, color)) - black) / span * 255
    for is_reversed in (False, True):
        expected = torch.tensor(color[::-1] if is_reversed else color)
        if (span > 0).all() and (levels - expected).abs().max() <= _COLOR_TOLERANCE:
            return black, span, is_reversed
    raise _make_unsupported_error(processor, "changes colors by more than a scale and a shift")


def _list_crop_candidates(settings: dict[str, Any], size: Size) -> Iterator[EvaluationCrop]:
    """Yield each resize that the lengths and fractions in a processor's settings could denote."""
    data_config = settings.get("data_config") or {}  # a wrapped timm model's
    fractions = [settings.get("crop_pct"), data_config.get("crop_pct"), _LEVIT_CROP_FRACTION]
    sizes = [size]
    for box in filter(None, (settings.get("size"), settings.get("crop_size"))):
        if box.get("height"):
            sizes.append((box["height"], box["width"]))
        elif box.get("shortest_edge"):
            sizes.append((box["shortest_edge"], box["shortest_edge"]))
    sizes += [
        (int(height / fraction), int(width / fraction))
        for (height, width), fraction in product(sizes, filter(None, fractions))
    ]
    if settings.get("resize_short"):
        sizes.append((settings["resize_short"], settings["resize_short"]))
    resample = settings.get("resample")
    interpolation = "bilinear" if resample is None else Image.Resampling(resample).name
    interpolation = data_config.get("interpolation", interpolation)
    for resize_size, mode in product(dict.fromkeys(sizes), ("center", "squash")):
        yield EvaluationCrop.model_validate(
            {"resize_size": resize_size, "interpolation": interpolation, "mode": mode}
        )


def _compute_crop_error(crop: EvaluationCrop, size: Size, image: Image.Image, expected: Tensor) -> float:
    """Return the mean difference in 8-bit levels between `image` after `crop`, and the CHW `expected`."""
    height, width = crop.get_resize_size(size)
    if crop.mode == "center":
        scale = max(height / image.height, width / image.width)
        height = round(image.height * scale)
        width = round(image.width * scale)
    resized = image.resize((width, height), Image.Resampling[crop.interpolation.upper()])
    top = (height - size[0]) // 2
    left = (width - size[1]) // 2
    cropped = np.atleast_3d(np.array(resized.crop((left, top, left + size[1], top + size[0]))))
    return float((torch.from_numpy(cropped).permute(2, 0, 1) - expected).abs().mean())


def _make_test_image(size: Size, channels: int) -> Image.Image:
    """Return a smooth image that is wider than `size`, in which another crop changes most pixels."""
    colors = np.random.default_rng(0).integers(0, 256, (4, 6, channels), np.uint8)
    return Image.fromarray(colors.squeeze()).resize((3 * size[1], 2 * size[0]), Image.Resampling.BILINEAR)


def infer_config_from_processor(processor: Any, channels: int) -> ModelConfig:
    """Find the size, crop, normalization and channel order that reproduce an image processor.

    Args:
        processor: A transformers image processor.
        channels: The number of channels that the model takes: 1 or 3.

    Returns:
        A config that has been verified against the processor's output.

    Raises:
        InputError: No config reproduces the processor.
    """
    if channels not in (1, 3):
        raise InputError(f"This model takes num_channels={channels}, but advhub reads 1 or 3 channels.")
    try:
        output_shapes = [_process_color(processor, (0,) * channels, size).shape for size in (96, 160)]
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{type(processor).__name__} fails on an image: {summarize_error(error)}") from error
    black, span, is_reversed = _infer_colors(processor, channels)
    config = ModelConfig(
        input_range=(0, 1),
        mean=tuple(float(f"{value:.6g}") + 0.0 for value in -black / span),
        std=tuple(float(f"{value:.6g}") for value in 1 / span),
        channels=1 if channels == 1 else 3,
        channel_order="bgr" if is_reversed else "rgb",
        output="logits",
    )
    if output_shapes[0] != output_shapes[1]:  # it keeps the size of its input
        return config
    size = (output_shapes[0][1], output_shapes[0][2])
    image = _make_test_image(size, channels)
    levels = (_process_image(processor, image) - black.view(-1, 1, 1)) / span.view(-1, 1, 1) * 255
    if is_reversed:
        levels = levels.flip(0)
    crops = list(_list_crop_candidates(processor.to_dict(), size))
    # A processor that only resizes the shorter side returns an oblong image. A batch needs one size.
    left = (levels.shape[2] - size[1]) // 2
    if levels.shape[1] == size[0] and left >= 0:
        errors = [
            _compute_crop_error(crop, size, image, levels[:, :, left : left + size[1]]) for crop in crops
        ]
        if min(errors) <= _GEOMETRY_TOLERANCE:
            return config.model_copy(update={"size": size, "crop": crops[errors.index(min(errors))]})
    raise _make_unsupported_error(processor, "changes the geometry by more than a resize and a center crop")
