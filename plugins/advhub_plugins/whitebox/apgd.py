"""Auto-PGD (Croce and Hein, ICML 2020): gradient steps with momentum, halved when progress stalls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
    losses,
    updates,
)
from advhub.models import Model
from advhub.threats import L1ThreatModel, SupportThreatModel, expand_to_image_dims
from advhub_plugins.whitebox.base import NonNegativeCount, PositiveCount, TrackedAttack
from advhub_plugins.whitebox.l1_apgd import run_l1_apgd
from advhub_plugins.whitebox.sparse_pgd import run_sparse_pgd

_MOMENTUM = 0.25
# The first step size, in units of eps, from a random start and from a specified one.
_COLD_STEP_SIZE = 2
_WARM_STEP_SIZE = 0.25
# The step size halves unless the objective increased in more than this fraction of an interval's steps.
_MIN_INCREASE_FRACTION = 0.75


def _list_checkpoints(steps: int) -> dict[int, int]:
    """Return the steps after which the step size may halve, each with the preceding interval's length."""
    checkpoints = {}
    interval = max(int(0.22 * steps), 1)
    step = interval
    while step < steps:
        checkpoints[step] = interval
        interval = max(interval - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        step += interval
    return checkpoints


@dataclass(frozen=True)
class _APGDRule(StepRule):
    """Step 0 evaluates the random start. Each later step moves, and then evaluates."""

    checkpoints: dict[int, int]
    x_start: Tensor | None

    is_capturable = True

    def initialize_state(self, state: AttackState) -> None:
        threat_model = state.threat_model
        eps = threat_model.require_eps()
        if self.x_start is None:
            noise = threat_model.sample_perturbation(state.x, state.generator)
            state.x_adv = state.project(state.x + eps * threat_model.normalize_direction(noise))
            step_size = _COLD_STEP_SIZE * eps
        else:
            state.x_adv = state.project(self.x_start[state.run_indices])
            step_size = _WARM_STEP_SIZE * eps
        state.buffers["step_size"] = state.x.new_full((len(state.x),), step_size)
        state.buffers["increase_count"] = state.x.new_zeros(len(state.x))
        state.buffers["was_halved"] = torch.ones_like(state.y, dtype=torch.bool)

    def prepare_step(self, state: AttackState) -> None:
        interval = self.checkpoints.get(state.step - 1)
        if interval is None:
            return
        buffers = state.buffers
        is_oscillating = buffers["increase_count"] <= _MIN_INCREASE_FRACTION * interval
        is_stalled = ~buffers["was_halved"] & (buffers["best_value"] <= buffers["checkpoint_value"])
        should_halve = is_oscillating | is_stalled
        should_restart = expand_to_image_dims(should_halve)
        state.x_adv = buffers["x_best"].where(should_restart, state.x_adv)
        buffers["direction"] = buffers["best_direction"].where(should_restart, buffers["direction"])
        buffers["step_size"] = buffers["step_size"].where(~should_halve, buffers["step_size"] / 2)
        buffers["was_halved"] = should_halve
        buffers["checkpoint_value"] = buffers["best_value"].clone()
        buffers["increase_count"].zero_()

    def propose_iterates(self, state: AttackState) -> None:
        if state.step == 0:
            return
        buffers = state.buffers
        step_size = expand_to_image_dims(buffers["step_size"])
        x_next = state.project(torch.addcmul(state.x_adv, step_size, buffers["direction"]))
        if state.step > 1:
            x_next = state.project(x_next.lerp_(2 * state.x_adv - buffers["x_previous"], _MOMENTUM))
        buffers["x_previous"] = state.x_adv
        buffers["previous_best_value"] = buffers["best_value"]
        state.x_adv = x_next

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        buffers = state.buffers
        (direction,) = directions
        if state.step == 0:
            buffers["x_best"] = state.x_adv
            buffers["best_direction"] = direction
            buffers["checkpoint_value"] = query.value
            buffers["is_finished"] = ~direction.flatten(1).any(1)
        else:
            buffers["increase_count"] += query.value > buffers["value"]
            is_better = expand_to_image_dims(query.value > buffers["previous_best_value"])
            buffers["x_best"] = state.x_adv.where(is_better, buffers["x_best"])
            buffers["best_direction"] = direction.where(is_better, buffers["best_direction"])
        buffers["value"] = query.value
        buffers["direction"] = direction


def run_apgd(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    objective: Objective,
    steps: int,
    surrogate: Model | None = None,
    views: Sequence[InputTransform] = (),
    x_start: Tensor | None = None,
) -> Tensor:
    """Run APGD or, for a sparse threat model, its counterpart.

    Args:
        tracker: Receives the best iterates.
        sample_indices: The sample of each run.
        objective: The function to maximize.
        steps: The number of steps after the start.
        surrogate: The model to differentiate. Default: the tracker's model.
        views: Input transforms for the gradient.
        x_start: An image for each run, which is projected into eps and refined with smaller steps.
            Default: random starts.

    Returns:
        The best value of `objective` in each run.
    """
    threat_model = tracker.problem.threat_model.unmasked
    if isinstance(threat_model, L1ThreatModel):
        return run_l1_apgd(tracker, sample_indices, objective, steps, surrogate, views, x_start)
    if isinstance(threat_model, SupportThreatModel):
        tracker.log_method("sparse PGD in place of APGD, as the threat model limits the support")
        return run_sparse_pgd(tracker, sample_indices, objective, steps, surrogate, views, x_start)
    engine = StepEngine(
        steps=steps + 1,
        rule=_APGDRule(_list_checkpoints(steps), x_start),
        objective=objective,
        views=views,
        updates=[updates.steepest_in_range],
    )
    return engine.run_until_adversarial(tracker, sample_indices, surrogate)


def find_rival_classes(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """Return up to `count` classes other than `y` for each row of `logits`, highest logit first."""
    return logits.scatter(1, y[:, None], -torch.inf).topk(min(count, logits.shape[1] - 1)).indices


def compute_logit_gap(logits: Tensor, y: Tensor, rival_classes: Tensor) -> Tensor:
    """Return the logit of `rival_classes` minus that of `y`, for each row of `logits`."""
    return (logits.gather(1, rival_classes[:, None]) - logits.gather(1, y[:, None]))[:, 0]


def make_targeted_dlr(y: Tensor, rival_classes: Tensor) -> Objective:
    """Return the objective of APGD-T for runs with the labels `y` and the targets `rival_classes`."""

    def compute_objective(logits: Tensor, _alarm: Tensor, run_indices: Tensor) -> Tensor:
        gap = compute_logit_gap(logits, y[run_indices], rival_classes[run_indices])
        if logits.shape[1] < losses.get_min_dlr_classes(True):
            return gap
        return gap / losses.compute_dlr_denominator(logits, True)

    return compute_objective


@dataclass(frozen=True)
class APGD(TrackedAttack):
    """Auto-PGD: gradient steps with momentum, halved when progress stalls.

    Under L1 it is L1-APGD. Under L0 and for a patch, it takes separate steps on values and support.

    Args:
        steps: Steps in each run. Default: 100.
        loss: `ce` (cross-entropy, the default) or `dlr`. With too few classes the margin replaces DLR.
        rivals: If above 0, one run on the targeted DLR loss towards each of this many highest-ranked wrong
            classes; 9 gives APGD-T. Default: 0.
        restarts: Repetitions of each run, from new random starts. Default: 1.
        draws: Draws of a random model in each gradient (EOT). Default: 20.
    """

    steps: PositiveCount = 100
    loss: Literal["ce", "dlr"] = "ce"
    rivals: NonNegativeCount = 0
    restarts: PositiveCount = 1
    draws: PositiveCount = 20

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Run APGD once for each objective and restart."""
        problem = tracker.problem
        uses_rivals = bool(self.rivals) and not problem.criterion.targeted
        class_count = problem.model.get_num_classes(problem.inputs)
        min_class_count = losses.get_min_dlr_classes(uses_rivals or problem.criterion.targeted)
        if (uses_rivals or self.loss == "dlr") and class_count < min_class_count:
            tracker.log_method(
                f"the margin loss in place of DLR, which needs more than {class_count} classes"
            )
        tracker.eot_samples = self.draws if tracker.is_random else 1
        tracker.stage = "apgd-t" if uses_rivals else f"apgd-{self.loss}"
        sample_indices = tracker.active_indices
        if not len(sample_indices):
            return
        if uses_rivals:
            y = problem.criterion.labels[sample_indices]
            clean_logits = tracker.compute_clean_logits(problem.model, sample_indices)
            rival_classes = find_rival_classes(clean_logits, y, self.rivals)
            objectives = [make_targeted_dlr(y, classes) for classes in rival_classes.T]
        else:
            loss = losses.dlr if self.loss == "dlr" else losses.cross_entropy
            objectives = [tracker.make_objective(loss, sample_indices)]
        for objective in objectives * self.restarts:
            run_apgd(tracker, sample_indices, objective, self.steps)
