"""A Keras layer as a defense."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import InputError
from advhub.defenses import Defense
from advhub.errors import make_unknown_name_error
from advhub.models import call_foreign
from advhub_plugins.tensorflow.keras_layers import list_sublayers
from advhub_plugins.tensorflow.model_state import compute_model_digest
from advhub_plugins.tensorflow.runtime import keras, resolve_device, tf
from advhub_plugins.tensorflow.vjp import EagerVjp

_PixelRange = tuple[float, float]
_UNIT_RANGE = (0.0, 1.0)
_BYTE_RANGE = (0.0, 255.0)


def _iterate_stages(layer: Any) -> Iterator[Any]:
    """Yield the layers in the order of their declaration, without entering one that states a range."""
    yield layer
    if getattr(layer, "value_range", None) is None:
        for sublayer in list_sublayers(layer):
            yield from _iterate_stages(sublayer)


def _rescales_to(stages: Sequence[Any], source_range: _PixelRange, target_range: _PixelRange) -> bool:
    bounds = np.array(source_range, float)[:, None]
    for stage in stages:
        if isinstance(stage, keras.layers.Rescaling):
            bounds = bounds * np.ravel(stage.scale) + np.ravel(stage.offset)
    return bool(np.allclose(bounds, np.array(target_range)[:, None], atol=1e-3))


def _infer_pixel_ranges(layer: Any) -> tuple[_PixelRange, _PixelRange]:
    """Return the input and output ranges, from each `value_range` and the `Rescaling` around it."""
    stages = list(_iterate_stages(layer))
    indices = [index for index, stage in enumerate(stages) if getattr(stage, "value_range", None) is not None]
    if not indices:
        return _UNIT_RANGE, _UNIT_RANGE
    ranges = [(float(stages[index].value_range[0]), float(stages[index].value_range[1])) for index in indices]
    for position in range(1, len(indices)):
        if not _rescales_to(
            stages[indices[position - 1] : indices[position]], *ranges[position - 1 : position + 1]
        ):
            raise InputError(
                f"The layers of {layer.name!r} state different pixel ranges: "
                f"value_range={ranges[position - 1]} and {ranges[position]}. Give them the same "
                "value_range, or state input_range=."
            )
    input_range = ranges[0]
    output_range = ranges[-1]
    for common_range in (_UNIT_RANGE, _BYTE_RANGE):
        if _rescales_to(stages[: indices[0]], common_range, ranges[0]):
            input_range = common_range
        if _rescales_to(stages[indices[-1] :], ranges[-1], common_range):
            output_range = common_range
    return input_range, output_range


def _create_layer(name: str, settings: dict[str, Any]) -> Any:
    layer_classes = {key: value for key, value in vars(keras.layers).items() if isinstance(value, type)}
    if name not in layer_classes:
        raise make_unknown_name_error("Keras layer", name, layer_classes)
    try:
        return layer_classes[name](**settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"keras.layers.{name} rejects the settings {settings}: {error}") from error


@dataclass(frozen=True)
class _LayerTransform:
    """A Keras layer as a function of NCHW pixels in [0, 1]."""

    layer: Any
    training: bool | None
    input_range: _PixelRange
    output_range: _PixelRange

    def __call__(self, x: Tensor) -> Tensor:
        if not self.layer.built:  # its weights exist only after a first call
            self._apply_layer(x[:1].detach(), is_training=False)
        return self._apply_layer(x, not self.layer.weights if self.training is None else self.training)

    def get_digest_state(self) -> object:
        """Return what determines the output, without the random state, which every call seeds anew."""
        layer_digest = compute_model_digest(self.layer)
        return layer_digest and (layer_digest, self.training, self.input_range, self.output_range)

    def _apply_layer(self, x: Tensor, is_training: bool) -> Tensor:
        input_black, input_white = self.input_range
        output_black, output_white = self.output_range

        def call_layer(inputs: Sequence[Any]) -> list[Any]:
            output = self.layer(inputs[0] * (input_white - input_black) + input_black, training=is_training)
            return [(tf.cast(output, tf.float32) - output_black) / (output_white - output_black)]

        for sublayer in self.layer._flatten_layers():
            for seed_generator in sublayer._seed_generators:  # so that advhub's seed determines its draws
                seed_generator.state.assign(torch.randint(2**31, (2,), device="cpu").numpy())
        device = resolve_device(x.device)
        (output,) = call_foreign(EagerVjp(call_layer, device), x.to(device).permute(0, 2, 3, 1))
        return output.permute(0, 3, 1, 2).to(x.device)


def from_layer(
    layer: Any, training: bool | None = None, input_range: tuple[float, float] | None = None, **settings: Any
) -> Defense:
    """Apply a Keras layer to channels-last images.

    Args:
        layer: A layer from images to images, or the name of a class in `keras.layers`.
        training: The layer's `training` argument. By default it is true for a layer without weights, since
            Keras's random layers act only in training.
        input_range: The values of black and white in the layer's input and output. By default the layer's
            `value_range`, which is (0, 255) for most of Keras's image layers, or (0, 1) if it has none.
        **settings: The constructor's arguments, for a layer that is given by name.

    Returns:
        A function from NCHW pixels in [0, 1] to the same.

    Raises:
        InputError: The layer is unknown or rejects `settings`, or its pixel range is ambiguous or empty.
    """
    if isinstance(layer, str):
        layer = _create_layer(layer, settings)
    elif not isinstance(layer, keras.Layer):
        raise InputError(f"layer must be a Keras layer or the name of one, not a {type(layer).__name__}.")
    elif settings:
        raise InputError(
            f"The settings {sorted(settings)} apply only to a Keras layer that is given by name."
        )
    if input_range and input_range[0] >= input_range[1]:
        raise InputError(f"input_range must be (lowest, highest), not {input_range}.")
    input_range, output_range = (input_range, input_range) if input_range else _infer_pixel_ranges(layer)
    return _LayerTransform(layer, training, input_range, output_range)
