"""The input format and output kind of a network."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from advhub.errors import InputError

_MAX_CLASS_COUNT = 10**6


def to_lowercase(value: Any) -> Any:
    """Return `value` in lowercase if it is a string, and otherwise unchanged."""
    return value.lower() if isinstance(value, str) else value


def _to_sequence(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return (value,) if isinstance(value, int | float) else value


def _parse_size(value: Any) -> Any:
    lengths = value.lower().split("x") if isinstance(value, str) else _to_sequence(value)
    return (*lengths, *lengths) if isinstance(lengths, Sequence) and len(lengths) == 1 else lengths


def _read_class_names(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return _to_sequence(value)
    try:
        lines = Path(value).expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"classes= is a list of names, or a UTF-8 file with one on each line: {error}"
        ) from None
    return list(filter(None, map(str.strip, lines)))


def _parse_indices(value: Any) -> Any:
    if not (isinstance(value, str) and ":" in value):
        return _to_sequence(value)
    start, _, stop = value.partition(":")
    return range(int(start or 0), min(int(stop), _MAX_CLASS_COUNT))


_SideLength = Annotated[PositiveInt, Field(le=8192)]
SizeOption = Annotated[tuple[_SideLength, _SideLength], BeforeValidator(_parse_size)]  # 224 or "224x320"
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
OutputKind = Literal["logits", "probabilities"]


class Decision(NamedTuple):
    """A setting that was determined for a model, for `advhub doctor` and the manifest.

    Attributes:
        setting: The option's name, such as `size`, `input_range`, `output`, `classes` or `weights_key`.
        value: The value, as text.
        reason: Where the value came from, such as "the timm config states it".
    """

    setting: str
    value: str
    reason: str


class EvaluationCrop(BaseModel):
    """How a model's publisher resizes and center-crops a photo to the model's size for evaluation.

    Attributes:
        fraction: The crop's side length divided by the resized image's. Ignored if `resize_size` is set.
        resize_size: Height and width before the crop, in pixels.
        interpolation: The name of Pillow's resampling filter.
        mode: `center` keeps the aspect ratio and covers the resize size, so that with a square size the
            shorter side has that length. `squash` stretches to exactly that size. `border` fits the image
            inside it, and pads.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    fraction: PositiveFloat = 1.0
    resize_size: SizeOption | None = None
    interpolation: Annotated[Interpolation, BeforeValidator(to_lowercase)] = "bilinear"
    mode: Annotated[Literal["center", "squash", "border"], BeforeValidator(to_lowercase)] = "center"

    def get_resize_size(self, crop_size: tuple[int, int]) -> tuple[int, int]:
        """Return the height and width before the crop.

        Args:
            crop_size: The model's height and width, in pixels.

        Returns:
            `resize_size` or, without one, `crop_size / fraction` rounded down.
        """
        height, width = crop_size
        return self.resize_size or (math.floor(height / self.fraction), math.floor(width / self.fraction))


class ModelConfig(BaseModel):
    """The input format that a network expects, and the kind of output that it returns.

    The conversions are applied in this order: `size`, `channels`, `channel_order`, `input_range`, `mean`,
    `std`, `layout`, `input_shape`.

    Attributes:
        input_range: The values of black and white.
        mean: Subtracted after scaling to `input_range`; one value, or one for each channel.
        std: The divisor after that; one value, or one for each channel.
        size: Height and width in pixels. `None` keeps the images' size.
        fixed_size: Whether only `size` is accepted. `None` tries each size once.
        crop: The publisher's evaluation preprocessing. A run applies it to the data; the model does not.
        channels: 1 or 3. `None` keeps the images' channels.
        layout: The order of the axes.
        input_shape: The shape to which each image is reshaped, such as `(784,)`, `(-1,)` or `(28, 28)`.
            `None` passes four axes, or flat rows if the network accepts only those.
        channel_order: The order of the color channels.
        classes: The names of the network's outputs.
        class_map: The indices of the outputs to keep, in order.
        output: The kind of output. `None` determines it from the outputs on real images.
        output_key: The index or name of the class scores, if the network returns several outputs. `None`
            determines it from their names and structure.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    input_range: tuple[float, float] | None = None
    mean: Annotated[tuple[float, ...], BeforeValidator(_to_sequence), Field(min_length=1)] = (0.0,)
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_to_sequence), Field(min_length=1)] = (1.0,)
    size: SizeOption | None = None
    fixed_size: bool | None = None
    crop: EvaluationCrop | None = None
    channels: Literal[1, 3] | None = None
    layout: Annotated[Literal["nchw", "nhwc"], BeforeValidator(to_lowercase)] = "nchw"
    input_shape: Annotated[tuple[int, ...], BeforeValidator(_to_sequence), Field(min_length=1)] | None = None
    channel_order: Annotated[Literal["rgb", "bgr"], BeforeValidator(to_lowercase)] = "rgb"
    classes: Annotated[tuple[str, ...], BeforeValidator(_read_class_names)] | None = None
    class_map: (
        Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_parse_indices), Field(min_length=2)] | None
    ) = None
    output: OutputKind | None = None
    output_key: str | None = None


def infer_config_from_shape(shape: Any, layout: Literal["nchw", "nhwc"]) -> ModelConfig:
    """Derive a config from the declared shape of a network's input.

    Args:
        shape: The shape, with the batch axis first. Entries that are not positive integers are unknown.
            Two axes mean flat rows, and three mean gray images without a channel axis.
        layout: The layout to assume where the shape does not determine it.

    Returns:
        A config with the layout, channels, size and input shape that `shape` determines.
    """
    lengths = [length if isinstance(length, int) and length > 0 else None for length in shape or ()]
    if len(lengths) == 2:
        return ModelConfig(layout=layout, input_shape=(lengths[1] or -1,), fixed_size=True)
    if len(lengths) == 3 and lengths[1] and lengths[2]:
        gray_size = (lengths[1], lengths[2])
        return ModelConfig(layout=layout, channels=1, size=gray_size, input_shape=gray_size, fixed_size=True)
    if len(lengths) != 4:
        return ModelConfig(layout=layout)
    is_channels_first = lengths[1] in (1, 3)
    if is_channels_first != (lengths[3] in (1, 3)):
        layout = "nchw" if is_channels_first else "nhwc"
    channels, height, width = lengths[1:] if layout == "nchw" else (lengths[3], *lengths[1:3])
    size = (height, width) if height and width else None
    return ModelConfig.model_validate(
        {"layout": layout, "channels": channels, "size": size, "fixed_size": True if size else None}
    )
