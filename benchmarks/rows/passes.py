"""Measures how much of a job is spent in its networks' forward and backward passes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook
from torch.utils._pytree import tree_leaves

from advhub.evaluation.prepare import model_pool
from advhub_plugins.pytorch.adapter import TorchAdapter
from advhub_plugins.pytorch.optimized import runner
from peers import Job

Clock = Callable[[], float]


class _Timer:
    """Sums the time in the functions that it wraps. Nested calls count once."""

    def __init__(self, clock: Clock) -> None:
        self.seconds = 0.0
        self._clock = clock
        self._is_running = False

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            if self._is_running:
                return function(*arguments, **options)
            self._is_running = True
            start_time = self._clock()
            try:
                return function(*arguments, **options)
            finally:
                self.seconds += self._clock() - start_time
                self._is_running = False

        return call_timed

    def wrap_forward_pass(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Time `method` and the backward pass through its result."""

        def call_timed(network: TorchAdapter, x: Tensor, *arguments: Any) -> Any:
            if self._is_running:
                return method(network, x, *arguments)
            x = x.view_as(x)
            result = self.wrap_function(method)(network, x, *arguments)
            outputs = [
                leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad
            ]
            if x.requires_grad and outputs:
                start_times: list[float] = []  # a backward pass may stop at a layer, before the input
                register_multi_grad_hook(outputs, lambda _: start_times.append(self._clock()), mode="any")
                x.register_hook(lambda _: self._add_time_since(start_times.pop()))
            return result

        return call_timed

    def _add_time_since(self, start_time: float) -> None:
        self.seconds += self._clock() - start_time


def time_model_passes(job: Job, clock: Clock) -> tuple[float, float]:
    """Return the seconds without model loading, and those in PyTorch networks without optimizing them."""
    total, passes, optimization, loading = (_Timer(clock) for _ in range(4))
    replacements = [
        (runner, "_build_variant", optimization.wrap_function),
        (model_pool, "load_models", loading.wrap_function),
        *((TorchAdapter, name, passes.wrap_forward_pass) for name in ("forward", "recover_logits", "tap")),
    ]
    with ExitStack() as stack:
        for owner, name, wrap in replacements:
            stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        total.wrap_function(job)()
    return total.seconds - loading.seconds, passes.seconds - optimization.seconds
