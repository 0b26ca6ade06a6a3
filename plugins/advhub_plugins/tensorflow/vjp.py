"""Vector-Jacobian products of a TensorFlow function, for torch: eager, or as one suspendable graph."""

import atexit
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar

import torch
from torch import Tensor

from advhub.errors import NoGradientError
from advhub.models import VjpCallback
from advhub_plugins.tensorflow.conv_gradients import override_conv_gradients
from advhub_plugins.tensorflow.runtime import device_scope, from_torch, tf, to_torch

# From float32 TensorFlow tensors to float32 TensorFlow tensors.
TensorFunction = Callable[[Sequence[Any]], Sequence[Any]]


def _make_no_gradient_error(error: LookupError) -> NoGradientError:
    return NoGradientError(f"The TensorFlow model has no gradient, so use it as a target only: {error}")


class EagerVjp:
    """Runs a function's Python code on every call, and differentiates it with a gradient tape.

    Args:
        function: The function.
        device: The device on which it runs.
    """

    def __init__(self, function: TensorFunction, device: torch.device) -> None:
        self.function = function
        self.device = device

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's outputs for `inputs`."""
        with device_scope(self.device):
            return to_torch(self.function(from_torch(inputs)), self.device)

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        """Return the outputs for `inputs`, and a callback from their gradients to those of `inputs`."""
        with device_scope(self.device):
            shared_inputs = from_torch(inputs)
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(shared_inputs)
                outputs = self.function(shared_inputs)

        def compute_input_gradients(output_gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            with device_scope(self.device):
                try:
                    gradients = tape.gradient(
                        outputs, shared_inputs, from_torch(output_gradients), unconnected_gradients="zero"
                    )
                except LookupError as error:
                    raise _make_no_gradient_error(error) from error
                return to_torch(list(map(tf.convert_to_tensor, gradients)), self.device)

        return to_torch(outputs, self.device), compute_input_gradients


class _SuspendedGraphCall:
    """One execution of the suspendable graph, on a dedicated thread."""

    active_calls: ClassVar[dict[int, "_SuspendedGraphCall"]] = {}
    _call_ids = itertools.count()

    def __init__(self, backend: "GraphVjp", inputs: Sequence[Any]) -> None:
        self.outputs: Future[Sequence[Tensor]] = Future()
        self.input_gradients: Future[Sequence[Any]] = Future()
        self.thread = threading.Thread(target=self._execute_graph, daemon=True)
        self._backend = backend
        self._inputs = inputs
        self._call_id = next(self._call_ids)
        self._queue = backend._acquire_queue()
        self._resume_lock = threading.Lock()

    def _execute_graph(self) -> None:
        self.active_calls[self._call_id] = self
        try:
            with device_scope(self._backend.device):
                gradients = self._backend._suspendable_function(
                    self._inputs, tf.constant(self._call_id, tf.int64), self._queue.queue_ref
                )
        except Exception as error:
            self.input_gradients.set_exception(error)
            if not self.outputs.done():
                self.outputs.set_exception(error)
        else:
            self._backend._idle_queues.append(self._queue)
            self.input_gradients.set_result(gradients)
        finally:
            del self.active_calls[self._call_id]

    def resume_graph(self, output_gradients: Sequence[Any] | None = None) -> bool:
        """Run the backward pass or, without gradients, end the call. Return False if already resumed."""
        if not self._resume_lock.acquire(blocking=False):
            return False
        placeholders = [0.0] * self._backend.output_count
        with tf.init_scope():  # a finalizer may call this while a graph is being traced
            self._queue.enqueue([output_gradients is not None, *(output_gradients or placeholders)])
        return True


@atexit.register
def _end_active_calls() -> None:
    for call in list(_SuspendedGraphCall.active_calls.values()):
        call.resume_graph()
        call.thread.join()


def _publish_outputs(call_id: Any, *outputs: Any) -> bool:
    call = _SuspendedGraphCall.active_calls[int(call_id)]
    call.outputs.set_result([torch.tensor(output, device="cpu") for output in outputs])
    return True


class GraphVjp:
    """Runs the forward and backward passes as one graph, which is suspended until torch's gradient arrives.

    The graph waits in a dequeue operation, which occupies none of TensorFlow's threads. So any number of
    calls can be suspended at once, even with a single thread, and other graphs still run.

    Args:
        function: The function. It is traced now, and once more when a gradient is first needed.
        shapes: The shape of each input, with `None` for a dimension that varies.
        device: The device on which it runs.

    Attributes:
        forward_graph: The graph of the forward pass alone.
        output_count: The number of the function's outputs.
    """

    def __init__(self, function: TensorFunction, shapes: Sequence[Any], device: torch.device) -> None:
        self.function = function
        self.device = device
        self._signature = [tf.TensorSpec(shape) for shape in shapes]
        self._forward_function = self._trace_function(function)
        self.forward_graph = self._forward_function.graph
        self.output_count = len(self._forward_function.structured_outputs)
        self._queue_dtypes = [tf.bool, *(tf.float32 for _ in range(self.output_count))]
        self._idle_queues: list[Any] = []
        self._suspendable_function: Any = None

    def _trace_function(self, function: Callable[..., Any], *extra_specs: Any) -> Any:
        with device_scope(self.device):
            return tf.function(function, autograph=False).get_concrete_function(self._signature, *extra_specs)

    def _acquire_queue(self) -> Any:
        if self._idle_queues:
            return self._idle_queues.pop()
        with tf.device("/CPU:0"):  # queues have CPU kernels only
            return tf.queue.FIFOQueue(1, self._queue_dtypes)

    def _build_suspendable_graph(self, inputs: Sequence[Any], call_id: Any, queue: Any) -> Sequence[Any]:
        with override_conv_gradients(self.device):
            outputs = self.function(inputs)
        with tf.device("/CPU:0"):
            is_published = tf.numpy_function(_publish_outputs, [call_id, *outputs], tf.bool)
            with tf.control_dependencies([is_published]):
                runs_backward, *received_gradients = tf.raw_ops.QueueDequeueV2(
                    handle=queue, component_types=self._queue_dtypes
                )

        def select_branch(tensor: Any, condition: bool) -> Any:
            """Forward `tensor` if `runs_backward` equals `condition`; otherwise skip all its consumers."""
            return tf.raw_ops.Switch(data=tensor, pred=tf.ensure_shape(runs_backward, ()))[condition]

        output_gradients = [
            tf.ensure_shape(select_branch(gradient, True), output.shape)
            for gradient, output in zip(received_gradients, outputs, strict=True)
        ]
        gradients = tf.gradients(list(outputs), list(inputs), output_gradients, unconnected_gradients="zero")
        return [
            tf.raw_ops.Merge(inputs=[tf.convert_to_tensor(gradient), select_branch(x, False)])[0]
            for gradient, x in zip(gradients, inputs, strict=True)
        ]

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's outputs for `inputs`."""
        with device_scope(self.device):
            return to_torch(self._forward_function(from_torch(inputs)), self.device)

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        """Run the forward pass and suspend the graph.

        Args:
            inputs: The function's inputs.

        Returns:
            The outputs, and a callback from their gradients to those of `inputs`.

        Raises:
            NoGradientError: TensorFlow has no gradient for one of the function's operations.
        """
        if self._suspendable_function is None:
            try:
                self._suspendable_function = self._trace_function(
                    self._build_suspendable_graph, tf.TensorSpec((), tf.int64), tf.TensorSpec((), tf.resource)
                )
            except LookupError as error:
                raise _make_no_gradient_error(error) from error
        shared_inputs = from_torch(inputs)
        first_call = _SuspendedGraphCall(self, shared_inputs)

        def compute_input_gradients(output_gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            shared_gradients = from_torch(output_gradients)
            call = first_call
            if not call.resume_graph(shared_gradients):  # a second backward pass repeats the forward pass
                call = _SuspendedGraphCall(self, shared_inputs)
                call.resume_graph(shared_gradients)
                call.thread.start()
            return to_torch(call.input_gradients.result(), self.device)

        # Ends the call once no backward pass can follow, as after an exception or Ctrl-C.
        weakref.finalize(compute_input_gradients, first_call.resume_graph)
        first_call.thread.start()
        # Detached: if the call held the tensors that autograd links to the callback, neither would be freed.
        outputs = [output.to(self.device).detach() for output in first_call.outputs.result()]
        return outputs, compute_input_gradients
