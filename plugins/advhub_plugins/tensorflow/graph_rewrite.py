"""Copies a traced graph with its function calls inlined, so that a SavedModel's operations can be edited."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorflow.python.framework.ops import gradient_registry

from advhub_plugins.tensorflow.runtime import tf
from advhub_plugins.tensorflow.vjp import TensorFunction

# Takes an operation of the source graph and its copied inputs. Returns the tensor that replaces its only
# output, or None to copy it unchanged.
OperationRewrite = Callable[[Any, Sequence[Any]], Any | None]

SATURATING_OPERATIONS = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "Tanh"})
_CALL_OPERATIONS = ("PartitionedCall", "StatefulPartitionedCall")
_CUSTOM_GRADIENT_ATTRIBUTE = "_gradient_op_type"
# These describe an operation's position in the source graph.
_DROPPED_ATTRIBUTES = (
    "_class",
    "_output_shapes",
    "_has_manual_control_dependencies",
    "_acd_function_control_output",
)


def _list_referenced_functions(operation: Any) -> list[Any]:
    names = []
    for attribute in operation.node_def.attr.values():
        names += [function.name for function in (attribute.func, *attribute.list.func) if function.name]
    return [operation.graph._get_function(name) for name in names]


def iterate_operations(graph: Any) -> Iterator[Any]:
    """Iterate over the operations of a graph and of all the functions that it calls.

    Args:
        graph: A traced graph.

    Yields:
        The operations.
    """
    for operation in graph.get_operations():
        yield operation
        if operation.type.endswith(("Call", "If", "While", "Case")):
            for function in _list_referenced_functions(operation):
                yield from iterate_operations(function.graph)


def calls_saturating_function(graph: Any) -> bool:
    """Return whether `graph` calls a function that contains a softmax, a sigmoid or a tanh."""
    return any(
        operation.type in SATURATING_OPERATIONS and operation.graph is not graph
        for operation in iterate_operations(graph)
    )


def _should_inline(operation: Any) -> bool:
    if operation.type not in _CALL_OPERATIONS:
        return False
    if not operation.node_def.attr["_XlaMustCompile"].b:
        return True
    # Keras compiles grouped convolutions with XLA, because their CPU gradient has no other kernel.
    (function,) = _list_referenced_functions(operation)
    return any(inner.type in SATURATING_OPERATIONS for inner in iterate_operations(function.graph))


def _has_portable_gradient(operation: Any) -> bool:
    """Return whether a custom gradient reads no tensor of its own graph, and so works in a copy.

    That of a straight-through estimator reads none. That of SiLU does, but only saves memory.
    """
    compute_gradient = gradient_registry.lookup(operation.get_attr(_CUSTOM_GRADIENT_ATTRIBUTE).decode())
    signature = [tf.TensorSpec(output.shape, output.dtype) for output in operation.outputs]
    try:
        traced = tf.function(
            lambda gradients: compute_gradient(operation, *gradients), autograph=False
        ).get_concrete_function(signature)
    except Exception:  # TensorFlow reports a tensor of another graph with several exception types
        return False
    return not any(map(tf.is_symbolic_tensor, traced.captured_inputs))


def _copy_operation(operation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    graph = tf.compat.v1.get_default_graph()
    attributes = {
        name: value for name, value in operation.node_def.attr.items() if name not in _DROPPED_ATTRIBUTES
    }
    if _CUSTOM_GRADIENT_ATTRIBUTE in attributes and not _has_portable_gradient(operation):
        del attributes[_CUSTOM_GRADIENT_ATTRIBUTE]
    for function in _list_referenced_functions(operation):
        graph._add_function_recursive(function)
    dtypes = [output.dtype for output in operation.outputs]
    copied_operation = graph.create_op(operation.type, list(inputs), dtypes, attrs=attributes)
    copied_operation._gradient_function = operation._gradient_function
    for output, copied_output in zip(operation.outputs, copied_operation.outputs, strict=True):
        copied_output.set_shape(output.shape)
    outputs: Sequence[Any] = copied_operation.outputs
    return outputs


def _copy_graph(graph: Any, inputs: Sequence[Any], rewrite: OperationRewrite | None) -> list[Any]:
    """Copy `graph` into the current one, whose automatic control dependencies replace those of `graph`."""
    copies = {placeholder.name: tensor for placeholder, tensor in zip(graph.inputs, inputs, strict=True)}
    for operation in graph.get_operations():
        if operation.type in ("Placeholder", "NoOp"):
            continue
        copied_inputs = [copies[tensor.name] for tensor in operation.inputs]
        replacement = rewrite(operation, copied_inputs) if rewrite else None
        if replacement is not None:
            outputs: Sequence[Any] = [replacement]
        elif _should_inline(operation):
            (function,) = _list_referenced_functions(operation)
            outputs = _copy_graph(function.graph, copied_inputs, rewrite)
        else:
            outputs = _copy_operation(operation, copied_inputs)
        copies.update(zip((tensor.name for tensor in operation.outputs), outputs, strict=False))
    return [copies[tensor.name] for tensor in graph.outputs]


def inline_calls(function: TensorFunction, rewrite: OperationRewrite | None = None) -> TensorFunction:
    """Flatten the graph of a function.

    Args:
        function: A traceable function that returns a list of tensors.
        rewrite: Replaces operations. By default all are copied.

    Returns:
        A function that can only be called while a graph is being traced. It adds the operations of
        `function`, and of the functions that it calls, directly to that graph.
    """

    def add_inlined_operations(inputs: Sequence[Any]) -> Sequence[Any]:
        signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
        traced = tf.function(function, autograph=False).get_concrete_function(signature)
        return _copy_graph(traced.graph, [*inputs, *traced.captured_inputs], rewrite)

    return add_inlined_operations
