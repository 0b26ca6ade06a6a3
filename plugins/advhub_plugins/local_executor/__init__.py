"""Executes a run's jobs in this process."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from advhub import Entry, hookimpl


def create_local_executor() -> Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]:
    """Execute one job after another, in this process.

    Returns:
        A function that lazily applies a worker to each job.
    """
    return map


@hookimpl
def advhub_executors() -> list[Entry]:
    """Return the `local` executor."""
    return [Entry("local", f"{__name__}:create_local_executor", "One task after another, in this process")]
