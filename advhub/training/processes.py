"""The processes that share a training, as torchrun starts them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """This process's position in torch's default group. The default is a single process.

    Attributes:
        rank: Its index. Only the process with rank 0 validates, reads and writes files, and shows progress.
        count: The number of processes.
    """

    rank: int = 0
    count: int = 1

    def run_on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result or raise its exception in every process."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def gather_values(self, value: T) -> list[T]:
        """Return the `value` of each process, by rank."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    """Use the default process group in a `with` block. Under torchrun, create it if the caller has not.

    Args:
        device: The `device` setting. Unless it is `cpu`, a new group makes the GPU of `LOCAL_RANK` current.

    Yields:
        The group.
    """
    is_launched = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    creates_group = is_launched and distributed.is_available() and not distributed.is_initialized()
    if creates_group:
        uses_gpu = device != "cpu" and torch.cuda.is_available()
        if uses_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("nccl" if uses_gpu else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
        else:
            yield ProcessGroup()
    finally:
        if creates_group:
            distributed.destroy_process_group()
