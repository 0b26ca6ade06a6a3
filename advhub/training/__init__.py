"""Adversarial training of a copy of a model, from its settings to its final audit."""

from advhub.training.runner import train_model

__all__ = ["train_model"]
