"""Copies a Keras model, so that training leaves the user's model unchanged."""

from typing import Any

from advhub import InputError
from advhub.models import summarize_error
from advhub_plugins.tensorflow.keras_layers import get_named_layers
from advhub_plugins.tensorflow.runtime import keras


def _copy_layer(layer: Any) -> Any:
    if type(layer) is keras.layers.Lambda:  # its config holds bytecode, which Keras refuses to load
        return keras.layers.Lambda(
            layer.function, layer._output_shape, layer.mask, layer.arguments, name=layer.name
        )
    return type(layer).from_config(layer.get_config())


def _list_custom_objects(model: Any) -> dict[str, Any]:
    layers = [model, *get_named_layers(model).values()]
    attributes = ("activation", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
    values = [*layers, *(getattr(layer, name, None) for layer in layers for name in attributes)]
    definitions: list[Any] = [value if hasattr(value, "__qualname__") else type(value) for value in values]
    return {
        definition.__name__: definition
        for definition in definitions
        if not definition.__module__.startswith(("keras.", "builtins"))
    }


def copy_keras_model(model: Any) -> Any:
    """Build a model again from its config, and copy its weights.

    Args:
        model: A built Keras 3 model: sequential, functional or subclassed.

    Returns:
        A model that shares no variable with `model`, and is not compiled.

    Raises:
        InputError: The model cannot be rebuilt from its config.
    """
    try:
        with keras.saving.custom_object_scope(_list_custom_objects(model)):
            if isinstance(model, keras.Sequential | keras.Function):
                copied_model = keras.models.clone_model(model, clone_function=_copy_layer, recursive=True)
            else:
                copied_model = _copy_layer(model)
            if not copied_model.built:
                copied_model.build_from_config(model.get_build_config())
        if not set(map(id, model.weights)).isdisjoint(map(id, copied_model.weights)):
            raise ValueError("the rebuilt model shares variables with the original")
        for copied_weight, weight in zip(copied_model.weights, model.weights, strict=True):
            copied_weight.assign(weight)
            copied_weight.trainable = weight.trainable
    except Exception as error:
        raise InputError(
            f"The Keras model {model.name!r} cannot be copied ({summarize_error(error)}). Give its custom "
            "classes a get_config(), or train it in your own loop with advhub.AdversarialLoss."
        ) from error
    return copied_model
