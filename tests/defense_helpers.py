"""Helpers for the tests of defenses and diagnostics."""

import pytest
import torch
from torch import nn

import advhub


def import_keras():
    """Return Keras, or skip the test if TensorFlow is missing."""
    pytest.importorskip("tensorflow")
    from advhub_plugins.tensorflow.runtime import keras

    return keras


def apply_defense(defense, x):
    """Return what a model behind `defense` receives for the images `x`."""
    return advhub.defend(nn.Identity(), defense).transform(x)


def make_noise_images(shape=(3, 3, 17, 21)):
    """Return seeded uniform noise on the 8-bit grid."""
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)) / 255
