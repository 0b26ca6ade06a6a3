"""Fast Adaptive Boundary attack (Croce and Hein, ICML 2020): projections onto the linearized boundary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advhub.attacks import AdversarialTracker, AttackState, Objective, QueryResult, StepEngine, StepRule
from advhub.models import Model
from advhub.threats import ThreatModel, expand_to_image_dims

_MAX_BIAS = 0.1  # towards the clean image; alpha_max in the paper
_OVERSHOOT = 1.05  # eta in the paper
_BACKWARD_FACTOR = 0.9  # beta in the paper
_NEWTON_ITERATIONS = 3


def _sum_pixels(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def project_onto_hyperplane(x: Tensor, normal: Tensor, offset: Tensor, threat_model: ThreatModel) -> Tensor:
    """Find the shortest step that changes a linear function by `offset` and keeps the pixels in [0, 1].

    The change is concave in the length of a clipped steepest step, so Newton's method approaches the length
    from below.

    Args:
        x: The images.
        normal: The gradient of the linear function.
        offset: The required change, with the shape (N, 1, 1, 1).
        threat_model: Defines the length of a step.

    Returns:
        The step for each image. It falls short where the pixel range does not permit the change.
    """
    normal = normal * offset.sign()
    direction = threat_model.get_ascent_direction(normal, x)
    slopes = normal * direction
    length = torch.zeros_like(offset)
    x_moved = x
    is_unclipped = x != (normal > 0)
    for _ in range(_NEWTON_ITERATIONS):
        remainder = offset.abs() - _sum_pixels(normal * (x_moved - x))
        length = length + (remainder / _sum_pixels(slopes * is_unclipped)).nan_to_num_(0, 0, 0)
        x_unclipped = x.addcmul(length, direction)
        x_moved = x_unclipped.clamp(0, 1)
        is_unclipped = x_moved == x_unclipped
    return x_moved - x


@dataclass(frozen=True)
class _FABRule(StepRule):
    """Writes the adversarial iterate nearest to the clean image, or else the last, to `x_nearest`."""

    x_nearest: Tensor

    is_capturable = True

    def initialize_state(self, state: AttackState) -> None:
        noise = state.threat_model.sample_perturbation(state.x, state.generator)
        state.x_adv = state.project(state.x + noise / 2)
        state.buffers["x_nearest"] = state.x
        state.buffers["min_distance"] = state.x.new_full((len(state.x), 1, 1, 1), torch.inf)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        buffers = state.buffers
        threat_model = state.threat_model
        (gradient,) = directions
        value = expand_to_image_dims(query.value)
        delta = state.x_adv - state.x
        distance = threat_model.compute_distance(delta).where(value > 0, torch.inf)
        buffers["x_nearest"] = state.x_adv.where(distance <= buffers["min_distance"], buffers["x_nearest"])
        buffers["min_distance"] = buffers["min_distance"].minimum(distance)

        step = project_onto_hyperplane(state.x_adv, gradient, -value, threat_model)
        clean_step = project_onto_hyperplane(
            state.x, gradient, _sum_pixels(gradient * delta) - value, threat_model
        )
        length = threat_model.compute_distance(step)
        bias = (length / (length + threat_model.compute_distance(clean_step))).nan_to_num_(0)
        delta = (delta + _OVERSHOOT * step).lerp_(_OVERSHOOT * clean_step, bias.clamp_(max=_MAX_BIAS))
        delta = delta.where(value <= 0, _BACKWARD_FACTOR * (state.x_adv - state.x))
        state.x_adv = delta.add_(state.x).clamp_(0, 1)
        new_distance = threat_model.compute_distance(state.x_adv - state.x).flatten()
        buffers["is_feasible"] = new_distance <= threat_model.require_eps()
        buffers["is_finished"] = buffers["gradient_magnitude"] == 0

    def finalize_rows(self, state: AttackState, indices: Tensor) -> None:
        self.x_nearest[state.run_indices[indices]] = state.buffers["x_nearest"][indices]


def run_fab(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None = None,
) -> Tensor:
    """Run FAB from random starts. Only the iterates within eps are tracked.

    Args:
        tracker: Receives the best iterates within eps.
        sample_indices: The sample of each run.
        objective: A function that is 0 on the decision boundary, and positive beyond it.
        steps: The number of steps.
        surrogate: The model to differentiate. Default: the tracker's model.

    Returns:
        For each run, the nearest image beyond the boundary, or else the last. It may be further than eps.
    """
    rule = _FABRule(tracker.problem.inputs[sample_indices])
    engine = StepEngine(steps=steps, rule=rule, objective=objective, updates=[])
    engine.run_until_adversarial(tracker, sample_indices, surrogate)
    return rule.x_nearest
