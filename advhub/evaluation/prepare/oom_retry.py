"""Retries a computation with less memory after an out-of-memory error."""

import gc
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from advhub.models import Model, Network
from advhub.runtime import get_max_batch_size, limit_batch_size

T = TypeVar("T")

_OOM_MARKERS = (
    "MemoryError",
    "ResourceExhausted",
    "RESOURCE_EXHAUSTED",
    "can't allocate memory",
    "out of memory",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or one of its causes, is any framework's out-of-memory error."""
    if error is None:
        return False
    description = f"{type(error).__name__} {error}"
    return any(marker in description for marker in _OOM_MARKERS) or is_out_of_memory(error.__cause__)


def _collect_networks(models: Iterable[Model]) -> set[Network]:
    return {module for model in models for module in model.modules() if isinstance(module, Network)}


class OomRetryPolicy:
    """First offloads idle models from the accelerator. If that is not enough, halves the batch size.

    Args:
        batch_size: The initial maximum number of images in a forward pass. `None` selects the default.

    Attributes:
        batch_size: The current maximum.
        models: All models of the run, which may be offloaded.
    """

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size
        self.models: list[Model] = []
        self._is_offload_enabled = False

    def _find_idle_networks(self, required_models: Iterable[Model]) -> set[Network]:
        return _collect_networks(self.models) - _collect_networks(required_models)

    def _can_enable_offload(self, required_models: Iterable[Model]) -> bool:
        idle_networks = self._find_idle_networks(required_models)
        return not self._is_offload_enabled and any(network.device.type != "cpu" for network in idle_networks)

    def run_with_oom_retry(
        self, compute: Callable[[], T], required_models: list[Model], x: Tensor | None = None
    ) -> T:
        """Call a function until it fits in memory.

        Args:
            compute: The function. It must be safe to call again.
            required_models: The models that it uses.
            x: The images that it processes, for their size. With `None`, the batch size is not reduced.

        Returns:
            The result of `compute`. If memory cannot be reduced further, its error is raised.
        """
        while True:
            if self._is_offload_enabled:
                for network in self._find_idle_networks(required_models):
                    network.offload_to_cpu()
            with limit_batch_size(self.batch_size):
                try:
                    return compute()
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    batch_size = 1
                    if x is not None:
                        device = required_models[0].device
                        batch_size = get_max_batch_size(x.new_empty(0, *x.shape[1:], device=device))
                    if batch_size == 1 and not self._can_enable_offload(required_models):
                        raise
            self._reduce_memory_use(required_models, batch_size)

    def _reduce_memory_use(self, required_models: list[Model], batch_size: int) -> None:
        for network in _collect_networks(self.models):  # this also frees their optimized copies
            network.offload_to_cpu()
        gc.collect()
        torch.cuda.empty_cache()
        if self._can_enable_offload(required_models):
            self._is_offload_enabled = True
            warnings.warn("Out of memory; the models now take turns on the device.", stacklevel=1)
        else:
            self.batch_size = batch_size // 2
            warnings.warn(f"Out of memory; continuing with batch_size={self.batch_size}.", stacklevel=1)
