"""Attacks that differ in what they know of a random defense."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import advhub
from advhub.attacks import Attack, AttackProblem, AttackResult
from advhub.models import Model, ModelOutput, ModelWrapper, Size, SurrogateKind
from advhub.runtime import ExecutionContext
from advhub.seeding import fork_seeded_rng
from advhub.threats import ThreatModel

Scenario = Literal["vanilla", "single-pattern", "ensemble-pattern", "eot"]

_DEFAULT_FIXED_PATTERN_COUNT = 21
_DEFAULT_EOT_PATTERN_COUNT = 30


class _FixedSeedModel(ModelWrapper):
    """Applies the same random pattern to every image, in every call."""

    def __init__(self, model: Model, seed: int, pattern_index: int) -> None:
        super().__init__(model)
        self.seed = seed
        self.pattern_index = pattern_index

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        outputs = []
        for image in x.split(1):
            with fork_seeded_rng("pattern", self.seed, self.pattern_index):
                outputs.append(self.model.screen(image, original_size))
        return ModelOutput(*map(torch.cat, zip(*outputs, strict=True)))

    def is_random(self, x: Tensor) -> bool:
        return False


@dataclass(frozen=True)
class _ScenarioAttack(Attack):
    scenario: Scenario
    inner_attack: Attack
    pattern_count: int

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        self.inner_attack.validate_threat_model(threat_model)

    def validate_targeted(self, targeted: bool) -> None:
        self.inner_attack.validate_targeted(targeted)

    def _create_attacked_model(self, model: Model, x: Tensor, seed: int) -> Model:
        if self.scenario == "vanilla":
            return model.get_surrogates(x).get(SurrogateKind.UNDEFENDED, model)
        if not model.is_random(x):
            return model
        pattern_count = 1 if self.scenario == "single-pattern" else self.pattern_count
        members = [
            model if self.scenario == "eot" else _FixedSeedModel(model, seed, index)
            for index in range(pattern_count)
        ]
        return advhub.ensemble(members, "losses")

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        model = self._create_attacked_model(problem.model, problem.inputs, context.seed)
        result = self.inner_attack.perturb_inputs(replace(problem, model=model), context)
        return replace(result, log=[f"the {self.scenario} scenario", *result.log])


def create_scenario(
    kind: Scenario = "eot", attack: str = "pgd", patterns: Annotated[int, Field(ge=1, le=1000)] | None = None
) -> Attack:
    """Run another attack with limited knowledge of a random defense, in an audit.

    Args:
        kind: What is attacked: the undefended model (`vanilla`), one fixed pattern (`single-pattern`),
            several fixed patterns (`ensemble-pattern`), or new patterns in each step (`eot`, the default).
        attack: The attack's text form. Default: `pgd`.
        patterns: The number of patterns over which the loss is averaged. Default: 30 for `eot`, else 21.

    Returns:
        The attack.

    Raises:
        InputError: `attack` is unknown or invalid.
    """
    default_count = _DEFAULT_EOT_PATTERN_COUNT if kind == "eot" else _DEFAULT_FIXED_PATTERN_COUNT
    return _ScenarioAttack(kind, advhub.attack(attack), patterns or default_count)
