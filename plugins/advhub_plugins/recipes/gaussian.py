"""Training with Gaussian noise."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor

from advhub.attacks import AttackProblem
from advhub.recipes import Recipe
from advhub.runtime import ExecutionContext


@dataclass(frozen=True)
class GaussianTraining(Recipe):
    """Minimize the cross-entropy on images with fresh Gaussian noise, which is not clipped.

    Args:
        sigma: The noise's standard deviation, for pixels in [0, 1]. Certify with the same. Default: 0.25.
    """

    sigma: PositiveFloat = 0.25

    @property
    def smoothing_sigma(self) -> float:
        """The parameter `sigma`."""
        return self.sigma

    def create_inputs(self, problem: AttackProblem, context: ExecutionContext, progress: float) -> Tensor:
        """Add noise to the batch; see `Recipe.create_inputs`."""
        x = problem.inputs
        return x + torch.empty_like(x).normal_(0, self.sigma, generator=context.create_generator(x.device))

    def create_validation_inputs(self, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        """Add noise to the images; see `Recipe.create_validation_inputs`."""
        return self.create_inputs(problem, context, 1)
