"""Fast Minimum-Norm (Pintor et al., NeurIPS 2021)."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from advhub import InputError
from advhub.attacks import (
    AdversarialTracker,
    AttackState,
    QueryResult,
    StepEngine,
    StepRule,
    losses,
)
from advhub.threats import (
    L2ThreatModel,
    SupportThreatModel,
    ThreatModel,
    compute_batch_norms,
    expand_to_image_dims,
    remove_blocked_values,
)
from advhub_plugins.whitebox.base import PositiveCount, TrackedAttack, submit_projected_images

_DEFAULT_STEP_SIZES = {math.inf: 10.0}  # by the norm's order; 1 for the others
_EXACTLY_PROJECTED_ORDERS = (1, 2, math.inf)
_FINAL_GAMMA = 0.001
_FINAL_STEP_FRACTION = 0.01


@dataclass(frozen=True)
class _FMNRule(StepRule):
    """Writes the nearest adversarial iterate of each run, or else its last, to `x_nearest`."""

    initial_step_size: float
    initial_gamma: float
    x_nearest: Tensor

    is_capturable = True

    def initialize_state(self, state: AttackState) -> None:
        state.buffers["is_feasible"].fill_(False)  # the iterates ignore eps
        state.buffers["x_nearest"] = state.x
        for name in ("radius", "min_distance", "growth", "shrinkage", "step_size"):
            state.buffers[name] = state.x.new_full((len(state.x), 1, 1, 1), torch.inf)

    def prepare_step(self, state: AttackState) -> None:
        decay = (1 + math.cos(math.pi * state.step / state.steps)) / 2
        gamma = _FINAL_GAMMA + (self.initial_gamma - _FINAL_GAMMA) * decay
        step_fraction = _FINAL_STEP_FRACTION + (1 - _FINAL_STEP_FRACTION) * decay
        state.buffers["growth"].fill_(1 + gamma)
        state.buffers["shrinkage"].fill_(1 - gamma)
        state.buffers["step_size"].fill_(self.initial_step_size * step_fraction)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        buffers = state.buffers
        threat_model = state.threat_model
        delta = state.x_adv - state.x
        distance = threat_model.compute_distance(delta)
        is_adversarial = expand_to_image_dims(query.is_adversarial)
        min_distance = buffers["min_distance"].minimum(distance.where(is_adversarial, torch.inf))
        never_succeeded = min_distance.isinf()
        is_nearest = (is_adversarial & (distance <= min_distance)) | never_succeeded
        buffers["x_nearest"] = state.x_adv.where(is_nearest, buffers["x_nearest"])
        buffers["min_distance"] = min_distance
        if threat_model.eps:
            buffers["is_finished"] = min_distance.flatten() <= threat_model.eps

        # Until the first success, a linear model of the margin estimates the distance to the boundary.
        gradient = remove_blocked_values(directions[0], state.x_adv if threat_model.is_sparse else None)
        gradient_norm = compute_batch_norms(gradient, threat_model.dual_order).clamp_min(1e-20)
        boundary_distance = distance + expand_to_image_dims(query.value).abs() / gradient_norm
        larger_radius = boundary_distance.where(never_succeeded, buffers["radius"]) * buffers["growth"]
        smaller_radius = min_distance.minimum(buffers["radius"] * buffers["shrinkage"])
        buffers["radius"] = smaller_radius.where(is_adversarial, larger_radius).clamp(max=state.x[0].numel())

        if threat_model.order in _EXACTLY_PROJECTED_ORDERS:
            delta += buffers["step_size"] * L2ThreatModel().normalize_direction(gradient)
        else:
            # Gradient steps converge to the nearest point only under the Euclidean projection, which a
            # plugin may not have. Steepest steps do so under rescaling, which any norm permits.
            direction = threat_model.get_ascent_direction(remove_blocked_values(gradient, state.x_adv))
            delta += buffers["step_size"] * L2ThreatModel().normalize_direction(direction)
            delta = (state.x + delta).clamp_(0, 1).sub_(state.x)
            delta *= (buffers["radius"] / threat_model.compute_distance(delta).clamp_min(1e-30)).clamp_(max=1)
        if threat_model.is_sparse:  # clipping afterwards would waste much of the radius
            state.x_adv = threat_model.project_images(state.x, delta.add_(state.x), buffers["radius"])
        else:
            state.x_adv = (state.x + threat_model.project_perturbation(delta, buffers["radius"])).clamp_(0, 1)

    def finalize_rows(self, state: AttackState, indices: Tensor) -> None:
        self.x_nearest[state.run_indices[indices]] = state.buffers["x_nearest"][indices]


@dataclass(frozen=True)
class FMN(TrackedAttack):
    """Fast Minimum-Norm: each image's radius shrinks while it is adversarial, and grows while it is not.

    It needs no eps. With one, an image is finished once it is adversarial within eps.

    Args:
        steps: The number of steps. Default: 100.
        step_size: The first step's L2 length, for pixels in [0, 1]. Default: 10 under L∞, else 1.
        gamma: The first relative change of the radius. Default: 0.05.
    """

    steps: PositiveCount = 100
    step_size: Annotated[float, Field(gt=0)] | None = None
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.05

    is_minimum_norm = True

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Accept any norm ball, with or without eps."""
        if isinstance(threat_model.unmasked, SupportThreatModel):
            raise InputError(
                f"fmn needs a norm ball, not norm={threat_model.norm!r}. Under L0, use sigma-zero."
            )

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Minimize each active sample's distance, and submit the result projected into eps."""
        tracker.stage = "fmn"
        sample_indices = tracker.active_indices
        objective = tracker.make_objective(losses.margin, sample_indices)
        step_size = self.step_size or _DEFAULT_STEP_SIZES.get(tracker.problem.threat_model.order, 1.0)
        rule = _FMNRule(step_size, self.gamma, tracker.problem.inputs[sample_indices])
        engine = StepEngine(steps=self.steps, rule=rule, objective=objective, updates=[])
        engine.run_until_adversarial(tracker, sample_indices)
        submit_projected_images(tracker, sample_indices, rule.x_nearest)
