"""A universal perturbation, by stochastic gradient ascent (Shafahi et al., AAAI 2020)."""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from advhub.attacks import (
    AttackProblem,
    FitCheckpoint,
    UniversalAttack,
    add_perturbation,
    encode_perturbation,
    validate_additive_threat_model,
)
from advhub.runtime import ExecutionContext
from advhub.threats import ThreatModel
from advhub_plugins.universal.fitting import SharedImageOptimizer


def _add_offset(image: Tensor, x: Tensor, _generator: torch.Generator) -> Tensor:
    return (x + (image - 0.5)).clamp(0, 1)


@dataclass(frozen=True)
class UniversalPerturbation(UniversalAttack):
    """One perturbation that is added to every image. No value changes by more than 127/255.

    Args:
        steps: The steps of the fit. Untargeted, it takes as many again to choose its start. Default: 150.
        batch: The images in each step. Default: 16.
        file: A saved perturbation to apply, without a fit. Default: none.
    """

    steps: PositiveInt = 150
    batch: PositiveInt = 16
    file: str | None = None

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require a norm ball of at least one level, and at most one mask."""
        super().validate_threat_model(threat_model)
        validate_additive_threat_model(threat_model)

    def fit_image(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint
    ) -> Tensor:
        """Optimize the perturbation as an offset from mid-gray."""
        center = torch.full_like(problem.inputs[:1], 0.5)
        optimizer = SharedImageOptimizer(self.steps, self.batch, problem.threat_model, center, _add_offset)
        delta = optimizer.optimize_image(problem, context, checkpoint) - center
        return encode_perturbation(delta[0], problem.threat_model)

    def apply_image(self, image: Tensor, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        """Add the perturbation, and clip."""
        return add_perturbation(image, problem)
