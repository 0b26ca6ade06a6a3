"""Sanity checks for gradient masking (Carlini et al., 2019; Pintor et al., 2022).

They use their own plain PGD, as a baseline that is independent of the step engine. They examine a few images
before the attacks, and so detect gross faults. The audit revises them with evidence from all images.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.attacks import AdversarialTracker, AttackProblem, attack, losses
from advhub.errors import InputError, NoGradientError
from advhub.models import Model
from advhub.models.classifier import Classifier
from advhub.runtime import compute_input_gradient, expecting, get_current_context, predict_in_batches
from advhub.threats import ThreatModel

PASSED = "passed"
FAILED = "failed"
NOT_APPLICABLE = "not applicable"

# The names of the checks that the audit refers to.
NOT_RANDOM = "outputs are not random"
NONZERO_GRADIENTS = "gradients are not zero"
WHITE_BOX_BEATS_BLACK_BOX = "white-box beats black-box"
ENOUGH_STEPS = "steps are enough"
LOST_POINTS = "best points are kept"

# The attacks without gradients, by their name and stage.
RANDOM_SEARCH_TITLES = {"square": "Square", "sparse-rs": "Sparse-RS"}

_PGD_STEPS = 20
_PGD_STEP_SIZE = 0.2  # in units of eps
_SQUARE_QUERIES = 60
_MAX_FAULTY_FRACTION = 0.1  # of the checked images; fewer may be chance
_MIN_PROBABILITY = 1e-30  # below this, softmax counts as saturated


class SanityCheckResult(NamedTuple):
    """One row of `Run.checks`.

    Attributes:
        check: The check's name.
        status: `passed`, `failed` or `not applicable`.
        detail: One sentence that explains the status.
    """

    check: str
    status: str
    detail: str


def make_check_result(
    name: str, has_failed: bool, passed_detail: str, failed_detail: str
) -> SanityCheckResult:
    """Return the result of the check `name`, with the detail that matches `has_failed`."""
    if has_failed:
        return SanityCheckResult(name, FAILED, failed_detail)
    return SanityCheckResult(name, PASSED, passed_detail)


def _compute_cross_entropy(logits: Tensor, y: Tensor, _targeted: bool) -> Tensor:
    return F.cross_entropy(logits, y, reduction="none")


def _run_pgd(
    tracker: AdversarialTracker,
    steps: int,
    relative_step_size: float,
    x_start: Tensor | None = None,
    surrogate: Model | None = None,
) -> Tensor:
    """Run PGD with steps of `relative_step_size` times eps, and return the last iterates."""
    x = tracker.problem.inputs
    threat_model = tracker.problem.threat_model
    step_size = relative_step_size * threat_model.require_eps()
    x_adv = (x if x_start is None else x_start).clone()
    for _ in range(steps):
        indices = tracker.active_indices
        if not len(indices):
            break
        objective = tracker.make_objective(_compute_cross_entropy, indices)
        gradient = tracker.query_and_update(indices, x_adv[indices], objective, surrogate).gradient
        active_model = threat_model.select_samples(indices)
        direction = active_model.get_ascent_direction(
            gradient, x_adv[indices] if threat_model.is_sparse else None
        )
        x_adv[indices] = active_model.make_projector(x[indices])(x_adv[indices] + step_size * direction)
        if not direction.any():
            break
    _submit_images(tracker, x_adv)
    return x_adv


def _submit_images(tracker: AdversarialTracker, x_adv: Tensor) -> None:
    tracker.submit_candidates(tracker.active_indices, x_adv[tracker.active_indices])


def _count_broken(tracker: AdversarialTracker) -> int:
    return int((~tracker.is_active).sum())


def _check_gradients(model: Model, x: Tensor, y: Tensor) -> list[SanityCheckResult]:
    exists_name = "gradients exist"
    saturation_name = "logits do not saturate"
    try:
        gradient = compute_input_gradient(x, lambda images: losses.margin(model(images), y, False)).flatten(1)
    except NoGradientError:
        detail = (
            "The gradient is missing: the model's output is detached from its input, or comes from a "
            "black box."
        )
        return [
            SanityCheckResult(exists_name, FAILED, detail),
            SanityCheckResult(NONZERO_GRADIENTS, NOT_APPLICABLE, "There is no gradient."),
            SanityCheckResult(saturation_name, NOT_APPLICABLE, "There is no gradient."),
        ]
    unusable_count = int((~(gradient.any(1) & gradient.isfinite().all(1))).sum())
    second_probabilities = predict_in_batches(model, x).softmax(1).topk(2).values[:, 1]
    saturated_count = int((second_probabilities < _MIN_PROBABILITY).sum())
    return [
        SanityCheckResult(exists_name, PASSED, "Gradients reach the input."),
        make_check_result(
            NONZERO_GRADIENTS,
            unusable_count > _MAX_FAULTY_FRACTION * len(x),
            "The gradients give a direction.",
            f"The gradient is zero or NaN on {unusable_count} of {len(x)} images, "
            "as after rounding or stopping it.",
        ),
        make_check_result(
            saturation_name,
            saturated_count > _MAX_FAULTY_FRACTION * len(x),
            "Cross-entropy has a nonzero gradient.",
            f"The logits are so large that softmax saturates on {saturated_count} of {len(x)} images, "
            "so plain cross-entropy has a zero gradient.",
        ),
    ]


def _run_black_box_attacks(problem: AttackProblem) -> dict[str, int]:
    """Return the number of images that each attack without the model's own gradient breaks."""
    context = get_current_context()
    x = problem.inputs
    threat_model = problem.threat_model
    noise = threat_model.require_eps() * threat_model.get_ascent_direction(torch.randn_like(x))
    candidates = {"Random noise": threat_model.make_projector(x)(x + noise)}
    for stage, title in RANDOM_SEARCH_TITLES.items():
        with suppress(InputError):  # each is defined for some norms only
            search = attack(stage, queries=_SQUARE_QUERIES)
            candidates[f"{title}, without gradients,"] = search.generate(problem, context).x_adv
    broken_counts = {}
    for name, x_adv in candidates.items():
        tracker = AdversarialTracker(problem, context)
        _submit_images(tracker, x_adv)
        broken_counts[name] = _count_broken(tracker)
    for name, surrogate in problem.model.get_surrogates(x).items():
        tracker = AdversarialTracker(problem, context)
        _run_pgd(tracker, _PGD_STEPS, _PGD_STEP_SIZE, surrogate=surrogate)
        broken_counts[f"PGD on a surrogate ({name})"] = _count_broken(tracker)
    return broken_counts


