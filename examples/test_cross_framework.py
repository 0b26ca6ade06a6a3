"""Robustness tests for CI, on a PyTorch and a Keras model: pytest test_cross_framework.py"""

import keras
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from advhub_plugins.detectors import train_members

PIXELS, LABELS = load_digits(return_X_y=True)
X = PIXELS.reshape(-1, 1, 8, 8) / 16
DATA = X[:100], LABELS[:100]


@pytest.fixture(scope="module")
def models():
    """Load your own here instead."""
    keras.utils.set_random_seed(0)
    makers = {
        "pytorch": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        "keras": lambda: keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                keras.layers.Conv2D(8, 3, activation="relu"),
                keras.layers.Flatten(),
                keras.layers.Dense(10),
            ]
        ),
    }
    return {
        name: train_members(make, ["png"], torch.tensor(X[100:]), LABELS[100:], 10, 0.01)[0].bare
        for name, make in makers.items()
    }


def test_attacks_on_the_pytorch_model_rarely_fool_the_keras_one(robustness, models):
    robustness.assert_transfer(models, DATA, sources="pytorch", eps=8 / 255, at_most=0.25)


def test_both_keep_most_of_their_accuracy(robustness, models):
    robustness.assert_robust(models, DATA, eps=8 / 255, at_least=0.6)
