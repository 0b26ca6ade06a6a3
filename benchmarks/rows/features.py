"""Audits, black-box audits, scoring, certification, training, comparison and universal attacks, in Python."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from scipy import stats
from torch import Tensor, nn

import advhub
from peers import EPS, create_art_classifier
from rows import Benchmark, Jobs
from rows.attacks import TINY_EPS, use_torchattacks
from rows.workloads import FASHION_CNN, RESNET, ROW_SUFFIXES, create_temporary_directory, load_workload

SIGMA = 0.25
MAX_VOTES = 1000
PATCH_AREA = 0.1
FIT_BATCH_SIZE = 16


def create_audit_jobs(network_name: str, image_count: int) -> Jobs:
    _, model, x, y = load_workload(network_name, image_count)
    return Jobs(partial(advhub.audit, {"a": model}, (x, y), eps=EPS, progress=False))


def create_blackbox_jobs(network_name: str, image_count: int) -> Jobs:
    """No image is broken within `TINY_EPS`, so both sides send every query."""
    network, model, x, y = load_workload(network_name, image_count)
    query_count = 10 if network_name == RESNET else 100
    settings = {"attacks": "square", "eps": TINY_EPS, "max_queries": query_count, "progress": False}
    off_grid = x * 0.999  # eps is below one 8-bit level, which a run rejects for images on the grid
    peers = use_torchattacks("Square", n_queries=query_count - 1)(network, off_grid, y)
    return Jobs(partial(advhub.audit_blackbox, {"a": model}, (off_grid, y), **settings), peers)


@torch.no_grad()
def score_with_torch(network: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor) -> Tensor:
    is_correct, is_robust = (
        torch.cat([network(batch) for batch in images.split(128)]).argmax(1) == y for images in (x, x_adv)
    )
    is_valid = (x_adv - x).abs().amax((1, 2, 3)) <= EPS + 1e-6
    return (~is_robust)[is_correct & is_valid].float().mean()


def create_score_jobs(network_name: str, image_count: int) -> Jobs:
    network, model, x, y = load_workload(network_name, image_count)
    x_adv = (x + EPS * torch.randn_like(x).sign()).clamp(0, 1)
    job = partial(advhub.score_images, {"a": model}, (x, y), x_adv, eps=EPS, progress=False)
    return Jobs(job, {"a torch loop": partial(score_with_torch, network, x, y, x_adv)})


@torch.no_grad()
def certify_with_torch(network: nn.Module, x: Tensor) -> list[float]:
    """Return the radii of Cohen et al.'s CERTIFY, with 100 votes to select the class and alpha 0.001."""
    radii = []
    for image in x:
        noisy_images = image + SIGMA * torch.randn(100 + MAX_VOTES, *image.shape)
        votes = torch.cat([network(batch) for batch in noisy_images.split(128)]).argmax(1)
        win_count = int((votes[100:] == votes[:100].mode().values).sum())
        radii.append(SIGMA * stats.norm.ppf(stats.beta.ppf(0.001, win_count, MAX_VOTES - win_count + 1)))
    return radii


def create_certify_jobs(network_name: str, image_count: int) -> Jobs:
    """The peer draws every vote, and advhub stops once the requested radii are decided."""
    network, model, x, y = load_workload(network_name, image_count)
    settings = {"sigma": SIGMA, "max_votes": MAX_VOTES, "progress": False}
    job = partial(advhub.certify_models, {"a": model}, (x, y), **settings)
    return Jobs(job, {"a torch loop": partial(certify_with_torch, network, x)})


def create_train_jobs(network_name: str, image_count: int) -> Jobs:
    """One epoch with seven PGD steps in each update. advhub's time includes its validation."""
    from training import TRAINERS

    network, _, x, y = load_workload(network_name, image_count)
    job = partial(TRAINERS["default"], network, x, y, 1, 0, method="pgd-at(steps=7)")
    return Jobs(job, {"ART": lambda: TRAINERS["art"](copy.deepcopy(network), x, y, 1, 0)})


def compare_with_pandas(directories: list[Path]) -> pd.DataFrame:
    records = pd.concat(
        [pd.read_csv(directory / "records.csv") for directory in directories], keys=directories
    )
    return records[records.eligible].groupby(level=0).success.agg(["mean", "sem"])


def create_compare_jobs(network_name: str, image_count: int) -> Jobs:
    _, model, x, y = load_workload(network_name, image_count)
    directories = [create_temporary_directory() for _ in range(2)]
    for attack, directory in zip(("fgsm", "pgd(steps=1)"), directories, strict=True):
        advhub.transfer({"a": model}, (x, y), attacks=attack, eps=EPS, progress=False, out=directory)
    peers = {"a pandas script": partial(compare_with_pandas, directories)}
    return Jobs(partial(advhub.compare_runs, directories), peers)


def create_universal_jobs(network_name: str, image_count: int) -> Jobs:
    _, model, x, y = load_workload(network_name, image_count)
    return Jobs(partial(advhub.attack("universal", steps=50).fit, model, x, y, eps=0.1))


def create_patch_jobs(network_name: str, image_count: int) -> Jobs:
    """Both sides take the same number of targeted steps, on batches of the same size."""
    from art.attacks.evasion import AdversarialPatchPyTorch

    network, model, x, y = load_workload(network_name, image_count)
    targets = torch.zeros_like(y)
    epoch_count = 4
    scale = math.sqrt(PATCH_AREA)
    side = math.ceil(scale * x.shape[2])
    peer = AdversarialPatchPyTorch(
        create_art_classifier(network, x),
        rotation_max=20,
        scale_min=0.9 * scale,
        scale_max=scale,
        learning_rate=5 / 255,
        max_iter=epoch_count,
        batch_size=FIT_BATCH_SIZE,
        patch_shape=(x.shape[1], side, side),
        patch_type="square",
        verbose=False,
    )
    attack = advhub.attack("patch", steps=epoch_count * image_count // FIT_BATCH_SIZE, batch=FIT_BATCH_SIZE)
    job = partial(attack.fit, model, x, targets, eps=PATCH_AREA, norm="patch", targeted=True)
    return Jobs(job, {"ART": partial(peer.generate, x.numpy(), targets.numpy())})


# The name, the feature, the factory of the jobs, the network and the number of images.
ROWS = [
    ("audit", "`audit`", create_audit_jobs, FASHION_CNN, 16),
    ("blackbox", "`audit_blackbox`, `square`", create_blackbox_jobs, RESNET, 4),
    ("blackbox", "`audit_blackbox`, `square`", create_blackbox_jobs, FASHION_CNN, 100),
    ("score", "`score_images`", create_score_jobs, RESNET, 16),
    ("score", "`score_images`", create_score_jobs, FASHION_CNN, 5000),
    ("certify", "`certify_models`", create_certify_jobs, FASHION_CNN, 16),
    ("train", "`train_model`", create_train_jobs, FASHION_CNN, 1024),
    ("compare", "`compare_runs`, two runs", create_compare_jobs, FASHION_CNN, 5000),
    ("universal", "Fitting `universal`", create_universal_jobs, FASHION_CNN, 256),
    ("patch", "Fitting `patch`", create_patch_jobs, FASHION_CNN, 256),
]


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    for name, feature, create_jobs, network_name, image_count in ROWS:
        yield Benchmark(
            f"{name}-{ROW_SUFFIXES[network_name]}",
            feature,
            f"{network_name}, {image_count}",
            partial(create_jobs, network_name, image_count),
        )
