"""auto-transfer beside the classic attacks where they do best: small images, near copies and few classes."""

import argparse
import copy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import advhub
from audit_networks import NetworkLoader
from common import print_environment, print_row, print_table_header

CLASSIC_ATTACKS = ["fgsm", "pgd", "mi-fgsm", "di-fgsm"]
_ANIMAL_CLASS_COUNT = 398  # ImageNet's first classes


class Case(NamedTuple):
    """A source and a target. A name may end in `+tuned` (a fine-tuned copy) or `+binary` (two classes)."""

    source: str
    target: str
    eps: str
    image_count: int


CASES = {
    "cifar": Case("cifar_cnn_a_adv", "cifar_cnn_a_mix", "4/255", 100),
    "cifar-copy": Case("cifar_cnn_a_mix", "cifar_cnn_a_mix+tuned", "3/255", 100),
    "mnist": Case("mnist_cnn_a_adv", "mnist-pgd-at", "0.36", 100),
    "mnist-copy": Case("fast_mnist", "fast_mnist+tuned", "0.32", 300),
    "fashion": Case("fashion-fast-fgsm", "fashion-trades", "0.15", 300),
    "fashion-mlp": Case("fashion-l2-at", "fashion-mlp", "0.15", 300),
    "fashion-binary": Case("fashion-fast-fgsm+binary", "fashion-l2-at+binary", "0.15", 300),
    "photos-copy": Case("timm:resnet18.a1_in1k", "timm:resnet18.a1_in1k+tuned", "1/255", 24),
    "photos-binary": Case(
        "timm:resnet18.a1_in1k+binary", "timm:mobilenetv3_large_100.ra_in1k+binary", "8/255", 24
    ),
}


class _BinaryHead(nn.Module):
    """Merges the classes below an index into one, and the others into a second."""

    def forward(self, logits: Tensor) -> Tensor:
        groups = logits.tensor_split([_get_split_index(logits.shape[1])], 1)
        return torch.stack([group.logsumexp(1) for group in groups], 1)


def _get_split_index(class_count: int) -> int:
    return _ANIMAL_CLASS_COUNT if class_count == 1000 else class_count // 2


def _fine_tune(network: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = copy.deepcopy(network).requires_grad_()
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    for indices in torch.randint(len(x), (20, 4)):
        optimizer.zero_grad()
        F.cross_entropy(network(x[indices]), y[indices]).backward()
        optimizer.step()
    return network


def measure_case(case: Case, load_network: Callable, attacks: list[str], is_tuning: bool) -> list[str]:
    """Return the target's successes under each attack. Fine-tuning uses the other half of the images."""
    models = {}
    for role in ("target", "source"):
        name, _, variant = getattr(case, role).partition("+")
        network, x, y = load_network(name, 2 * case.image_count)
        halves = list(zip(x.chunk(2), y.chunk(2), strict=True))
        (x, y), other_half = halves if is_tuning else halves[::-1]
        if variant == "tuned":
            network = _fine_tune(network, *other_half)
        if variant == "binary":
            y = (y >= _get_split_index(network(x[:1]).shape[1])).long()
            network = nn.Sequential(network, _BinaryHead())
        models[role] = network
    run = advhub.transfer(models, (x, y), sources="source", attacks=attacks, eps=case.eps, progress=False)
    return [f"{row.successes}/{row.eligible}" for row in run.results.query("not white_box").itertuples()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--published", type=Path, required=True, help="as for audit.py")
    parser.add_argument("--photos", type=Path, required=True, help="as for audit.py")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / "examples/.trained/audit")
    parser.add_argument("--attacks", nargs="+", default=[*CLASSIC_ATTACKS, "auto-transfer"])
    parser.add_argument(
        "--tuning", action="store_true", help="use the images that auto-transfer was tuned on"
    )
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    load_network = cache(NetworkLoader(options.cache, options.published, options.photos).load_network)
    measure = partial(measure_case, load_network=load_network, attacks=options.attacks)
    print_environment("torch")
    print_table_header("Case", "eps", *(f"`{attack}`" for attack in options.attacks))
    for name in options.cases:
        print_row(name, CASES[name].eps, *measure(CASES[name], is_tuning=options.tuning))


if __name__ == "__main__":
    main()
