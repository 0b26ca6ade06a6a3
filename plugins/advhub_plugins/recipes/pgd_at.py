"""Adversarial training with projected gradient descent."""

import math
from typing import Any

from pydantic import PositiveInt
from torch import Tensor

import advhub
from advhub import InputError
from advhub.attacks import Attack, AttackProblem, Iterative
from advhub.recipes import Recipe, generate_permitted_images
from advhub.runtime import ExecutionContext
from advhub.threats import ThreatModel

_FINAL_STEPS = 5
_MAX_STEP_SIZE = 1.25  # in units of eps
_REACH = 2.5


def create_training_pgd(steps: int) -> Iterative:
    """Return PGD with `steps` steps from a random start, which together can cross the ball."""
    return Iterative(steps=steps, reach=min(_REACH, _MAX_STEP_SIZE * steps), random_start=True)


class PgdTraining(Recipe):
    """Minimize the cross-entropy on an attack's images.

    Args:
        steps: The number of PGD steps in every update. Default: rising from 1 to 5 during the training.
        attack: Any registered attack or attack function, in place of PGD. Default: none.

    Raises:
        InputError: Both parameters are set, or `attack` is invalid.
    """

    uses_attack = True
    resists_white_box = True

    def __init__(self, steps: PositiveInt | None = None, attack: Any = None) -> None:
        if steps and attack is not None:
            raise InputError(f"Set either steps ({steps}) or attack ({attack!r:.80}), not both.")
        self._steps = steps
        self._attack = None if attack is None else advhub.attack(attack)

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Raise `InputError` if `attack` does not support `threat_model`, or needs target classes."""
        if self._attack:
            self._attack.validate_threat_model(threat_model)
            self._attack.validate_targeted(False)

    def count_steps(self, progress: float) -> int:
        """Return the number of PGD steps when the fraction `progress` of the training has finished."""
        return self._steps or max(1, math.ceil(_FINAL_STEPS * progress**2))

    def create_attack(self, problem: AttackProblem, progress: float) -> Attack:
        """Return the attack on `problem` when the fraction `progress` of the training has finished."""
        return create_training_pgd(self.count_steps(progress))

    def create_inputs(self, problem: AttackProblem, context: ExecutionContext, progress: float) -> Tensor:
        """Attack the batch; see `Recipe.create_inputs`."""
        return generate_permitted_images(
            self._attack or self.create_attack(problem, progress), problem, context
        )
