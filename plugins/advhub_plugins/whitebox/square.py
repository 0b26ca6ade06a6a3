"""Square Attack (Andriushchenko et al., ECCV 2020): random search that changes one square at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from advhub.attacks import AdversarialTracker, AttackState, QueryResult, StepEngine, StepRule
from advhub.errors import InputError
from advhub.queries import SQUARE_SAMPLERS, compute_square_side
from advhub.threats import ThreatModel, expand_to_image_dims
from advhub_plugins.whitebox.base import PositiveCount, TrackedAttack


def _sample_integer(state: AttackState, high: int) -> int:
    if state.x.is_cpu:
        return int(torch.randint(high, (), generator=state.generator))
    return int(state.rng.integers(high))  # reading a number from the device would synchronize


def _sample_signs(state: AttackState, column_count: int) -> Tensor:
    return (
        state.x.new_empty(*state.x.shape[:2], 1, column_count).bernoulli_(generator=state.generator) * 2 - 1
    )


@dataclass(frozen=True)
class _SquareRule(StepRule):
    """Proposes a modification of each row's best perturbation, and accepts it unless the margin falls."""

    initial_fraction: float
    x_start: Tensor | None

    def initialize_state(self, state: AttackState) -> None:
        state.buffers["x_accepted"] = state.x

    def propose_iterates(self, state: AttackState) -> None:
        sampler = SQUARE_SAMPLERS[state.threat_model.norm](
            state.threat_model, partial(_sample_integer, state), partial(_sample_signs, state)
        )
        if state.step == 0 and self.x_start is not None:
            delta = self.x_start[state.run_indices] - state.x
        elif state.step == 0:
            delta = sampler.sample_initial_perturbation(state.x)
        else:
            side = compute_square_side(state.x, self.initial_fraction, state.step)
            delta = sampler.modify_perturbation(state.buffers["x_accepted"] - state.x, side)
        state.x_adv = (state.x + delta).clamp_(0, 1)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        # Ties are accepted, so that the search crosses plateaus.
        is_accepted = expand_to_image_dims(query.margin >= state.buffers["best_value"])
        state.buffers["x_accepted"] = state.x_adv.where(is_accepted, state.buffers["x_accepted"])


def run_square_attack(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    queries: int,
    initial_fraction: float = 0.8,
    x_start: Tensor | None = None,
) -> Tensor:
    """Run Square Attack.

    Args:
        tracker: Receives the best candidates. Its norm must be in `SQUARE_SAMPLERS`.
        sample_indices: The sample of each run.
        queries: The maximum number of queries in each run.
        initial_fraction: The fraction of the image that the first squares cover.
        x_start: A permitted image for each run. Default: random stripes under L∞, a random grid under L2.

    Returns:
        The best margin in each run.
    """
    tracker.stage = "square"
    rule = _SquareRule(initial_fraction, x_start)
    return StepEngine(steps=queries, rule=rule).run_until_adversarial(tracker, sample_indices)


@dataclass(frozen=True)
class SquareAttack(TrackedAttack):
    """Random search that changes one square at a time. It needs no gradient.

    Args:
        queries: The maximum number of queries for each image. Default: 5,000.
        share: The fraction of the image that the first squares cover. Default: 0.8.
    """

    queries: PositiveCount = 5000
    share: Annotated[float, Field(gt=0, le=1)] = 0.8

    needs_gradient = False

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps, and a norm for which the attack is defined."""
        super().validate_threat_model(threat_model)
        if threat_model.norm not in SQUARE_SAMPLERS:
            raise InputError(f"square supports norm='linf' and 'l2', not norm={threat_model.norm!r}.")

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Run the search once."""
        run_square_attack(tracker, tracker.active_indices, self.queries, self.share)
