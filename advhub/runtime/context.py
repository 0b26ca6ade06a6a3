"""How models are executed: batch size, precision, and whether optimized copies may be used.

Attacks receive an `ExecutionContext` as an argument. It is also published in the package's only
`ContextVar`, because third-party attacks call `model(x)` without one.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from advhub.runtime.counters import PassCounter
from advhub.runtime.cuda_backend_flags import CudaBackendFlags

Precision = Literal["float32", "exact", "fp16", "bf16"]
ComputeDtype = Literal["float32", "tf32", "fp16", "bf16"]

# Building an optimized copy costs about as much as it saves on this many forward passes.
_MIN_PASSES_TO_OPTIMIZE = 16


@dataclass(frozen=True, kw_only=True)
class ExecutionContext:
    """The settings under which an attack calls its model.

    Attributes:
        seed: Seed of the attack's random number generators.
        max_batch_size: Maximum number of images in one forward pass. `None` selects it by device and
            image size.
        precision: Arithmetic for proposals. On a GPU, `float32` permits TF32, and `fp16` permits float16
            and CUDA graphs. `exact` is float32 everywhere, and `bf16` requests bfloat16 on any device. The
            unmodified model always computes in float32.
        counter: Receives the forward and backward passes made under this context.
        expected_passes: Expected forward passes of one image; a gradient counts as two. With 0, models run
            unmodified. Above 0, their outputs are proposals, and may come from an optimized copy.
        allows_reduced_precision: Whether the caller tolerates rounding errors beyond those of float32.
        adapter_state: State that model adapters keep for the duration of one `expecting` block.
    """

    seed: int = 0
    max_batch_size: int | None = None
    precision: Precision = "float32"
    counter: PassCounter = field(default_factory=PassCounter)
    expected_passes: float = 0
    allows_reduced_precision: bool = False
    adapter_state: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def is_proposal(self) -> bool:
        """Whether model outputs only guide an attack, and so need not come from the unmodified model."""
        return self.expected_passes > 0

    def create_generator(self, device: torch.device) -> torch.Generator:
        """Create a random number generator seeded with `seed`.

        Args:
            device: Device of the tensors that it will fill.

        Returns:
            A new generator.
        """
        return torch.Generator(device).manual_seed(self.seed)

    @contextmanager
    def activate(self) -> Iterator["ExecutionContext"]:
        """Apply this context to all model calls in a `with` block.

        Yields:
            This context.
        """
        token = _current_context.set(self)
        try:
            with apply_cuda_backend_flags():
                yield self
        finally:
            _current_context.reset(token)


_DEFAULT_CONTEXT = ExecutionContext()
_current_context: ContextVar[ExecutionContext] = ContextVar("execution_context", default=_DEFAULT_CONTEXT)


def get_current_context() -> ExecutionContext:
    """Return the innermost active context, or the default context."""
    return _current_context.get()


@contextmanager
def _override_context(**changes: Any) -> Iterator[ExecutionContext]:
    with replace(get_current_context(), **changes).activate() as context:
        yield context


@contextmanager
def expecting(passes: float = math.inf, allows_reduced_precision: bool = False) -> Iterator[None]:
    """Declare that model outputs in a `with` block only guide a search, so optimized copies may be used.

    Args:
        passes: Expected forward passes of one image; a gradient counts as two. Short jobs do not repay
            building an optimized copy.
        allows_reduced_precision: Whether a GPU may compute in less than float32.
    """
    context = get_current_context()
    adapter_state = context.adapter_state if context.is_proposal else {}
    with _override_context(
        expected_passes=passes, allows_reduced_precision=allows_reduced_precision, adapter_state=adapter_state
    ):
        yield


@contextmanager
def use_original_model() -> Iterator[None]:
    """Run the unmodified models, in float32, in a `with` block. Every reported prediction is made so."""
    with _override_context(expected_passes=0, allows_reduced_precision=False):
        yield


@contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    """Set the arithmetic for proposals in a `with` block.

    Args:
        precision: See `ExecutionContext.precision`.
    """
    with _override_context(precision=precision):
        yield


@contextmanager
def limit_batch_size(max_batch_size: int | None) -> Iterator[None]:
    """Limit the number of images in one forward pass in a `with` block.

    Args:
        max_batch_size: The limit. `None` selects it by device and image size.
    """
    with _override_context(max_batch_size=max_batch_size):
        yield


@contextmanager
def count_passes() -> Iterator[PassCounter]:
    """Count the passes in a `with` block. They are also added to the enclosing counters.

    Yields:
        The counter.
    """
    with _override_context(counter=PassCounter(get_current_context().counter)) as context:
        yield context.counter


@contextmanager
def exclude_from_counts() -> Iterator[None]:
    """Hide the passes in a `with` block from all counters, as for a check of the model."""
    with _override_context(counter=PassCounter()):
        yield


def record_passes(outputs: Sequence[Tensor]) -> None:
    """Count one forward pass now, and one backward pass whenever a gradient reaches its outputs.

    Args:
        outputs: The outputs of one network on one batch.
    """
    context = get_current_context()
    if context is _DEFAULT_CONTEXT:
        return
    image_count = outputs[0].shape[0]
    context.counter.add_passes(forward_count=image_count)

    def record_backward_pass(_gradient: Tensor) -> None:
        context.counter.add_passes(backward_count=image_count)

    differentiable_outputs = [output for output in outputs if output.requires_grad]
    if len(differentiable_outputs) == 1:  # a single hook costs a quarter as much
        differentiable_outputs[0].register_hook(record_backward_pass)
    elif differentiable_outputs:
        torch.autograd.graph.register_multi_grad_hook(
            differentiable_outputs, record_backward_pass, mode="any"
        )


def should_optimize() -> bool:
    """Return whether an optimized copy is permitted now, and the expected work repays building it.

    The answer does not depend on earlier calls, so that a call gives the same bits whenever it is made.
    """
    return get_current_context().expected_passes >= _MIN_PASSES_TO_OPTIMIZE


def get_compute_dtype(is_cuda: bool) -> ComputeDtype:
    """Return the number format in which a network should compute now.

    Args:
        is_cuda: Whether the network runs on a GPU.

    Returns:
        `float32` for the unmodified model; for proposals, what the context's precision permits.
    """
    context = get_current_context()
    if not context.is_proposal or context.precision == "exact":
        return "float32"
    if context.precision == "bf16":
        return "bf16"
    if not (is_cuda and context.allows_reduced_precision):
        return "float32"
    return "tf32" if context.precision == "float32" else "fp16"


@contextmanager
def apply_cuda_backend_flags() -> Iterator[None]:
    """Make torch use `get_compute_dtype` and deterministic cuDNN kernels in a `with` block."""
    if not torch.cuda.is_initialized():
        yield
        return
    previous_flags = CudaBackendFlags.get_current()
    flags = CudaBackendFlags.create_deterministic(allow_tf32=get_compute_dtype(True) != "float32")
    if flags == previous_flags:
        yield
        return
    try:
        flags.apply_globally()
        yield
    finally:
        previous_flags.apply_globally()
