"""Trains one classifier for each transform."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import advhub
from advhub.defenses import PreprocessedModel
from advhub.models import Model, validate_images
from advhub.runtime import predict_in_batches
from advhub.seeding import fork_seeded_rng
from advhub.training import train_model


def train_members(
    make: Callable[[], Any],
    transforms: Iterable[Any],
    x: Any,
    y: Any,
    epochs: int = 3,
    learning_rate: float | None = None,
    seed: int = 0,
    **settings: Any,
) -> list[Model]:
    """Train a classifier on the output of each transform, with `advhub.train_model`.

    Args:
        make: Creates an untrained torch module or Keras model that takes pixels in [0, 1].
        transforms: Defenses, in any form that `advhub.defend` accepts.
        x: NCHW training images in [0, 1].
        y: Their class indices.
        epochs: Passes over the images. Default: 3.
        learning_rate: The peak learning rate. Default: by the model's size.
        seed: Seed of initialization and shuffling. Default: 0.
        **settings: Further settings of `advhub.train_model`, except `out`. The default method is `standard`,
            on all images and without progress bars.

    Returns:
        Each classifier behind its transform, for the `members` parameter.

    Raises:
        InputError: The images, a transform or a setting is invalid.
    """
    if "out" in settings:
        raise advhub.InputError(f"out={settings['out']!r} cannot hold several members. Remove it.")
    images = validate_images(torch.as_tensor(x)).cpu()
    labels = torch.as_tensor(y).long().cpu()
    settings = {"method": "standard", "validation_count": 0, "audit_count": 0, "progress": False} | settings
    settings |= {"epochs": epochs, "learning_rate": learning_rate}
    members = []
    for index, transform in enumerate(transforms):
        with fork_seeded_rng("member", seed, index) as member_seed:
            untrained = advhub.load_model(make(), input_range=(0, 1))
            pipeline = advhub.defend(nn.Identity(), transform)
            transformed = predict_in_batches(partial(_apply_transforms, pipeline), images).clamp(0, 1)
        network = train_model(untrained, (transformed, labels), seed=member_seed, **settings)
        member: Any = advhub.defend(advhub.load_model(network, input_range=(0, 1)), transform)
        member.label = transform if isinstance(transform, str) else "member"
        members.append(member)
    return members


def _apply_transforms(model: Model, x: Tensor) -> Tensor:
    while isinstance(model, PreprocessedModel):
        x = model.transform(x)
        model = model.model
    return x
