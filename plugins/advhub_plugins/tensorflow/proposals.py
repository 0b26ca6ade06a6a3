"""Runs proposals on traced graphs for as long as those agree with the unmodified model."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advhub.errors import NoGradientError
from advhub.models import NetworkOutput, cache_during_attack, call_foreign
from advhub.runtime import call_with_fixed_batch_size, get_current_context
from advhub.seeding import get_generator_states
from advhub_plugins.tensorflow.graph_rewrite import (
    OperationRewrite,
    calls_saturating_function,
    inline_calls,
    iterate_operations,
)
from advhub_plugins.tensorflow.logit_recovery import LogitRecovery
from advhub_plugins.tensorflow.loss_scaling import LossScaledVjp
from advhub_plugins.tensorflow.model_state import AttributeSnapshot, compute_structure_digest, has_user_code
from advhub_plugins.tensorflow.runtime import tf
from advhub_plugins.tensorflow.vjp import EagerVjp, GraphVjp, TensorFunction

# Within an attack, a graph is compared with the model on its first call, on this one, and then periodically.
_SECOND_CHECK_INDEX = 16
_CHECK_INTERVAL = 128
_SAMPLE_SIZE = 2  # images that are compared for a model without user code
# Relative to the largest score. Graph optimizations reorder sums and fuse roundings.
_FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2


class Proposal(NamedTuple):
    """The result of one differentiable forward pass.

    Attributes:
        output: The class scores, with their logits if those were recovered.
        features: The function's further outputs.
    """

    output: NetworkOutput
    features: list[Tensor]


def _call_backend(backend: LossScaledVjp, recovery: LogitRecovery, inputs: Sequence[Tensor]) -> Proposal:
    scores, *features = call_foreign(backend, *inputs)
    logits = features.pop() if recovery.activation else None
    return Proposal(NetworkOutput(scores, logits, recovery.activation), features)


def call_in_fixed_batches(
    batch_size: int | None, function: Callable[[Tensor], NetworkOutput], x: Tensor
) -> NetworkOutput:
    """Apply `call_with_fixed_batch_size` to a function that returns scores with their logits.

    Args:
        batch_size: The only batch size that `function` accepts, or `None` if it accepts any.
        function: The function.
        x: The images.

    Returns:
        The output for `x`.
    """
    if not batch_size:
        return function(x)
    activations = set()

    def stack_output(batch: Tensor) -> Tensor:
        scores, logits, activation = function(batch)
        activations.add(activation)
        return torch.stack([scores, scores if logits is None else logits], -1)

    scores, logits = call_with_fixed_batch_size(batch_size, stack_output, x).unbind(-1)
    activation = activations.pop() if len(activations) == 1 else None
    return NetworkOutput(scores, logits if activation else None, activation)


class Trace:
    """A function as a graph, with its logits recovered.

    Args:
        function: A function whose first output is the class scores.
        shapes: The shape of each input, with `None` for a dimension that varies.
        device: The device on which it runs.

    Attributes:
        operations: The operations of the forward pass, including those of the functions that it calls.
        verified_shapes: The input shapes on which it has agreed with the unmodified model.
    """

    def __init__(self, function: TensorFunction, shapes: Sequence[Any], device: torch.device) -> None:
        self._recovery = LogitRecovery(function)
        backend = GraphVjp(self._recovery.__call__, shapes, device)
        self.operations = list(iterate_operations(backend.forward_graph))
        if not self._recovery.activation and calls_saturating_function(backend.forward_graph):
            inlined_recovery = LogitRecovery(inline_calls(function))
            inlined_backend = GraphVjp(inlined_recovery.__call__, shapes, device)
            if inlined_recovery.activation:
                self._recovery = inlined_recovery
                backend = inlined_backend
        dtypes = {tensor.dtype for operation in self.operations for tensor in operation.outputs}
        self._backend = LossScaledVjp(backend, lambda: tf.float16 in dtypes)
        self._tolerance = (
            _HALF_PRECISION_TOLERANCE if dtypes & {tf.float16, tf.bfloat16} else _FLOAT32_TOLERANCE
        )
        self.verified_shapes: set[Hashable] = set()

    def __call__(self, inputs: Sequence[Tensor]) -> Proposal:
        """Run the graph on `inputs`."""
        return _call_backend(self._backend, self._recovery, inputs)

    def matches_reference(self, output: NetworkOutput, reference: Tensor) -> bool:
        """Return whether the first rows of the scores in `output` equal `reference`, apart from rounding."""
        scores = output.scores.detach()
        if scores.ndim and reference.ndim and len(reference) == _SAMPLE_SIZE:
            scores = scores[:_SAMPLE_SIZE]
        if scores.shape != reference.shape:
            return False
        if output.activation == "log_softmax":  # only the eager logarithm underflows to -inf
            scores = scores.exp()
            reference = reference.exp()
        tolerance = self._tolerance * float(reference.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(scores, reference, 0, tolerance, equal_nan=True)


@dataclass
class _AttackSession:
    """What is known about the graphs during one attack."""

    uses_graphs: bool
    mutates_state: bool = False
    call_counts: dict[Hashable, int] = field(default_factory=dict)


class ProposalRunner:
    """Chooses between the unmodified model and its traced graphs.

    Graphs are kept between attacks while the model's attributes and code are unchanged; they read its
    variables on every call. An attack continues on the unmodified model once a graph disagrees with it, or
    the model draws Python random numbers or changes its own attributes.

    Args:
        model: The user's Keras model or callable.
        device: The device on which it runs.
        has_fixed_size: Whether it accepts one image size only.
        is_pretrained: Whether a hub loader built it, so that the user holds no reference to it.
    """

    def __init__(self, model: Any, device: torch.device, has_fixed_size: bool, is_pretrained: bool) -> None:
        self._model = model
        self._device = device
        self._has_fixed_size = has_fixed_size
        self._is_pretrained = is_pretrained
        self._has_user_code = True
        self._traces: dict[Hashable, Trace | None] = {}  # None: tracing has failed
        self._attributes: AttributeSnapshot | None = None
        self._structure_digest: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}, "_attributes": None}

    def clear_traces(self) -> None:
        """Discard all graphs."""
        self._traces.clear()

    def run_function(self, key: Hashable, function: TensorFunction, inputs: Sequence[Tensor]) -> Proposal:
        """Run one of the model's functions: on a verified graph in a proposal, and otherwise eagerly.

        Args:
            key: Identifies `function` among the model's functions.
            function: A function whose first output is the class scores.
            inputs: The images, and any further inputs.

        Returns:
            Its differentiable outputs.
        """
        if get_current_context().is_proposal:
            session = self._get_session()
            proposal = self._run_graph(session, key, function, inputs) if session.uses_graphs else None
            if proposal is not None:
                return proposal
            session.uses_graphs = False
        return self.run_eagerly(function, inputs)

    def run_eagerly(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Proposal:
        """Run `function` on `inputs` without a graph; see `run_function`."""
        recovery = LogitRecovery(function)
        backend = LossScaledVjp(EagerVjp(recovery, self._device), lambda: recovery.uses_float16)
        return _call_backend(backend, recovery, inputs)

    def get_trace(
        self,
        key: Hashable,
        function: TensorFunction,
        inputs: Sequence[Tensor],
        rewrite: OperationRewrite | None = None,
    ) -> Trace | None:
        """Trace a function for the most general shapes that it accepts, or reuse such a trace.

        Args:
            key: Identifies `function` and `rewrite`.
            function: A function whose first output is the class scores.
            inputs: The images, and any further inputs.
            rewrite: Replaces operations of the graph.

        Returns:
            The trace, which is not compared with the model, or `None` if the function cannot be traced.
        """
        self._get_session()
        exact_shape = tuple(inputs[0].shape)
        image_shapes: list[tuple[int | None, ...]] = [(None, *exact_shape[1:]), exact_shape]
        if len(exact_shape) == 4 and not self._has_fixed_size:
            image_shapes.insert(
                0, (None, *(length if length in (1, 3) else None for length in exact_shape[1:]))
            )
        for image_shape in image_shapes:
            if (key, image_shape) not in self._traces:
                shapes = [image_shape, *((None,) * tensor.ndim for tensor in inputs[1:])]
                try:
                    trace = Trace(
                        inline_calls(function, rewrite) if rewrite else function, shapes, self._device
                    )
                except Exception:  # such as from `.numpy()`, or from a branch on a value or an unknown length
                    trace = None
                self._traces[key, image_shape] = trace
            if self._traces[key, image_shape]:
                return self._traces[key, image_shape]
        return None

    @property
    def uses_graphs(self) -> bool:
        """Whether the current attack has so far found no reason to avoid traced graphs."""
        return self._get_session().uses_graphs

    @property
    def mutates_state(self) -> bool:
        """Whether a call has changed the model's Python state, where tracing would leave graph tensors."""
        return self._get_session().mutates_state

    def _get_session(self) -> _AttackSession:
        return cache_during_attack((self, "session"), self._start_session)

    def _compute_structure_digest(self) -> str | None:
        return "pretrained" if self._is_pretrained else compute_structure_digest(self._model)

    def _start_session(self) -> _AttackSession:
        digest = self._compute_structure_digest()
        if digest != self._structure_digest or not (self._attributes and self._attributes.is_current()):
            self.clear_traces()
            self._structure_digest = digest
            self._attributes = AttributeSnapshot(self._model)
            self._has_user_code = has_user_code(self._model)
        return _AttackSession(uses_graphs=digest is not None)

    def _compute_reference(
        self, function: TensorFunction, inputs: Sequence[Tensor], checks_state: bool
    ) -> Tensor | None:
        """Return the unmodified model's scores, or None if the call has side effects in Python."""
        if not self._has_user_code and len(inputs) == 1:  # Keras's own layers do not branch on the batch
            inputs = [inputs[0][:_SAMPLE_SIZE]]
        generator_states = get_generator_states()
        with torch.no_grad():
            scores = call_foreign(EagerVjp(function, self._device), *inputs)[0]
        if checks_state and self._compute_structure_digest() != self._structure_digest:
            self._get_session().mutates_state = True
            return None
        return scores if generator_states == get_generator_states() else None

    def _run_graph(
        self, session: _AttackSession, key: Hashable, function: TensorFunction, inputs: Sequence[Tensor]
    ) -> Proposal | None:
        """Return the graph's outputs, or None if the attack must continue on the unmodified model."""
        if not (self._attributes and self._attributes.is_current()):
            return None
        # A forward pass alone and a forward pass with a gradient are separate graphs.
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        call_index = session.call_counts.get((key, needs_gradient), 0)
        session.call_counts[key, needs_gradient] = call_index + 1

        reference = None
        if call_index % _CHECK_INTERVAL == 0 or (self._has_user_code and call_index == _SECOND_CHECK_INDEX):
            reference = self._compute_reference(
                function, inputs, checks_state=call_index > 0 or not self._traces
            )
            if reference is None:
                return None
        trace = self.get_trace(key, function, inputs)
        if trace is None:
            return None
        shape_key = (needs_gradient, inputs[0].shape)
        if reference is None and self._has_user_code and shape_key not in trace.verified_shapes:
            reference = self._compute_reference(function, inputs, checks_state=False)
            if reference is None:
                return None
        try:
            proposal = trace(inputs)
        except (NoGradientError, tf.errors.ResourceExhaustedError):
            raise
        except Exception:  # the unmodified model raises it again if the graph is not the cause
            return None
        if reference is not None:
            if not trace.matches_reference(proposal.output, reference):
                trace.verified_shapes.discard(shape_key)
                return None
            trace.verified_shapes.add(shape_key)
        return proposal
