"""Variants of a module whose gradients can guide an attack where the module's own are masked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advhub.models import SurrogateKind, compute_projected_gradient, reshape_to_rows
from advhub_plugins.pytorch.activation_head import (
    ScoreFunction,
    call_tempered,
    call_with_head_tracker,
    is_saturated,
)
from advhub_plugins.pytorch.inner_classifiers import find_inner_classifiers
from advhub_plugins.pytorch.interception import contains_torchscript, intercept_operations
from advhub_plugins.pytorch.straight_through import call_straight_through

# A surrogate is redundant unless the unit gradient of some image is this far from every earlier one's.
_MIN_GRADIENT_DISTANCE = 0.1
_MAX_SUBMODULE_COUNT = 4


def _zero_inner_gradients(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    if function is torch.autograd.grad:
        return tuple(torch.zeros_like(tensor) for tensor in args[1])
    if function is Tensor.backward:
        return function(args[0] * 0, *args[1:], **kwargs)
    return function(*args, **kwargs)


def _call_without_inner_loop(function: ScoreFunction, x: Tensor) -> Tensor:
    with intercept_operations(_zero_inner_gradients):
        return function(x)


def _compute_unit_gradients(function: ScoreFunction, is_torchscript: bool, x: Tensor) -> Tensor:
    """Return each image's gradient direction, or zeros where it has none."""

    def compute_logits(leaf: Tensor) -> Tensor:
        output, _ = call_with_head_tracker(function, is_torchscript, leaf)
        return output.scores if output.logits is None else output.logits

    gradient = torch.zeros_like(x)
    with suppress(Exception):  # a module can fail in any way once its operations are replaced
        gradient = compute_projected_gradient(compute_logits, x)
    return F.normalize(gradient.flatten(1).nan_to_num(0, 0, 0).double(), eps=1e-300)


def _iterate_candidates(
    module: nn.Module, function: ScoreFunction, x: Tensor, output_count: int
) -> Iterator[tuple[str, ScoreFunction]]:
    classifiers = find_inner_classifiers(module, function, x, output_count)[:_MAX_SUBMODULE_COUNT]
    yield SurrogateKind.UNMASKED, partial(call_straight_through, function, False)
    # With several members, a bypass of the first would only repeat that member's gradient.
    if classifiers and all(other.name.startswith(f"{classifiers[0].name}.") for other in classifiers[1:]):
        yield SurrogateKind.IDENTITY, partial(classifiers[0].call_with_bypass, function)
    for classifier in classifiers:
        yield f"{SurrogateKind.SUBMODULE} {classifier.name!r}", classifier.compute_scores
    yield SurrogateKind.DETACHED_LOOP, partial(_call_without_inner_loop, function)


def find_surrogates(module: nn.Module, function: ScoreFunction, x: Tensor) -> dict[str, ScoreFunction]:
    """Find the variants of a module that have other gradients than the module itself.

    Args:
        module: The user's module.
        function: Calls it, and returns its class scores.
        x: Real images in its input format.

    Returns:
        Functions from images to class scores, by a name that starts with a `SurrogateKind`. If the module
        saturates, all of them are tempered.
    """
    is_torchscript = contains_torchscript(module)
    with torch.no_grad():
        output_count = reshape_to_rows(function(x), len(x)).shape[1]
    needs_tempering = is_saturated(function, output_count, is_torchscript, x)

    def temper_if_saturated(variant: ScoreFunction) -> ScoreFunction:
        return partial(call_tempered, variant, output_count, is_torchscript) if needs_tempering else variant

    surrogates: dict[str, ScoreFunction] = {}
    known_gradients = [_compute_unit_gradients(temper_if_saturated(function), is_torchscript, x)]
    if needs_tempering and known_gradients[0].any():
        surrogates[SurrogateKind.TEMPERED.value] = temper_if_saturated(function)

    def add_if_distinct(name: str, variant: ScoreFunction) -> None:
        gradients = _compute_unit_gradients(temper_if_saturated(variant), is_torchscript, x)
        is_usable = gradients.any(1)
        if all(
            ((gradients - known_gradient).norm(dim=1)[is_usable] > _MIN_GRADIENT_DISTANCE).any()
            for known_gradient in known_gradients
        ):
            known_gradients.append(gradients)
            surrogates[str(name)] = temper_if_saturated(variant)

    for name, variant in _iterate_candidates(module, function, x, output_count):
        add_if_distinct(name, variant)
    if not (known_gradients[0].any() or surrogates.keys() & {SurrogateKind.UNMASKED, SurrogateKind.IDENTITY}):
        add_if_distinct(SurrogateKind.UNMASKED, partial(call_straight_through, function, True))
    return surrogates
