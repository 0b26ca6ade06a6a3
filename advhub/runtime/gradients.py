"""Gradients with respect to a model's input."""

from collections.abc import Callable

import torch
from torch import Tensor

from advhub.errors import NoGradientError
from advhub.runtime.context import apply_cuda_backend_flags


def backpropagate_to_input(value: Tensor, leaf: Tensor) -> Tensor:
    """Compute the gradient of `value.sum()` with respect to `leaf`.

    Args:
        value: A tensor computed from `leaf`.
        leaf: A tensor that requires a gradient.

    Returns:
        The contiguous gradient.

    Raises:
        NoGradientError: `value` is not connected to `leaf`.
    """
    if not value.requires_grad:
        raise NoGradientError
    with apply_cuda_backend_flags():
        (gradient,) = torch.autograd.grad(value.sum(), leaf, allow_unused=True)
    if gradient is None:
        raise NoGradientError
    return gradient.contiguous()


@torch.enable_grad()
def compute_input_gradient(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute the gradient of `function(x).sum()` with respect to `x`.

    Args:
        x: The point at which to differentiate.
        function: A differentiable function of `x`.

    Returns:
        The gradient, with the shape of `x`.

    Raises:
        NoGradientError: The function's output is not connected to its input.
    """
    leaf = x.detach().requires_grad_()
    return backpropagate_to_input(function(leaf), leaf)
