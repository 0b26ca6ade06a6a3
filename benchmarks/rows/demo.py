"""`advhub demo` as a new process. It has no peer, and stands beside the import of its frameworks."""

from collections.abc import Iterator
from functools import partial

from rows import Benchmark, Jobs
from rows.runs import run_python
from rows.workloads import create_temporary_directory


def create_demo_jobs() -> Jobs:
    """The time includes the download of the weights, if they are not cached."""
    import_frameworks = partial(run_python, "-c", "import timm, tensorflow, keras_hub")
    import_frameworks()
    job = partial(run_python, "-m", "advhub", "demo", "--out", create_temporary_directory())
    return Jobs(job, {"importing its frameworks": import_frameworks})


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    yield Benchmark("demo", "`advhub demo`", "3 models, 20", create_demo_jobs, round_count=1)
