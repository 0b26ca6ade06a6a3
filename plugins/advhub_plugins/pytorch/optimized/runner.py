"""Runs proposals on an optimized copy, for as long as it agrees with the original on the real images."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advhub.errors import NoGradientError
from advhub.models import SiteVisitor, project_to_scalar
from advhub.runtime import (
    ComputeDtype,
    backpropagate_to_input,
    get_compute_dtype,
    get_current_context,
    should_optimize,
    use_precision,
)
from advhub.seeding import fork_seeded_rng, get_generator_states
from advhub_plugins.pytorch.module_state import ModuleSnapshot
from advhub_plugins.pytorch.optimized.cuda_graphs import GraphedFunction
from advhub_plugins.pytorch.optimized.half_precision import call_with_loss_scale, select_loss_scale
from advhub_plugins.pytorch.optimized.onednn import is_onednn_supported
from advhub_plugins.pytorch.optimized.rewrite import REWRITE_OPTIONS, OptimizedModule
from advhub_plugins.pytorch.optimized.tracing import trace_module

# Calls the original or a copy on a batch, and returns the class scores.
ScoreFunction = Callable[[nn.Module, Tensor], Tensor]

# Relative errors of a new copy in float32. Rounding flips a few ReLUs, which moves a gradient much further.
_BUILD_SCORE_TOLERANCE = 1e-4
_BUILD_GRADIENT_TOLERANCE = 5e-2
_MIN_FP16_GRADIENT_COSINE = 0.9
# Relative error of the scores during an attack, by number format.
_SCORE_TOLERANCES = {"float32": 1e-3, "tf32": 3e-2, "fp16": 3e-2, "bf16": 0.25}
_VERIFICATION_INTERVAL = 64  # forward calls
# Below this product of input values and convolution weights, the CPU layers' overhead exceeds their gain.
_MIN_CPU_WORK = 2**24


@dataclass
class _Variant:
    """The copy in one number format."""

    module: OptimizedModule
    function: Callable[[Tensor], Tensor]
    score_tolerance: float


@dataclass
class _Usage:
    """How the copy has fared in the current `expecting` block."""

    call_count: int = 0
    has_failed: bool = False


class OptimizedRunner:
    """Chooses between a module and its optimized copy for each forward pass.

    The copy is built from the first real images, and again after any change to the module. It is compared
    with the original at the start of each attack and at intervals. After a mismatch or an exception, the
    rest of that attack runs on the original. A module with hooks always runs unmodified.

    Args:
        original: The user's module, in evaluation mode.
        is_enabled: Whether a copy may be built.
    """

    def __init__(self, original: nn.Module, is_enabled: bool) -> None:
        self._original = original
        self._is_enabled = is_enabled
        self._conv_weight_count = sum(weight.numel() for weight in original.parameters() if weight.ndim == 4)
        self.discard_copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizedRunner, (self._original, self._is_enabled)

    def discard_copy(self) -> None:
        """Free the copy, its packed weights and its CUDA graphs."""
        self._snapshot: ModuleSnapshot | None = None
        self._variants: dict[ComputeDtype, _Variant | None] = {}

    @property
    def optimized_module(self) -> OptimizedModule | None:
        """The copy that was built last, if any."""
        return next((variant.module for variant in reversed(self._variants.values()) if variant), None)

    @property
    def is_capturable(self) -> bool:
        """Whether proposals now come from a verified copy that has been captured as a CUDA graph."""
        variant = self._variants.get(get_compute_dtype(True))
        function = variant and variant.function
        is_captured = (
            isinstance(function, GraphedFunction) and function.is_capturable and function.graph_count > 0
        )
        return is_captured and should_optimize() and not self._get_usage().has_failed

    def compute_scores(self, x: Tensor, call: ScoreFunction) -> Tensor:
        """Run one forward pass: on the copy if the context permits it, else on the original.

        Args:
            x: The network's input.
            call: Calls a module. It must be the same function in every call.

        Returns:
            The class scores.
        """
        variant = self._select_variant(x, call)
        scores = self._run_variant(variant, x, call) if variant else None
        if scores is not None:
            return scores
        with _autocast_for(x, "bf16") if get_compute_dtype(x.is_cuda) == "bf16" else nullcontext():
            return call(self._original, x)

    def compute_scores_with_sites(
        self, x: Tensor, call: ScoreFunction, visitor: SiteVisitor
    ) -> Tensor | None:
        """Run one forward pass on the copy, with the gradients that `visitor` replaces.

        Args:
            x: The network's input.
            call: As in `compute_scores`. It must not visit sites itself.
            visitor: Receives the copy's sites.

        Returns:
            The class scores, or `None` if the original must be used.
        """
        variant = self._select_variant(x, call) if x.is_cpu else None  # a CUDA graph would ignore `visitor`
        if variant is None or not variant.module.supports_sites(visitor.selected_sites):
            return None
        with variant.module.visit_sites(visitor):
            return self._run_variant(variant, x, call)

    def get_verified_module(self, x: Tensor, call: ScoreFunction) -> OptimizedModule | None:
        """Return the copy for a caller that reads its blocks, or `None` if the original must be used.

        Args:
            x: The network's input.
            call: As in `compute_scores`.
        """
        variant = self._select_variant(x, call) if x.is_cpu else None
        if variant is None:
            return None
        usage = self._get_usage()
        if usage.call_count % _VERIFICATION_INTERVAL:
            usage.call_count += 1
            return variant.module
        with torch.no_grad():
            return None if self._run_variant(variant, x, call) is None else variant.module

    def _get_usage(self) -> _Usage:
        usage: _Usage = get_current_context().adapter_state.setdefault(self, _Usage())
        return usage

    def _select_variant(self, x: Tensor, call: ScoreFunction) -> _Variant | None:
        if not (self._is_enabled and should_optimize()) or self._get_usage().has_failed:
            return None
        if torch.is_autocast_enabled(x.device.type):  # the caller's own, which the copy's layers ignore
            return None
        compute_dtype = get_compute_dtype(x.is_cuda)
        if x.is_cpu and not self._is_profitable_on_cpu(x, compute_dtype):
            return None
        if self._snapshot is None or not self._snapshot.is_current():
            self.discard_copy()
            self._snapshot = ModuleSnapshot(self._original)
        if self._snapshot.has_hooks:
            return None
        if compute_dtype not in self._variants:
            with torch.inference_mode(False), torch.enable_grad(), fork_seeded_rng("optimize"):
                variant = _build_variant(self._original, x[:2], call, compute_dtype)
            if not self._snapshot.is_current():  # it initialized a cache, or is stateful
                self._snapshot = ModuleSnapshot(self._original)
                with torch.no_grad(), fork_seeded_rng("optimize"):
                    call(self._original, x[:1])
                if not self._snapshot.is_current():
                    self._get_usage().has_failed = True
                    return None
            self._variants[compute_dtype] = variant
        return self._variants[compute_dtype]

    def _is_profitable_on_cpu(self, x: Tensor, compute_dtype: ComputeDtype) -> bool:
        is_tiny = len(x) == 1 and x.numel() * self._conv_weight_count < _MIN_CPU_WORK
        return self._conv_weight_count > 0 and not is_tiny and is_onednn_supported(compute_dtype)

    def _run_variant(self, variant: _Variant, x: Tensor, call: ScoreFunction) -> Tensor | None:
        """Return the copy's scores, or `None` if it failed or differs from the original."""
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return variant.function(x)
        usage = self._get_usage()
        try:
            scores = variant.function(x)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # on an untraced path, a rewritten module can fail in any way
            usage.has_failed = True
            return None
        verification_index, calls_since_verification = divmod(usage.call_count, _VERIFICATION_INTERVAL)
        usage.call_count += 1
        if calls_since_verification:
            return scores
        start = verification_index % len(x)
        with torch.no_grad(), use_precision("exact"), fork_seeded_rng("verify"):
            expected = call(self._original, x[start : start + 1])
        if _is_close(scores[start : start + 1], expected, variant.score_tolerance):
            return scores
        usage.has_failed = True
        self.discard_copy()  # the weights may have changed through `.data`, so the next attack builds anew
        return None


