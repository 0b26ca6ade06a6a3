"""Executes a run's jobs on Ray."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_executors() -> list[Entry]:
    """Return the `ray` executor."""
    summary = "One Ray actor for each device, on this machine or on a cluster"
    return [Entry("ray", f"{__name__}.executor:RayExecutor", summary, requires=("ray",), extra="ray")]
