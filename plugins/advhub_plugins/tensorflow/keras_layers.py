"""Lists and intercepts the layers of Keras 3 and Keras 2 models."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from advhub_plugins.tensorflow.runtime import keras

# Takes a layer's name, its positional arguments and its output. Returns the output to use instead.
LayerHook = Callable[[str, Sequence[Any], Any], Any]

_WEIGHTED_LAYER_CLASSES = ("Conv2D", "DepthwiseConv2D", "Dense")


def is_layer_instance(value: Any, layer_class_names: Sequence[str]) -> bool:
    """Return whether `value` is an instance of one of the named layer classes of Keras 3 or Keras 2."""
    packages = [package for package in (keras, sys.modules.get("tf_keras")) if package]
    return any(
        isinstance(value, getattr(package.layers, name)) for package in packages for name in layer_class_names
    )


def is_keras_layer(value: Any) -> bool:
    """Return whether `value` is a layer or a model of Keras 3 or of Keras 2 (`tf_keras`)."""
    return is_layer_instance(value, ["Layer"])


def is_weighted_layer(layer: Any) -> bool:
    """Return whether `layer` is a convolution or a dense layer."""
    return is_layer_instance(layer, _WEIGHTED_LAYER_CLASSES)


def list_sublayers(layer: Any) -> list[Any]:
    """Return the layers that `layer` holds directly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _list_referenced_layers(model: Any) -> list[Any]:
    if is_keras_layer(model):
        return list_sublayers(model)
    function = getattr(model, "python_function", model)
    references = list(getattr(getattr(function, "__self__", function), "__dict__", {}).values())
    if inspect.isfunction(function) or inspect.ismethod(function):
        variables = inspect.getclosurevars(function)
        references += [
            getattr(function, "__self__", None),
            *variables.nonlocals.values(),
            *variables.globals.values(),
        ]
    return list(filter(is_keras_layer, references))


def get_named_layers(model: Any) -> dict[str, Any]:
    """Find the layers of a model, at any depth.

    Args:
        model: A Keras model, or a callable whose attributes, closure or globals may hold Keras models.

    Returns:
        The layers by path, such as `base/conv1`. A layer with several paths has its shortest one.
    """
    named_layers: dict[str, Any] = {}
    visited_ids = {id(model)}
    pending = [(layer.name, layer) for layer in _list_referenced_layers(model)]
    for path, layer in pending:  # breadth first: the list grows during the loop
        if id(layer) not in visited_ids:
            visited_ids.add(id(layer))
            named_layers.setdefault(path, layer)
            pending += [(f"{path}/{sublayer.name}", sublayer) for sublayer in list_sublayers(layer)]
    return named_layers


@contextmanager
def intercept_layers(layers: Mapping[str, Any], hook: LayerHook) -> Iterator[None]:
    """Pass the outputs of layers through a hook in a `with` block. Keras itself has no forward hooks.

    Args:
        layers: The layers, by name.
        hook: Called after each call of one of them.
    """

    def call_with_hook(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return hook(name, args or tuple(kwargs.values()), call(*args, **kwargs))

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(replace_attribute(layer, "call", partial(call_with_hook, name, layer.call)))
        yield


@contextmanager
def replace_attribute(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Set the attribute `name` of `layer` to `value` in a `with` block, without Keras's tracking."""
    attributes = vars(layer)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if previous:
            attributes.update(previous)
        else:
            del attributes[name]


def uses_channels_first(layers: Mapping[str, Any]) -> bool:
    """Return whether the feature maps of the model that consists of `layers` are channels-first."""
    return any(getattr(layer, "data_format", None) == "channels_first" for layer in layers.values())
