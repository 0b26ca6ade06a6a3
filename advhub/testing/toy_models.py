"""The small model and the images that the conformance checks use."""

from functools import cache
from importlib import import_module
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn

from advhub.models import Model, load_model, resize_images
from advhub.registry import get_registry
from advhub.runtime import predict_in_batches
from advhub.seeding import fork_seeded_rng

IMAGE_SIZE = (16, 20)
CLASS_COUNT = 5


def make_images(count: int = 4, seed: int = 0, shape: tuple[int, ...] = (3, *IMAGE_SIZE)) -> Tensor:
    """Return `count` smooth images in [0, 1] with some noise, of the CHW `shape`, drawn from `seed`."""
    generator = torch.Generator().manual_seed(seed)
    smooth = resize_images(torch.rand(count, shape[0], 3, 3, generator=generator), (shape[1], shape[2]))
    return 0.8 * smooth + 0.2 * torch.rand(count, *shape, generator=generator)


def _make_torch_module() -> nn.Sequential:
    with fork_seeded_rng("sample model"), torch.no_grad():
        module = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1),
            nn.Tanh(),
            nn.AvgPool2d(4),
            nn.Flatten(),
            nn.Linear(120, CLASS_COUNT),
        )
        for parameter in module.parameters():
            parameter.mul_(6)  # so that the prediction depends on the image
        return module


def _make_keras_equivalent(module: nn.Sequential) -> Any:
    loader = get_registry().find("models", "tensorflow")
    if loader.install_command:
        raise SkipTest("TensorFlow is not installed")
    loader.load_factory()  # configures TensorFlow
    keras = import_module("keras")
    keras_model = keras.Sequential(
        [
            keras.Input((*IMAGE_SIZE, 3)),
            keras.layers.Conv2D(6, 3, padding="same"),
            keras.layers.Activation("tanh"),
            keras.layers.AveragePooling2D(4),
            keras.layers.Permute((3, 1, 2)),
            keras.layers.Flatten(),
            keras.layers.Dense(CLASS_COUNT),
        ]
    )
    keras_model.set_weights(
        [
            (weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight.t()).numpy()
            for weight in module.state_dict().values()
        ]
    )
    return keras_model


@cache
def load_toy_model(framework: str = "pytorch") -> Model:
    """Load the toy model on the CPU.

    Args:
        framework: `pytorch` (default) or `tensorflow`. Both compute the same function.

    Returns:
        The model, which later calls share.

    Raises:
        unittest.SkipTest: TensorFlow is requested, and not installed.
    """
    module = _make_torch_module()
    source = module if framework == "pytorch" else _make_keras_equivalent(module)
    return load_model(source, device="cpu", size=IMAGE_SIZE, fixed_size=True, channels=3, input_range=(0, 1))


def predict_labels(x: Tensor) -> Tensor:
    """Return the toy model's class for each image in `x`."""
    return predict_in_batches(load_toy_model(), x).argmax(1)
