"""The attacks of Liu et al. (ICLR 2017). They need no eps, as an RMSD can set their magnitude."""

from dataclasses import dataclass, replace

import torch

from advhub.attacks import (
    Attack,
    AttackProblem,
    AttackResult,
    Iterative,
    Update,
    losses,
    rescale_to_rmsd,
    updates,
)
from advhub.runtime import ExecutionContext
from advhub_plugins.transfer.parameter_types import NonNegativeFloat, PositiveCount, Rmsd, StepSize

_DEFAULT_RMSD = 23.0  # of the single-step attacks in the paper


def optimization(
    steps: PositiveCount = 100,
    learning_rate: StepSize = None,
    penalty: NonNegativeFloat = 0.0,
    per_member: bool = False,
    rmsd: Rmsd = None,
) -> Iterative:
    """Adam on the log-probability of success, with a penalty on the distance.

    Args:
        steps: The number of steps. Default: 100.
        learning_rate: Adam's step size, for pixels in [0, 1]. Default: 4/255, or 8/255 with `per_member`.
        penalty: The weight λ of the RMSD. Default: 0.
        per_member: Whether each member of an ensemble has its own Adam state. Default: false.
        rmsd: The final root mean square of the perturbation, on the 0–255 scale. Default: not rescaled.

    Returns:
        The attack.
    """
    penalties = [updates.distance_penalty(penalty)] if penalty else []
    return Iterative(
        steps=steps,
        step_size=learning_rate or (8 if per_member else 4) / 255,
        loss=losses.log_success,
        updates=[*penalties, updates.adam()],
        ensemble_mode="each" if per_member else "fused",
        rmsd=rmsd,
    )


@dataclass(frozen=True)
class _SingleStepAttack(Attack):
    update: Update
    rmsd: float | None
    is_deterministic = True

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        attack = Iterative(steps=1, updates=[self.update])
        if self.rmsd or problem.threat_model.eps is None:
            attack = replace(attack, step_size=1.0, rmsd=self.rmsd or _DEFAULT_RMSD)
        return attack.perturb_inputs(problem, context)


def fgsm(rmsd: Rmsd = None) -> Attack:
    """Fast gradient sign method: one steepest ascent step.

    Args:
        rmsd: The perturbation's root mean square, on the 0–255 scale. Default: set by eps, or else 23.

    Returns:
        The attack.
    """
    return _SingleStepAttack(updates.steepest, rmsd)


def fg(rmsd: Rmsd = None) -> Attack:
    """Fast gradient: one step along the gradient itself.

    Args:
        rmsd: The perturbation's root mean square, on the 0–255 scale. Default: set by eps, or else 23.

    Returns:
        The attack.
    """
    return _SingleStepAttack(updates.unit, rmsd)


@dataclass(frozen=True)
class _GaussianNoiseAttack(Attack):
    rmsd: float | None

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        x = problem.inputs
        project = problem.threat_model.make_projector(x)
        noise = torch.empty_like(x).normal_(generator=context.create_generator(x.device))
        if self.rmsd or problem.threat_model.eps is None:
            return AttackResult.from_images(rescale_to_rmsd(x, noise, self.rmsd or _DEFAULT_RMSD, project))
        return AttackResult.from_images(project(x + problem.threat_model.get_per_pixel_eps(x) * noise))


def gaussian_noise(rmsd: Rmsd = None) -> Attack:
    """Gaussian noise, as a baseline that uses no model.

    Args:
        rmsd: The perturbation's root mean square, on the 0–255 scale. Default: set by eps, or else 23.

    Returns:
        The attack.
    """
    return _GaussianNoiseAttack(rmsd)
