"""How time and peak memory grow with a run. Each row is saved when it is measured, and skipped afterwards.

records: 0.1, 1 and 10 million records. protocols: each at one size and at ten times that. images: 1,000 and
10,000 JPEG files. chunks: 100,000 chunks. workers: one Ray worker and two. Name a single row as in
`records/1000000` or `protocols/audit`.
"""

import argparse
import json
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from torch import Tensor, nn

import advhub
from advhub.data import open_data
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.planner import create_plan
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.evaluation.protocols import create_protocol
from advhub.evaluation.schedule import Schedule
from advhub.results.chunk_cache import ChunkCache
from advhub.results.manifest import create_manifest_header, write_manifest
from advhub.results.output_directory import OutputDirectory
from advhub.runtime.malloc_tuning import release_memory
from common import print_environment, print_row, time_call

import fashion  # isort: skip

# A child process inherits its parent's peak memory, so a small process runs in between.
USAGE_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
OPEN_RUN_SCRIPT = "import advhub, sys; print(advhub.open_run(sys.argv[1]).results.rate.mean())"
RECORD_IMAGE_COUNT = 10_000
RECORD_TARGET_COUNT = 10
PROTOCOL_SETTINGS = {
    "transfer": {"eps": 0.05},
    "audit": {"kind": "audit", "eps": 0.1},
    "blackbox": {"kind": "blackbox", "eps": 0.1, "max_queries": 100},
    "score": {"kind": "score", "eps": "8/255", "adversarial": "adversarial.npy"},
    "certify": {"kind": "certify", "sigma": 0.25, "radii": [0.25], "max_votes": 1000},
    "universal": {"attacks": "universal", "eps": 0.1, "calibration": "calibration.npz"},
    "patch": {"attacks": "patch", "norm": "patch", "eps": 0.1, "calibration": "calibration.npz"},
}

Measurement = Callable[[Path], list[str]]  # from a temporary directory to the cells of a row


class Usage(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.1f} s, {self.peak_megabytes:,.0f} MB"


def measure_python(*arguments: object) -> Usage:
    """Run Python with `arguments` in a new process."""
    output = subprocess.check_output([sys.executable, "-c", USAGE_SCRIPT, *map(str, arguments)])
    return Usage(*map(float, output.split()))


measure_command = partial(measure_python, "-m", "advhub")


