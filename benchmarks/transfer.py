"""Held-out success and time of transfer attacks, on labelled ImageNet photos.

Each job is an advhub run in the output directory, so it resumes, and keeps its perturbations.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

import advhub
from advhub.metrics import compute_wilson_interval
from advhub.models import Model, resize_images
from common import load_photos, print_environment, print_row, print_table_header

MODELS = {
    "ResNet-18": "timm:resnet18.tv_in1k",
    "ResNet-50": "timm:resnet50.tv_in1k",
    "ViT-B": "transformers:google/vit-base-patch16-224",
    "AugReg ViT-B": "timm:vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "Swin-T": "timm:swin_tiny_patch4_window7_224.ms_in1k",
}
TRANSFORMERS = ["ViT-B", "AugReg ViT-B", "Swin-T"]
DEFAULT_TARGETS = [*TRANSFORMERS, "ViT-B, low-pass"]
FILTERED_TARGETS = [
    f"ViT-B, {name}" for name in ("jpeg", "gaussian-blur", "median", "bit-depth", "resize-pad")
]


class Job(NamedTuple):
    """One table. A target is a key of `MODELS`, which a comma and a defense may follow."""

    source: str
    targets: list[str]
    attacks: list[str]
    eps: str = "16/255"
    targeted: bool = False


JOBS = {
    "default": Job("ResNet-50", DEFAULT_TARGETS, ["auto-transfer"]),
    "filters": Job("ResNet-50", FILTERED_TARGETS, ["auto-transfer"]),
    "small-eps": Job("ResNet-50", TRANSFORMERS, ["auto-transfer"], "8/255"),
    "large-budget": Job("ResNet-50", DEFAULT_TARGETS, ["auto-transfer(budget=600)"]),
    "targeted": Job("ResNet-50", TRANSFORMERS, ["auto-transfer(budget=1000)"], targeted=True),
    "equal-gradients": Job(
        "ResNet-18", DEFAULT_TARGETS, ["auto-transfer", "ops(neighbours=11, copies=1)", "bsr", "mi-fgsm"]
    ),
    "full-ops": Job("ResNet-18", DEFAULT_TARGETS, ["auto-transfer(budget=600)", "ops"]),
    "everywhere": Job("ResNet-18", TRANSFORMERS, ["auto-transfer(budget=1000)", "everywhere"], targeted=True),
}


def apply_low_pass(x: Tensor) -> Tensor:
    height, width = x.shape[2:]
    return resize_images(resize_images(x, (height // 4, width // 4)), (height, width))


@cache
def load_target(name: str) -> Model:
    model_name, _, defense = name.partition(", ")
    if not defense:
        return advhub.load_model(MODELS[model_name])
    return advhub.defend(load_target(model_name), apply_low_pass if defense == "low-pass" else defense)


def run_job(job: Job, data: tuple[Tensor, ...], output_directory: Path) -> None:
    """Print a row for each attack: the rate on each target, with its 95% Wilson interval."""
    run = advhub.transfer(
        {"source": load_target(job.source)}
        | {f"target{index}": load_target(name) for index, name in enumerate(job.targets)},
        data,
        sources="source",
        attacks=job.attacks,
        eps=job.eps,
        targeted=job.targeted,
        out=output_directory,
        progress=False,
    )
    print_table_header("Attack", "eps", "Gradients", "s per photo", *job.targets)
    for attack, rows in run.results.query("not white_box").groupby("attack", sort=False):
        cells = []
        for row in rows.itertuples():
            low, high = compute_wilson_interval(row.successes, row.eligible)
            cells.append(
                f"{row.successes:g}/{row.eligible}, {row.rate:.0%} ({100 * low:.0f}–{100 * high:.0f})"
            )
        print_row(f"`{attack}`", job.eps, round(rows.gradients.mean()), f"{rows.seconds.mean():.3g}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=list(JOBS))
    parser.add_argument("--data", required=True)
    parser.add_argument("--labels")
    parser.add_argument("--skip", type=int, default=100, help="the photos that auto-transfer was tuned on")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/transfer-benchmark"))
    options = parser.parse_args()
    data = load_photos(options.data, options.labels, options.skip, options.count)
    print_environment("torch")
    for name in options.jobs:
        run_job(JOBS[name], data, options.out)


if __name__ == "__main__":
    main()
