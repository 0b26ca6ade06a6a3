"""Backward pass differentiable approximation (BPDA): gradients for image functions that have none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from advhub.errors import InputError
from advhub.models import resize_images

Defense = Callable[[Tensor], Tensor]


def _approximate_by_identity(x: Tensor, output_shape: torch.Size) -> Tensor:
    """Convert `x` to the size and the channel count of a defense's output."""
    return _match_channels(resize_images(x, (output_shape[2], output_shape[3])), output_shape)


def _match_channels(x: Tensor, output_shape: torch.Size) -> Tensor:
    return (x.mean(1, keepdim=True) if x.shape[1] > output_shape[1] else x).expand(output_shape)


def attach_approximate_gradient(x: Tensor, output: Tensor, backward: Defense | None) -> Tensor:
    """Give a defense's output the gradient of another function.

    Args:
        x: The defense's input.
        output: Its output.
        backward: The function to differentiate instead. `None` is the identity, resized if necessary.

    Returns:
        A tensor with the values of `output`.
    """
    if backward is None:
        approximation = _approximate_by_identity(x, output.shape)
    else:
        approximation = _match_channels(backward(x.clone()), output.shape)
    return output.detach() + (approximation - approximation.detach())


@dataclass(frozen=True)
class BPDA:
    """A defense that declares an approximate gradient; see `straight_through`."""

    function: Defense
    backward: Defense | None

    def __call__(self, x: Tensor) -> Tensor:
        """Apply `function` to the NCHW images `x`."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self.function(x)
        return attach_approximate_gradient(x, self.function(x.detach().clone()), self.backward)


def straight_through(function: Defense, backward: Defense | None = None) -> Defense:
    """Declare that a defense's gradient is to be approximated.

    Args:
        function: The forward pass, from NCHW images to NCHW images.
        backward: A differentiable function whose gradient is used instead. Default: the identity.

    Returns:
        The defense.
    """
    return BPDA(function, backward)


def _compute_max_magnitude(x: Tensor) -> Tensor:
    """Return each image's largest absolute value, without a temporary of the size of `x`."""
    return x.amax((1, 2, 3), keepdim=True).maximum(-x.amin((1, 2, 3), keepdim=True))


def _compute_native_gradient(leaf: Tensor, output: Tensor, output_gradient: Tensor) -> Tensor:
    try:
        return torch.autograd.grad(output, leaf, output_gradient, retain_graph=True, materialize_grads=True)[
            0
        ]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, LookupError, InputError):  # how each framework reports a missing derivative
        return torch.zeros_like(leaf)


class _NativeOrIdentityGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, graph: tuple[Tensor, Tensor], on_fallback: Any) -> Tensor:
        ctx.save_for_backward(*graph)
        ctx.on_fallback = on_fallback
        return graph[1].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        leaf, output = ctx.saved_tensors
        gradient = _compute_native_gradient(leaf, output, output_gradient)
        magnitude = _compute_max_magnitude(gradient)
        is_usable = (magnitude > 0) & magnitude.isfinite()
        if is_usable.is_cpu and is_usable.all():  # on a GPU, this test would synchronize with the host
            return gradient, None, None
        with torch.enable_grad():
            approximation = _approximate_by_identity(leaf, output.shape)
        (fallback,) = torch.autograd.grad(approximation, leaf, output_gradient)
        ctx.on_fallback((~is_usable & (_compute_max_magnitude(fallback) > 0)).any())
        return gradient.where(is_usable, fallback), None, None


def attach_native_or_identity_gradient(
    x: Tensor, leaf: Tensor, output: Tensor, on_fallback: Callable[[Tensor], None]
) -> Tensor:
    """Use a defense's native gradient, and the identity for each image where that is zero or not finite.

    Args:
        x: The defense's input.
        leaf: `x`, detached and requiring a gradient.
        output: The defense's output, computed from `leaf`.
        on_fallback: Called in the backward pass with a boolean scalar: whether any image used the identity.

    Returns:
        A tensor with the values of `output`, differentiable in `x`.
    """
    result: Tensor = _NativeOrIdentityGradient.apply(x, (leaf, output), on_fallback)
    return result
