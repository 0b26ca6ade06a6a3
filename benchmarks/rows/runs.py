"""One whole transfer run through each interface."""

import subprocess
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import advhub
from peers import EPS
from rows import Benchmark, Jobs, torchattacks_script
from rows.timing import SharedJob
from rows.workloads import RESNET_WEIGHTS, create_temporary_directory, get_photo_directory

WEIGHTS = {"a": RESNET_WEIGHTS, "b": "mobilenetv2_100.ra_in1k"}
MODELS = {name: f"timm:{weights}" for name, weights in WEIGHTS.items()}
SETTINGS = {"attacks": "pgd", "sources": "a", "eps": EPS}
SCRIPT_NAME = "a torchattacks script"
INTERFACES = {"python": "Python", "cli": "the command line", "pytest": "pytest"}
# The interface and the number of photos.
PROCESS_ROWS = [
    *((interface, 1) for interface in INTERFACES),
    ("cli", 48),
    *((interface, 100) for interface in INTERFACES),
]


def run_python(*arguments: object) -> None:
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"Exit code {process.returncode}: {(process.stdout + process.stderr)[-2000:]}")


def run_interface(interface: str, photo_directory: Path) -> None:
    """Start a process that loads two models, attacks one, and writes a run directory with its report."""
    output_directory = create_temporary_directory()
    arguments = f"{MODELS!r}, {str(photo_directory)!r}, **{SETTINGS!r}"
    if interface == "python":
        run_python("-c", f"import advhub; advhub.transfer({arguments}, out={str(output_directory)!r})")
    elif interface == "cli":
        flags = [f"--model={name}={text}" for name, text in MODELS.items()]
        flags += ["--attack=pgd", "--source=a", f"--eps={EPS}", f"--data={photo_directory}"]
        run_python("-m", "advhub", "transfer", *flags, "--out", output_directory)
    else:
        test_path = create_temporary_directory() / "test_transfer.py"
        test_path.write_text(
            f"def test_transfer(robustness):\n    robustness.assert_transfer({arguments}, at_most=1)\n"
        )
        run_python("-m", "pytest", "-p", "no:cacheprovider", test_path, "--advhub-out", output_directory)


def run_script(photo_directory: Path) -> None:
    run_python(torchattacks_script.__file__, photo_directory, *WEIGHTS.values())


@cache
def get_shared_script_job(photo_count: int, round_count: int) -> SharedJob:
    return SharedJob(partial(run_script, get_photo_directory(photo_count)), round_count)


@cache
def warm_up_processes() -> None:
    """Cache the weights, the bytecode and the files that both sides read."""
    run_script(get_photo_directory(1))
    run_interface("pytest", get_photo_directory(1))
    run_python("-m", "advhub", "--version")


def create_process_jobs(interface: str, photo_count: int, round_count: int) -> Jobs:
    warm_up_processes()
    job = partial(run_interface, interface, get_photo_directory(photo_count))
    return Jobs(job, {SCRIPT_NAME: get_shared_script_job(photo_count, round_count)})


def run_transfer(photo_directory: Path) -> None:
    advhub.transfer(MODELS, photo_directory, out=create_temporary_directory(), progress=False, **SETTINGS)


def create_imported_jobs(photo_count: int) -> Jobs:
    run_script_here = partial(torchattacks_script.run_transfer, weights=list(WEIGHTS.values()))
    for function in (run_transfer, run_script_here):  # they import the remaining modules
        function(get_photo_directory(1))
    directory = get_photo_directory(photo_count)
    return Jobs(partial(run_transfer, directory), {SCRIPT_NAME: partial(run_script_here, directory)})


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    max_photo_count = 2 if is_quick else 100
    for interface, full_count in PROCESS_ROWS:
        photo_count = min(full_count, max_photo_count)
        round_count = 3 if photo_count == 1 and not is_quick else 1
        yield Benchmark(
            f"{interface}-{full_count}",
            f"A run from {INTERFACES[interface]}",
            f"2 models, {photo_count}",
            partial(create_process_jobs, interface, photo_count, round_count),
            round_count=round_count,
        )
    yield Benchmark(
        "imported-100",
        "A run after the imports",
        f"2 models, {max_photo_count}",
        partial(create_imported_jobs, max_photo_count),
        round_count=1,
    )
