"""The rows of `speed.py`. Each group is a module with a function `list_benchmarks(is_quick)`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module

from peers import Job

DEFAULT_GROUPS = ["steps", "attacks", "defenses", "diagnostics", "features", "stages", "runs"]
GROUPS = [*DEFAULT_GROUPS, "demo"]


@dataclass(frozen=True)
class Jobs:
    """advhub's job, and the peers' by name. Without peers, it is compared with its own model passes."""

    job: Job
    peers: Mapping[str, Job] = field(default_factory=dict)


@dataclass(frozen=True)
class Benchmark:
    """One row. Nothing is loaded until `create_jobs` is called.

    Attributes:
        name: Identifies the row within its group.
        feature: The first column.
        workload: The second column.
        create_jobs: Loads the models and the data, untimed.
        unit_count: The times are divided by it.
        round_count: With a number, so many rounds are timed, and `create_jobs` does the warm-up.
    """

    name: str
    feature: str
    workload: str
    create_jobs: Callable[[], Jobs]
    unit_count: int = 1
    round_count: int | None = None


def list_group_benchmarks(group: str, is_quick: bool) -> list[Benchmark]:
    return list(import_module(f"rows.{group}").list_benchmarks(is_quick))
