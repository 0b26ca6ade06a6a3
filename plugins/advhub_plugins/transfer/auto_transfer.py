"""The default transfer attack: many cheap steps, each on one random window of the image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advhub.attacks import (
    Attack,
    AttackProblem,
    AttackResult,
    AttackState,
    BatchContext,
    Gradient,
    Iterative,
    losses,
    updates,
)
from advhub.models import BackwardFunction, BackwardSite, Model, resize_images
from advhub.runtime import ExecutionContext, expecting, predict_in_batches
from advhub.threats import ThreatModel, expand_to_image_dims
from advhub_plugins.transfer.parameter_types import PositiveCount
from advhub_plugins.transfer.random_windows import calibrate_strength, sample_windows

UNTARGETED_BUDGET = 120
TARGETED_BUDGET = 600

_MIN_PERTURBATION_SCALE = 0.2
_MIN_TARGETED_PERTURBATION_SCALE = 0.5
_FIRST_STEP_SIZE = 0.4  # in units of eps
_LAST_STEP_SIZE = 0.1
_RELU_SHARPNESS = 2.0  # for each mean absolute deviation of the channel
_MIN_CLASSES_FOR_TEMPERATURE = 500
_TEMPERATURE = 0.65  # in standard deviations of the logits
_DOWNSCALE_RANGE = (1.5, 6.0)
# Low-pass steps grow with the per-pixel eps, as unfiltered targets then need fewer of the others.
_LOW_PASS_PROBABILITY_PER_EPS = 0.3 / (16 / 255)
_MAX_LOW_PASS_PROBABILITY = 0.3
_MAX_REFINEMENT_STEPS = 12
_REFINEMENT_BUDGET_FRACTION = 0.1


class _MemberSettings(NamedTuple):
    """How one member of the source is differentiated."""

    strength: float
    surrogate: Model


def _differentiate_smooth_relu(_site: BackwardSite, x: Tensor, gradient: Tensor) -> Tensor:
    """Use softplus's derivative, so that units near 0, which another model may have active, contribute."""
    # Relative to the channel's deviation and not its magnitude, so that a dead channel passes no gradient.
    deviations = (x - x.mean((2, 3), keepdim=True)).abs_()
    scale = _RELU_SHARPNESS / deviations.mean((2, 3), keepdim=True).clamp_min(1e-4)
    return torch.mul(x, scale, out=deviations).sigmoid_().mul_(gradient)


def _select_relu_sites(sites: Sequence[BackwardSite]) -> dict[BackwardSite, BackwardFunction]:
    """Select the ReLUs on feature maps at the three smallest resolutions."""
    relus = [site for site in sites if site.kind == "relu" and len(site.shape) == 3 and site.shape[1] > 1]
    heights = sorted({site.shape[1] for site in relus})[:3]
    return {site: _differentiate_smooth_relu for site in relus if site.shape[1] in heights}


def _apply_low_pass(images: Tensor, state: AttackState) -> Tensor:
    """On some steps, shrink the images by a random factor and enlarge them again."""
    probability = _LOW_PASS_PROBABILITY_PER_EPS * state.threat_model.get_per_pixel_eps(images)
    selection_draw, factor_draw = state.cache["step_draws"]
    if state.targeted or selection_draw >= min(probability, _MAX_LOW_PASS_PROBABILITY):
        return images
    factor = _DOWNSCALE_RANGE[0] + factor_draw * (_DOWNSCALE_RANGE[1] - _DOWNSCALE_RANGE[0])
    height, width = images.shape[2:]
    reduced = resize_images(images, (max(1, round(height / factor)), max(1, round(width / factor))))
    return resize_images(reduced, (height, width))


def _transform_inputs(images: Tensor, batch: BatchContext) -> Tensor:
    state = batch.state
    strength = state.cache["strength"]
    return sample_windows(_apply_low_pass(images, state) if strength == 1 else images, state, strength)


