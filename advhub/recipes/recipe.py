"""The interface of training methods, and their construction by name."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from advhub import component_spec
from advhub.attacks import Attack, AttackProblem
from advhub.errors import InputError
from advhub.registry import get_registry
from advhub.runtime import ExecutionContext
from advhub.threats import ThreatModel


class Recipe:
    """A training method: the images of a batch, and their loss. The base class is standard training.

    Attributes:
        uses_attack: Whether it needs eps.
        resists_white_box: Whether it aims at accuracy under a white-box attack. PGD then selects the best
            epoch, and catastrophic overfitting stops the training.
    """

    uses_attack = False
    resists_white_box = False

    @property
    def smoothing_sigma(self) -> float | None:
        """The standard deviation of the randomized smoothing that it prepares for, if any."""
        return None

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Raise `InputError` if the recipe does not support `threat_model`."""

    def create_inputs(self, problem: AttackProblem, context: ExecutionContext, progress: float) -> Tensor:
        """Create the images of one update. The model is in evaluation mode.

        Args:
            problem: The batch, its labels, the model with its current weights, and the threat model.
            context: The seed of this update.
            progress: The finished fraction of the training, from 0 to 1.

        Returns:
            One or more versions of the batch, concatenated. They pass through the model in one call.
        """
        return problem.inputs

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss to minimize. The default is the cross-entropy of all versions.

        Args:
            logits: The model's logits in training mode, for the result of `create_inputs`.
            labels: One class index for each image of the batch.

        Returns:
            A scalar: the mean over the batch.
        """
        return F.cross_entropy(logits, labels.repeat(len(logits) // len(labels)))

    def create_validation_inputs(self, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        """Create the images whose accuracy selects the best epoch, unless `resists_white_box` is set.

        Args:
            problem: Held-out images.
            context: A seed that is the same in every epoch.

        Returns:
            One image for each sample.
        """
        return problem.inputs


def generate_permitted_images(attack: Attack, problem: AttackProblem, context: ExecutionContext) -> Tensor:
    """Run any attack, and keep its images within the threat model.

    Args:
        attack: The attack. A minimum-norm or third-party attack may exceed eps.
        problem: What to attack.
        context: The seed and execution settings.

    Returns:
        The projected images. A value that is not finite is replaced by the clean one.

    Raises:
        InputError: The attack returned another shape, or the model has no gradient.
    """
    x = problem.inputs
    x_adv = attack.generate(problem, context).x_adv.to(x)
    if x_adv.shape != x.shape:
        raise InputError(f"The attack returned the shape {tuple(x_adv.shape)} for {tuple(x.shape)}.")
    return problem.threat_model.make_projector(x)(x_adv.where(x_adv.isfinite(), x))


def create_recipe(method: str | Recipe, parameters: Mapping[str, Any], threat_model: ThreatModel) -> Recipe:
    """Build a recipe, and check it against a threat model.

    Args:
        method: A registered name with optional parameters, such as `trades(beta=3)`, or a recipe.
        parameters: Parameters of a named recipe. They override those in `method`.
        threat_model: The permitted perturbations.

    Returns:
        The recipe.

    Raises:
        InputError: The name or a parameter is unknown or invalid, or the recipe needs an eps above 0.
    """
    recipe: object = method
    if isinstance(method, str):
        name, parsed_parameters = component_spec.parse_spec(method)
        recipe = get_registry().build("recipes", name, {**parsed_parameters, **parameters})[0]
    elif parameters:
        raise InputError(f"Only a method that is given by name takes parameters: {sorted(parameters)}.")
    if not isinstance(recipe, Recipe):
        raise InputError(f"method must be a name or an advhub.recipes.Recipe, not {recipe!r:.80}.")
    if recipe.uses_attack and not threat_model.eps:
        raise InputError(
            f"method={method!r:.80} needs a budget above 0, such as eps=8/255, but eps is {threat_model.eps}."
        )
    recipe.validate_threat_model(threat_model)
    return recipe
