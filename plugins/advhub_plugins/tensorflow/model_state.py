"""Detects changes to a TensorFlow model: its weights, its layers' attributes, its code and its files."""

import hashlib
import operator
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from advhub import keys
from advhub.state_digest import compute_state_digest
from advhub_plugins.tensorflow.keras_layers import get_named_layers, is_keras_layer
from advhub_plugins.tensorflow.runtime import keras, tf

_LIBRARY_PACKAGES = ("keras", "keras_hub", "tf_keras", "tensorflow")
# Of the attributes that Keras gives every layer or model, only these affect a prediction.
_BEHAVIORAL_BASE_ATTRIBUTES = frozenset(
    {
        *("_dtype_policy", "_trainable", "_nodes_by_depth"),
        *("autocast", "_layers", "_functional", "_inputs_struct", "_outputs_struct"),  # Keras 3
        *("_trainable_variables", "_non_trainable_variables"),
        *("_autocast", "_self_tracked_trackables", "_nested_inputs", "_nested_outputs"),  # Keras 2
        *("_trainable_weights", "_non_trainable_weights"),
    }
)
_MODULE_BOOKKEEPING_PREFIXES = ("_self_", "_name_scope", "_scope_name", "graph_debug_info")
# Instances of Keras's classes with these names serve training, or hold a seed that differs on every load.
_INERT_CLASSES = frozenset(
    {
        *(
            "Initializer",
            "Regularizer",
            "Constraint",
            "BaseOptimizer",
            "_BaseOptimizer",
            "Callback",
            "Metric",
        ),
        *("Loss", "SeedGenerator", "RandomGenerator", "InputSpec", "SerializableDict"),
    }
)


def _get_package_name(value: Any) -> str:
    return str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


@cache
def _get_library_base_classes(value_type: type) -> frozenset[str]:
    return frozenset(
        base.__name__ for base in value_type.__mro__ if _get_package_name(base) in _LIBRARY_PACKAGES
    )


@cache
def _get_bookkeeping_attributes(value_type: type) -> frozenset[str]:
    """Read the attributes of Keras's base classes from empty instances, as they vary between releases."""
    is_keras_2 = any(_get_package_name(base) == "tf_keras" for base in value_type.__mro__)
    package = sys.modules["tf_keras"] if is_keras_2 else keras
    inputs = package.Input((1,), name="empty_input")
    instances = [package.layers.Identity(name="empty_layer"), tf.Module()]
    outputs = instances[0](inputs)
    if issubclass(value_type, package.Model):
        instances += [
            package.Model(inputs, outputs, name="empty_model"),
            package.Sequential(name="empty_sequence"),
        ]
    for instance in instances:
        instance._maybe_initialize_trackable()
    return frozenset(name for instance in instances for name in vars(instance)) - _BEHAVIORAL_BASE_ATTRIBUTES


def _get_behavioral_attributes(layer: Any) -> dict[str, Any]:
    bookkeeping_attributes = _get_bookkeeping_attributes(layer.__class__)
    return {name: value for name, value in vars(layer).items() if name not in bookkeeping_attributes}


def _list_layers(model: Any) -> list[Any]:
    return [layer for layer in (model, *get_named_layers(model).values()) if is_keras_layer(layer)]


def has_user_code(model: Any) -> bool:
    """Return whether calling `model` may run Python code other than that of Keras and TensorFlow."""
    if not is_keras_layer(model):
        return True
    return any(
        _get_package_name(value) not in _LIBRARY_PACKAGES
        for layer in _list_layers(model)
        for value in (type(layer), *filter(callable, _get_behavioral_attributes(layer).values()))
    )


class AttributeSnapshot:
    """The objects to which the attributes of a model's layers refer; cheap enough to compare on every call.

    Args:
        model: A Keras model or a callable.
    """

    def __init__(self, model: Any) -> None:
        self._layers = _list_layers(model)
        self._values = list(self._iterate_values())

    def _iterate_values(self) -> Iterator[Any]:
        for layer in self._layers:
            yield from _get_behavioral_attributes(layer).values()

    def is_current(self) -> bool:
        """Return whether no attribute has been added, removed or assigned another object since."""
        values = list(self._iterate_values())
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))


