"""Attacks on a GPU, beside the fastest installed peer at its defaults. It needs no network.

Networks have random weights, except in the groups `precision` and `audit`.
"""

import argparse
import logging
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import pyautoattack
import torch
import torch.nn.functional as F
import torchattacks
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import datasets, models, transforms

import advhub
from advhub.runtime import expecting, predict_in_batches, use_precision
from common import NormalizedNetwork, write_photos
from peers import EPS, create_torch_pgds

Row = tuple[object, ...]  # the job, the peer, advhub's figure, the peer's, and their ratio or a remark
PGD_STEPS = 10
# The name in the table, timm's name, and the batch size that fills the GPU.
STEP_MODELS = [
    ("ResNet-50", "resnet50", 64),
    ("ViT-B", "vit_base_patch16_224", 64),
    ("EfficientNet-B0", "efficientnet_b0", 64),
    ("CIFAR ResNet-18", "", 1000),
]


def create_cifar_resnet() -> nn.Module:
    network = models.resnet18(num_classes=10)
    network.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    network.maxpool = nn.Identity()
    return network.cuda()


def create_network(name: str, weights_path: Path | None = None) -> nn.Module:
    """Build a timm network that takes pixels in [0, 1] or, without a name, the CIFAR ResNet-18."""
    torch.manual_seed(0)
    if not name:
        network = create_cifar_resnet()
    else:
        network = NormalizedNetwork(name, pretrained=False).cuda().train()
        if weights_path:
            network.backbone.load_state_dict(load_file(weights_path))
    if not weights_path:  # give the batch norms statistics, so that activations have a realistic scale
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None
                module.weight.data.clamp_(min=0.1)
                module.bias.data.fill_(0.5)
        with torch.no_grad():
            network(sample_images(32, 224 if name else 32))
    return network.eval()


