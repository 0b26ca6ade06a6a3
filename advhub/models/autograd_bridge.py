"""Makes another framework's function differentiable in torch."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# From the outputs' gradients to the inputs'. It may be called never, once or many times.
VjpCallback = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# After each operation torch's OpenMP threads spin for milliseconds, on cores that the other framework needs.
_pause_threads = (
    getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if sys.platform == "linux" else None
)
_SOFT_PAUSE = 1  # omp_pause_soft keeps OpenMP's settings; threads come back when needed


class VjpFunction(Protocol):
    """A foreign function. The tensors that it receives are safe to export by DLPack."""

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the outputs for `inputs`, without recording anything for a backward pass."""

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        """Return the outputs for `inputs`, and the function that computes their vector-Jacobian product."""


def _prepare_for_export(tensors: Sequence[Tensor]) -> list[Tensor]:
    # TensorFlow aborts the process on memory that is not aligned to 64 bytes, as in a slice of a batch.
    exported = [tensor.detach().contiguous() for tensor in tensors]
    exported = [tensor.clone() if tensor.data_ptr() % 64 else tensor for tensor in exported]
    if exported[0].is_cuda:  # the other framework reads on a stream of its own
        torch.cuda.current_stream(exported[0].device).synchronize()
    elif _pause_threads:
        _pause_threads(_SOFT_PAUSE)
    return exported


class _ForeignFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: VjpFunction, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.pullback = backend.vjp(_prepare_for_export(inputs))
        ctx.save_for_backward(*inputs)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if the shared memory was changed in place
        return None, *ctx.pullback(_prepare_for_export(gradients))


def call_foreign(backend: VjpFunction, *inputs: Tensor) -> Sequence[Tensor]:
    """Call another framework's function as part of torch's autograd graph.

    Args:
        backend: The function.
        *inputs: Its inputs, all on one device.

    Returns:
        Its outputs, which can be differentiated once.
    """
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        outputs: Sequence[Tensor] = _ForeignFunction.apply(backend, *inputs)
        return outputs
    return backend.forward(_prepare_for_export(inputs))
