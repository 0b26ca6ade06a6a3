"""Finds the logits behind a saturating output, from the operations that produced it.

The result is only a candidate: the host compares it with the real output, row by row, before using it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from tensorflow.python.framework import op_callbacks

from advhub.models import Activation
from advhub_plugins.tensorflow.runtime import tf
from advhub_plugins.tensorflow.vjp import TensorFunction

_RESHAPING_OPERATIONS = frozenset({"Identity", "Cast", "EnsureShape", "Reshape", "Squeeze", "ExpandDims"})
_ELEMENTWISE_OPERATIONS = frozenset({"AddV2", "Add", "AddN", "Maximum", "Minimum", "ClipByValue"})
_LOG_DOMAIN_OPERATIONS = (
    _RESHAPING_OPERATIONS
    | _ELEMENTWISE_OPERATIONS
    | {"Mul", "RealDiv", "Sum", "Mean", "Pack", "ConcatV2", "StridedSlice", "GatherV2"}
)
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_MIN_FACTOR = 1e-30  # keeps the logarithm of a zero weight finite
# A head is a few operations on each member's output. The limit bounds the search in a model without one.
_MAX_HEAD_DEPTH = 48


class _Producer(NamedTuple):
    """The operation that computed a tensor."""

    operation_type: str
    inputs: Sequence[Any]
    get_attribute: Callable[[str], Any]


class _Head:
    """The operations at the end of one forward pass."""

    def __init__(self) -> None:
        self.uses_float16 = False
        # By `id`. Each entry holds its tensor, so that the `id` is not reused.
        self._eager_producers: dict[int, tuple[Any, _Producer]] = {}
        self._logarithms: dict[int, Any] = {}

    @contextmanager
    def record_eager_operations(self) -> Iterator[None]:
        """Record the producers of eager tensors, which unlike graph tensors do not know them."""

        def record_operation(
            operation_type: str, inputs: Any, attributes: Any, outputs: Any, *_args: Any, **_kwargs: Any
        ) -> None:
            if len(outputs or ()) != 1 or tf.is_symbolic_tensor(outputs[0]):
                return
            output = outputs[0]
            self.uses_float16 |= output.dtype == tf.float16
            is_feature_map = output.ndim > 3 and output.shape[1] * output.shape[2] > 1
            if not is_feature_map:  # holding those would multiply the memory of a forward pass
                names_and_values = dict(zip((attributes or ())[::2], (attributes or ())[1::2], strict=True))
                producer = _Producer(operation_type, inputs, names_and_values.__getitem__)
                self._eager_producers[id(output)] = (output, producer)

        op_callbacks.add_op_callback(record_operation)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(record_operation)

    def _get_producer(self, tensor: Any) -> _Producer | None:
        if tf.is_symbolic_tensor(tensor):
            return _Producer(tensor.op.type, list(tensor.op.inputs), tensor.op.get_attr)
        return self._eager_producers.get(id(tensor), (None, None))[1]

    def _skip_reshaping(self, tensor: Any) -> _Producer | None:
        producer = self._get_producer(tensor)
        while producer and producer.operation_type in _RESHAPING_OPERATIONS:
            producer = self._get_producer(producer.inputs[0])
        return producer

    def find_logits(self, scores: Any) -> tuple[Any, Activation] | None:
        """Return float32 logits with the shape of `scores`, and the activation that maps them to it."""
        producer = self._skip_reshaping(scores)
        if producer is None:
            return None
        activation: Activation = "softmax"
        if producer.operation_type == "Sigmoid":
            return _reshape_like(producer.inputs[0], scores), "sigmoid"
        if producer.operation_type == "LogSoftmax":
            return _reshape_like(producer.inputs[0], scores), "log_softmax"
        probabilities = scores
        if producer.operation_type == "Log":
            activation = "log_softmax"
            probabilities = producer.inputs[0]
            producer = self._skip_reshaping(probabilities)
        if producer and producer.operation_type == "Softmax":
            return _reshape_like(producer.inputs[0], scores), activation
        if scores.shape.rank is None or scores.shape.rank < 2 or scores.shape[-1] == 1:
            return None  # the softmax of a single logarithm would be constant
        logarithm = self._compute_logarithm(probabilities, 0)
        return None if logarithm is None else (_reshape_like(logarithm, scores), activation)

    def _compute_logarithm(self, tensor: Any, depth: int) -> Any | None:
        """Return log(`tensor`) without underflow, or None if it derives from no softmax or sigmoid."""
        producer = self._get_producer(tensor)
        if producer is None or depth > _MAX_HEAD_DEPTH or not tensor.dtype.is_floating:
            return None
        if id(tensor) not in self._logarithms:
            self._logarithms[id(tensor)] = self._apply_in_log_domain(tensor, producer, depth + 1)
        return self._logarithms[id(tensor)]

    def _apply_in_log_domain(self, tensor: Any, producer: _Producer, depth: int) -> Any | None:
        operation_type, inputs, get_attribute = producer
        if operation_type in ("Softmax", "Sigmoid", "Exp", "Sub"):
            return self._compute_activation_logarithm(producer)
        if operation_type not in _LOG_DOMAIN_OPERATIONS:
            return None
        if operation_type in ("Sum", "Mean") and inputs[0].shape.rank == 4:
            return None  # global pooling of feature maps, which may end in a gate's sigmoid
        logarithms = [self._compute_logarithm(operand, depth) for operand in inputs]
        derived_logarithms = [logarithm for logarithm in logarithms if logarithm is not None]
        if not derived_logarithms:
            return None
        if operation_type in _ELEMENTWISE_OPERATIONS:
            return _combine_elementwise(operation_type, derived_logarithms)
        if operation_type in _RESHAPING_OPERATIONS:
            return _reshape_like(logarithms[0], tensor)
        if operation_type in ("Sum", "Mean"):
            total = _reshape_like(tf.reduce_logsumexp(logarithms[0], inputs[1]), tensor)
            if operation_type == "Sum":
                return total
            return total - tf.math.log(tf.cast(tf.size(inputs[0]) // tf.size(tensor), tf.float32))
        if operation_type == "StridedSlice":
            return tf.strided_slice(logarithms[0], *inputs[1:], *map(get_attribute, _SLICE_MASKS))
        if operation_type == "GatherV2":
            return tf.gather(logarithms[0], inputs[1], axis=inputs[2], batch_dims=get_attribute("batch_dims"))
        operands = [
            _compute_factor_logarithm(operand) if logarithm is None else logarithm
            for operand, logarithm in zip(inputs, logarithms, strict=True)
        ]
        if operation_type == "Pack":
            return tf.stack(operands, get_attribute("axis"))
        if operation_type == "ConcatV2":
            return tf.concat(operands[:-1], inputs[-1])
        return operands[0] + operands[1] if operation_type == "Mul" else operands[0] - operands[1]

    def _compute_activation_logarithm(self, producer: _Producer) -> Any | None:
        if producer.operation_type == "Sub":  # the complement 1 - sigmoid(z)
            subtrahend = self._get_producer(producer.inputs[1])
            if subtrahend is None or subtrahend.operation_type != "Sigmoid":
                return None
            return tf.math.log_sigmoid(-tf.cast(subtrahend.inputs[0], tf.float32))
        logits = tf.cast(producer.inputs[0], tf.float32)
        if producer.operation_type == "Softmax":
            return tf.nn.log_softmax(logits)
        return tf.math.log_sigmoid(logits) if producer.operation_type == "Sigmoid" else logits


def _reshape_like(tensor: Any, reference: Any) -> Any:
    return tf.reshape(tf.cast(tensor, tf.float32), tf.shape(reference))


def _compute_factor_logarithm(factor: Any) -> Any:
    return tf.math.log(tf.maximum(tf.cast(factor, tf.float32), _MIN_FACTOR))


def _combine_elementwise(operation_type: str, logarithms: Sequence[Any]) -> Any:
    """Combine the operands that derive from an activation. An epsilon or a clipping bound is left out."""
    result = logarithms[0]
    for logarithm in logarithms[1:]:
        if operation_type == "Maximum":
            result = tf.maximum(result, logarithm)
        elif operation_type == "Minimum":
            result = tf.minimum(result, logarithm)
        else:
            shift = tf.stop_gradient(tf.maximum(result, logarithm))
            result = shift + tf.math.log(tf.exp(result - shift) + tf.exp(logarithm - shift))
    return result


class LogitRecovery:
    """Extends a function with the logits behind its first output, eagerly or while it is traced.

    It recognizes a softmax, a log-softmax or a sigmoid, and sums, products, means, slices and logarithms of
    those, which it evaluates in the log domain.

    Args:
        function: A function whose first output is the class scores.

    Attributes:
        activation: The activation that the latest call or trace found, or `None`.
        uses_float16: Whether the latest eager call computed in float16.
    """

    def __init__(self, function: TensorFunction) -> None:
        self.activation: Activation | None = None
        self.uses_float16 = False
        self._function = function

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the function's outputs for `inputs`, followed by the logits if `activation` is set."""
        head = _Head()
        with head.record_eager_operations() if tf.executing_eagerly() else nullcontext():
            scores, *features = self._function(inputs)
        self.uses_float16 = head.uses_float16
        self.activation = None
        recovery = head.find_logits(scores)
        if recovery is None:
            return [scores, *features]
        logits, self.activation = recovery
        if self.activation == "log_softmax":  # its gradient is 0 / 0 where a probability has underflowed
            scores = tf.stop_gradient(scores)
        return [scores, *features, logits]
