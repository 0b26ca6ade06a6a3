"""L1, L0, universal and patch attacks beside their references. Every measured row is cached.

Needs adv-lib for L0: `pip install --no-deps adv-lib`.
"""

import argparse
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import advhub
from advhub.attacks import Artifact
from advhub.component_spec import parse_number
from audit import BenchmarkCase, _measure_cached, _run_audit, _run_autoattack
from audit_networks import NetworkLoader
from common import print_environment, print_row, print_table_header

_PLACEMENT_REPEATS = 4

# The defaults were tuned on other networks.
CASES = {
    "l1": [
        BenchmarkCase("mnist_cnn_a_adv", "l1", "6", 100),
        BenchmarkCase("cifar_cnn_a_mix", "l1", "4", 100),
        BenchmarkCase("fashion-label-smoothing", "l1", "6", 100),
    ],
    "l0": [
        BenchmarkCase("mnist_cnn_a_adv", "l0", "", 100),
        BenchmarkCase("cifar_cnn_a_mix", "l0", "", 100),
        BenchmarkCase("fashion-label-smoothing", "l0", "", 100),
    ],
    # The first half of the images is for the fit, and the second half is scored.
    "universal": [
        BenchmarkCase("cifar_cnn_a_mix", "linf", "16/255", 200),
        BenchmarkCase("fashion-label-smoothing", "linf", "0.2", 600),
    ],
    "patch": [
        BenchmarkCase("cifar_cnn_a_mix", "patch", "0.1", 200),
        BenchmarkCase("mnist_cnn_a_adv", "patch", "0.1", 200),
    ],
}


class Job(NamedTuple):
    """A function for each tool, of (network, x, y, case), and the name of the figure that they return."""

    figure_name: str
    tools: dict[str, Callable[..., dict[str, Any]]]


def _compute_median_distance(network: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor) -> dict[str, Any]:
    distances = (x_adv != x).flatten(1).sum(1).double().where(network(x_adv).argmax(1) != y, math.inf)
    distances = distances[network(x).argmax(1) == y].numpy()
    return {"median_distance": np.median(distances), "mean": distances.mean(), "all": distances.tolist()}


