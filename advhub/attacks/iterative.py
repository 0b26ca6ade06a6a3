"""Projected gradient ascent, assembled from a loss, input transforms, estimators and updates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from advhub.attacks.base import Attack
from advhub.attacks.engine import EnsembleMode, StepEngine, StepRule
from advhub.attacks.losses import cross_entropy
from advhub.attacks.problem import AttackProblem
from advhub.attacks.result import AttackResult
from advhub.attacks.state import AttackState, Estimator, InputTransform, Loss, ModelLoss, Update
from advhub.attacks.tracker import AdversarialTracker, QueryResult
from advhub.attacks.updates import steepest
from advhub.errors import InputError
from advhub.models import BackwardRule, Model
from advhub.runtime import ExecutionContext, expecting
from advhub.threats import ThreatModel, bisect_max_scale, compute_rmsd


@dataclass(frozen=True)
class _ProjectedStepRule(StepRule):
    """Steps by `state.step_size` along each direction, and projects."""

    random_start: bool
    rmsd: float | None

    @property
    def is_capturable(self) -> bool:
        return not self.rmsd

    def initialize_state(self, state: AttackState) -> None:
        if self.random_start:
            noise = state.threat_model.sample_perturbation(state.x, state.generator)
            state.x_adv = state.project(state.x + noise)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        for direction in directions:
            state.x_adv.add_(direction, alpha=state.step_size)
        if self.rmsd and state.steps > 1:  # optimize within the RMSD, rather than shrink to it at the end
            excess = (compute_rmsd(state.x_adv - state.x) / self.rmsd).clamp_min(1)
            state.x_adv = state.x.lerp(state.x_adv, 1 / excess)
        if self.rmsd and state.step == state.steps - 1:
            state.x_adv = rescale_to_rmsd(state.x, state.x_adv - state.x, self.rmsd, state.project)
        else:
            state.x_adv = state.project(state.x_adv)


@dataclass(frozen=True, kw_only=True)
class Iterative(Attack):
    """A gradient attack assembled from parts.

    Args:
        steps: The number of steps.
        step_size: The length of a step in the threat model's norm. Default: `reach * eps / steps`.
        reach: The total length of all steps, in units of eps.
        random_start: Whether to start from a uniformly random permitted image.
        loss: The function to maximize.
        views: Input transforms, applied in order.
        estimators: Gradient estimators, outermost first.
        updates: Turn the gradient into a direction, in order.
        backward_rules: Change the source's backward pass during this attack; see
            `Model.with_backward_rules`. Each must select a site in at least one network of the source.
        ensemble_mode: `fused` differentiates the source as a whole, `cycle` one member in each step, and
            `each` every member with its own update state.
        rmsd: The root mean square of the final perturbation, on the 0–255 scale. Default: not rescaled.
        early_stop: Whether to return each image's best iterate, and stop once it fools the source. This
            costs a forward pass in each step, and weakens transfer.
    """

    steps: int = 10
    step_size: float | None = None
    reach: float = 1.0
    random_start: bool = False
    loss: Loss | ModelLoss = cross_entropy
    views: Sequence[InputTransform] = ()
    estimators: Sequence[Estimator] = ()
    updates: Sequence[Update] = (steepest,)
    backward_rules: Sequence[BackwardRule] = ()
    ensemble_mode: EnsembleMode = "fused"
    rmsd: float | None = None
    early_stop: bool = False

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps if the step size or the start depends on it."""
        if self.step_size is None or self.random_start:
            threat_model.require_eps()

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Run the steps, and mark the samples whose gradient was zero or not finite."""
        has_unknown_cost = self.estimators or isinstance(self.loss, ModelLoss)
        passes = math.inf if has_unknown_cost else 2 * self.steps * len(problem)
        with expecting(passes, allows_reduced_precision=True):
            if self.early_stop:
                return self._run_with_early_stop(problem, context)
            state = self.run_all_steps(problem, context)
        magnitude = state.buffers["gradient_magnitude"].cpu()
        result = AttackResult.from_images(state.x_adv).with_status(magnitude == 0, "zero-gradient")
        return result.with_status(~magnitude.isfinite(), "nan-gradient")

    def run_all_steps(
        self, problem: AttackProblem, context: ExecutionContext, start: Tensor | None = None
    ) -> AttackState:
        """Run the steps.

        Args:
            problem: The model, images, criterion and threat model.
            context: Supplies the seed.
            start: The first iterates, unless `random_start` is set. Default: the clean images.

        Returns:
            The engine's final state.
        """
        generator = context.create_generator(problem.inputs.device)
        state = AttackState.from_problem(problem, generator, np.random.default_rng(context.seed))
        if start is not None:
            state.x_adv = start.clone()
        state.model = self._apply_backward_rules(problem)
        state.step_size = self._get_step_size(problem.threat_model)
        return self._create_engine(self.steps).run_all_steps(state)

    def _run_with_early_stop(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        tracker = AdversarialTracker(problem, context)
        tracker.stage = "iterative"
        engine = self._create_engine(self.steps + 1)  # the last iterate must be evaluated too
        step_size = self._get_step_size(problem.threat_model)
        surrogate = self._apply_backward_rules(problem)
        engine.run_until_adversarial(tracker, tracker.active_indices, surrogate, step_size)
        if surrogate is not problem.model:  # the tracker records the gradients of its own model only
            return tracker.create_result()
        has_no_gradient = tracker.is_active & ~tracker.has_nonzero_gradient
        return tracker.create_result().with_status(has_no_gradient, "zero-gradient")

    def _apply_backward_rules(self, problem: AttackProblem) -> Model:
        for rule in self.backward_rules:
            if not problem.model.supports_backward_rule(rule, problem.inputs):
                raise InputError(
                    f"The backward rule {getattr(rule, '__name__', rule)} selects no operation of the source "
                    "model. It needs a PyTorch module or a Keras model with the operations that it changes: "
                    "residual blocks for sgm, ReLUs or max pooling for bpa, and attention for tgr."
                )
        return problem.model.with_backward_rules(self.backward_rules, problem.inputs)

    def _get_step_size(self, threat_model: ThreatModel) -> float:
        return self.step_size or self.reach * threat_model.require_eps() / self.steps

    def _create_engine(self, steps: int) -> StepEngine:
        return StepEngine(
            steps=steps,
            rule=_ProjectedStepRule(self.random_start, self.rmsd),
            loss=self.loss,
            views=self.views,
            estimators=self.estimators,
            updates=self.updates,
            ensemble_mode=self.ensemble_mode,
        )


def rescale_to_rmsd(x: Tensor, delta: Tensor, rmsd: float, project: Callable[[Tensor], Tensor]) -> Tensor:
    """Scale each perturbation until its RMSD after projection is `rmsd`, or stops growing.

    Args:
        x: The clean images.
        delta: The perturbations.
        rmsd: The requested root mean square, on the 0–255 scale.
        project: The projection onto the permitted set.

    Returns:
        The perturbed images.
    """
    max_scale = 64 * rmsd / compute_rmsd(delta).clamp_min(1e-20)
    scale = bisect_max_scale(lambda scale: compute_rmsd(project(x + scale * delta) - x) <= rmsd, max_scale)
    return project(x + scale * delta)
