"""σ-zero (Cinà et al., ICLR 2025), followed by a local search that swaps one changed value at a time.

The paper takes 1,000 steps, with Adam's usual decays, a threshold rate of 0.01 and a last step size of 0.1.
Shorter memories and larger steps reach the same distances in a third of the steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advhub import InputError
from advhub.attacks import (
    AdversarialTracker,
    AttackState,
    Objective,
    QueryResult,
    StepEngine,
    StepRule,
    losses,
    updates,
)
from advhub.models import Model
from advhub.threats import L0ThreatModel, ThreatModel, expand_to_image_dims, normalize_by_max_abs
from advhub_plugins.whitebox.base import PositiveCount, TrackedAttack, submit_projected_images

_SIGMA = 1e-3  # a value counts as half changed at a squared change of this size
_INITIAL_THRESHOLD = 0.3
_THRESHOLD_TRAVEL = 10  # the threshold's rate, times the number of steps
_MAX_THRESHOLD_RATE = 0.1
_LAST_STEP_SIZE = 0.3  # the first is 1
_APPLY_ADAM = updates.adam(beta1=0.8, beta2=0.9)

_SWAP_FRACTION = 0.2  # of the steps
_REMOVAL_NOISE = 0.5  # in units of the mean contribution of a changed unit
_ADDITION_NOISE = 0.3  # relative
_MAX_ACCEPTED_LOSS = 0.3  # in units of the largest gradient value
# A unit that was tried has its gain multiplied by this factor, and then recovers at this rate.
_TRIED_FACTOR = 0.5
_RECOVERY_RATE = 0.05


def _get_l0_model(state: AttackState) -> L0ThreatModel:
    threat_model = state.threat_model.unmasked
    assert isinstance(threat_model, L0ThreatModel)
    return threat_model


@dataclass(frozen=True)
class _SparsestImageRule(StepRule):
    """Starts at `x_sparsest`, and replaces it by each run's sparsest adversarial iterate, or its last."""

    x_sparsest: Tensor

    def initialize_state(self, state: AttackState) -> None:
        state.x_adv = self.x_sparsest[state.run_indices]
        state.buffers["is_feasible"].fill_(False)
        state.buffers["x_sparsest"] = state.x_adv
        state.buffers["min_distance"] = state.x.new_full((len(state.x), 1, 1, 1), torch.inf)

    def record_iterates(self, state: AttackState, distance: Tensor, is_adversarial: Tensor) -> None:
        buffers = state.buffers
        min_distance = buffers["min_distance"].minimum(distance.where(is_adversarial, torch.inf))
        is_sparsest = (min_distance < buffers["min_distance"]) | min_distance.isinf()
        buffers["x_sparsest"] = state.x_adv.where(is_sparsest, buffers["x_sparsest"])
        buffers["min_distance"] = min_distance
        is_stuck = ~buffers["gradient_magnitude"].any()
        buffers["is_finished"] = (min_distance.flatten() <= (state.threat_model.eps or 1)) | is_stuck

    def finalize_rows(self, state: AttackState, indices: Tensor) -> None:
        self.x_sparsest[state.run_indices[indices]] = state.buffers["x_sparsest"][indices]