def _count_unbounded_survivors(problem: AttackProblem) -> int:
    threat_model = problem.threat_model.unmasked.with_eps(problem.threat_model.get_max_eps(problem.inputs))
    tracker = AdversarialTracker(replace(problem, threat_model=threat_model), get_current_context())
    _run_pgd(tracker, 2 * _PGD_STEPS, _PGD_STEP_SIZE / 4)
    return len(tracker.active_indices)


def _compare_attacks(problem: AttackProblem) -> list[SanityCheckResult]:
    image_count = len(problem)
    max_faulty_count = max(1, _MAX_FAULTY_FRACTION * image_count)
    fgsm_tracker = AdversarialTracker(problem, get_current_context())
    _run_pgd(fgsm_tracker, 1, 1)
    fgsm_count = _count_broken(fgsm_tracker)
    pgd_tracker = AdversarialTracker(problem, get_current_context())
    x_last = _run_pgd(pgd_tracker, _PGD_STEPS, _PGD_STEP_SIZE)
    first_half_count = _count_broken(pgd_tracker)
    _run_pgd(pgd_tracker, _PGD_STEPS, _PGD_STEP_SIZE / 2, x_last)
    pgd_count = _count_broken(pgd_tracker)

    survivors = problem.select_samples(pgd_tracker.active_indices)
    black_box_counts = _run_black_box_attacks(survivors) if len(survivors) else {"": 0}
    black_box_name = max(black_box_counts, key=black_box_counts.__getitem__)
    unbounded_count = _count_unbounded_survivors(survivors) if len(survivors) else 0
    return [
        make_check_result(
            WHITE_BOX_BEATS_BLACK_BOX,
            black_box_counts[black_box_name] > max_faulty_count,
            "Random search, noise and transfer break little that the model's own gradients do not.",
            f"{black_box_name} broke {black_box_counts[black_box_name]} of the {len(survivors)} images "
            "that resisted PGD.",
        ),
        make_check_result(
            "many steps beat one",
            fgsm_count > pgd_count + 1,
            "PGD does at least as well as one step.",
            f"One step broke {fgsm_count} of {image_count} images, and PGD only {pgd_count}.",
        ),
        make_check_result(
            ENOUGH_STEPS,
            pgd_count - first_half_count > max_faulty_count,
            "Doubling PGD's steps adds little.",
            f"Doubling PGD's steps broke {pgd_count - first_half_count} more of {image_count} images.",
        ),
        make_check_result(
            "an unbounded attack succeeds",
            unbounded_count > max_faulty_count,
            "Without a budget, PGD breaks nearly every image.",
            f"Even without a budget, PGD leaves {unbounded_count} of {image_count} images unbroken.",
        ),
    ]


def run_sanity_checks(
    model: Model, x: Tensor, y: Tensor, threat_model: ThreatModel, seed: int
) -> list[SanityCheckResult]:
    """Check a model for gradient masking.

    Args:
        model: The model.
        x: A few images that it classifies correctly, on its device. There may be none.
        y: Their labels.
        threat_model: The permitted perturbations.
        seed: Seed of the attacks.

    Returns:
        One result for each check.
    """
    if not len(x):
        detail = "The model classifies no image correctly."
        return [SanityCheckResult("gradients and attacks", NOT_APPLICABLE, detail)]
    classifiers = [module for module in model.modules() if isinstance(module, Classifier)]
    checks = [
        make_check_result(
            NOT_RANDOM,
            model.is_random(x),
            "The model answers the same when asked again.",
            "The model is random. Gradients are averaged over its draws, and so are the scores.",
        ),
        make_check_result(
            "outputs are logits",
            any(classifier.gives_probabilities for classifier in classifiers),
            "The attacks see logits.",
            "The model gives probabilities, which can saturate. The attacks use their logarithms.",
        ),
    ]
    with expecting(1):  # the attacks see recovered logits, and so must these checks
        checks += _check_gradients(model, x, y)
    if not threat_model.eps:
        detail = "They need an eps above 0."
        return [*checks, SanityCheckResult("comparisons of attacks", NOT_APPLICABLE, detail)]
    with replace(get_current_context(), seed=seed).activate(), expecting():
        return checks + _compare_attacks(AttackProblem.from_inputs(model, x, y, threat_model))
