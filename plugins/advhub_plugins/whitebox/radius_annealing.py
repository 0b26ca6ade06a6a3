"""Gradient steps in a ball whose radius shrinks to eps.

Adversarial training leaves plateaus and local maxima near an image, which stop a search that starts there.
"""

from torch import Tensor

from advhub.attacks import (
    AdversarialTracker,
    AttackState,
    Objective,
    QueryResult,
    StepEngine,
    StepRule,
    updates,
)
from advhub.models import Model
from advhub_plugins.whitebox.base import decay_geometrically

_INITIAL_RADIUS = 3  # in units of eps
_ANNEALING_FRACTION = 0.7  # of the steps, after which the radius is eps
# Step sizes, in units of the radius.
_FIRST_STEP_SIZE = 1.5
_LAST_STEP_SIZE = 0.1


def _compute_radius(state: AttackState, step: int) -> float:
    progress = min(1, step / (_ANNEALING_FRACTION * state.steps))
    radius = state.threat_model.require_eps() * (_INITIAL_RADIUS - (_INITIAL_RADIUS - 1) * progress)
    return min(radius, state.threat_model.get_max_eps(state.x))


class _RadiusAnnealingRule(StepRule):
    is_capturable = True

    def initialize_state(self, state: AttackState) -> None:
        initial_ball = state.threat_model.with_eps(_compute_radius(state, 0))
        state.x_adv = (state.x + initial_ball.sample_perturbation(state.x, state.generator)).clamp_(0, 1)
        state.buffers["radius"] = state.x.new_empty(len(state.x), 1, 1, 1)
        state.buffers["step_size"] = state.x.new_empty(len(state.x), 1, 1, 1)

    def prepare_step(self, state: AttackState) -> None:
        radius = _compute_radius(state, state.step + 1)
        relative_step_size = decay_geometrically(_FIRST_STEP_SIZE, _LAST_STEP_SIZE, state.step / state.steps)
        state.buffers["is_feasible"].fill_(
            _compute_radius(state, state.step) <= state.threat_model.require_eps()
        )
        state.buffers["radius"].fill_(radius)
        state.buffers["step_size"].fill_(radius * relative_step_size)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        buffers = state.buffers
        delta = state.x_adv.addcmul(buffers["step_size"], directions[0]).clamp_(0, 1).sub_(state.x)
        state.x_adv = (
            state.threat_model.project_perturbation(delta, buffers["radius"]).add_(state.x).clamp_(0, 1)
        )
        buffers["is_finished"] = (~buffers["gradient_magnitude"].any()).expand(len(state.x))


def run_radius_annealing(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None = None,
) -> Tensor:
    """Run gradient ascent from random starts in a ball of 3 eps, which shrinks to eps.

    Args:
        tracker: Receives the best iterates within eps.
        sample_indices: The sample of each run.
        objective: The function to maximize.
        steps: The number of steps.
        surrogate: The model to differentiate. Default: the tracker's model.

    Returns:
        The best value of `objective` within eps in each run.
    """
    engine = StepEngine(
        steps=steps, rule=_RadiusAnnealingRule(), objective=objective, updates=[updates.steepest_in_range]
    )
    return engine.run_until_adversarial(tracker, sample_indices, surrogate)
