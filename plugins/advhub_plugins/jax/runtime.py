"""Imports JAX, and calls its functions on torch tensors."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from advhub.models import VjpCallback
from advhub.runtime import get_compute_dtype

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU's memory
jax: Any = import_module("jax")
jax_core: Any = import_module("jax.extend.core")

JaxFunction = Callable[[Any], Any]


def _convert_to_torch(array: Any) -> Tensor:
    return torch.from_dlpack(array.block_until_ready()).clone()  # torch may write in place


class JaxVjp:
    """A `VjpFunction` for a JAX function from one array to one array.

    Args:
        function: The function.
        device: The device of the tensors.
        is_compiled: Whether to trace and compile it, which freezes its Python state and control flow.
    """

    def __init__(self, function: JaxFunction, device: torch.device, is_compiled: bool) -> None:
        def compute_output(x: Any, is_exact: bool) -> Any:
            with jax.default_matmul_precision("highest" if is_exact else "default"):  # default: TF32
                return jax.numpy.asarray(function(x), "float32")

        def compute_vjp(x: Any, is_exact: bool) -> Any:
            return jax.vjp(partial(compute_output, is_exact=is_exact), x)

        def apply_pullback(pullback: Any, gradient: Any) -> Any:
            return pullback(gradient)[0]

        options = {"xla_gpu_deterministic_ops": True} if device.type == "cuda" else None

        def compile_function(step: Any, **arguments: Any) -> Any:
            return jax.jit(step, compiler_options=options, **arguments) if is_compiled else step

        self._compute_output = compile_function(compute_output, static_argnums=1)
        self._compute_vjp = compile_function(compute_vjp, static_argnums=1)
        self._apply_pullback = compile_function(apply_pullback)

    @staticmethod
    def _convert_arguments(x: Tensor) -> tuple[Any, bool]:
        return jax.dlpack.from_dlpack(x), x.is_cpu or get_compute_dtype(True) == "float32"

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's output for the one tensor in `inputs`."""
        return [_convert_to_torch(self._compute_output(*self._convert_arguments(inputs[0])))]

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        """Return the function's output for the one tensor in `inputs`, and its backward pass."""
        output, pullback = self._compute_vjp(*self._convert_arguments(inputs[0]))

        def compute_input_gradients(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            return [_convert_to_torch(self._apply_pullback(pullback, jax.dlpack.from_dlpack(gradients[0])))]

        return [_convert_to_torch(output)], compute_input_gradients
