"""Captures GPU work as CUDA graphs, which replay it without Python's and the driver's per-kernel cost."""

import gc
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def get_bucket_size(batch_size: int) -> int:
    """Round a batch size up to 1, 4, 16, 32, or 2^k or 1.5 × 2^k from 64 on.

    Each new size costs a cuDNN kernel search and a capture, and small batches do not fill a GPU.
    """
    for bucket_size in (1, 4, 16, 32, 64):
        if batch_size <= bucket_size:
            return bucket_size
    granularity = 1 << (batch_size.bit_length() - 2)
    return -(-batch_size // granularity) * granularity


def pad_to_bucket(x: Tensor) -> Tensor:
    """Return `x`, with its first row repeated to reach `get_bucket_size`. The padding has no gradient."""
    padding_count = get_bucket_size(len(x)) - len(x)
    return torch.cat([x, x[:1].detach().expand(padding_count, *x.shape[1:])]) if padding_count else x


@dataclass(frozen=True)
class CapturedGraph(Generic[T]):
    """A CUDA graph, and the value that its function returned. Each replay overwrites that value's tensors."""

    graph: torch.cuda.CUDAGraph
    output: T

    def replay_graph(self) -> T:
        """Enqueue the graph on the current stream, and return `output`."""
        self.graph.replay()
        return self.output


def run_and_detect_synchronization(function: Callable[[], Any]) -> bool:
    """Call `function`, and return whether it made this thread wait for a GPU."""
    messages = []
    thread = threading.current_thread()

    def record_warning(message: Any, *_: Any, **__: Any) -> None:
        if threading.current_thread() is thread:
            messages.append(str(message))

    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")  # process-wide, so "error" would raise in other threads too
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any("called a synchronizing CUDA operation" in message for message in messages)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture_graph(
    function: Callable[[], T], device: torch.device, pool: Any = None
) -> CapturedGraph[T] | None:
    """Record the kernels that a function launches, without running them.

    Args:
        function: The work. It must have run before, and have passed `run_and_detect_synchronization`: a
            synchronization aborts a capture, and leaves torch's allocator and generator in capture mode.
        device: Its GPU.
        pool: A memory pool to share with other graphs.

    Returns:
        The graph, or `None` if the function raised.

    Raises:
        torch.OutOfMemoryError: The graph's memory could not be allocated.
    """
    graph = torch.cuda.CUDAGraph()
    is_gc_enabled = gc.isenabled()
    with torch.cuda.device(device), torch.cuda.stream(_get_capture_stream(device)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the empty graph of a failed capture
        gc.disable()  # destroying another graph would invalidate the capture
        # Other threads may copy and score meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = function()
        except BaseException as error:
            with suppress(RuntimeError):
                graph.capture_end()
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                raise
            return None
        finally:
            if is_gc_enabled:
                gc.enable()
        graph.capture_end()
    return CapturedGraph(graph, output)
