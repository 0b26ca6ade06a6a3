"""Convolutions on frozen weights that also compute the residual sum and the activation after them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from advhub_plugins.pytorch.optimized.activations import InplaceActivation
from advhub_plugins.pytorch.optimized.base import ModuleProxy
from advhub_plugins.pytorch.optimized.onednn import ConvParams


def has_symmetric_zero_padding(conv: nn.Conv2d) -> bool:
    """Return whether `conv` pads with zeros, equally on opposite sides, as `FusedConv2d` requires."""
    left, right, top, bottom = conv._reversed_padding_repeated_twice
    return conv.padding_mode == "zeros" and (left, top) == (right, bottom)


class FusedConv2d(ModuleProxy):
    """Defers its work until the model calls the operations that are fused with it.

    Args:
        conv: The convolution to replace.

    Attributes:
        fuses_residual: Whether its output is read only by a sum with another feature map.
        fuses_activation: Whether its output, or that sum, is read only by an `InplaceActivation`.
    """

    fuses_residual = False
    fuses_activation = False

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        padding = tuple(conv._reversed_padding_repeated_twice[::-2])
        self.params = ConvParams(padding, conv.stride, conv.dilation, conv.groups)
        # The distance between the first and the last tap of the kernel.
        self.spans = [step * (side - 1) for step, side in zip(conv.dilation, conv.kernel_size, strict=True)]

    def forward(self, x: Tensor) -> Any:
        """Return the output or, if later operations are fused, a placeholder that they complete."""
        deferred = _DeferredConv(self, x)
        return deferred if self.fuses_residual or self.fuses_activation else deferred.run_fused()

    def compute_output_shape(self, x: Tensor) -> tuple[int, ...]:
        """Return the shape of the convolution of `x`."""
        axes = zip(x.shape[2:], self.params.padding, self.spans, self.params.stride, strict=True)
        size = [(side + 2 * padding - span - 1) // stride + 1 for side, padding, span, stride in axes]
        return (len(x), self.original.out_channels, *size)

    def compute_forward(
        self, x: Tensor, residual: Tensor | None, activation: InplaceActivation | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return `activation` of the convolution of `x` plus `residual`, and what its backward pass needs."""
        raise NotImplementedError

    def compute_input_gradient(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Return the gradient of an input of `input_shape`, from that of the convolution's output."""
        raise NotImplementedError


class _DeferredConv:
    """The placeholder for a convolution's output. Any operation but the fused ones raises on it."""

    def __init__(self, conv: FusedConv2d, x: Tensor) -> None:
        self.conv = conv
        self.x = x
        self.residual: Tensor | None = None

    def __add__(self, residual: Tensor) -> Any:
        if self.residual is not None or residual.shape != self.conv.compute_output_shape(self.x):
            return self.run_fused() + residual
        self.residual = residual
        return self if self.conv.fuses_activation else self.run_fused()

    __radd__ = __add__

    def run_fused(self, activation: InplaceActivation | None = None) -> Any:
        if self.x.requires_grad or (self.residual is not None and self.residual.requires_grad):
            return _FusedConvFunction.apply(self.x, self.residual, self.conv, activation)
        return self.conv.compute_forward(self.x, self.residual, activation)[0]


class _FusedConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, conv: FusedConv2d, activation: InplaceActivation | None
    ) -> Tensor:
        ctx.conv = conv
        ctx.activation = activation
        ctx.input_shape = x.shape
        output, saved = conv.compute_forward(x, residual, activation)
        ctx.save_for_backward(saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.activation:
            gradient = ctx.activation.compute_input_gradient(gradient, *ctx.saved_tensors)
        residual_gradient = gradient if ctx.needs_input_grad[1] else None
        return ctx.conv.compute_input_gradient(gradient, ctx.input_shape), residual_gradient, None, None