class _SigmaZeroRule(_SparsestImageRule):
    """Its iterates ignore eps. Under another norm than L0, it counts values and keeps the nearest image."""

    def initialize_state(self, state: AttackState) -> None:
        super().initialize_state(state)
        state.buffers["threshold"] = state.x.new_full((len(state.x), 1, 1, 1), _INITIAL_THRESHOLD)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        threat_model = state.threat_model.unmasked
        counts_pixels = isinstance(threat_model, L0ThreatModel) and threat_model.counts_pixels
        delta = state.x_adv - state.x
        energy = delta.square().sum(1, keepdim=True) if counts_pixels else delta.square()
        is_adversarial = expand_to_image_dims(query.is_adversarial)
        self.record_iterates(state, threat_model.compute_distance(delta), is_adversarial)

        count_gradient = delta.mul_(2 * _SIGMA / energy[0].numel()).div_(energy.add_(_SIGMA).square_())
        gradient = normalize_by_max_abs((directions[0] * ~is_adversarial).sub_(count_gradient))
        decay = (1 + math.cos(math.pi * state.step / state.steps)) / 2
        step_size = _LAST_STEP_SIZE + (1 - _LAST_STEP_SIZE) * decay
        x_next = state.x_adv.add(_APPLY_ADAM(gradient, state), alpha=step_size).clamp_(0, 1)
        threshold_step = min(_THRESHOLD_TRAVEL / state.steps, _MAX_THRESHOLD_RATE) * step_size
        threshold = state.buffers["threshold"].add_(2 * is_adversarial - 1, alpha=threshold_step).clamp_(0, 1)
        magnitudes = (x_next - state.x).abs_()
        if counts_pixels:
            magnitudes = magnitudes.mean(1, keepdim=True)
        state.x_adv = x_next.where(magnitudes >= threshold, state.x)


def _select_highest(scores: Tensor) -> Tensor:
    rows = scores.flatten(1)
    return torch.zeros_like(rows, dtype=torch.bool).scatter_(1, rows.argmax(1, True), True).view(scores.shape)


class _SwapRule(_SparsestImageRule):
    """Restores the least useful unit. Unless the image is adversarial or over eps, it changes another."""

    def initialize_state(self, state: AttackState) -> None:
        super().initialize_state(state)
        threat_model = _get_l0_model(state)
        if threat_model.eps:  # half of the steps must suffice to get within eps
            radius = threat_model.eps + state.steps // 2
            state.x_adv = threat_model.project_images(state.x, state.x_adv, radius)
        buffers = state.buffers
        buffers["x_accepted"] = state.x_adv
        buffers["gradient"] = torch.zeros_like(state.x)
        buffers["value"] = torch.full_like(buffers["min_distance"], -torch.inf)
        buffers["weights"] = torch.ones_like(threat_model.sum_counted_units(state.x))

    def propose_iterates(self, state: AttackState) -> None:
        distance = state.threat_model.compute_distance(state.x_adv - state.x)
        state.buffers["distance"] = distance
        state.buffers["is_feasible"] = distance.flatten() <= (state.threat_model.eps or -1)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        buffers = state.buffers
        is_adversarial = expand_to_image_dims(query.is_adversarial)
        self.record_iterates(state, buffers["distance"], is_adversarial)
        should_shrink = is_adversarial | (buffers["distance"] > (state.threat_model.eps or math.inf))
        value = expand_to_image_dims(query.value)
        tolerance = directions[0].abs().amax((1, 2, 3), keepdim=True)
        tolerance *= state.sample_uniform(0, _MAX_ACCEPTED_LOSS, *value.shape)
        is_accepted = should_shrink | (value >= buffers["value"] - tolerance)
        buffers["x_accepted"] = state.x_adv.where(is_accepted, buffers["x_accepted"])
        buffers["gradient"] = directions[0].where(is_accepted, buffers["gradient"])
        buffers["value"] = value.where(is_accepted, buffers["value"]).masked_fill(should_shrink, -torch.inf)
        state.x_adv = self._swap_units(state, should_shrink)

    def _swap_units(self, state: AttackState, should_shrink: Tensor) -> Tensor:
        buffers = state.buffers
        threat_model = _get_l0_model(state)
        gradient = buffers["gradient"]
        delta = buffers["x_accepted"] - state.x
        extremes = (gradient > 0).to(delta).where(gradient != 0, state.x)
        is_changed = threat_model.sum_counted_units(delta.abs()) > 0
        changed_count = is_changed.sum((1, 2, 3), keepdim=True)
        noise = state.sample_uniform(-1, 1, *is_changed.shape)

        contributions = threat_model.sum_counted_units(gradient * delta)
        noise_scale = (
            _REMOVAL_NOISE * contributions.abs().sum((1, 2, 3), keepdim=True) / changed_count.clamp_min(1)
        )
        contributions += noise * noise_scale * (2 - 1.5 * should_shrink)
        is_removed = _select_highest(contributions.neg_().masked_fill_(~is_changed, -torch.inf)) & is_changed
        is_removed &= should_shrink | (changed_count >= (threat_model.eps or 0))

        weights = buffers["weights"].mul_(1 - _RECOVERY_RATE).add_(_RECOVERY_RATE)
        gains = threat_model.sum_counted_units(gradient * (extremes - state.x))
        gains *= weights * (1 + _ADDITION_NOISE / 2 * noise)
        is_added = _select_highest(gains.masked_fill_(is_changed, -torch.inf)) & ~should_shrink
        buffers["weights"] = weights.where(~is_added, _TRIED_FACTOR * weights)

        is_saturated = is_added | (gradient * delta > 0)
        return extremes.where(is_saturated, buffers["x_accepted"]).where(~is_removed, state.x)


