"""Keeps images that lie on the decision boundary adversarial when they are rounded to 8 bits."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from advhub.attacks import AttackProblem
from advhub.errors import NoGradientError
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.validator import compute_outputs
from advhub.runtime import compute_input_gradient, expecting, get_max_batch_size
from advhub.threats import compute_batch_norms

_SCALE_FACTORS = (1.01, 1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 2)
_LARGE_SCALE_FACTORS = (3, 5, 10)
_GRADIENT_STEP_LEVELS = (0.5, 1, 2, 4)
_MIN_VISIBLE_LEVELS = 0.51  # a smaller perturbation rounds to zero
_UNCHANGED_TOLERANCE = 1e-6
_INTERIOR_FRACTION = 0.9  # of eps


def _is_clearly_adversarial(problem: AttackProblem, pixels: Tensor) -> Tensor:
    logits, alarm = compute_outputs(problem.model, pixels)
    return problem.criterion.evaluate_outputs(logits, alarm if problem.model.has_detector else None)[1]


def _scale_perturbation(problem: AttackProblem, x_adv: Tensor, factor: float) -> Tensor:
    delta = x_adv - problem.inputs
    levels = compute_batch_norms(delta, math.inf).clamp_min(1e-12) * 255
    return problem.inputs + delta * (_MIN_VISIBLE_LEVELS / levels).clamp_min(1) * factor


def _step_along_gradient(problem: AttackProblem, x_adv: Tensor, levels: float) -> Tensor:
    """Move each image along the gradient of its margin, by at most `levels` in any pixel."""

    def compute_batch_gradient(indices: Tensor) -> Tensor:
        criterion = problem.criterion.select_samples(indices)
        return compute_input_gradient(x_adv[indices], lambda x: criterion.compute_margin(problem.model(x)))

    batches = torch.arange(len(x_adv), device=x_adv.device).split(get_max_batch_size(x_adv))
    with expecting(2):
        gradient = torch.cat([compute_batch_gradient(indices) for indices in batches]).nan_to_num(0, 0, 0)
    direction = problem.threat_model.get_ascent_direction(gradient, x_adv)
    return x_adv + direction / compute_batch_norms(direction, math.inf).clamp_min(1e-30) * (levels / 255)


def restore_rounded_successes(
    problem: AttackProblem, x_adv: Tensor, pixels: Tensor, is_valid: Tensor, may_be_minimal: Tensor
) -> Tensor:
    """Replace rounded images that no longer fool the source, although their float versions did.

    The perturbation is lengthened, in small steps, until its rounded version is adversarial. If that fails,
    the image is rounded in the direction of the gradient. An attack that exhausts its budget and reports no
    successful stage, such as FGSM, is left as published.

    Args:
        problem: The problem. Its inputs are on the 8-bit grid.
        x_adv: The attack's float images.
        pixels: Those images as uint8, from `validate_perturbations`.
        is_valid: For each image, whether its status is `ok`.
        may_be_minimal: For each image, whether the attack stopped at the decision boundary. That is also
            assumed of any image well inside the budget.

    Returns:
        The uint8 images, all within the budget.
    """
    threat_model = problem.threat_model
    distances = threat_model.compute_distance(x_adv - problem.inputs).flatten()
    is_interior = distances < _INTERIOR_FRACTION * (threat_model.eps or math.inf)
    indices = (is_valid & (may_be_minimal | is_interior)).nonzero().flatten()
    if len(indices):
        rounding_errors = compute_batch_norms(as_float(pixels[indices]) - x_adv[indices], math.inf).flatten()
        indices = indices[rounding_errors > _UNCHANGED_TOLERANCE]
    if len(indices):
        indices = indices[~_is_clearly_adversarial(problem.select_samples(indices), pixels[indices])]
    if len(indices):
        logits, alarm = compute_outputs(problem.model, x_adv[indices])
        # An attack may stop exactly on the boundary, where another batch's rounding decides the class.
        criterion = problem.criterion.select_samples(indices)
        is_on_boundary = criterion.compute_margin(logits).abs() < 1e-5 * logits.abs().amax(1)
        indices = indices[criterion.is_satisfied(logits.argmax(1), alarm) | is_on_boundary]
    pixels = pixels.clone()
    proposals: list[tuple[Callable[[AttackProblem, Tensor, float], Tensor], float]] = [
        *((_scale_perturbation, factor) for factor in _SCALE_FACTORS),
        *((_step_along_gradient, levels) for levels in _GRADIENT_STEP_LEVELS),
        *((_scale_perturbation, factor) for factor in _LARGE_SCALE_FACTORS),
    ]
    for propose, magnitude in proposals:
        if not len(indices):
            break
        remaining = problem.select_samples(indices)
        with suppress(NoGradientError):
            candidates = propose(remaining, x_adv[indices], magnitude)
            candidates = remaining.threat_model.make_projector(remaining.inputs)(candidates)
            rounded = remaining.threat_model.quantize_images(
                (remaining.inputs * 255).round().byte(), candidates
            )
            is_restored = _is_clearly_adversarial(remaining, rounded)
            pixels[indices[is_restored]] = rounded[is_restored]
            indices = indices[~is_restored]
    return pixels
