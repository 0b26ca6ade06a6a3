"""Gradient steps on a perturbation's values and, separately, on its support (after Zhong et al., ICML 2024).

Projection alone rarely changes the support, because a value outside it starts from zero in every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from advhub.attacks import (
    AdversarialTracker,
    AttackState,
    InputTransform,
    Objective,
    QueryResult,
    StepEngine,
    StepRule,
)
from advhub.models import Model
from advhub.threats import SupportThreatModel, normalize_by_max_abs
from advhub_plugins.whitebox.base import decay_geometrically

_INITIAL_SCORE_RANGE = 0.3  # a gain is at most 1
_MIN_SCORE = 1e-12  # above the 0 of the values outside a mask
# The weight of a step's gain in the score.
_FIRST_SCORE_RATE = 0.3
_LAST_SCORE_RATE = 0.02
# Steps of the values, as fractions of the pixel range.
_FIRST_STEP_SIZE = 0.5
_LAST_STEP_SIZE = 0.1


@dataclass(frozen=True)
class _SparsePGDRule(StepRule):
    """Every value has a proposed replacement, and a score: the running mean of that replacement's gain."""

    x_start: Tensor | None

    def initialize_state(self, state: AttackState) -> None:
        scores = state.sample_uniform(0, _INITIAL_SCORE_RANGE, *state.x.shape)
        replacements = state.sample_uniform(0, 1, *state.x.shape)
        if self.x_start is not None:
            x_start = self.x_start[state.run_indices]
            scores = (x_start != state.x).to(scores)
            replacements = x_start
        state.buffers["scores"] = scores
        state.buffers["replacements"] = replacements

    def propose_iterates(self, state: AttackState) -> None:
        threat_model = state.threat_model.unmasked
        assert isinstance(threat_model, SupportThreatModel)
        scores = state.threat_model.apply_mask(state.buffers["scores"].clamp_min(_MIN_SCORE))
        support = threat_model.select_support(scores, threat_model.require_eps())
        state.x_adv = state.buffers["replacements"].where(support, state.x)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        buffers = state.buffers
        gradient = normalize_by_max_abs(directions[0])
        progress = state.step / state.steps
        step_size = decay_geometrically(_FIRST_STEP_SIZE, _LAST_STEP_SIZE, progress)
        buffers["replacements"].add_(gradient.sign(), alpha=step_size).clamp_(0, 1)
        score_rate = decay_geometrically(_FIRST_SCORE_RATE, _LAST_SCORE_RATE, progress)
        buffers["scores"].lerp_(gradient * (buffers["replacements"] - state.x), score_rate)
        buffers["is_finished"] = (~buffers["gradient_magnitude"].any()).expand(len(state.x))


def run_sparse_pgd(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None = None,
    views: Sequence[InputTransform] = (),
    x_start: Tensor | None = None,
) -> Tensor:
    """Run sparse PGD.

    Args:
        tracker: Receives the best iterates. Its threat model must be a `SupportThreatModel`.
        sample_indices: The sample of each run.
        objective: The function to maximize.
        steps: The number of steps after the start.
        surrogate: The model to differentiate. Default: the tracker's model.
        views: Input transforms for the gradient.
        x_start: An image for each run, whose support is preferred. Default: random starts.

    Returns:
        The best value of `objective` in each run.
    """
    engine = StepEngine(
        steps=steps + 1, rule=_SparsePGDRule(x_start), objective=objective, views=views, updates=[]
    )
    return engine.run_until_adversarial(tracker, sample_indices, surrogate)