def _run_reference_sigma_zero(network: nn.Module, x: Tensor, y: Tensor, _case: BenchmarkCase) -> dict:
    # adv_lib.attacks imports every attack, and some need a plotting server's client. This file needs none.
    path = Path(importlib.util.find_spec("adv_lib").origin).parent / "attacks/sigma_zero.py"
    spec = importlib.util.spec_from_file_location("sigma_zero", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return _compute_median_distance(network, x, y, module.sigma_zero(network, x, y))


def _run_sigma_zero(network: nn.Module, x: Tensor, y: Tensor, _case: BenchmarkCase) -> dict[str, Any]:
    return _compute_median_distance(network, x, y, advhub.attack("sigma-zero")(network, x, y, norm="l0"))


def _split_images(network: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the first half with its predictions, and the correctly classified images of the second."""
    half = len(x) // 2
    predictions = network(x).argmax(1)
    is_correct = (predictions == y)[half:]
    return x[:half], predictions[:half], x[half:][is_correct], y[half:][is_correct]


def _score_artifact(network: nn.Module, fitted: Any, x: Tensor, y: Tensor, case: BenchmarkCase) -> dict:
    repeats = _PLACEMENT_REPEATS if case.norm == "patch" else 1
    x_adv = fitted(network, x.repeat(repeats, 1, 1, 1), y.repeat(repeats), eps=case.eps, norm=case.norm)
    return {"success": (network(x_adv).argmax(1) != y.repeat(repeats)).float().mean().item()}


def _run_universal(network: nn.Module, x: Tensor, y: Tensor, case: BenchmarkCase) -> dict[str, Any]:
    x_fit, y_fit, x_test, y_test = _split_images(network, x, y)
    attack = advhub.attack("patch" if case.norm == "patch" else "universal")
    fitted = attack.fit(network, x_fit, y_fit, eps=case.eps, norm=case.norm)
    return _score_artifact(network, fitted, x_test, y_test, case)


def _create_estimator(network: nn.Module, x: Tensor) -> Any:
    from art.estimators.classification import PyTorchClassifier

    class_count = network(x[:1]).shape[1]
    return PyTorchClassifier(
        network, nn.CrossEntropyLoss(), tuple(x.shape[1:]), class_count, clip_values=(0, 1), device_type="cpu"
    )


def _run_art_perturbation(network: nn.Module, x: Tensor, y: Tensor, case: BenchmarkCase) -> dict[str, Any]:
    """Use FGSM as the inner attack. With the default, DeepFool, each of the 20 epochs takes minutes."""
    from art.attacks.evasion import UniversalPerturbation

    x_fit, _, x_test, y_test = _split_images(network, x, y)
    eps = parse_number(case.eps)
    attack = UniversalPerturbation(
        _create_estimator(network, x), "fgsm", {"eps": eps / 4}, eps=eps, verbose=False
    )
    attack.generate(x_fit.numpy())
    x_adv = (x_test + torch.tensor(attack.noise, dtype=x.dtype)).clamp(0, 1)
    return {"success": (network(x_adv).argmax(1) != y_test).float().mean().item()}


def _run_art_patch(network: nn.Module, x: Tensor, y: Tensor, case: BenchmarkCase) -> dict[str, Any]:
    """Fit a square patch under the scales and rotations that it is scored under, by advhub's placement."""
    from art.attacks.evasion import AdversarialPatchPyTorch

    x_fit, y_fit, x_test, y_test = _split_images(network, x, y)
    scale = math.sqrt(parse_number(case.eps))
    side = math.ceil(scale * x.shape[2])
    attack = AdversarialPatchPyTorch(
        _create_estimator(network, x),
        rotation_max=20,
        scale_min=0.9 * scale,
        scale_max=scale,
        patch_shape=(x.shape[1], side, side),
        patch_type="square",
        learning_rate=5 / 255,  # its default of 5 is for pixels from 0 to 255
        targeted=False,
        verbose=False,
    )
    patch, _ = attack.generate(x_fit.numpy(), y_fit.numpy())
    fitted = advhub.attack("patch").with_artifact(Artifact((torch.tensor(patch) * 255).round().byte()))
    return _score_artifact(network, fitted, x_test, y_test, case)


JOBS = {
    "l1": Job("robust_accuracy", {"AutoAttack": _run_autoattack, "advhub": _run_audit}),
    "l0": Job("median_distance", {"adv-lib": _run_reference_sigma_zero, "advhub": _run_sigma_zero}),
    "universal": Job("success", {"ART": _run_art_perturbation, "advhub": _run_universal}),
    "patch": Job("success", {"ART": _run_art_patch, "advhub": _run_universal}),
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; default: all")
    parser.add_argument("--published", type=Path, help="directory of the published networks and their images")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / "examples/.trained/audit")
    parser.add_argument("--match", default="", help="only the networks whose name contains this text")
    parser.add_argument("--reference-only", action="store_true", help="do not run advhub")
    parser.add_argument("--rerun", action="store_true", help="discard advhub's cached rows")
    return parser.parse_args()


def _print_table(job_name: str, options: argparse.Namespace) -> None:
    figure_name, tools = JOBS[job_name]
    tools = {name: tool for name, tool in tools.items() if not (options.reference_only and name == "advhub")}
    loader = NetworkLoader(options.cache, options.published, None)
    print(f"\n{job_name}: {figure_name}\n")
    print_table_header("Network", "Threat", "Images", *tools, *(f"{name}, s" for name in tools))
    for case in CASES[job_name]:
        loaded = options.match in case.network and loader.load_network(case.network, case.count)
        if not loaded:
            continue
        rows = []
        for name, tool in tools.items():
            stem = "-".join(map(str, [job_name, *case[:4], name])).replace("/", "_").replace(":", "_")
            path = options.cache / f"{stem}.json"
            if options.rerun and name == "advhub":
                path.unlink(missing_ok=True)
            torch.manual_seed(0)
            rows.append(_measure_cached(path, "cpu", tool, *loaded, case))
        figures = [f"{row[figure_name]:.4g} {row.get('verdict', '')}".strip() for row in rows]
        seconds = [f"{row['seconds']:.1f}" for row in rows]
        print_row(case.network, f"{case.norm} {case.eps}", case.count, *figures, *seconds)


def main() -> None:
    """Print one table for each job."""
    options = _parse_arguments()
    options.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print_environment("torch", "pyautoattack", "adversarial-robustness-toolbox")
    # Keeps the imports of every tool out of the first row's time.
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4))
    x = torch.rand(4, 1, 4, 4)
    _run_audit(network, x, network(x).argmax(1), BenchmarkCase("warm-up", "linf", "0.01"))
    advhub.attack("art:UniversalPerturbation")
    for job_name in options.jobs or JOBS:
        _print_table(job_name, options)


if __name__ == "__main__":
    main()