def _compute_tensor_digest(tensor: Any) -> Any:
    array = tensor.numpy()
    if isinstance(array, bytes) or array.dtype == object:
        return array if isinstance(array, bytes) else array.tolist()
    return keys.compute_array_digest(array)


class _ObjectDescriber:
    """Replaces the objects of TensorFlow and Keras with plain data, for `compute_state_digest`."""

    def __init__(self, includes_weights: bool) -> None:
        self._includes_weights = includes_weights
        self._symbolic_tensor_indices: dict[int, int] = {}

    def __call__(self, value: Any) -> Any:
        value_type: type = type(value)
        base_classes = _get_library_base_classes(value_type)
        if not base_classes or isinstance(value, type):
            return NotImplemented
        if base_classes & _INERT_CLASSES and _get_package_name(type(value)) in _LIBRARY_PACKAGES:
            return type(value).__name__
        if isinstance(value, keras.Variable):
            return [value.value]
        if isinstance(value, tf.Variable):
            # A graph captures a variable's handle and keeps it alive, so that its `id` stays unique.
            return _compute_tensor_digest(value) if self._includes_weights else id(value.handle)
        if isinstance(value, tf.Tensor):
            return value.name if tf.is_symbolic_tensor(value) else _compute_tensor_digest(value)
        if base_classes & {"Layer", "Operation"}:
            return [type(value), _get_behavioral_attributes(value)]
        if "KerasTensor" in base_classes:  # its name depends on how many models the process has built
            return self._symbolic_tensor_indices.setdefault(id(value), len(self._symbolic_tensor_indices))
        if "Node" in base_classes:
            if hasattr(value, "arguments"):
                return [value.operation, value.arguments.args, value.arguments.kwargs, value.outputs]
            return [value.layer, value.call_args, value.call_kwargs, value.outputs]
        if base_classes & {"DTypePolicy", "Policy", "DType"}:
            return getattr(value, "name", None) or repr(value)
        if isinstance(value, tf.TensorShape):
            return str(value)
        return self._describe_function_or_container(value)

    def _describe_function_or_container(self, value: Any) -> Any:
        if isinstance(value, tf.types.experimental.ConcreteFunction):
            if not self._includes_weights:
                return value.name  # unique in the process
            graph_bytes = value.graph.as_graph_def().SerializeToString(deterministic=True)
            constants = [tensor for tensor in value.captured_inputs if tensor.dtype != tf.resource]
            return [hashlib.sha256(graph_bytes).hexdigest(), list(value.variables), constants]
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            # A function that was loaded from a SavedModel has graphs, but no Python code.
            return list(getattr(value, "concrete_functions", [value.python_function]))
        if isinstance(value, Mapping):
            return dict(value)
        for container_type in (list, tuple, set):
            if isinstance(value, container_type):
                return container_type(value)
        if isinstance(value, tf.__internal__.tracking.AutoTrackable):  # a `tf.Module` or a loaded SavedModel
            attributes = {
                name: item
                for name, item in vars(value).items()
                if not name.startswith(_MODULE_BOOKKEEPING_PREFIXES)
            }
            return [type(value), attributes]
        return NotImplemented


def compute_model_digest(model: Any) -> str | None:
    """Digest a model's current weights, attributes, code and the files that those name.

    Args:
        model: A Keras model or a callable.

    Returns:
        A digest that another process computes for the same model too, or `None` if part of the model's
        state cannot be inspected.
    """
    return compute_state_digest(model, tf.__version__, describe=_ObjectDescriber(includes_weights=True))


def compute_structure_digest(model: Any) -> str | None:
    """Digest everything that a traced graph freezes: the state of a model, without its variables' values.

    Args:
        model: A Keras model or a callable.

    Returns:
        A digest that is valid in this process only, or `None` if part of the state cannot be inspected.
    """
    return compute_state_digest(model, describe=_ObjectDescriber(includes_weights=False))
