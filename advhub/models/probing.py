"""Calls that inspect a model without affecting pass counters or random number generators."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import Tensor

from advhub.errors import InputError
from advhub.runtime import (
    compute_input_gradient,
    exclude_from_counts,
    get_current_context,
    get_max_batch_size,
    use_original_model,
)
from advhub.seeding import fork_seeded_rng, get_generator_states

_Value = TypeVar("_Value")

_MAX_REPEATED_IMAGES = 32
_REPETITION_TOLERANCE = 1e-5  # relative to the largest output; parallel sums are not bit-reproducible


@contextmanager
def isolate_inspection(purpose: str) -> Iterator[None]:
    """Run the unmodified models in a `with` block, uncounted and with forked random number generators.

    Args:
        purpose: The seed of the forked generators.
    """
    with torch.inference_mode(False), fork_seeded_rng(purpose), use_original_model(), exclude_from_counts():
        yield


def cache_during_attack(key: Hashable, compute: Callable[[], _Value]) -> _Value:
    """Compute a fact about a model once in each outermost `expecting` block, and always outside one.

    A model may be changed between two attacks, so no fact about its behavior is kept for longer.

    Args:
        key: Identifies the model and the fact.
        compute: Computes the fact.

    Returns:
        The result of `compute`.
    """
    context = get_current_context()
    value: _Value = context.adapter_state[key] if key in context.adapter_state else compute()
    if context.is_proposal:
        context.adapter_state[key] = value
    return value


def _get_all_generator_states() -> list[object]:
    cuda_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [*get_generator_states(), *(generator.get_state().tolist() for generator in cuda_generators)]


def detect_randomness(function: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Determine whether a function is stochastic on real images.

    Args:
        function: A function from images to one row for each image.
        x: The images. All are evaluated once, and up to 32 are evaluated three times.

    Returns:
        Whether a call draws from a global generator (Python, NumPy, torch or CUDA), or a repeated call
        returns other values.
    """
    batch_size = get_max_batch_size(x)
    repeated_count = min(batch_size, _MAX_REPEATED_IMAGES)
    with isolate_inspection("is random"), torch.no_grad():
        initial_states = _get_all_generator_states()
        reference = function(x[:repeated_count])
        tolerance = _REPETITION_TOLERANCE * float(reference.nan_to_num(0, 0, 0).abs().max())
        for _ in range(2):
            if not torch.allclose(function(x[:repeated_count]), reference, 0, tolerance, equal_nan=True):
                return True
        for start in range(repeated_count, len(x), batch_size):
            if initial_states != _get_all_generator_states():
                break
            function(x[start : start + batch_size])
        return initial_states != _get_all_generator_states()


def make_probe_images(shape: Sequence[int], count: int = 1) -> Tensor:
    """Create fixed noise images. They can check shapes, but prove nothing about a model's behavior.

    Args:
        shape: Channels, height and width.
        count: The number of images.

    Returns:
        Uniform noise in [0, 1], on the CPU.
    """
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))


def project_to_scalar(output: Tensor) -> Tensor:
    """Return a weighted sum of all elements of `output`, with a distinct fixed weight for each."""
    return (output.flatten() * torch.arange(1, output.numel() + 1, device=output.device).sin()).sum()


def compute_projected_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Compute the gradient of `project_to_scalar(function(x))`, uncounted and with forked generators.

    Args:
        function: The function to differentiate.
        x: Its input.

    Returns:
        The gradient, or zeros if the function has none.
    """
    # Each framework reports a missing gradient with another exception type.
    with (
        torch.inference_mode(False),
        fork_seeded_rng("probe"),
        exclude_from_counts(),
        suppress(RuntimeError, LookupError, InputError),
    ):
        return compute_input_gradient(x.clone(), lambda leaf: project_to_scalar(function(leaf)))
    return torch.zeros_like(x)
