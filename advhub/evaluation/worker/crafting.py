"""Runs one attack on one batch, and validates its images."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advhub.attacks import AttackProblem, AttackResult
from advhub.defenses import DefendedModel
from advhub.errors import NoGradientError
from advhub.evaluation import validator
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import RunOptions
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.worker.chunk_result import EVIDENCE_PREFIX, FAILED
from advhub.evaluation.worker.rounding import restore_rounded_successes
from advhub.metrics import Array
from advhub.models import Model
from advhub.redaction import redact_credentials
from advhub.results.chunk_cache import Arrays
from advhub.runtime import ExecutionContext, get_current_context

COST_NAMES = ("queries", "gradients", "seconds")


@dataclass(frozen=True)
class AttackBatch:
    """The images of one attack call. Tensors are on the source model's device.

    Attributes:
        clean: The clean images: uint8 if the result is to be quantized, else float32.
        sample_indices: Each image's index in the dataset.
        goals: Each image's label or target class.
        is_skipped: Whether each image is left out of the attack.
        skipped_images: What a skipped image is replaced by, as floats; `None` for the clean image.
        skipped_stages: For each skipped image, the stage that broke it earlier, or an empty string.
    """

    clean: Tensor
    sample_indices: list[int]
    goals: Array
    is_skipped: Array
    skipped_images: Tensor | None
    skipped_stages: Array


class CraftedImages(NamedTuple):
    """The result of `craft_images`.

    Attributes:
        perturbation: The validated images minus the clean ones, on the device; see `apply_perturbation`.
        samples: See `ChunkResult.samples`.
        log: The methods that the attack applied.
    """

    perturbation: Tensor
    samples: Arrays
    log: list[str]


def _generate_images(
    case: EvaluationCase, problem: AttackProblem, options: RunOptions, seed: int
) -> AttackResult:
    max_batch_size = get_current_context().max_batch_size
    context = ExecutionContext(seed=seed, max_batch_size=max_batch_size, precision=options.precision)
    try:
        result = case.attack.generate(problem, context)
    except NoGradientError:
        if not options.tolerates_missing_gradient:
            raise
        all_samples = torch.ones(len(problem), dtype=torch.bool)
        return AttackResult.from_images(problem.inputs).with_status(all_samples, "zero-gradient")
    if result.x_adv.shape != problem.inputs.shape:
        raise ValueError(
            f"it returned the shape {tuple(result.x_adv.shape)} for images of {tuple(problem.inputs.shape)}"
        )
    return result


def _scatter_values(values: Tensor | list[str], is_attacked: Array, fill_value: float | str) -> Array:
    """Expand values of the attacked images to all images."""
    array = values.cpu().double().numpy() if isinstance(values, Tensor) else np.array(values, object)
    expanded = np.full((len(is_attacked), *array.shape[1:]), fill_value, array.dtype)
    expanded[is_attacked] = array
    return expanded if isinstance(values, Tensor) else expanded.astype(str)


def craft_images(
    case: EvaluationCase, model: Model, batch: AttackBatch, options: RunOptions, seed: int
) -> CraftedImages:
    """Attack a batch, then validate, quantize and measure the images on the device.

    Args:
        case: The attack and threat model.
        model: The source model.
        batch: The images.
        options: The run's options.
        seed: The attack's seed.

    Returns:
        The perturbations and per-sample results.

    Raises:
        NoGradientError: The attack needs a gradient, the model has none, and `options` do not tolerate it.
        ValueError: The attack returned images of another shape.
    """
    clean = batch.clean
    threat_model = case.threat_model.select_samples(batch.sample_indices).bind_images(clean)
    is_attacked = ~batch.is_skipped
    start_time = time.perf_counter()
    problem = AttackProblem.from_inputs(
        model,
        as_float(clean),
        batch.goals,
        threat_model,
        targeted=case.targeted,
        sample_ids=batch.sample_indices,
    )
    if is_attacked.all():
        result = _generate_images(case, problem, options, seed)
        x_adv = result.x_adv.to(clean.device, torch.float32)
    else:
        mask = torch.tensor(is_attacked, device=clean.device)
        result = _generate_images(case, problem.select_samples(mask), options, seed)
        x_adv = (problem.inputs if batch.skipped_images is None else batch.skipped_images).clone()
        x_adv[mask] = result.x_adv.to(x_adv)
    # The validator reads the run's own copy of the clean images, which the attack cannot have modified.
    pixels, status = validator.validate_perturbations(clean, x_adv, threat_model)
    seconds = time.perf_counter() - start_time  # the validator has waited for the device
    attack_status = _scatter_values(result.status, is_attacked, validator.OK)
    status = np.where(attack_status == validator.OK, status, attack_status)
    stages = np.where(is_attacked, _scatter_values(result.stage, is_attacked, ""), batch.skipped_stages)
    if not clean.is_floating_point():
        is_valid = torch.tensor(status == validator.OK, device=clean.device)
        may_be_minimal = torch.tensor((stages != "") | case.attack.is_minimum_norm, device=clean.device)
        problem = replace(problem, inputs=as_float(clean))
        pixels = restore_rounded_successes(problem, x_adv, pixels, is_valid, may_be_minimal)
    samples = {
        "status": status,
        "found_by": stages,
        "goal": batch.goals,
        **validator.measure_distances(clean, pixels, threat_model),
        "queries": _scatter_values(result.query_count, is_attacked, 0),
        "gradients": _scatter_values(result.gradient_count, is_attacked, 0),
        "seconds": np.full(len(clean), seconds / len(clean)),
    }
    for name, values in result.evidence.items():
        samples[EVIDENCE_PREFIX + name] = _scatter_values(values, is_attacked, np.nan)
    approximations = model.describe_gradient_approximations() if isinstance(model, DefendedModel) else []
    log = [redact_credentials(line) for line in (*approximations, *result.log)]
    return CraftedImages(pixels - clean, samples, log)


def create_failed_samples(sample_count: int) -> Arrays:
    """Return the `ChunkResult.samples` of `sample_count` images whose attack raised an exception."""
    values = dict.fromkeys([*validator.DISTANCE_NAMES, *COST_NAMES], np.nan)
    values |= {"status": FAILED, "found_by": "", "goal": validator.NO_ANSWER}  # type: ignore[dict-item]
    return {name: np.full(sample_count, value) for name, value in values.items()}
