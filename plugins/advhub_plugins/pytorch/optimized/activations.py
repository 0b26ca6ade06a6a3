"""Activations and squeeze-and-excite blocks with less memory traffic than torch's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advhub_plugins.pytorch.optimized.base import InputGradOnlyModule, ModuleProxy
from advhub_plugins.pytorch.optimized.onednn import RELU, PostOp

_aten = torch.ops.aten


class _ActivationSpec(NamedTuple):
    function: Callable[..., Tensor]
    backward: Callable[..., Tensor]  # of the gradient and the saved tensor; it may write to `grad_input`
    post_op: PostOp | None = None  # set only if the output determines the derivative


_ACTIVATION_SPECS: dict[type, _ActivationSpec] = {
    nn.ReLU: _ActivationSpec(F.relu, partial(_aten.threshold_backward.grad_input, threshold=0), RELU),
    nn.ReLU6: _ActivationSpec(
        F.relu6, partial(_aten.hardtanh_backward.grad_input, min_val=0, max_val=6), ("hardtanh", (0, 6), "")
    ),
    nn.SiLU: _ActivationSpec(F.silu, _aten.silu_backward.grad_input),
    nn.Hardswish: _ActivationSpec(
        F.hardswish, lambda gradient, x, grad_input: _aten.hardswish_backward(gradient, x)
    ),
}


class InplaceActivation(InputGradOnlyModule):
    """An activation that does not copy its input.

    Args:
        original: The activation to replace.
        owns_gradient: Whether no other operation reads its output's gradient, which it then overwrites.
    """

    def __init__(self, original: nn.Module, owns_gradient: bool) -> None:
        super().__init__(original)
        self.spec = _ACTIVATION_SPECS[type(original)]
        self.owns_gradient = owns_gradient

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        """Return whether `module` is a supported activation."""
        return type(module) in _ACTIVATION_SPECS

    def forward(self, x: Any) -> Any:
        """Activate a tensor, or run a deferred convolution fused with this activation."""
        return super().forward(x) if isinstance(x, Tensor) else x.run_fused(self)

    def compute_forward(self, x: Tensor, owns_input: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the output and the tensor to save. With `owns_input`, `x` may be overwritten."""
        if self.spec.post_op is None:
            return self.spec.function(x, inplace=False), x
        output = self.spec.function(x, inplace=owns_input or self.original.inplace)
        return output, output

    def compute_input_gradient(self, gradient: Tensor, saved: Tensor) -> Tensor:
        """Return the input's gradient, in the memory of `gradient` if this layer owns it."""
        destination = gradient if self.owns_gradient else torch.empty_like(saved)
        return self.spec.backward(gradient, saved, grad_input=destination)


class _ChannelMean(torch.autograd.Function):
    """Each channel's mean. Its gradient is a broadcast view, where torch's is a whole feature map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (gradient / ctx.shape[2:].numel()).expand(ctx.shape)


_MEAN_CALLS: Any = ((Tensor.mean, ((2, 3),), {"keepdim": True}), (F.adaptive_avg_pool2d, (1,), {}))


class _MeanInterceptingTensor(Tensor):
    """Computes its channel means with `_ChannelMean`. The result of any operation is an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.mean, F.adaptive_avg_pool2d) and (func, args[1:], kwargs or {}) in _MEAN_CALLS:
                return _ChannelMean.apply(args[0])
            return func(*args, **kwargs or {})


class SqueezeExciteWrapper(ModuleProxy):
    """Wraps a module that scales feature maps by a function of their means."""

    def forward(self, x: Tensor) -> Any:
        """Return the wrapped module's output for `x`."""
        return self.original(x.as_subclass(_MeanInterceptingTensor) if x.requires_grad and x.ndim == 4 else x)
