"""One adapter for all of Foolbox's attacks."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from advhub import InputError
from advhub.attacks import AttackProblem, LibraryAttackAdapter, copy_signature
from advhub.runtime import predict_in_batches
from advhub.threats import ThreatModel
from advhub_plugins.foolbox._import import foolbox
from advhub_plugins.foolbox.catalog import GRADIENT_ATTACKS, needs_starting_point
from advhub_plugins.foolbox.models import export_foolbox_model

_ADAPTER_PARAMETERS = ("distance", "constraint", "channel_axis", "tensorboard")
_UNTARGETED_NAME_PARTS = ("FastGradientAttack", "DeepFool", "NewtonFool", "VirtualAdversarial")
_DEFAULTS = {"VirtualAdversarialAttack": {"steps": 10}}
_CONSTRAINT_BY_ORDER = {2: "l2", math.inf: "linf"}


@dataclass(frozen=True)
class _FoolboxAttack(LibraryAttackAdapter):
    attack_class: Any
    parameters: dict[str, Any]

    def __post_init__(self) -> None:
        name = self.attack_class.__name__
        only_targeted = None
        if name == "GenAttack":
            only_targeted = True
        elif any(part in name for part in _UNTARGETED_NAME_PARTS):
            only_targeted = False
        vars(self).update(
            title=f"Foolbox's {name}",
            only_targeted=only_targeted,
            needs_start=needs_starting_point(name) and "init_attack" not in self.parameters,
            needs_gradient=name in GRADIENT_ATTACKS,
            is_minimum_norm=issubclass(self.attack_class, foolbox.attacks.base.MinimizationAttack),
        )

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        if issubclass(self.attack_class, foolbox.attacks.base.FixedEpsilonAttack):
            threat_model.require_eps()
        has_constraint = "constraint" in inspect.signature(self.attack_class).parameters
        if has_constraint and threat_model.order not in _CONSTRAINT_BY_ORDER:
            raise InputError(
                f"{self.title} does not implement norm={threat_model.norm!r}, whose order is "
                f"{threat_model.order:g}. It implements the orders 2, inf."
            )

    def _create_attack(self, threat_model: ThreatModel) -> Any:
        signature = inspect.signature(self.attack_class).parameters
        arguments = _DEFAULTS.get(self.attack_class.__name__, {}) | self.parameters
        if "distance" in signature:
            arguments["distance"] = foolbox.distances.LpDistance(threat_model.order)
        if "constraint" in signature:
            arguments["constraint"] = _CONSTRAINT_BY_ORDER[threat_model.order]
        has_step_size = arguments.keys() & {"rel_stepsize", "abs_stepsize"}
        if "rel_stepsize" in signature and "steps" in arguments and not has_step_size:
            step_size = signature["rel_stepsize"].default
            if step_size * arguments["steps"] < 1:  # too short to reach eps, so keep the default total length
                arguments["rel_stepsize"] = step_size * signature["steps"].default / arguments["steps"]
        return self.attack_class(**arguments)

    def call_library(self, problem: AttackProblem, starting_points: Tensor | None, log: list[str]) -> Tensor:
        x = problem.inputs
        threat_model = problem.threat_model
        attack = self._create_attack(threat_model)
        model = export_foolbox_model(problem.model)
        targeted = problem.criterion.targeted
        criterion_class = foolbox.TargetedMisclassification if targeted else foolbox.Misclassification
        criterion = criterion_class(problem.criterion.labels)
        if isinstance(attack, foolbox.attacks.base.FixedEpsilonAttack):
            eps = self.convert_eps(threat_model, x, attack.distance.p, log)
            unclipped = attack.run(model, x, criterion, epsilon=eps)
            clipped: Tensor = attack.distance.clip_perturbation(x, unclipped, eps)
            return clipped
        if isinstance(attack, foolbox.attacks.DatasetAttack):
            attack.feed(model, x)
        arguments: dict[str, Any] = {} if starting_points is None else {"starting_points": starting_points}
        distance = getattr(attack, "distance", None)
        if distance is not None and distance.p == threat_model.order:
            arguments["early_stop"] = threat_model.eps
        elif distance is not None:
            log.append(f"an attack that minimizes the L{distance.p:g} distance, not {threat_model.norm}")
        x_adv: Tensor = attack.run(model, x, criterion, **arguments)
        if threat_model.eps is not None:
            return x_adv
        # Some attacks return a black image when they fail.
        is_adversarial = problem.criterion.compute_margin(predict_in_batches(problem.model, x_adv)) >= 0
        return x_adv.where((is_adversarial & x_adv.flatten(1).any(1)).view(-1, 1, 1, 1), x)


def create_attack_factory(name: str) -> Callable[..., Any]:
    """Create the component factory of a Foolbox attack.

    Args:
        name: A class in `foolbox.attacks`.

    Returns:
        A factory with the parameters of that class, except those that the adapter sets.
    """
    attack_class = getattr(foolbox.attacks, name)
    return copy_signature(
        partial(_FoolboxAttack, attack_class), attack_class, _ADAPTER_PARAMETERS, **_DEFAULTS.get(name, {})
    )
