"""The loop of all iterative attacks: evaluate the iterates, turn gradients into directions, and move.

A step reads no tensor on the host and changes no shape. Between steps, the engine passes new adversarial
examples to the tracker, and removes the finished rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advhub.attacks import losses
from advhub.attacks.state import (
    AttackState,
    BatchContext,
    Estimator,
    Gradient,
    InputTransform,
    Loss,
    ModelLoss,
    Objective,
    Update,
)
from advhub.attacks.step_executor import StepExecutor
from advhub.attacks.tracker import AdversarialTracker, QueryResult
from advhub.attacks.updates import steepest
from advhub.models import Model
from advhub.runtime import backpropagate_to_input, get_bucket_size, get_max_batch_size
from advhub.threats import expand_to_image_dims

EnsembleMode = Literal["fused", "cycle", "each"]

# Steps between synchronizations with a GPU. On a CPU, reading a tensor costs nothing, so it is 1.
_GPU_SYNC_INTERVAL = 5
# A tracked run holds the state of at most this many batches at once.
_BATCHES_PER_GROUP = 4


class StepRule:
    """Moves the iterates. Subclasses keep their per-row state in `state.buffers`.

    `propose_iterates` and `apply_directions` are part of a step, and must not read a tensor on the host.
    Two buffers are shared with the engine: a rule clears `is_feasible` while a row is outside the threat
    model, which suspends its tracking, and sets `is_finished` to have a row removed.
    """

    @property
    def is_capturable(self) -> bool:
        """Whether every step from the third on launches the same kernels, so that a CUDA graph can replay it.

        All that depends on `state.step` is then in `prepare_step`, and no step draws random numbers. The
        same must hold for the objective that the rule is used with.
        """
        return False

    def initialize_state(self, state: AttackState) -> None:
        """Set the first iterates and the buffers of `state`."""

    def prepare_step(self, state: AttackState) -> None:
        """Write the values that depend on `state.step`, such as a scheduled step size, into buffers."""

    def propose_iterates(self, state: AttackState) -> None:
        """Change `state.x_adv` before it is evaluated."""

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        """Update the state after `state.x_adv` was evaluated.

        Args:
            state: The engine's state.
            directions: The output of the updates: one tensor, one for each member in the ensemble mode
                `each`, or none without a loss.
            query: The model's answer for `state.x_adv`, or `None` in a run without a tracker.
        """

    def finalize_rows(self, state: AttackState, indices: Tensor) -> None:
        """Read the results of the rows at `indices`, which are about to be removed from `state`."""


class _Tracking(NamedTuple):
    """Connects runs to a tracker. The tensors have one row for each run, indexed by `run_indices`."""

    tracker: AdversarialTracker
    sample_indices: Tensor
    best_values: Tensor
    is_surrogate: bool


@dataclass(frozen=True, kw_only=True)
class StepEngine:
    """An attack loop assembled from parts.

    Attributes:
        steps: The number of evaluations of each row.
        rule: Moves the iterates.
        loss: The function to maximize, of logits and labels or of the model.
        objective: An alternative to `loss` that also sees the alarm, and may differ between runs. With
            neither, no gradient is computed.
        views: Input transforms, applied in order.
        estimators: Gradient estimators, outermost first.
        updates: Turn the gradient into a direction, in order.
        ensemble_mode: `fused` differentiates the source as a whole, `cycle` one member in each step, and
            `each` every member with its own buffers.
    """

    steps: int
    rule: StepRule
    loss: Loss | ModelLoss | None = None
    objective: Objective | None = None
    views: Sequence[InputTransform] = ()
    estimators: Sequence[Estimator] = ()
    updates: Sequence[Update] = (steepest,)
    ensemble_mode: EnsembleMode = "fused"

    def run_all_steps(self, state: AttackState) -> AttackState:
        """Run every step on every row, with no host synchronization.

        Args:
            state: The initial state. It is modified.

        Returns:
            The final state. Its buffer `gradient_magnitude` is zero for a row that never had a gradient,
            and not finite for one that had a NaN or infinite gradient.
        """
        self._initialize_state(state)
        executor = StepExecutor(self._is_capturable())
        for step, models in zip(range(self.steps), self._schedule_models(state.model), strict=False):
            state.step = step
            self.rule.prepare_step(state)
            executor.execute_step(state, partial(self._run_step, state, models, None))
        return state

    def run_until_adversarial(
        self,
        tracker: AdversarialTracker,
        sample_indices: Tensor,
        surrogate: Model | None = None,
        step_size: float = 0.0,
    ) -> Tensor:
        """Run with best-point tracking. All runs of a sample stop as soon as one of them succeeds.

        Args:
            tracker: Receives the best iterates.
            sample_indices: The sample of each run. A sample may have several runs.
            surrogate: The model to differentiate. Default: the tracker's model, which always judges.
            step_size: The initial `state.step_size`.

        Returns:
            The highest value of the objective, or else of the margin, at a feasible iterate of each run.
        """
        x = tracker.problem.inputs
        best_values = x.new_full((len(sample_indices),), -torch.inf)
        is_surrogate = surrogate not in (None, tracker.problem.model)
        tracking = _Tracking(tracker, sample_indices, best_values, is_surrogate)
        all_runs = torch.arange(len(sample_indices), device=x.device)
        for group in all_runs.split(_BATCHES_PER_GROUP * get_max_batch_size(x)):
            run_indices = group[tracker.is_active[sample_indices[group]]]
            if len(run_indices):
                state = tracker.create_state(sample_indices[run_indices], surrogate)
                state.run_indices = run_indices
                state.step_size = step_size
                self._run_group(state, tracking)
        return best_values

    def _is_capturable(self) -> bool:
        """Return whether all parts are known to be pure tensor code. Users' own parts may not be."""
        has_plain_loss = self.loss is None or getattr(self.loss, "__module__", "") == losses.__name__
        return (
            self.rule.is_capturable
            and has_plain_loss
            and not (self.views or self.estimators)
            and self.ensemble_mode == "fused"
            and all(getattr(update, "is_capturable", False) for update in self.updates)
        )

    def _initialize_state(self, state: AttackState) -> None:
        state.steps = self.steps
        state.buffers["gradient_magnitude"] = state.x.new_zeros(len(state.x))
        state.buffers["is_feasible"] = torch.ones_like(state.y, dtype=torch.bool)
        state.buffers["is_finished"] = torch.zeros_like(state.y, dtype=torch.bool)
        self.rule.initialize_state(state)

    def _run_group(self, state: AttackState, tracking: _Tracking) -> None:
        self._initialize_state(state)
        state.buffers["best_value"] = state.x.new_full((len(state.x),), -torch.inf)
        state.buffers["candidate"] = state.x
        state.buffers["candidate_margin"] = state.buffers["best_value"].clone()
        state.buffers["is_adversarial"] = torch.zeros_like(state.y, dtype=torch.bool)
        # Finished and reported, but not yet removed.
        state.buffers["is_retired"] = torch.zeros_like(state.y, dtype=torch.bool)
        executor = StepExecutor(self._is_capturable())
        sync_interval = _GPU_SYNC_INTERVAL if _is_on_accelerator(state) else 1
        for step, models in zip(range(self.steps), self._schedule_models(state.model), strict=False):
            state.step = step
            self.rule.prepare_step(state)
            executor.execute_step(state, partial(self._run_step, state, models, tracking))
            is_last_step = step == self.steps - 1
            if is_last_step or (step + 1) % sync_interval == 0:
                state = self._remove_finished_rows(state, tracking, is_last_step)
                if not len(state.x):
                    return

    def _schedule_models(self, model: Model) -> Iterator[list[Model]]:
        """Yield the models to differentiate in each step."""
        weights, members = zip(*model.members, strict=True)
        if self.ensemble_mode != "cycle":
            yield from repeat(list(members) if self.ensemble_mode == "each" else [model])
        credits = np.zeros(len(members))
        while True:  # weighted round robin
            credits += weights
            member_index = int(credits.argmax())
            credits[member_index] -= 1
            yield [members[member_index]]

    def _run_step(self, state: AttackState, models: list[Model], tracking: _Tracking | None) -> None:
        self.rule.propose_iterates(state)
        state.x_adv = state.threat_model.apply_mask(state.x_adv, state.x)
        source = state.model
        query = None
        # Without transforms, one pass yields both the gradient and the verdict on the iterates.
        shares_pass = not (self.loss or self.views or self.estimators) and self.ensemble_mode == "fused"
        if tracking:
            sample_indices = tracking.sample_indices[state.run_indices]
            query = tracking.tracker.query_model(
                sample_indices,
                state.x_adv,
                self.objective if shares_pass else None,
                source,
                state.run_indices,
            )
            if self.objective and not shares_pass:
                query = query._replace(value=self.objective(*source.screen(state.x_adv), state.run_indices))
            _track_iterates(state, query)

        directions = []
        for member_index, model in enumerate(models if self.loss or self.objective else ()):
            state.model = model
            state.member_index = member_index
            gradient = query.gradient if query and shares_pass else self._estimate_gradient(state)
            direction = _zero_non_finite_rows(
                state.threat_model.apply_mask(gradient), state.member_buffers[0]
            )
            for update in self.updates:
                direction = update(direction, state)
            directions.append(direction)
        state.model = source
        state.member_index = 0
        self.rule.apply_directions(state, directions, query)

    def _estimate_gradient(self, state: AttackState) -> Tensor:
        estimate: Gradient = self._compute_gradient
        for estimator in reversed(self.estimators):
            estimate = partial(estimator, estimate)
        rows = torch.arange(len(state.x), device=state.x.device)
        return estimate(state.x_adv, BatchContext(state, rows, torch.zeros_like(rows)))

    def _compute_gradient(self, images: Tensor, batch: BatchContext) -> Tensor:
        pass_count = self.loss.pass_count if isinstance(self.loss, ModelLoss) else 1
        batch_size = max(get_max_batch_size(images) // pass_count, 1)
        if len(images) <= batch_size:
            return self._compute_batch_gradient(images, batch)
        parts = batch.split_batches(images, batch_size)
        return torch.cat([self._compute_batch_gradient(*part) for part in parts])

    @torch.enable_grad()
    def _compute_batch_gradient(self, images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        leaf = images.detach().requires_grad_()
        transformed = leaf
        for view in self.views:
            transformed = view(transformed, batch)
        original_size = (images.shape[2], images.shape[3])
        if isinstance(self.loss, ModelLoss):
            terms = self.loss.get_loss_terms(state.model)
            values = [(weight, self.loss(model, transformed, batch)) for weight, model in terms]
        elif self.loss:
            y = state.y[batch.sample_index]
            values = [
                (weight, self.loss(model(transformed, original_size), y, state.targeted))
                for weight, model in state.model.get_loss_terms()
            ]
        else:
            assert self.objective
            logits, alarm = state.model.screen(transformed, original_size)
            values = [(1, self.objective(logits, alarm, state.run_indices[batch.sample_index]))]
        weighted = [value if weight == 1 else weight * value for weight, value in values]
        return backpropagate_to_input(torch.stack(weighted) if len(weighted) > 1 else weighted[0], leaf)

    def _remove_finished_rows(
        self, state: AttackState, tracking: _Tracking, is_last_step: bool
    ) -> AttackState:
        buffers = state.buffers
        tracker = tracking.tracker
        is_promising = buffers["candidate_margin"] > 0 if tracking.is_surrogate else buffers["is_adversarial"]
        if not (is_last_step or ((is_promising | buffers["is_finished"]) & ~buffers["is_retired"]).any()):
            return state

        sample_indices = tracking.sample_indices[state.run_indices]
        tracker.attribute_passes(sample_indices)
        tracking.best_values[state.run_indices] = buffers["best_value"]
        is_finished = buffers["is_finished"] | buffers["is_retired"] | is_last_step
        has_candidate = (buffers["candidate_margin"] > -torch.inf) & ~buffers["is_retired"]
        is_reported = (is_promising | is_finished) & has_candidate
        reported = is_reported.nonzero()[:, 0]
        if tracking.is_surrogate:
            tracker.submit_candidates(sample_indices[reported], buffers["candidate"][reported])
        else:
            tracker.has_nonzero_gradient[sample_indices[buffers["gradient_magnitude"] > 0]] = True
            tracker.record_candidates(
                sample_indices[reported],
                buffers["candidate"][reported],
                buffers["candidate_margin"][reported],
                buffers["is_adversarial"][reported],
            )
        # A row whose candidate the unmodified model did not confirm goes on with a new candidate.
        buffers["candidate_margin"].masked_fill_(is_reported, -torch.inf)
        buffers["is_adversarial"].fill_(False)

        is_finished |= ~tracker.is_active[sample_indices]
        finished = is_finished.nonzero()[:, 0]
        remaining_count = len(state.x) - len(finished)
        # On a GPU, a new shape needs a new CUDA graph, and pays only if it fits a smaller bucket.
        is_same_bucket = remaining_count and get_bucket_size(remaining_count) == get_bucket_size(len(state.x))
        if not len(finished) or (_is_on_accelerator(state) and is_same_bucket):
            buffers["is_retired"] = is_finished
            return state
        self.rule.finalize_rows(state, finished)
        return state.select_rows((~is_finished).nonzero()[:, 0])


def _is_on_accelerator(state: AttackState) -> bool:
    return not state.x.is_cpu


def _zero_non_finite_rows(gradient: Tensor, buffers: dict[str, Tensor]) -> Tensor:
    """Replace gradients that contain NaN or infinity by zeros, and accumulate each row's magnitude."""
    magnitude = gradient.amax((1, 2, 3)).maximum(-gradient.amin((1, 2, 3)))
    buffers["gradient_magnitude"] += magnitude
    if gradient.is_cpu and math.isfinite(magnitude.sum()):  # saves a pass, and needs no synchronization
        return gradient
    return gradient.where(expand_to_image_dims(magnitude.isfinite()), 0)


def _track_iterates(state: AttackState, query: QueryResult) -> None:
    """Keep each row's best feasible iterate until the next synchronization, preferring adversarial ones."""
    buffers = state.buffers
    is_feasible = buffers["is_feasible"]
    buffers["best_value"] = buffers["best_value"].maximum(query.value.where(is_feasible, -torch.inf))
    is_higher = query.margin > buffers["candidate_margin"]
    is_better = is_feasible & torch.where(
        query.is_adversarial == buffers["is_adversarial"], is_higher, query.is_adversarial
    )
    buffers["candidate"] = state.x_adv.where(expand_to_image_dims(is_better), buffers["candidate"])
    buffers["candidate_margin"] = query.margin.where(is_better, buffers["candidate_margin"])
    buffers["is_adversarial"] = query.is_adversarial.where(is_better, buffers["is_adversarial"])
