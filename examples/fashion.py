"""Fashion-MNIST from Debian's dataset-fashion-mnist, and small networks trained on it."""

import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

DATA_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
CACHE = Path(__file__).parent / ".trained"
# name: architecture, the norm and eps that it is trained against, epochs
RECIPES = {
    "plain": ("cnn", "linf", 0, 2),
    "linf-trained": ("cnn", "linf", 0.1, 3),
    "l2-trained": ("cnn", "l2", 1.0, 2),
    "linf-trained-mlp": ("mlp", "linf", 0.1, 4),
}


def load(part: str) -> tuple[Tensor, Tensor]:
    """`train` or `t10k`."""
    x, y = (
        np.frombuffer(
            gzip.decompress((DATA_DIRECTORY / f"{part}-{name}-ubyte.gz").read_bytes()),
            np.uint8,
            offset=header_size,
        )
        for name, header_size in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(x).view(-1, 1, 28, 28) / 255, torch.tensor(y).long()


def network(kind: str = "cnn") -> nn.Module:
    if kind == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        )
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(32 * 49, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def _run_pgd(net: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float) -> Tensor:
    delta = torch.empty_like(x).uniform_(-eps, eps) * (norm == "linf")
    for _ in range(4):
        (direction,) = torch.autograd.grad(F.cross_entropy(net(x + delta.requires_grad_()), y), delta)
        direction = direction.sign() if norm == "linf" else F.normalize(direction, dim=(1, 2, 3), eps=1e-20)
        delta = delta.detach() + 0.45 * eps * direction
        delta = (x + (delta.clamp(-eps, eps) if norm == "linf" else delta.renorm(2, 0, eps))).clamp(0, 1) - x
    return x + delta


def trained(name: str) -> nn.Module:
    """Trains the network on first use."""
    kind, norm, eps, epochs = RECIPES[name]
    torch.manual_seed(0)
    net = network(kind)
    path = CACHE / f"{name}.pt"
    if not path.exists():
        x, y = load("train")
        optimizer = torch.optim.Adam(net.parameters(), 2e-3)
        for indices in torch.cat([torch.randperm(len(x)) for _ in range(epochs)]).split(128):
            inputs = _run_pgd(net, x[indices], y[indices], norm, eps) if eps else x[indices]
            optimizer.zero_grad()
            F.cross_entropy(net(inputs), y[indices]).backward()
            optimizer.step()
        CACHE.mkdir(exist_ok=True)
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path))
    return net.eval()
