"""L1-APGD (Croce and Hein, ICML 2021): sparse steps, projected exactly onto the L1 ball within [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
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
from advhub.threats import (
    compute_batch_norms,
    expand_to_image_dims,
    project_onto_l1_box,
    remove_blocked_values,
)

# The radius in units of eps, from each fraction of the steps on.
_RADIUS_SCHEDULE = {0.0: 3, 0.3: 2, 0.6: 1}
_INITIAL_SPARSITY = 0.2  # the fraction of the values that a step moves
_SPARSITY_DIVISOR = 1.5
_CHECKPOINT_FRACTION = 0.04  # of the steps
_MIN_SUPPORT_RATIO = 0.95  # a support that shrank more resets the step size
_STEP_SIZE_DIVISOR = 1.5
_MIN_STEP_SIZE = 0.1  # in units of the radius
_WARM_STEP_SIZE = 0.4
_PROJECTION_ITERATIONS = 10  # a step needs a permitted point, not the very nearest


def _count_changed_values(x_adv: Tensor, x: Tensor) -> Tensor:
    return (x_adv != x).sum((1, 2, 3), keepdim=True, dtype=x.dtype)


def _compute_sparse_direction(gradient: Tensor, moved_counts: Tensor) -> Tensor:
    """Return equal steps of total length 1 on the `moved_counts` largest values of each gradient."""
    magnitudes = gradient.abs()
    max_count = int(_INITIAL_SPARSITY * magnitudes[0].numel()) + 1
    if gradient.is_cpu:  # reading a tensor costs nothing there, and a short list is much faster
        max_count = min(max_count, int(moved_counts.max()) + 1)
    largest = magnitudes.flatten(1).topk(max_count).values
    thresholds = largest.gather(1, moved_counts.long().view(-1, 1).sub(1).clamp(0, max_count - 1))
    signs = gradient.sign().mul_(magnitudes >= expand_to_image_dims(thresholds))
    return signs.div_(compute_batch_norms(signs, 1).clamp_min(1))


@dataclass(frozen=True)
class _L1APGDRule(StepRule):
    """Each radius has its own phase, which starts from the best point of the previous one."""

    radius_factors: dict[int, int]  # by the first step of the phase
    x_start: Tensor | None

    def initialize_state(self, state: AttackState) -> None:
        if self.x_start is None:
            noise = torch.empty_like(state.x).normal_(generator=state.generator)
            state.buffers["x_best"] = state.x + state.threat_model.apply_mask(noise)
        else:
            state.buffers["x_best"] = self.x_start[state.run_indices]

    def prepare_step(self, state: AttackState) -> None:
        if state.step in self.radius_factors:
            self._start_phase(state, self.radius_factors[state.step])
        elif state.step % max(round(_CHECKPOINT_FRACTION * state.steps), 1) == 0:
            self._adapt_step(state)

    def _start_phase(self, state: AttackState, radius_factor: int) -> None:
        buffers = state.buffers
        radius = radius_factor * state.threat_model.require_eps()
        state.x_adv = project_onto_l1_box(state.x, buffers["x_best"].clone(), radius)
        support_size = _count_changed_values(state.x_adv, state.x)
        is_cold = state.step == 0 and self.x_start is None
        step_size = radius * (1 if self.x_start is None else _WARM_STEP_SIZE)
        buffers["is_feasible"].fill_(radius_factor == 1)
        buffers["radius"] = torch.full_like(support_size, radius)
        buffers["step_size"] = torch.full_like(support_size, step_size)
        buffers["phase_value"] = torch.full_like(support_size, -torch.inf)
        buffers["support_size"] = support_size
        buffers["moved_count"] = support_size / _SPARSITY_DIVISOR
        if is_cold:
            buffers["moved_count"].fill_(_INITIAL_SPARSITY * state.x[0].numel())

    def _adapt_step(self, state: AttackState) -> None:
        buffers = state.buffers
        support_size = _count_changed_values(buffers["x_best"], state.x)
        has_shrunk = support_size < _MIN_SUPPORT_RATIO * buffers["support_size"]
        smaller_step = (buffers["step_size"] / _STEP_SIZE_DIVISOR).maximum(_MIN_STEP_SIZE * buffers["radius"])
        buffers["step_size"] = buffers["radius"].where(has_shrunk, smaller_step)
        buffers["moved_count"] = support_size / _SPARSITY_DIVISOR
        buffers["support_size"] = support_size
        buffers["should_restart"] = has_shrunk

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        buffers = state.buffers
        x_adv = state.x_adv
        gradient = remove_blocked_values(directions[0], x_adv)
        value = expand_to_image_dims(query.value)
        is_better = value > buffers["phase_value"]
        buffers["phase_value"] = value.where(is_better, buffers["phase_value"])
        buffers["x_best"] = x_adv.where(is_better, buffers["x_best"])
        buffers["best_gradient"] = gradient.where(is_better, buffers.get("best_gradient", gradient))
        if "should_restart" in buffers:
            should_restart = buffers.pop("should_restart")
            x_adv = buffers["x_best"].where(should_restart, x_adv)
            gradient = buffers["best_gradient"].where(should_restart, gradient)
        direction = _compute_sparse_direction(gradient, buffers["moved_count"])
        x_next = x_adv.addcmul(buffers["step_size"], direction)
        state.x_adv = project_onto_l1_box(state.x, x_next, buffers["radius"], _PROJECTION_ITERATIONS)
        buffers["is_finished"] = (~buffers["gradient_magnitude"].any()).expand(len(state.x))


def run_l1_apgd(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None = None,
    views: Sequence[InputTransform] = (),
    x_start: Tensor | None = None,
) -> Tensor:
    """Run L1-APGD.

    Args:
        tracker: Receives the best iterates within eps. Its norm must be L1.
        sample_indices: The sample of each run.
        objective: The function to maximize.
        steps: The number of steps after the start.
        surrogate: The model to differentiate. Default: the tracker's model.
        views: Input transforms for the gradient.
        x_start: An image for each run, which is refined within eps. Default: random starts at 3 eps.

    Returns:
        The best value of `objective` within eps in each run.
    """
    schedule = _RADIUS_SCHEDULE if x_start is None else {0.0: 1}
    radius_factors = {int(fraction * steps): factor for fraction, factor in schedule.items()}
    engine = StepEngine(
        steps=steps + 1,
        rule=_L1APGDRule(radius_factors, x_start),
        objective=objective,
        views=views,
        updates=[],
    )
    return engine.run_until_adversarial(tracker, sample_indices, surrogate)