def _estimate_gradient(inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
    """Differentiate the step's member with the settings that were calibrated for it."""
    state = batch.state
    if state.model not in state.cache:
        strength = calibrate_strength(state)
        rules = [_select_relu_sites] if strength == 1 else []
        state.cache[state.model] = _MemberSettings(strength, state.model.with_backward_rules(rules, state.x))
    # The engine sets `state.model` anew for each step.
    strength, state.model = state.cache[state.model]
    state.cache["strength"] = strength
    state.cache["step_draws"] = state.rng.random(2)
    if strength == 1:  # a source that is fully fooled gives no guidance
        min_scale = _MIN_TARGETED_PERTURBATION_SCALE if state.targeted else _MIN_PERTURBATION_SCALE
        images = state.x.lerp(images, state.sample_uniform(min_scale, 1, len(images), 1, 1, 1))
    return inner(images, batch)


def _compute_loss(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return the log-odds. Among many classes, a temperature spreads it over the similar ones."""
    if logits.shape[1] < _MIN_CLASSES_FOR_TEMPERATURE:
        return losses.log_odds(logits, y, targeted)
    temperature = _TEMPERATURE * logits.detach().std(1, keepdim=True).clamp_min(1e-12)
    return losses.log_odds(logits / temperature, y, targeted)


def _decay_step_size(direction: Tensor, state: AttackState) -> Tensor:
    return direction.mul_(_FIRST_STEP_SIZE + (_LAST_STEP_SIZE - _FIRST_STEP_SIZE) * state.step / state.steps)


def _refine_weak_samples(
    problem: AttackProblem, context: ExecutionContext, x_adv: Tensor, steps: int
) -> Tensor:
    """Continue with plain PGD where the source is barely fooled, since a near copy of it would not be."""

    def compute_margin(subset: AttackProblem, images: Tensor) -> Tensor:
        return subset.criterion.compute_margin(predict_in_batches(subset.model, images))

    margin = compute_margin(problem, x_adv)
    top_logits = predict_in_batches(problem.model, problem.inputs).topk(2).values
    typical_clean_margin = (top_logits[:, 0] - top_logits[:, 1]).median()
    indices = (margin < typical_clean_margin).nonzero()[:, 0]
    if not len(indices):
        return x_adv
    subset = problem.select_samples(indices)
    attack = Iterative(
        steps=steps,
        reach=2 * steps,
        loss=losses.log_odds,
        updates=[updates.l1_normalise, updates.momentum(0.5), updates.steepest, _decay_step_size],
        ensemble_mode="cycle",
    )
    refined = attack.run_all_steps(subset, context, x_adv[indices]).x_adv
    is_better = expand_to_image_dims(compute_margin(subset, refined) > margin[indices])
    return x_adv.index_copy(0, indices, refined.where(is_better, x_adv[indices]))


@dataclass(frozen=True)
class _AutoTransfer(Attack):
    budget: int | None

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        threat_model.require_eps()

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        budget = self.budget or (TARGETED_BUDGET if problem.criterion.targeted else UNTARGETED_BUDGET)
        refinement_steps = min(int(_REFINEMENT_BUDGET_FRACTION * budget), _MAX_REFINEMENT_STEPS)
        steps = budget - refinement_steps
        attack = Iterative(
            steps=steps,
            reach=steps,
            loss=_compute_loss,
            views=[_transform_inputs],
            estimators=[_estimate_gradient],
            updates=[updates.l1_normalise, updates.momentum(), updates.steepest, _decay_step_size],
            ensemble_mode="cycle",
        )
        with expecting(allows_reduced_precision=True):
            result = attack.perturb_inputs(problem, context)
            if not refinement_steps:
                return result
            return replace(
                result, x_adv=_refine_weak_samples(problem, context, result.x_adv, refinement_steps)
            )


def auto_transfer(budget: PositiveCount | None = None) -> Attack:
    """The default transfer attack: momentum steps, each on one random window and one ensemble member.

    Args:
        budget: The most gradients for each image. Default: 120, or 600 when targeted.

    Returns:
        The attack.
    """
    return _AutoTransfer(budget)