def _autocast_for(x: Tensor, compute_dtype: ComputeDtype) -> torch.autocast:
    dtype = torch.float16 if compute_dtype == "fp16" else torch.bfloat16
    return torch.autocast(x.device.type, dtype, cache_enabled=False)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    error = (actual.detach().float() - expected.detach()).norm()
    return actual.shape == expected.shape and bool(error <= tolerance * expected.detach().norm())


def _differentiate_scores(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    scores = function(x)
    return scores, backpropagate_to_input(project_to_scalar(scores.float()), x)


def _build_variant(
    original: nn.Module, images: Tensor, call: ScoreFunction, compute_dtype: ComputeDtype
) -> _Variant | None:
    """Return the fastest copy that matches `original` on `images` in scores and gradient, if any does."""
    x = images.detach().clone().requires_grad_()
    generator_states = get_generator_states()
    try:
        with use_precision("exact"):
            expected_scores, analysis = trace_module(original, partial(call, original, x))
            expected_gradient = backpropagate_to_input(project_to_scalar(expected_scores), x)
    except torch.OutOfMemoryError:
        raise
    except (
        RuntimeError,
        NoGradientError,
    ):  # without a gradient, or hooks for tracing, nothing can be checked
        return None
    if get_generator_states() != generator_states:  # a random model cannot be verified, nor replayed
        return None

    for options in REWRITE_OPTIONS:
        with suppress(Exception), use_precision("exact"):  # a rewritten module can fail in any way
            module = OptimizedModule(original, analysis, options, x.device)
            # A single image is doubled, since some uses of `view` fail only on a batch.
            scores, gradient = _differentiate_scores(
                lambda x, module=module: call(module, torch.cat([x, x.detach()])[:2])[: len(x)],  # type: ignore[misc]
                x,
            )
            if _is_close(scores, expected_scores, _BUILD_SCORE_TOLERANCE) and _is_close(
                gradient, expected_gradient, _BUILD_GRADIENT_TOLERANCE
            ):
                break
    else:
        return None

    function: Callable[[Tensor], Tensor] = partial(call, module)
    if compute_dtype == "bf16":
        function = _autocast_for(x, "bf16")(function)
    if compute_dtype == "fp16":
        with suppress(Exception):  # otherwise the float32 copy runs in TF32
            half_module = OptimizedModule(original, analysis, options, x.device, torch.float16)
            half_function = partial(
                call_with_loss_scale,
                _autocast_for(x, "fp16")(partial(call, half_module)),
                select_loss_scale(expected_gradient),
            )
            scores, gradient = _differentiate_scores(half_function, x)
            cosine = F.cosine_similarity(gradient.flatten(1), expected_gradient.flatten(1), eps=1e-30).min()
            tolerance = _SCORE_TOLERANCES["fp16"] / 2
            if cosine >= _MIN_FP16_GRADIENT_COSINE and _is_close(scores, expected_scores, tolerance):
                module = half_module
                function = half_function
        function = GraphedFunction(function)
    return _Variant(module, function, _SCORE_TOLERANCES[compute_dtype])
