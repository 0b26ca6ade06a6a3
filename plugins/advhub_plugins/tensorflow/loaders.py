"""Wraps Keras models and TensorFlow callables from Python, and loads KerasHub presets."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from advhub import InputError
from advhub.models import (
    EvaluationCrop,
    ModelConfig,
    import_object,
    infer_config_from_shape,
    require_existing_path,
)
from advhub_plugins.tensorflow.adapter import TensorFlowAdapter
from advhub_plugins.tensorflow.keras_layers import is_keras_layer
from advhub_plugins.tensorflow.runtime import device_scope, keras, resolve_device

_TIMM_DEFAULT_CROP_FRACTION = 0.875


def require_tensorflow_backend() -> None:
    """Check that Keras 3 computes with TensorFlow.

    Raises:
        InputError: Keras uses another backend.
    """
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise InputError(f"Keras is using its {backend} backend. Set KERAS_BACKEND=tensorflow.")


def _infer_declared_config(model: Any) -> ModelConfig:
    shape = getattr(model, "input_shape", None)
    return infer_config_from_shape(shape if isinstance(shape, tuple) else None, "nhwc")


def record_config(adapter: TensorFlowAdapter, reason: str) -> TensorFlowAdapter:
    """Record each setting of an adapter's config that differs from the default as a decision.

    Args:
        adapter: The adapter.
        reason: Where the settings came from.

    Returns:
        `adapter`.
    """
    for setting, value in adapter.config.model_dump(exclude_defaults=True).items():
        if setting != "layout" or adapter.config.channels:
            adapter.record_decision(setting, value, reason)
    return adapter


def from_object(model: Any, device: torch.device, weights: str | Path | None = None) -> TensorFlowAdapter:
    """Wrap a Keras 3 or Keras 2 model, or a TensorFlow callable, without copying it.

    Args:
        model: The object, or FILE.py:NAME or MODULE:NAME for a Keras model or a function that builds one.
        device: The requested device.
        weights: A weights file to load into a model that is given by name. Default: none.

    Returns:
        The model, with the size, channels and layout of its declared input.

    Raises:
        InputError: `model` is not callable or not built, or `weights` accompanies an object.
    """
    device = resolve_device(device)
    if isinstance(model, str):
        with device_scope(device):
            imported = import_object(model)
            model = imported if is_keras_layer(imported) else imported()
            if weights:
                model.load_weights(str(require_existing_path(weights)))
    elif weights:
        raise InputError(
            f"weights={str(weights)!r} applies to a factory given as FILE.py:FUNCTION. Load the weights into "
            "the model object first."
        )
    if not callable(model):
        raise InputError(
            f"model must be a Keras model or a TensorFlow callable, not a {type(model).__name__}."
        )
    if isinstance(model, keras.Layer):
        require_tensorflow_backend()
    if is_keras_layer(model) and not model.built:
        raise InputError(
            f"The Keras model {model.name!r} has no weights yet. Build it and load its weights first."
        )
    adapter = TensorFlowAdapter(model, _infer_declared_config(model), device)
    return record_config(adapter, "the model's input declares it")


def _read_transformers_crop(processor_config: dict[str, Any]) -> EvaluationCrop:
    interpolation = Image.Resampling(processor_config.get("resample", Image.Resampling.BILINEAR)).name
    settings: dict[str, Any] = {"interpolation": interpolation, "mode": "squash"}
    size = processor_config.get("size")
    if isinstance(size, dict) and "shortest_edge" in size:
        return EvaluationCrop.model_validate(
            settings | {"mode": "center", "resize_size": size["shortest_edge"]}
        )
    if size and processor_config.get("do_center_crop"):
        settings["resize_size"] = (size["height"], size["width"]) if isinstance(size, dict) else size
    return EvaluationCrop.model_validate(settings)


def _read_preset_crop(preset: str, converter: Any) -> EvaluationCrop:
    """Read the publisher's crop from the preset's own files, since KerasHub drops that of other libraries."""
    from keras_hub.src.utils.preset_utils import check_file_exists, load_json

    config = load_json(preset, "config.json")
    if "pretrained_cfg" in config:
        timm_config = config["pretrained_cfg"]
        return EvaluationCrop(
            fraction=timm_config.get("crop_pct") or _TIMM_DEFAULT_CROP_FRACTION,
            interpolation=timm_config.get("interpolation") or "bicubic",
            mode=timm_config.get("crop_mode") or "center",
        )
    if "model_type" in config and check_file_exists(preset, "preprocessor_config.json"):
        return _read_transformers_crop(load_json(preset, "preprocessor_config.json"))
    interpolation = converter.interpolation.rstrip("35")  # lanczos3 and lanczos5
    if converter.crop_to_aspect_ratio:
        return EvaluationCrop(interpolation=interpolation)
    return EvaluationCrop(
        interpolation=interpolation, mode="border" if converter.pad_to_aspect_ratio else "squash"
    )


def from_keras_hub(preset: str, device: torch.device) -> TensorFlowAdapter:
    """Load a pretrained KerasHub image classifier.

    Args:
        preset: A preset name, an `hf://` or `kaggle://` address, or a local directory.
        device: The requested device.

    Returns:
        The model, with the preset's size and normalization, and its publisher's evaluation crop.

    Raises:
        InputError: The preset has no trained classifier head, or no preprocessing.
    """
    require_tensorflow_backend()
    import keras_hub

    device = resolve_device(device)
    with device_scope(device):
        model = keras_hub.models.ImageClassifier.from_preset(preset)
    if not np.asarray(model.weights[-1]).any():  # the last bias still has its initial value
        raise InputError(
            f"{preset} has no weights for its classifier head, which would be random. "
            "Choose a preset that was trained to classify."
        )
    # Calling the model skips this converter, which computes pixels * scale + offset on 0 to 255.
    converter = model.preprocessor and model.preprocessor.image_converter
    if converter is None:
        raise InputError(f"{preset} states no preprocessing. Load it in Python and give its input_range.")
    scale = np.atleast_1d(1.0 if converter.scale is None else converter.scale)
    offset = np.atleast_1d(0.0 if converter.offset is None else converter.offset)
    declared_config = _infer_declared_config(model)
    size = declared_config.size or (converter.image_size and tuple(converter.image_size))
    config = declared_config.model_copy(
        update={
            "input_range": (0, 255),
            "mean": tuple((-offset / scale).tolist()),
            "std": tuple((1 / scale).tolist()),
            "size": size,
            "crop": _read_preset_crop(preset, converter) if size else None,
        }
    )
    return record_config(TensorFlowAdapter(model, config, device, is_pretrained=True), "the preset states it")
