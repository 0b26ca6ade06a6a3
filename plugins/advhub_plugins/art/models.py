"""Models to and from ART."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from advhub import InputError
from advhub.models import (
    FrozenModule,
    Model,
    ModelConfig,
    Network,
    infer_config_from_shape,
    make_probe_images,
)
from advhub_plugins.art._import import art
from advhub_plugins.art.adapter import ArtAdapter


def export_estimator(
    model: Model, input_shape: Sequence[int] | None = None, probabilities: bool = False
) -> Any:
    """Wrap a model as an ART `PyTorchClassifier` for NCHW pixels in [0, 1].

    Args:
        model: The model. ART cannot move or train it.
        input_shape: (channels, height, width). Default: the model's.
        probabilities: Whether the estimator returns probabilities instead of logits. Default: false.

    Returns:
        The estimator.

    Raises:
        InputError: Neither the model nor `input_shape` states a size.
    """
    shape = input_shape or (model.size and (model.channels or 3, *model.size))
    if not shape:
        raise InputError("This model states no size. Give input_shape=(channels, height, width).")
    return art.estimators.classification.PyTorchClassifier(
        FrozenModule(model, probabilities),
        nn.CrossEntropyLoss(),
        tuple(shape),
        model.get_num_classes(make_probe_images(shape)),
        clip_values=(0.0, 1.0),
        preprocessing=None,
        device_type="cpu" if model.device.type == "cpu" else "gpu",
    )


def _broadcast_bound(bound: Any, shape: tuple[int, ...], channel_axis: int) -> Any:
    """Expand one of `clip_values` to the input's shape. A vector may hold one value for each channel."""
    bound = np.asarray(bound, np.float64)
    if len(shape) == 3 and bound.shape == (shape[channel_axis],) and channel_axis == 0:
        bound = bound[:, None, None]
    return np.broadcast_to(bound, (1, *shape))[0]


def _convert_clip_values(estimator: Any, config: ModelConfig) -> tuple[ModelConfig, Any]:
    """Return the config that maps black and white to `clip_values`, and any offset that it cannot hold."""
    if estimator.clip_values is None:
        return config, None
    shape = tuple(estimator.input_shape or (1,))
    channel_axis = 0 if config.layout == "nchw" else -1
    black, white = (_broadcast_bound(bound, shape, channel_axis) for bound in estimator.clip_values)
    if np.ptp(black) == 0 and np.ptp(white) == 0:
        return config.model_copy(update={"input_range": (float(black.min()), float(white.max()))}), None
    channel_count = shape[channel_axis] if len(shape) == 3 else 1
    black_rows, span_rows = (
        np.moveaxis(values, channel_axis, 0).reshape(channel_count, -1) for values in (black, white - black)
    )
    span = span_rows.mean(1)
    if not np.allclose(span_rows, span[:, None], rtol=1e-4):
        return config, None  # each pixel's extremes in a dataset, which do not tell what black and white are
    update = {"input_range": (0, 1), "std": tuple((1 / span).tolist())}
    if np.ptp(black_rows, axis=1).any():  # a mean image was subtracted
        return config.model_copy(update=update), black
    return config.model_copy(update=update | {"mean": tuple((-black_rows[:, 0] / span).tolist())}), None


def load_estimator(source: Any, device: torch.device) -> Network:
    """Load an ART classifier, which then answers as its `predict` does.

    Args:
        source: The estimator. Its `clip_values` are black and white.
        device: Where the network of a stock PyTorch or TensorFlow estimator runs. Others are not moved.

    Returns:
        The network.

    Raises:
        InputError: `source` is no ART classifier.
    """
    if not isinstance(source, art.estimators.classification.ClassifierMixin):
        raise InputError(
            f"The art loader takes an ART classifier from Python, not a {type(source).__name__}."
        )
    layout: Any = "nchw" if getattr(source, "channels_first", True) else "nhwc"
    shape = (None, *(int(length) for length in source.input_shape or ()))
    config, offset = _convert_clip_values(source, infer_config_from_shape(shape, layout))
    class_names = getattr(source.model, "classes_", None)  # scikit-learn orders its outputs so
    if class_names is not None and all(isinstance(name, str) for name in class_names):
        config = config.model_copy(update={"classes": tuple(map(str, class_names))})
    network = ArtAdapter(source, config, offset, device)
    if config.input_range:
        network.record_decision("input_range", config.input_range, "the estimator's clip_values determine it")
    return network
