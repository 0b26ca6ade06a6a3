"""Recovers or tempers the input of a softmax or sigmoid, whose output has no gradient once it saturates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advhub.models import Activation, NetworkOutput
from advhub_plugins.pytorch.interception import intercept_operations

ScoreFunction = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "expit": "sigmoid",
}
_COMPOSITIONS: dict[tuple[Activation, str], Activation] = {
    ("softmax", "log"): "log_softmax",
    ("log_softmax", "exp"): "softmax",
}
# These copy, select or reshape values, and so commute with an activation.
_LAYOUT_OPERATIONS = frozenset(
    {"alias", "cat", "clone", "contiguous", "double", "flatten", "float", "getitem", "reshape", "slice"}
    | {"squeeze", "to", "to_copy", "type", "unsafe_view", "unsqueeze", "view"}
)
# In float32, one minus a probability is zero beyond a logit difference of about 17.
_SATURATED_LOGIT_RANGE = 12.0
_TEMPERED_LOGIT_RANGE = 5.0


def _is_score_matrix(value: object) -> bool:
    """Return whether `value` has at most one axis besides the batch, unlike attention or feature maps."""
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.ndim > 0
        and sum(length != 1 for length in value.shape[1:]) <= 1
    )


def _get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Logits(NamedTuple):
    """The input of an activation, and its version when the activation read it."""

    tensor: Tensor
    version: int


@dataclass(frozen=True)
class _Derivation:
    """Records that `output` is `activation(compute_logits())`, while no tensor is edited in place."""

    output: Tensor
    version: int
    activation: Activation
    sources: tuple[_Logits, ...]
    compute_logits: Callable[[], Tensor]

    @property
    def is_edited(self) -> bool:
        return _get_version(self.output) != self.version


class HeadTracker:
    """An `OperationHandler` that follows activation outputs through one forward pass.

    Args:
        protects_outputs: Whether to hand the model a copy of each activation's output, so that an in-place
            edit does not invalidate the backward pass. This needs interception above autograd.
    """

    def __init__(self, protects_outputs: bool) -> None:
        self._protects_outputs = protects_outputs
        self._derivations: dict[int, _Derivation] = {}

    @property
    def has_edited_output(self) -> bool:
        """Whether the model has edited an activation's output in place."""
        return any(derivation.is_edited for derivation in self._derivations.values())

    def __call__(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Run one operation, and record how its result derives from an activation's input."""
        output = function(*args, **kwargs)
        if name in _ACTIVATIONS and args and _is_score_matrix(args[0]) and output is not args[0]:
            if self._protects_outputs and output.requires_grad:
                output = output.clone()
            sources = (_Logits(args[0], _get_version(args[0])),)
            self._derivations[id(output)] = _Derivation(
                output, _get_version(output), _ACTIVATIONS[name], sources, lambda: args[0]
            )
        elif self._derivations and args and isinstance(output, Tensor) and output is not args[0]:
            self._propagate(name, function, args, kwargs, output)
        return output

    def _record(self, derivation: _Derivation, output: Tensor) -> None:
        self._derivations[id(output)] = replace(derivation, output=output, version=_get_version(output))

    def _get_derivation(self, tensor: object) -> _Derivation | None:
        derivation = self._derivations.get(id(tensor))
        return None if derivation is None or derivation.is_edited else derivation

    def _propagate(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any, output: Tensor
    ) -> None:
        operands = args[0] if name == "cat" else args[:1]
        parents = [parent for parent in map(self._get_derivation, operands) if parent]
        if len(parents) < len(operands) or len({parent.activation for parent in parents}) != 1:
            return
        if (parents[0].activation, name) in _COMPOSITIONS:
            self._record(replace(parents[0], activation=_COMPOSITIONS[parents[0].activation, name]), output)
        elif name in _LAYOUT_OPERATIONS and output.is_floating_point():

            def compute_logits() -> Tensor:
                operand_logits = [parent.compute_logits() for parent in parents]
                logits: Tensor = function(
                    operand_logits if name == "cat" else operand_logits[0], *args[1:], **kwargs
                )
                return logits

            sources = tuple(source for parent in parents for source in parent.sources)
            self._record(replace(parents[0], sources=sources, compute_logits=compute_logits), output)

    def recover_logits(self, scores: Tensor) -> NetworkOutput:
        """Find the logits behind the model's output. Call it after interception has ended.

        Args:
            scores: The tensor that the model returned.

        Returns:
            `scores`, with logits of the same shape if it is an activation's unedited output.
        """
        derivation = self._get_derivation(scores)
        if derivation is None or any(
            _get_version(source.tensor) != source.version for source in derivation.sources
        ):
            return NetworkOutput(scores)
        logits = derivation.compute_logits()
        if scores.requires_grad and not logits.requires_grad:  # another handler made them below autograd
            return NetworkOutput(scores)
        return NetworkOutput(scores, logits, derivation.activation)

    def list_recovered_inputs(self, scores: Tensor) -> list[Tensor]:
        """Return the activation inputs from which `recover_logits` assembles the logits of `scores`."""
        derivation = self._get_derivation(scores)
        return [source.tensor for source in derivation.sources] if derivation else []


def call_with_head_tracker(
    function: ScoreFunction, is_torchscript: bool, x: Tensor
) -> tuple[NetworkOutput, bool]:
    """Call a module, and recover the input of its final activation.

    Args:
        function: Calls the module, and returns its class scores.
        is_torchscript: Whether the module contains TorchScript.
        x: Its input.

    Returns:
        The output, and whether the module has edited an activation's output in place.
    """
    tracker = HeadTracker(protects_outputs=not is_torchscript)
    with intercept_operations(tracker, is_torchscript):
        scores = function(x)
    return tracker.recover_logits(scores), tracker.has_edited_output


def _compute_logit_range(name: str, args: Sequence[Any], kwargs: Any, output_count: int) -> Tensor | None:
    """Return the range of each row of class scores that enters an activation, or `None` for other calls."""
    if not ((name in _ACTIVATIONS or name == "tanh") and args and isinstance(args[0], Tensor)):
        return None
    logits = args[0].detach()
    is_stack = logits.ndim == 3 and logits.is_floating_point()  # of an ensemble's members
    if not (logits.numel() and (is_stack or _is_score_matrix(logits))):
        return None
    logits = logits.nan_to_num(0, 0, 0)
    if name.endswith("softmax"):
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        axis = axis if isinstance(axis, int) else -1
        # A head may have further classes, such as a background class that the model drops.
        is_head = logits.shape[axis] == output_count or logits.ndim == 2
        return logits.amax(axis, keepdim=True) - logits.amin(axis, keepdim=True) if is_head else None
    if logits.ndim == 1:
        return logits.abs()
    axis = 1 if logits.ndim > 3 else -1
    return logits.abs().amax(axis, keepdim=True) if logits.shape[axis] in (1, output_count) else None


def is_saturated(function: ScoreFunction, output_count: int, is_torchscript: bool, x: Tensor) -> bool:
    """Determine whether an activation of class scores saturates, other than one whose input is recovered.

    Args:
        function: Calls the module, and returns its class scores.
        output_count: The number of its outputs.
        is_torchscript: Whether the module contains TorchScript.
        x: Real images.

    Returns:
        Whether a tempered surrogate is needed.
    """
    tracker = HeadTracker(protects_outputs=False)
    saturated_inputs = []

    def record_saturation(name: str, operation: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        logit_range = _compute_logit_range(name, args, kwargs, output_count)
        if logit_range is not None and logit_range.max() > _SATURATED_LOGIT_RANGE:
            saturated_inputs.append(args[0])
        return tracker(name, operation, args, kwargs)

    with torch.no_grad(), intercept_operations(record_saturation, is_torchscript):
        scores = function(x)
    return bool(set(map(id, saturated_inputs)) - set(map(id, tracker.list_recovered_inputs(scores))))


def call_tempered(function: ScoreFunction, output_count: int, is_torchscript: bool, x: Tensor) -> Tensor:
    """Call a module, with each row of class scores scaled down before it enters an activation.

    Args:
        function: Calls the module, and returns its class scores.
        output_count: The number of its outputs.
        is_torchscript: Whether the module contains TorchScript.
        x: Its input.

    Returns:
        The tempered class scores.
    """

    def temper_input(name: str, operation: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        logit_range = _compute_logit_range(name, args, kwargs, output_count)
        if logit_range is None:
            return operation(*args, **kwargs)
        temperature = (logit_range / _TEMPERED_LOGIT_RANGE).clamp_min(1)
        return operation(args[0] / temperature, *args[1:], **kwargs)

    with intercept_operations(temper_input, is_torchscript):
        return function(x)
