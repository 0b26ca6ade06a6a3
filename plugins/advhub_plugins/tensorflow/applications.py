"""Loads the models of `keras.applications`, with their preprocessing."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from advhub.errors import make_unknown_name_error
from advhub.models import EvaluationCrop, ModelConfig, infer_config_from_shape, require_existing_path
from advhub_plugins.tensorflow.adapter import TensorFlowAdapter
from advhub_plugins.tensorflow.loaders import record_config, require_tensorflow_backend
from advhub_plugins.tensorflow.runtime import device_scope, keras, resolve_device

_DEFAULT_SIZE = (224, 224)
_DEFAULT_CROP_FRACTION = 224 / 256
_EFFICIENTNET_CROP_PADDING = 32  # pixels


def infer_normalization(preprocess_input: Callable[[Any], Any]) -> dict[str, Any]:
    """Derive an application's normalization from its results for a black, a white and a red pixel.

    Args:
        preprocess_input: The application's function from RGB pixels in [0, 255] to the model's input.

    Returns:
        The `input_range`, `mean`, `std` and `channel_order` of a `ModelConfig`.
    """
    pixels = np.array([[[[0, 0, 0], [255, 255, 255], [255, 0, 0]]]], np.float32)
    black, white, red = np.asarray(preprocess_input(pixels), float)[0, 0]
    std = 255 / (white - black)
    channel_order = "rgb" if red[0] != black[0] else "bgr"
    return {"input_range": (0, 255), "mean": -black * std, "std": std, "channel_order": channel_order}


def get_application_crop(name: str, size: tuple[int, int]) -> EvaluationCrop:
    """Return the crop with which an application's ImageNet accuracy was measured.

    Keras's own figures come from a bicubic resize of the shorter side to 256 and a center crop of 224. The
    EfficientNets' figures are those of their authors, who crop 32 pixels, or none for V2 S, M and L.

    Args:
        name: The name in `keras.applications`.
        size: The model's height and width, in pixels.

    Returns:
        The crop.
    """
    if name in ("EfficientNetV2S", "EfficientNetV2M", "EfficientNetV2L"):
        return EvaluationCrop(interpolation="bilinear", mode="squash")
    if name.startswith("EfficientNet"):
        resize_size = (size[0] + _EFFICIENTNET_CROP_PADDING, size[1] + _EFFICIENTNET_CROP_PADDING)
        return EvaluationCrop(resize_size=resize_size, interpolation="bicubic")
    return EvaluationCrop(fraction=_DEFAULT_CROP_FRACTION, interpolation="bicubic")


def from_application(
    name: str, device: torch.device, weights: str = "imagenet", num_classes: int = 1000
) -> TensorFlowAdapter:
    """Load a model of `keras.applications`.

    Args:
        name: Its name in any letter case, such as ResNet50.
        device: The requested device.
        weights: `imagenet`, the default, downloads the published weights. Anything else is a file.
        num_classes: The number of classes of the weights. Default: 1000.

    Returns:
        The model, with its size, normalization and evaluation crop.

    Raises:
        InputError: `name` is unknown, or the `weights` file does not exist.
    """
    require_tensorflow_backend()
    names = {candidate.lower(): candidate for candidate in dir(keras.applications) if candidate[0].isupper()}
    if name.lower() not in names:
        raise make_unknown_name_error("Keras application", name, names.values())
    name = names[name.lower()]
    build_model = getattr(keras.applications, name)
    device = resolve_device(device)
    weights = weights if weights == "imagenet" else str(require_existing_path(weights))
    with device_scope(device):
        model = build_model(weights=weights, classes=num_classes)
    declared_config = infer_config_from_shape(model.input_shape, "nhwc")
    size = declared_config.size or _DEFAULT_SIZE
    config = ModelConfig.model_validate(
        declared_config.model_dump()
        | infer_normalization(sys.modules[build_model.__module__].preprocess_input)
        | {"size": size, "crop": get_application_crop(name, size)}
    )
    adapter = TensorFlowAdapter(model, config, device, is_pretrained=True)
    return record_config(adapter, f"keras.applications.{name} uses it")
