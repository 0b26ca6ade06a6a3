"""PGD in the other libraries. All start at a random point, and take steps of a quarter of eps."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

EPS = 8 / 255
Job = Callable[[], Any]


def create_art_classifier(network: nn.Module, x: Tensor) -> Any:
    return import_module("art.estimators.classification").PyTorchClassifier(
        copy.deepcopy(network),
        nn.CrossEntropyLoss(),
        x.shape[1:],
        network(x[:1]).shape[1],
        clip_values=(0, 1),
        device_type="gpu" if x.is_cuda else "cpu",
    )


def create_art_pgd(estimator: Any, x: Tensor, y: Tensor, steps: int) -> Job:
    attack = import_module("art.attacks.evasion").ProjectedGradientDescent(
        estimator,
        eps=EPS,
        eps_step=EPS / 4,
        max_iter=steps,
        num_random_init=1,
        batch_size=len(x),
        verbose=False,
    )
    return lambda: torch.from_numpy(attack.generate(x.cpu().numpy(), y.cpu().numpy()))


def create_foolbox_pgd(model: Any, x: Any, y: Any, steps: int) -> Job:
    attack = import_module("foolbox").attacks.LinfPGD(abs_stepsize=EPS / 4, steps=steps)
    return partial(attack.run, model, x, y, epsilon=EPS)


def create_torch_pgds(network: nn.Module, x: Tensor, y: Tensor, steps: int) -> dict[str, Job]:
    """Return a job for each installed peer."""
    factories = {
        "torchattack": lambda library: partial(
            library.PGD(network, device=x.device, eps=EPS, steps=steps, alpha=EPS / 4), x, y
        ),
        "torchattacks": lambda library: partial(library.PGD(network, EPS, EPS / 4, steps), x, y),
        "Foolbox": lambda library: create_foolbox_pgd(
            library.PyTorchModel(network, (0, 1), x.device), x, y, steps
        ),
        "ART": lambda _: create_art_pgd(create_art_classifier(network, x), x, y, steps),
    }
    return {
        name: create(import_module(name.lower()))
        for name, create in factories.items()
        if find_spec(name.lower())
    }
