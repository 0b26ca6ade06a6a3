"""Base classes of the layers that replace the original's in an optimized copy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_NEGLIGIBLE_FRACTION = 2.0**-40  # of a layer's largest weight; far below float32's rounding error


def flush_denormals(weight: Tensor) -> Tensor:
    """Return `weight` with negligible values set to 0. They produce subnormal numbers, which slow a CPU."""
    weight = weight.detach()
    magnitudes = weight.abs()
    min_magnitude, max_magnitude = magnitudes.aminmax()
    threshold = max_magnitude * _NEGLIGIBLE_FRACTION
    return weight if min_magnitude > threshold else weight * (magnitudes > threshold)


class ModuleProxy(nn.Module):
    """Replaces `original`, and exposes its attributes, since a model may read its layers' settings."""

    original: Any

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def __getattr__(self, name: str) -> Any:
        original = self._modules["original"]
        return original if name == "original" else getattr(original, name)


class InputGradOnlyModule(ModuleProxy):
    """A layer with its own backward pass, which computes the input's gradient only."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's output for `x`."""
        output: Tensor = (
            _InputGradOnlyFunction.apply(x, self) if x.requires_grad else self.compute_forward(x)[0]
        )
        return output

    def compute_forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output for `x`, and the tensor that `compute_input_gradient` needs."""
        raise NotImplementedError

    def compute_input_gradient(self, gradient: Tensor, saved: Any) -> Tensor:
        """Return the input's gradient from the output's `gradient` and the `saved` tensor."""
        raise NotImplementedError


class _InputGradOnlyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: InputGradOnlyModule) -> Tensor:
        ctx.layer = layer
        output, saved = layer.compute_forward(x)
        if output is x:
            ctx.mark_dirty(x)
        ctx.save_for_backward(saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.compute_input_gradient(gradient, *ctx.saved_tensors), None
