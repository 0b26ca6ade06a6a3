"""Passes gradients through the usual ways in which a module masks them, without changing its output."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from advhub_plugins.pytorch.interception import intercept_operations

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})
_WEIGHTED_LAYERS = frozenset({"conv2d", "linear"})


class _StraightThroughHandler:
    def __init__(self, bypass_input: Tensor | None) -> None:
        self._bypass_input = bypass_input

    def __call__(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if name == "set_grad_enabled" or not (args and isinstance(args[0], Tensor)):
            return function(*args, **kwargs)
        operand = args[0]
        if name == "numpy":
            return operand.detach().numpy(**kwargs)
        if name in ("detach", "detach_") or getattr(function, "__self__", None) is Tensor.data:
            return function(*args, **kwargs) if name == "set" else operand
        with torch.enable_grad():
            if name.rstrip("_") in _STEP_FUNCTIONS and operand.requires_grad:
                stepped = getattr(torch, name.rstrip("_"))(operand.detach(), *args[1:], **kwargs)
                stepped = stepped + (operand - operand.detach())
                return operand.copy_(stepped) if name.endswith("_") else stepped
            if name in _WEIGHTED_LAYERS and self._bypass_input is not None:
                x = self._bypass_input
                self._bypass_input = None
                if operand.numel() == x.numel():
                    args = (operand.detach() + (x - x.detach()).reshape(operand.shape).to(operand), *args[1:])
            return function(*args, **kwargs)


def call_straight_through(
    function: Callable[[Tensor], Tensor], bypasses_preprocessing: bool, x: Tensor
) -> Tensor:
    """Call a module so that rounding, detaching and `no_grad` blocks are the identity in the backward pass.

    Args:
        function: Calls the module.
        bypasses_preprocessing: Whether everything before the first weighted layer, such as a conversion to
            NumPy or to integers, also counts as the identity.
        x: The module's input.

    Returns:
        The module's output.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return function(x)
    with intercept_operations(_StraightThroughHandler(x if bypasses_preprocessing else None)):
        return function(x)
