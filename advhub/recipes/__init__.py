"""The two halves of training: a recipe, written once in torch, and each framework's weight update."""

from advhub.recipes.adversarial_loss import AdversarialLoss
from advhub.recipes.recipe import Recipe, create_recipe, generate_permitted_images
from advhub.recipes.trainable_classifier import TrainableClassifier
from advhub.recipes.trainer import LossFunction, OptimizerSettings, Trainer

__all__ = [
    "AdversarialLoss",
    "LossFunction",
    "OptimizerSettings",
    "Recipe",
    "TrainableClassifier",
    "Trainer",
    "create_recipe",
    "generate_permitted_images",
]
