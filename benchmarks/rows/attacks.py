"""Attacks other than PGD, per image."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import advhub
from peers import EPS, Job, create_art_classifier, create_art_pgd
from rows import Benchmark, Jobs
from rows.workloads import FASHION_CNN, RESNET, ROW_SUFFIXES, load_workload

TINY_EPS = 1e-5  # no attack succeeds within it, so none stops early

PeerFactory = Callable[[nn.Module, Tensor, Tensor], dict[str, Job]]


class AttackRow(NamedTuple):
    spec: str
    network_name: str
    image_count: int
    create_peers: PeerFactory | None = None
    eps: float | None = EPS
    norm: str = "linf"


def use_torchattack(class_name: str, **arguments: Any) -> PeerFactory:
    def create_peers(network: nn.Module, x: Tensor, y: Tensor) -> dict[str, Job]:
        peer_class = getattr(import_module("torchattack"), class_name)
        peer = peer_class(network, eps=EPS, device=torch.device("cpu"), **arguments)
        return {"torchattack": partial(peer, x, y)}

    return create_peers


def use_torchattacks(class_name: str, **arguments: Any) -> PeerFactory:
    def create_peers(network: nn.Module, x: Tensor, y: Tensor) -> dict[str, Job]:
        peer = getattr(import_module("torchattacks"), class_name)(network, eps=TINY_EPS, **arguments)
        return {"torchattacks": partial(peer, x, y)}

    return create_peers


def use_foolbox(class_name: str, eps: float | None = None, **arguments: Any) -> PeerFactory:
    def create_peers(network: nn.Module, x: Tensor, y: Tensor) -> dict[str, Job]:
        from advhub_plugins.foolbox._import import foolbox

        model = foolbox.PyTorchModel(network, (0, 1), "cpu")
        peer = getattr(foolbox.attacks, class_name)(**arguments)
        return {
            "Foolbox": partial(peer, model, x, y, epsilons=eps) if eps else partial(peer.run, model, x, y)
        }

    return create_peers


def create_art_peers(network: nn.Module, x: Tensor, y: Tensor) -> dict[str, Job]:
    return {"ART": create_art_pgd(create_art_classifier(network, x), x, y, 20)}


def create_l1_peers(network: nn.Module, x: Tensor, y: Tensor) -> dict[str, Job]:
    from pyautoattack.autopgd_base import APGDAttack

    peer = APGDAttack(network, 20, "L1", eps=TINY_EPS, device="cpu")
    return {"AutoAttack": partial(peer.perturb, x, y)}


NOISE_ATTACK = "LinfRepeatedAdditiveUniformNoiseAttack"
BFA_PEER = use_torchattack("BFA", steps=2, num_ens=2, feature_layer_cfg="backbone.layer2")
ROWS = [
    AttackRow("fgsm", RESNET, 8, use_torchattack("FGSM")),
    AttackRow("mi-fgsm(steps=4)", RESNET, 4, use_torchattack("MIFGSM", steps=4)),
    AttackRow("di-fgsm(steps=4, probability=1)", RESNET, 4, use_torchattack("DIFGSM", steps=4)),
    AttackRow("bfa(steps=2, probes=2)", RESNET, 4, BFA_PEER),
    AttackRow("bsr(steps=1)", RESNET, 1, use_torchattack("BSR", steps=1)),
    AttackRow("auto-transfer(budget=12)", RESNET, 4),
    AttackRow("apgd(steps=4)", RESNET, 4, use_torchattacks("APGD", steps=4), TINY_EPS),
    AttackRow("square(queries=10)", RESNET, 4, use_torchattacks("Square", n_queries=10), TINY_EPS),
    AttackRow("fmn(steps=4)", RESNET, 4, use_foolbox("LInfFMNAttack", steps=4), None),
    AttackRow("apgd(steps=20)", FASHION_CNN, 256, use_torchattacks("APGD", steps=20), TINY_EPS),
    AttackRow("square(queries=50)", FASHION_CNN, 256, use_torchattacks("Square", n_queries=50), TINY_EPS),
    AttackRow("fmn(steps=20)", FASHION_CNN, 256, use_foolbox("LInfFMNAttack", steps=20), None),
    AttackRow("apgd(steps=20)", FASHION_CNN, 256, create_l1_peers, TINY_EPS, "l1"),
    AttackRow("sigma-zero(steps=20)", FASHION_CNN, 256, None, None, "l0"),
    AttackRow(
        f"foolbox:{NOISE_ATTACK}(repeats=50)",
        FASHION_CNN,
        256,
        use_foolbox(NOISE_ATTACK, TINY_EPS, repeats=50),
        TINY_EPS,
    ),
    AttackRow("art:ProjectedGradientDescent(max_iter=20)", FASHION_CNN, 256, create_art_peers),
]


def create_attack_jobs(row: AttackRow) -> Jobs:
    network, model, x, y = load_workload(row.network_name, row.image_count)
    job = partial(advhub.attack(row.spec), model, x, y, eps=row.eps, norm=row.norm)
    return Jobs(job, row.create_peers(network, x, y) if row.create_peers else {})


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    for row in ROWS:
        attack_name = row.spec.partition("(")[0]
        norms = [] if row.norm == "linf" else [row.norm]
        yield Benchmark(
            "-".join([attack_name.partition(":")[0], *norms, ROW_SUFFIXES[row.network_name]]),
            ", ".join([f"`{attack_name}`", *map(str.upper, norms)]),
            f"{row.network_name}, {row.image_count}",
            partial(create_attack_jobs, row),
            row.image_count,
        )