def save_trained_mlp(path: Path, x: Tensor, y: Tensor, seed: int) -> dict[str, object]:
    """Train a network with 32 hidden units for one epoch, and return its entry of the `models` setting."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for indices in torch.randperm(len(x)).split(256):
        optimizer.zero_grad()
        F.cross_entropy(network(x[indices]), y[indices]).backward()
        optimizer.step()
    torch.save(network.eval(), path)
    return {"source": str(path), "trusted": True, "input_range": [0, 1], "channels": 1, "size": x.shape[-1]}


def save_images(path: Path, x: Tensor, y: Tensor) -> str:
    np.savez(path, x=(x * 255).round().byte().numpy(), y=y.numpy())
    return str(path)


def write_experiment(directory: Path, settings: dict[str, object]) -> Path:
    path = directory / "experiment.yaml"
    path.write_text(yaml.safe_dump(settings | {"progress": False, "device": "cpu"}))
    return path


def measure_experiment(path: Path) -> Usage:
    """Return the time of a run in this new process, and the growth of its peak memory."""
    initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert not advhub.run(path).errors
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Usage(time.process_time(), (peak_kilobytes - initial_kilobytes) / 1024)


def measure_records(record_count: int, directory: Path) -> list[str]:
    """FGSM on 7×7 images, scored on ten small networks, with as many values of eps as the count needs."""
    x, y = (values[:RECORD_IMAGE_COUNT] for values in fashion.load("t10k"))
    x = F.avg_pool2d(x, 4)
    models = {
        f"m{seed}": save_trained_mlp(directory / f"{seed}.pt", x, y, seed)
        for seed in range(RECORD_TARGET_COUNT)
    }
    case_count = record_count // (RECORD_IMAGE_COUNT * RECORD_TARGET_COUNT)
    run_directory = directory / "run"
    settings = {
        "models": models,
        "sources": "m0",
        "data": save_images(directory / "data.npz", x, y),
        "attacks": "fgsm",
        "eps": [f"{level}/255" for level in range(1, case_count + 1)],
        "keep_changes": False,
        "out": str(run_directory),
    }
    usages = {"run": measure_command("run", write_experiment(directory, settings))}
    assert advhub.open_run(run_directory).results.images.sum() == record_count
    usages |= {
        "report": measure_command("report", run_directory),
        "gate": measure_command("gate", run_directory, "--baseline", run_directory),
        "status": measure_command("status", run_directory),
        "open_run": measure_python("-c", OPEN_RUN_SCRIPT, run_directory),
    }
    file_megabytes = (run_directory / "records.csv").stat().st_size / 1e6
    return [*(f"{name} {usage}" for name, usage in usages.items()), f"records.csv {file_megabytes:,.0f} MB"]


def measure_protocol(name: str, image_count: int, directory: Path) -> list[str]:
    """The default attack on two small networks. Each run is a forked process, and so excludes the imports."""
    x_all, y_all = fashion.load("t10k")
    models = {f"m{seed}": save_trained_mlp(directory / f"{seed}.pt", x_all, y_all, seed) for seed in range(2)}
    settings = {"models": models} | PROTOCOL_SETTINGS[name]
    if name in ("audit", "blackbox", "certify"):
        surrogate = models.pop("m1")
        settings |= {"surrogates": {"s": surrogate}} if name == "blackbox" else {}

    def prepare_experiment(count: int) -> Path:
        x = x_all[:count]
        y = y_all[:count]
        noisy_pixels = (x * 255).round() + 8 * torch.randn_like(x).sign()
        np.save(directory / "adversarial.npy", noisy_pixels.clamp(0, 255).byte().numpy())
        save_images(directory / "calibration.npz", x[: count // 5].roll(1, 2), y[: count // 5])
        paths = {"data": save_images(directory / "data.npz", x, y), "out": str(directory / str(count))}
        return write_experiment(directory, settings | paths)

    advhub.run(prepare_experiment(20))  # for the imports
    release_memory()
    cells = []
    for count in (image_count, 10 * image_count):
        path = prepare_experiment(count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            cells.append(
                f"{min(count, len(x_all)):,} images {pool.submit(measure_experiment, path).result()}"
            )
    return cells


def measure_workers(directory: Path) -> list[str]:
    x, y = fashion.load("t10k")
    attacks = [f"pgd(steps={steps})" for steps in range(57, 65)]
    run_transfer = partial(
        advhub.transfer,
        {"a": fashion.trained("plain")},
        (x[:6000], y[:6000]),
        attacks=attacks,
        eps=0.1,
        progress=False,
    )
    durations = [
        time_call(
            partial(run_transfer, out=directory / str(count), executor=f"ray(workers={count}, threads=1)")
        )[1]
        for count in (1, 2)
    ]
    is_identical = (directory / "1/results.csv").read_bytes() == (directory / "2/results.csv").read_bytes()
    return [
        *(f"{seconds:.0f} s elapsed" for seconds in durations),
        f"{durations[0] / durations[1]:.2f}×",
        f"same results: {is_identical}",
    ]


def measure_images(image_count: int, directory: Path) -> list[str]:
    x, y = (values[:image_count] for values in fashion.load("t10k"))
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        path = directory / f"data/{label}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[0] * 255)).resize((112, 112)).convert("RGB").save(path)
    torch.save(fashion.trained("plain"), directory / "net.pt")
    model = f"a={directory}/net.pt(trusted=true, input_range=(0, 1), size=28, channels=1)"
    arguments = ["transfer", f"--model={model}", f"--data={directory}/data", f"--out={directory}/run"]
    arguments += ["--size=112", "--attack=fgsm", "--eps=8/255", "--no-progress"]
    return [f"{name} {measure_command(*arguments)}" for name in ("run", "rerun")]


def measure_chunks(directory: Path) -> list[str]:
    x, y = fashion.load("t10k")
    settings = {"models": {"a": fashion.trained("plain")}, "data": (x[:1000], y[:1000]), "attacks": "fgsm"}
    settings |= {"eps": np.linspace(0.01, 0.5, 8334), "progress": False, "out": directory}
    experiment = ExperimentConfig.from_dict(settings)
    schedule, planning_seconds = time_call(
        lambda: Schedule(create_plan(experiment, create_protocol("transfer"), ChunkCache(None))[0])
    )
    plan_summary, summary_seconds = time_call(schedule.to_dict)
    output_directory = OutputDirectory(str(directory), None)
    output_directory.initialize(plan_summary)
    ChunkCache(output_directory.chunk_directory).put("done", "template", {"scores": np.zeros(500)})
    done_directory = output_directory.chunk_directory / "done"
    content = (done_directory / "template.npz").read_bytes()
    plan = schedule.plan
    keys = [schedule.get_done_key(case, index) for case in plan.cases for index in range(len(plan.chunks))]
    for key in keys:
        (done_directory / f"{key}.npz").write_bytes(content)
    write_manifest(directory, create_manifest_header("finished") | {"key": plan_summary["key"], "errors": []})
    return [
        f"{len(keys):,} chunks",
        f"planning {planning_seconds + summary_seconds:.1f} s elapsed",
        f"status {measure_command('status', directory)}",
    ]


def measure_decoding(photo_directory: str, _: Path) -> list[str]:
    model = advhub.load_model("timm:resnet50.a1_in1k")
    dataset = open_data(photo_directory)
    _, decoding_seconds = time_call(ImageCache, dataset, len(dataset.names), model.size)
    _, seconds = time_call(
        lambda: advhub.transfer({"a": model}, dataset, attacks="fgsm", eps="8/255", progress=False)
    )
    return [f"{decoding_seconds:.2f} s of {seconds:.1f} s elapsed", f"{decoding_seconds / seconds:.1%}"]


def list_measurements(options: argparse.Namespace) -> Iterator[tuple[str, Measurement]]:
    for record_count in (100_000, 1_000_000, 10_000_000):
        yield f"records/{record_count}", partial(measure_records, record_count)
    for name in PROTOCOL_SETTINGS:
        yield f"protocols/{name}/{options.images}", partial(measure_protocol, name, options.images)
    for image_count in (1000, 10_000):
        yield f"images/{image_count}", partial(measure_images, image_count)
    yield "chunks", measure_chunks
    yield "workers", measure_workers
    if options.photos:
        yield "decoding", partial(measure_decoding, options.photos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="groups or rows to measure; default: all")
    parser.add_argument("--results", type=Path, default=Path("scaling.jsonl"), help="where rows are saved")
    parser.add_argument("--images", type=int, default=200, help="the smaller size of each protocol's run")
    parser.add_argument("--photos", help="a labelled directory, for the row `decoding`")
    options = parser.parse_args()
    measurements = dict(list_measurements(options))
    selected_names = [] if options.rows else list(measurements)
    for prefix in options.rows:
        names = [name for name in measurements if f"{name}/".startswith(f"{prefix}/")]
        selected_names += names or parser.error(f"{prefix!r} is none of: {', '.join(measurements)}")
    print_environment("torch", "pyarrow", "ray")
    options.results.touch()
    saved_rows = dict(map(json.loads, options.results.read_text().splitlines()))
    for name in selected_names:
        if name not in saved_rows:
            with TemporaryDirectory() as directory:
                saved_rows[name] = measurements[name](Path(directory))
            with options.results.open("a") as file:
                print(json.dumps([name, saved_rows[name]]), file=file)
        print_row(name, *saved_rows[name])


if __name__ == "__main__":
    main()