def sample_images(count: int, side: int) -> Tensor:
    return F.interpolate(torch.rand(count, 3, side // 4, side // 4, device="cuda"), side, mode="bilinear")


def measure_once(job: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `job`, and its seconds including the GPU's queued work."""
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    result = job()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start_time


def measure_median(job: Callable[[], Any], round_count: int) -> float:
    job()
    return statistics.median(measure_once(job)[1] for _ in range(round_count))


def measure_steps(options: argparse.Namespace) -> Iterator[Row]:
    attack = advhub.attack("pgd", steps=PGD_STEPS, step_size=EPS / 4)
    for title, name, max_batch_size in STEP_MODELS:
        network = create_network(name)
        model = advhub.load_model(network)
        for batch_size in (max_batch_size, 16, 1):
            x = sample_images(batch_size, 224 if name else 32)
            y = predict_in_batches(network, x).argmax(1)
            peers = create_torch_pgds(network, x, y, PGD_STEPS)
            peers.pop("ART", None)  # it copies each step to the host, and is never the fastest
            peer_seconds = {peer: measure_median(job, 2) for peer, job in peers.items()}
            peer = min(peer_seconds, key=peer_seconds.__getitem__)
            job = use_precision(options.precision)(partial(attack, model, x, y, eps=EPS))
            _, first_seconds = measure_once(job)
            seconds = measure_median(job, 5)
            yield (
                f"PGD step, {title}, batch {batch_size}",
                peer,
                f"{1000 * seconds / PGD_STEPS:.2f} ms",
                f"{1000 * peer_seconds[peer] / PGD_STEPS:.2f} ms",
                f"{peer_seconds[peer] / seconds:.2f}× (first call: {first_seconds:.2f} s)",
            )


def measure_precision(options: argparse.Namespace) -> Iterator[Row]:
    """Compare the success of float16 and float32 crafting, on trained networks and real photos."""
    paths = sorted(options.weights.glob("*.safetensors"))
    networks = {path.stem: advhub.load_model(create_network(path.stem, path), size=224) for path in paths}
    jobs = [("pgd", "1/255"), ("mi-fgsm", "8/255"), ("auto-transfer", "8/255")]
    for attack, eps in jobs:
        counts = []
        for precision in ("fp16", "exact"):
            results = advhub.transfer(
                networks, options.photos, attacks=attack, eps=eps, precision=precision, progress=False
            ).results
            totals = results.groupby("white_box")[["successes", "eligible"]].sum().iloc[::-1]
            counts.append(", ".join(f"{row.successes}/{row.eligible}" for row in totals.itertuples()))
        yield f"`{attack}`, {eps}: white-box, held-out", "float32", *counts, ""
    x = next(iter(torch.utils.data.DataLoader(open_image_folder(options.photos), 32)))[0].cuda()
    for name, model in networks.items():
        gradients = {}
        for precision in ("fp16", "bf16", "exact"):
            with use_precision(precision), expecting(allows_reduced_precision=True):
                leaf = x.clone().requires_grad_()
                (gradient,) = torch.autograd.grad(model(leaf).amax(1).sum(), leaf)
            gradients[precision] = gradient.flatten(1)
        cosines = [F.cosine_similarity(gradients[key], gradients["exact"]).mean() for key in ("fp16", "bf16")]
        yield f"Gradient cosine with float32, {name}", "bfloat16", *(f"{value:.3f}" for value in cosines), ""


def open_image_folder(directory: Path) -> datasets.ImageFolder:
    return datasets.ImageFolder(
        directory, transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    )


@contextmanager
def sample_gpu_utilization() -> Iterator[list[int]]:
    """Collect NVML's percentage of time with a running kernel, 20 times a second."""
    samples: list[int] = []
    stop_event = threading.Event()

    def poll_utilization() -> None:
        while not stop_event.wait(0.05):
            samples.append(torch.cuda.utilization())

    thread = threading.Thread(target=poll_utilization)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def run_plain_transfer(networks: list[nn.Module], directory: Path, steps: int) -> list[int]:
    """Do the job as a user of torchattacks would. It stores nothing and checks nothing."""
    attack = torchattacks.PGD(networks[0], EPS, 2.5 * EPS / steps, steps)
    counts = []
    for x, y in torch.utils.data.DataLoader(open_image_folder(directory), 64, num_workers=8):
        x = x.cuda()
        y = y.cuda()
        x_adv = attack(x, y)
        with torch.no_grad():
            counts += [
                int((network(images).argmax(1) == y).sum()) for network in networks for images in (x, x_adv)
            ]
    return counts


def measure_transfer(options: argparse.Namespace) -> Iterator[Row]:
    networks = {name: create_network(name) for _, name, _ in STEP_MODELS[:3]}
    with TemporaryDirectory() as directory:
        photo_directory = write_photos(Path(directory) / "photos", 1000)
        run_advhub = partial(
            advhub.transfer,
            networks,
            photo_directory,
            sources="resnet50",
            precision=options.precision,
            eps=EPS,
            size=224,
            progress=False,
        )
        for steps in (PGD_STEPS, 50):
            with sample_gpu_utilization() as utilization:
                job = partial(
                    run_advhub,
                    attacks=f"pgd(steps={steps})",
                    check_accuracy=False,
                    out=mkdtemp(dir=directory),
                )
                run, seconds = measure_once(job)
            assert not run.errors, run.errors
            _, peer_seconds = measure_once(
                partial(run_plain_transfer, list(networks.values()), photo_directory, steps)
            )
            yield (
                f"Transfer run, 1,000 photos, 3 targets, {steps} steps",
                "a torchattacks script",
                f"{seconds:.1f} s",
                f"{peer_seconds:.1f} s",
                f"{peer_seconds / seconds:.2f}× (GPU {statistics.mean(utilization):.0f}% busy)",
            )


def train_robust_network(x: Tensor, y: Tensor, eps: float, step_count: int = 600) -> nn.Module:
    """Train the CIFAR ResNet-18 on two-step PGD examples."""
    torch.manual_seed(0)
    network = create_cifar_resnet()
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=step_count)
    attack = torchattacks.PGD(network, eps, eps * 0.75, steps=2)
    for indices in torch.randint(len(x), (step_count, 128), device="cuda"):
        loss = F.cross_entropy(network(attack(x[indices], y[indices])), y[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return network.eval()


def measure_audit(options: argparse.Namespace) -> Iterator[Row]:
    """Audit 1,000 images on a network that is adversarially trained on the others."""
    arrays = np.load(options.small_images)
    x = (
        F.interpolate(torch.tensor(arrays["x"]).cuda() / 255, 32, mode="bilinear")
        .expand(-1, 3, -1, -1)
        .contiguous()
    )
    y = torch.tensor(arrays["y"]).cuda().long()
    network = train_robust_network(x[1000:], y[1000:], EPS)
    x = x[:1000]
    y = y[:1000]
    run, seconds = measure_once(
        partial(
            advhub.audit,
            {"a": network},
            (x.cpu(), y.cpu()),
            eps=EPS,
            precision=options.precision,
            progress=False,
        )
    )
    logging.disable(logging.WARNING)
    reference = pyautoattack.AutoAttack(network, norm="Linf", eps=EPS, seed=0, device="cuda")
    (x_adv, _), peer_seconds = measure_once(partial(reference.run_standard_evaluation, x, y))
    peer_accuracy = (predict_in_batches(network, x_adv).argmax(1) == y).float().mean()
    yield (
        "Default audit, CIFAR ResNet-18, 1,000 images",
        "AutoAttack",
        f"{run.headline.robust_accuracy.item():.1%} in {seconds:.1f} s",
        f"{peer_accuracy:.1%} in {peer_seconds:.1f} s",
        f"{peer_seconds / seconds:.1f}×",
    )


GROUPS = {
    "steps": measure_steps,
    "precision": measure_precision,
    "transfer": measure_transfer,
    "audit": measure_audit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--weights", type=Path, help="for precision: a directory of TIMM_NAME.safetensors")
    parser.add_argument(
        "--photos", type=Path, help="for precision: a directory for each ImageNet class index"
    )
    parser.add_argument(
        "--small-images", type=Path, help="for audit: an .npz of uint8 NCHW x, and y from 0 to 9"
    )
    parser.add_argument("--precision", default="fp16", help="advhub's, except in the group of that name")
    parser.add_argument("--output", type=Path, default=Path("gpu.md"), help="each row is appended to it")
    options = parser.parse_args()

    def write_line(line: str) -> None:
        print(line, flush=True)
        with options.output.open("a") as file:
            print(line, file=file)

    write_line(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    write_line("| Job | Beside | advhub | Beside | Ratio |\n|---|---|---|---|---|")
    for group in options.groups:
        for row in GROUPS[group](options):
            write_line(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