def find_sparse_starts(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None,
    x_start: Tensor,
) -> Tensor:
    """Run σ-zero alone, under any norm. Its large steps cross the plateaus on which L1-APGD stops.

    The arguments are those of `run_sigma_zero`.

    Returns:
        For each run, the nearest adversarial image, or else the last. It may be further than eps.
    """
    rule = _SigmaZeroRule(x_start.clone())
    engine = StepEngine(steps=steps, rule=rule, objective=objective, updates=[])
    engine.run_until_adversarial(tracker, sample_indices, surrogate)
    return rule.x_sparsest


class SigmaZeroResult(NamedTuple):
    """The result of `run_sigma_zero`, with one row for each run.

    Attributes:
        x_sparsest: The sparsest adversarial image, or else the last iterate. It may be further than eps.
        best_values: The best value of the objective within eps; minus infinity without eps.
    """

    x_sparsest: Tensor
    best_values: Tensor


def run_sigma_zero(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None = None,
    x_start: Tensor | None = None,
) -> SigmaZeroResult:
    """Run σ-zero, and then the local search.

    Args:
        tracker: Receives the local search's iterates within eps. Its norm must be L0.
        sample_indices: The sample of each run.
        objective: The function to maximize.
        steps: The steps of both phases together.
        surrogate: The model to differentiate. Default: the tracker's model.
        x_start: An image for each run. Default: the clean images.

    Returns:
        The images and values.
    """
    x_start = tracker.problem.inputs[sample_indices] if x_start is None else x_start
    swap_steps = math.ceil(_SWAP_FRACTION * steps)
    rule = _SwapRule(
        find_sparse_starts(tracker, sample_indices, objective, steps - swap_steps, surrogate, x_start)
    )
    engine = StepEngine(steps=swap_steps, rule=rule, objective=objective, updates=[])
    return SigmaZeroResult(rule.x_sparsest, engine.run_until_adversarial(tracker, sample_indices, surrogate))


@dataclass(frozen=True)
class SigmaZero(TrackedAttack):
    """σ-zero: Adam on a smooth count of the changes, with an adaptive threshold, and then a local search.

    It needs no eps. With one, an image is finished once it is adversarial within eps.

    Args:
        steps: The number of steps, of which the last fifth swap single values. Default: 350.
    """

    steps: PositiveCount = 350

    is_minimum_norm = True

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require an L0 threat model, with or without eps."""
        if not isinstance(threat_model.unmasked, L0ThreatModel):
            raise InputError(
                f"sigma-zero supports norm='l0' and 'l0-pixels', not norm={threat_model.norm!r}."
            )

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Minimize each active sample's distance, and submit the result projected into eps."""
        tracker.stage = "sigma-zero"
        sample_indices = tracker.active_indices
        objective = tracker.make_objective(losses.margin, sample_indices)
        result = run_sigma_zero(tracker, sample_indices, objective, self.steps)
        submit_projected_images(tracker, sample_indices, result.x_sparsest)
