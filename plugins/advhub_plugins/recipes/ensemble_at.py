"""Ensemble adversarial training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import advhub
from advhub import InputError
from advhub.attacks import AttackProblem
from advhub.errors import prefix_errors
from advhub.models import Model, align_class_order, find_shared_classes
from advhub.recipes import Recipe, generate_permitted_images
from advhub.runtime import ExecutionContext
from advhub.threats import ThreatModel


class EnsembleTraining(Recipe):
    """Minimize the cross-entropy on each clean batch, and on its images from one randomly chosen model.

    That model is the trained one or one of `sources`. The result resists transfer, not a white-box attack.

    Args:
        sources: Fixed, trained models of any framework: one, a list, or a mapping from names to models.
        attack: Any registered attack or attack function. Default: `fgsm`.

    Raises:
        InputError: There is no source, or a source or `attack` is invalid.
    """

    uses_attack = True

    def __init__(self, sources: Any, attack: Any = "fgsm") -> None:
        if not isinstance(sources, Mapping):
            sources = dict(enumerate(sources if isinstance(sources, list | tuple) else [sources], 1))
        if not sources:
            raise InputError("ensemble-at needs at least one model in sources, but it is empty.")
        self._attack = advhub.attack(attack)
        self._sources = {}
        for name, source in sources.items():
            with prefix_errors(f"Source {name!r}"):
                self._sources[f"source {name}"] = advhub.load_model(source)
        self._aligned_sources: dict[Model, list[Model]] = {}

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Raise `InputError` if `attack` does not support `threat_model`, or needs target classes."""
        self._attack.validate_threat_model(threat_model)
        self._attack.validate_targeted(False)

    def _get_sources(self, problem: AttackProblem) -> list[Model]:
        """Return the sources with the trained model's class order."""
        if problem.model not in self._aligned_sources:
            models = {"the trained model": problem.model, **self._sources}
            # Without class names, the trained model has the order of the labels, as must the sources.
            if problem.model.classes:
                models = dict(zip(models, align_class_order(list(models.values())), strict=True))
            find_shared_classes(
                {name: model.get_num_classes(problem.inputs) for name, model in models.items()},
                {name: model.classes for name, model in models.items()},
            )
            self._aligned_sources[problem.model] = list(models.values())[1:]
        return self._aligned_sources[problem.model]

    def _attack_model(self, model: Model, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        source_problem = AttackProblem.from_inputs(
            model, problem.inputs, problem.criterion.labels, problem.threat_model
        )
        return generate_permitted_images(self._attack, source_problem, context).to(problem.inputs.device)

    def create_inputs(self, problem: AttackProblem, context: ExecutionContext, progress: float) -> Tensor:
        """Return the clean batch, followed by the attacked one; see `Recipe.create_inputs`."""
        models = [problem.model, *self._get_sources(problem)]
        model = models[np.random.default_rng(context.seed).integers(len(models))]
        return torch.cat([problem.inputs, self._attack_model(model, problem, context)])

    def create_validation_inputs(self, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        """Attack an equal share of the images on each source; see `Recipe.create_validation_inputs`."""
        sources = self._get_sources(problem)
        images = problem.inputs.clone()
        for index, source in enumerate(sources[: len(problem)]):
            share = slice(index, None, len(sources))
            images[share] = self._attack_model(source, problem.select_samples(share), context)
        return images
