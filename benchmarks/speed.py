"""Times every feature beside the fastest peer that does its job or, without one, its own model passes.

Each row is saved when it finishes, and the same command resumes. A failed row does not stop the others.
"""

import argparse
import json
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from advhub.results.paths import write_atomic
from common import print_environment, print_row, print_table_header
from rows import DEFAULT_GROUPS, GROUPS, Benchmark, list_group_benchmarks
from rows.timing import measure_benchmark

PEER_PACKAGES = ("adversarial-robustness-toolbox", "foolbox", "torchattacks", "torchattack")


def select_benchmarks(group: str, patterns: list[str], is_quick: bool) -> list[Benchmark]:
    """Return the rows of `group` that match one of `patterns`; without patterns, all of a default group."""
    return [
        benchmark
        for benchmark in list_group_benchmarks(group, is_quick)
        if (not patterns and group in DEFAULT_GROUPS)
        or group in patterns
        or any(fnmatchcase(f"{group}/{benchmark.name}", pattern) for pattern in patterns)
    ]


def format_milliseconds(seconds: float) -> str:
    return f"{float(f'{1000 * seconds:.3g}'):,g}"


def print_measurement(benchmark: Benchmark, measurement: dict[str, Any]) -> None:
    seconds = measurement["seconds"]
    peer_seconds = measurement["peer_seconds"]
    print_row(
        benchmark.feature,
        benchmark.workload,
        measurement["peer"],
        format_milliseconds(seconds / benchmark.unit_count),
        format_milliseconds(peer_seconds / benchmark.unit_count),
        f"{peer_seconds / seconds:.2f}×",
    )


def create_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_group(group: str, options: argparse.Namespace) -> list[str]:
    """Measure and print the selected rows of `group` in a new process. Return the failed rows' names."""
    failed_names = []
    worker = create_worker()
    for benchmark in select_benchmarks(group, options.rows, options.quick):
        path = options.out / group / f"{benchmark.name}.json"
        if options.rerun or not path.exists():
            path.unlink(missing_ok=True)
            try:
                future = worker.submit(
                    measure_benchmark, group, benchmark.name, options.quick, options.cpu_time
                )
                write_atomic(path, json.dumps(future.result()).encode())
            except Exception as error:
                traceback.print_exception(error)
                failed_names.append(f"{group}/{benchmark.name}")
                print_row(benchmark.feature, benchmark.workload, "", "", "", "failed")
                if isinstance(error, BrokenProcessPool):
                    worker = create_worker()
                continue
        print_measurement(benchmark, json.loads(path.read_text()))
    worker.shutdown()
    return failed_names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help="groups, row names or patterns such as 'steps/resnet*'; default: all but demo"
    )
    parser.add_argument("--list", action="store_true", help="print the names of the rows")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"), help="default: runs/speed")
    parser.add_argument("--rerun", action="store_true", help="measure the saved rows again")
    parser.add_argument("--quick", action="store_true", help="smoke test: one round, and runs on 2 photos")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, as on a loaded machine")
    options = parser.parse_args()
    options.out /= ("cpu-time" if options.cpu_time else "wall-time") + ("-quick" if options.quick else "")
    for pattern in options.rows:
        if not any(select_benchmarks(group, [pattern], options.quick) for group in GROUPS):
            parser.error(f"No row matches {pattern!r}. --list prints the names.")
    return options


def main() -> None:
    options = parse_arguments()
    if options.list:
        for group in GROUPS:
            for benchmark in select_benchmarks(group, options.rows or GROUPS, options.quick):
                print(f"{group}/{benchmark.name}")
        return
    # Child processes use cached bytecode, as after a default `pip install`.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(options.out.parent.resolve() / "bytecode"))
    print_environment("torch", "tensorflow", *PEER_PACKAGES)
    print_table_header("Feature", "Input", "Beside", "advhub, ms", "Beside, ms", "Ratio")
    failed_names = [name for group in GROUPS for name in run_group(group, options)]
    if failed_names:
        sys.exit(f"Failed rows: {' '.join(failed_names)}")


if __name__ == "__main__":
    main()
