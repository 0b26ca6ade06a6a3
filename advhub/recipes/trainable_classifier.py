"""Joins a recipe, which sees pixels and logits, to a trainer, which sees the network's own formats."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from advhub.attacks import AttackProblem
from advhub.errors import InputError
from advhub.models import Model, NetworkOutput, reshape_to_rows
from advhub.models.classifier import Classifier
from advhub.models.model_config import ModelConfig
from advhub.models.outputs import resembles_probabilities, select_logits
from advhub.recipes.recipe import Recipe
from advhub.recipes.trainer import LossFunction, Trainer
from advhub.registry import get_registry
from advhub.runtime import ExecutionContext, exclude_from_counts


class TrainableClassifier(Classifier):
    """A classifier whose weights a trainer holds.

    Args:
        trainer: The framework's weight update.
        config: The network's input format and output kind.
    """

    def __init__(self, trainer: Trainer, config: ModelConfig) -> None:
        super().__init__(trainer.network, config, None)
        self.trainer = trainer

    @classmethod
    def from_model(cls, model: Model, shared_model: Any = None) -> Self:
        """Create the trainer of a model's framework.

        Args:
            model: A result of `load_model`.
            shared_model: See `advhub.hookspecs.advhub_trainers`. Default: a copy of `model` is trained.

        Returns:
            The classifier.

        Raises:
            InputError: `model` is an ensemble or defended, or no plugin can train it.
        """
        if not isinstance(model, Classifier):
            raise InputError(
                f"model must be one undefended network, not a {type(model).__name__}. Train each network "
                "alone, and combine or defend it afterwards."
            )
        frameworks = [component.entry.name for component in get_registry().list_components("trainers")]
        if model.framework not in frameworks:
            raise InputError(
                f"No plugin trains a model of the framework {model.framework!r}; these have a trainer: "
                f"{', '.join(frameworks)}."
            )
        component = get_registry().find("trainers", model.framework)
        return cls(component.build(model.network, shared_model), model.config)

    def convert_images(self, x: Tensor) -> Tensor:
        """Return the NCHW images `x` in the network's input format."""
        self._prepare(x)
        return self._convert_input(x)

    def prepare_batch(
        self, recipe: Recipe, problem: AttackProblem, context: ExecutionContext, progress: float
    ) -> tuple[Tensor, LossFunction]:
        """Apply a recipe to one batch, in evaluation mode.

        Args:
            recipe: The training method.
            problem: The batch, with this classifier as its model.
            context: The seed of this update.
            progress: The finished fraction of the training, from 0 to 1.

        Returns:
            The arguments of `Trainer.update_weights` or `Trainer.compute_loss`.
        """
        with self.trainer.use_evaluation_mode(), torch.no_grad(), exclude_from_counts():
            inputs = self.convert_images(recipe.create_inputs(problem, context, progress))
        labels = problem.criterion.labels
        return inputs, self._create_loss_function(lambda logits: recipe.compute_loss(logits, labels), inputs)

    def _create_loss_function(self, compute_loss: Callable[[Tensor], Tensor], inputs: Tensor) -> LossFunction:
        def compute_output_loss(output: NetworkOutput) -> Tensor:
            scores = reshape_to_rows(output.scores, len(inputs))
            # Some models apply their softmax in evaluation mode only.
            is_distribution = self.gives_probabilities and resembles_probabilities(scores.detach())
            output_kind = "probabilities" if is_distribution else "logits"
            logits = select_logits(output._replace(scores=scores), output_kind, is_proposal=True)  # type: ignore[arg-type]
            return compute_loss(logits if self._class_indices is None else logits[:, self._class_indices])

        return compute_output_loss
