"""The networks of the audit benchmark: published ones, ImageNet models, and those that it trains."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from advhub.threats import ThreatModel, create_threat_model
from common import NormalizedNetwork, load_photos

import fashion  # isort: skip

_BATCH_SIZE = 100
_TRADES_BETA = 6
_MNIST_EVALUATION_COUNT = 2000  # MNIST networks are trained on the test images after these
_CIFAR_MEAN = torch.tensor([125.3, 123.0, 113.9]).view(3, 1, 1) / 255
_CIFAR_STD = torch.tensor([63.0, 62.1, 66.7]).view(3, 1, 1) / 255


@dataclass(frozen=True)
class Recipe:
    """How a network is trained.

    Attributes:
        dataset: `fashion` or `mnist`.
        eps: The budget of the training attack. It rises from 0 over the first third of the training.
        steps: The steps of the training attack.
        step_size: Their length, in units of `eps`.
        sample_count: The number of training images, counting repetitions.
        norm: The norm of the training attack.
        has_random_start: Whether the training attack starts at random.
        label_smoothing: The smoothing of the cross-entropy.
        uses_trades: Whether the loss is that of TRADES.
        is_mlp: Whether the network is a multilayer perceptron instead of a CNN.
        learning_rate: The peak of Adam's one-cycle schedule.
    """

    dataset: str
    eps: float
    steps: int
    step_size: float
    sample_count: int
    norm: str = "linf"
    has_random_start: bool = True
    label_smoothing: float = 0.0
    uses_trades: bool = False
    is_mlp: bool = False
    learning_rate: float = 5e-3


RECIPES = {
    "fashion-pgd-at": Recipe("fashion", 0.1, 4, 0.45, 60_000),
    "fashion-label-smoothing": Recipe("fashion", 0.1, 1, 1.25, 90_000, label_smoothing=0.5),
    "fashion-overfitted": Recipe("fashion", 0.2, 1, 1.0, 150_000, has_random_start=False, learning_rate=1e-2),
    "fashion-fast-fgsm": Recipe("fashion", 0.1, 1, 1.25, 120_000),
    "fashion-trades": Recipe("fashion", 0.1, 4, 0.45, 50_000, uses_trades=True),
    "fashion-l2-at": Recipe("fashion", 1.0, 3, 0.6, 50_000, norm="l2"),
    "fashion-mlp": Recipe("fashion", 0.1, 4, 0.45, 90_000, is_mlp=True, learning_rate=2e-3),
    "mnist-pgd-at": Recipe("mnist", 0.3, 6, 0.3, 80_000),
}


class _CifarNormalization(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", _CIFAR_MEAN)
        self.register_buffer("std", _CIFAR_STD)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def _build_cnn(channel_count: int = 1, side: int = 28) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(channel_count, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(2 * side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def _load_npz(path: Path) -> tuple[Tensor, Tensor]:
    arrays = np.load(path)
    return torch.tensor(arrays["x"]) / 255, torch.tensor(arrays["y"]).long()


def _maximize_loss(
    compute_loss: Callable[[Tensor], Tensor], x: Tensor, threat_model: ThreatModel, recipe: Recipe
) -> Tensor:
    project = threat_model.make_projector(x)
    x_adv = x.clone()
    if recipe.has_random_start:
        x_adv = project(x + threat_model.sample_perturbation(x, torch.default_generator))
    for _ in range(recipe.steps):
        (gradient,) = torch.autograd.grad(compute_loss(x_adv.requires_grad_()), x_adv)
        step = recipe.step_size * threat_model.require_eps() * threat_model.get_ascent_direction(gradient)
        x_adv = project(x_adv.detach() + step)
    return x_adv


def _compute_training_loss(network: nn.Module, x: Tensor, y: Tensor, eps: float, recipe: Recipe) -> Tensor:
    threat_model = create_threat_model(recipe.norm, eps)
    if not recipe.uses_trades:
        x_adv = _maximize_loss(lambda images: F.cross_entropy(network(images), y), x, threat_model, recipe)
        return F.cross_entropy(network(x_adv), y, label_smoothing=recipe.label_smoothing)

    def compute_divergence(images: Tensor, clean_logits: Tensor) -> Tensor:
        return F.kl_div(network(images).log_softmax(1), clean_logits.softmax(1), reduction="batchmean")

    logits = network(x)
    x_adv = _maximize_loss(
        lambda images: compute_divergence(images, logits.detach()), x, threat_model, recipe
    )
    return F.cross_entropy(logits, y) + _TRADES_BETA * compute_divergence(x_adv, logits)


def _train_network(network: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    permutations = [torch.randperm(len(x)) for _ in range(recipe.sample_count // len(x) + 1)]
    batches = torch.cat(permutations)[: recipe.sample_count].split(_BATCH_SIZE)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, recipe.learning_rate, len(batches))
    for step, batch in enumerate(batches, 1):
        eps = recipe.eps * min(1, 3 * step / len(batches))
        loss = _compute_training_loss(network, x[batch], y[batch], eps, recipe)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@dataclass(frozen=True)
class NetworkLoader:
    """Finds the benchmark's networks and their evaluation images.

    Attributes:
        cache_directory: Keeps the trained networks, with their evaluation images.
        published_directory: Holds the published networks, `mnist_test.npz`, `mnist_200.npz` and
            `cifar_200.npz`.
        photo_directory: Holds ImageNet photos in `images`, and `labels.csv`.
    """

    cache_directory: Path
    published_directory: Path | None
    photo_directory: Path | None

    def load_network(self, name: str, count: int) -> tuple[nn.Module, Tensor, Tensor] | None:
        """Load a network, and train it first if necessary.

        Args:
            name: A key of `RECIPES`, the stem of a published file, or `timm:` and a model's name.
            count: The number of evaluation images.

        Returns:
            The network, images and labels, or `None` if the directory that they need was not specified.
        """
        if name.startswith("timm:"):
            if not self.photo_directory:
                return None
            directory = self.photo_directory
            x, y, _ = load_photos(str(directory / "images"), str(directory / "labels.csv"), 100, count)
            return NormalizedNetwork(name.removeprefix("timm:")).requires_grad_(False), x, y
        if not (self.published_directory or name.startswith("fashion")):
            return None
        network, x, y = self._load_trained(name) if name in RECIPES else self._load_published(name)
        return network.eval().requires_grad_(False), x[:count], y[:count]

    def _load_published(self, name: str) -> tuple[nn.Module, Tensor, Tensor]:
        data_name = "mnist_test" if name == "fast_mnist" else f"{name.partition('_')[0]}_200"
        x, y = _load_npz(self.published_directory / f"{data_name}.npz")
        network = _build_cnn(*x.shape[1:3])
        network.load_state_dict(load_file(self.published_directory / f"{name}.safetensors"))
        if name.startswith("cifar"):
            network = nn.Sequential(_CifarNormalization(), network)
        return network, x, y

    def _load_trained(self, name: str) -> tuple[nn.Module, Tensor, Tensor]:
        recipe = RECIPES[name]
        torch.manual_seed(0)
        network = fashion.network("mlp") if recipe.is_mlp else _build_cnn()
        path = self.cache_directory / f"{name}.safetensors"
        if not path.exists():
            if recipe.dataset == "fashion":
                x, y = fashion.load("t10k")
                _train_network(network, *fashion.load("train"), recipe)
            else:
                x, y = _load_npz(self.published_directory / "mnist_test.npz")
                _train_network(network, x[_MNIST_EVALUATION_COUNT:], y[_MNIST_EVALUATION_COUNT:], recipe)
            pixels = (x[:_MNIST_EVALUATION_COUNT] * 255).round().byte()
            save_file(network.state_dict() | {"x": pixels, "y": y[:_MNIST_EVALUATION_COUNT]}, path)
        tensors = load_file(path)
        x = tensors.pop("x") / 255
        y = tensors.pop("y")
        network.load_state_dict(tensors)
        return network, x, y
