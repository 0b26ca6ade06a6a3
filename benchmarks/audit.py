"""advhub.audit beside standard AutoAttack. Trained networks and every measured row are cached."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyautoattack
import torch
from torch import Tensor, nn

import advhub
from advhub.component_spec import parse_number
from audit_networks import NetworkLoader
from common import print_environment, print_row, print_table_header


class BenchmarkCase(NamedTuple):
    """One row of the table. `proved_bound` is a verified lower bound on the robust accuracy."""

    network: str
    norm: str
    eps: str
    count: int = 334  # one image is then less than 0.3 points
    proved_bound: float = 0.0


SPLITS = {
    "tuning": [
        BenchmarkCase("fast_mnist", "linf", "0.3", 500),
        BenchmarkCase("fashion-pgd-at", "linf", "0.1"),
        BenchmarkCase("fashion-pgd-at", "l2", "1.5"),
        BenchmarkCase("fashion-overfitted", "linf", "0.05"),
        BenchmarkCase("fashion-label-smoothing", "linf", "0.1"),
        BenchmarkCase("mnist_cnn_a_adv", "linf", "0.3", 200, 0.76),
        BenchmarkCase("cifar_cnn_a_adv", "linf", "2/255", 200, 0.485),
        BenchmarkCase("fast_mnist", "l2", "2"),
        BenchmarkCase("timm:mobilenetv3_large_100.ra_in1k", "linf", "0.5/255", 16),
    ],
    "held-out": [
        BenchmarkCase("mnist-pgd-at", "linf", "0.3"),
        BenchmarkCase("mnist-pgd-at", "l2", "2"),
        BenchmarkCase("fashion-fast-fgsm", "linf", "0.1"),
        BenchmarkCase("fashion-trades", "linf", "0.1"),
        BenchmarkCase("fashion-l2-at", "l2", "1"),
        BenchmarkCase("fashion-mlp", "linf", "0.1"),
        BenchmarkCase("cifar_cnn_a_mix", "linf", "2/255", 200, 0.48),
        BenchmarkCase("cifar_cnn_a_mix", "l2", "0.25", 200),
        BenchmarkCase("timm:resnet18.a1_in1k", "linf", "1/255", 10),
        BenchmarkCase("timm:resnet18.a1_in1k", "linf", "0.5/255", 10),
    ],
}


def _run_autoattack(network: nn.Module, x: Tensor, y: Tensor, case: BenchmarkCase) -> dict[str, Any]:
    reference = pyautoattack.AutoAttack(
        network, eps=parse_number(case.eps), norm=case.norm.capitalize(), seed=0, device=x.device
    )
    x_adv, _ = reference.run_standard_evaluation(x, y)
    is_robust = network(x_adv).argmax(1) == y
    return {"robust_accuracy": is_robust.float().mean().item(), "is_robust": is_robust.int().tolist()}


def _run_audit(network: nn.Module, x: Tensor, y: Tensor, case: BenchmarkCase) -> dict[str, Any]:
    model = advhub.load_model(network, device=str(x.device))
    run = advhub.audit({"a": model}, (x.cpu(), y.cpu()), eps=case.eps, norm=case.norm, progress=False)
    return run.headline[["clean_accuracy", "robust_accuracy", "verdict"]].iloc[0].to_dict()


def _measure_cached(
    path: Path, device: str, function: Callable[..., dict], *arguments: Any
) -> dict[str, Any]:
    """Return the result of `function` and its time: CPU time on a CPU, and wall time on a GPU."""
    if not path.exists():
        read_clock = time.process_time if device == "cpu" else time.perf_counter
        start_time = read_clock()
        result = function(*arguments)
        path.write_text(json.dumps(result | {"seconds": read_clock() - start_time}))
    return json.loads(path.read_text())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, help="directory of the published networks and their images")
    parser.add_argument("--photos", type=Path, help="directory with images/ and labels.csv, for ImageNet")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / "examples/.trained/audit")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--split", choices=list(SPLITS), help="default: both")
    parser.add_argument("--match", default="", help="only the networks whose name contains this text")
    parser.add_argument("--reference-only", action="store_true", help="train, and run only AutoAttack")
    parser.add_argument("--rerun", action="store_true", help="discard advhub's cached rows")
    return parser.parse_args()


def _measure_case(case: BenchmarkCase, options: argparse.Namespace) -> tuple[dict, dict] | None:
    loader = NetworkLoader(options.cache, options.published, options.photos)
    loaded = loader.load_network(case.network, case.count)
    if not loaded:
        return None
    network, x, y = (value.to(options.device) for value in loaded)
    stem = "-".join(map(str, [*case[:4], options.device])).replace("/", "_").replace(":", "_")
    reference_path = options.cache / f"{stem}-autoattack.json"
    reference = _measure_cached(reference_path, options.device, _run_autoattack, network, x, y, case)
    if options.reference_only:
        return None
    audit_path = options.cache / f"{stem}-advhub.json"
    if options.rerun:
        audit_path.unlink(missing_ok=True)
    return reference, _measure_cached(audit_path, options.device, _run_audit, network, x, y, case)


def _print_table(split: str, options: argparse.Namespace) -> None:
    print(f"\n{split}\n")
    print_table_header(
        *("Network", "Threat", "Images", "Clean", "AutoAttack", "advhub", "Verdict"),
        *("AutoAttack, s", "advhub, s", "Ratio"),
    )
    gaps = []
    ratios = []
    for case in SPLITS[split]:
        measurements = options.match in case.network and _measure_case(case, options)
        if not measurements:
            continue
        reference, audit = measurements
        if audit["robust_accuracy"] < case.proved_bound - 1e-6:
            raise SystemExit(f"{case}: robust_accuracy={audit['robust_accuracy']} is below the proved bound.")
        gaps.append(100 * (audit["robust_accuracy"] - reference["robust_accuracy"]))
        ratios.append(reference["seconds"] / audit["seconds"])
        accuracies = (audit["clean_accuracy"], reference["robust_accuracy"], audit["robust_accuracy"])
        print_row(
            *(case.network, f"{case.norm} {case.eps}", case.count),
            *(f"{accuracy:.2%}" for accuracy in accuracies),
            *(
                audit["verdict"],
                f"{reference['seconds']:.1f}",
                f"{audit['seconds']:.1f}",
                f"{ratios[-1]:.1f}×",
            ),
        )
    if gaps:
        print(
            f"\nadvhub minus AutoAttack: mean {statistics.mean(gaps):+.2f} points, maximum {max(gaps):+.2f}. "
            f"Median time ratio: {statistics.median(ratios):.1f}×."
        )


def main() -> None:
    """Print one table for each split."""
    options = _parse_arguments()
    options.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print_environment("torch", "pyautoattack")
    if not options.reference_only:  # keeps the imports out of the first row's time
        network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4))
        x = torch.rand(4, 1, 4, 4)
        y = network(x).argmax(1)
        _run_audit(network, x.to(options.device), y, BenchmarkCase("warm-up", "linf", "0.01"))
    for split in [options.split] if options.split else SPLITS:
        _print_table(split, options)


if __name__ == "__main__":
    main()
