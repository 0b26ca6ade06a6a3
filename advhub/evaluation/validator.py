"""Validates what an attack returns, and scores it on the unmodified models. No attack grades itself.

Everything is computed on the images' device, and no step loops over single images.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from advhub.attacks.result import OK as OK
from advhub.criteria import NO_ANSWER as NO_ANSWER
from advhub.criteria import Criterion
from advhub.evaluation.prepare.image_cache import as_float
from advhub.metrics import Array
from advhub.models import Model
from advhub.runtime import get_max_batch_size, use_original_model
from advhub.seeding import fork_seeded_rng
from advhub.threats import ThreatModel, compute_batch_norms, compute_rmsd
from advhub.threats.base import ROUNDING_TOLERANCE

DISTANCE_NAMES = ("rmsd", "linf", "l2", "distance")  # `distance` is in the threat model's norm
LEVEL_TOLERANCE = 1e-3  # a float this close to one of the 256 levels is an 8-bit value

_STATUSES = np.array(
    [OK, "over-budget", "outside-mask", "out-of-range", "non-finite"]
)  # by increasing precedence
_CPU_BLOCK_VALUES = 2**19
_GPU_BLOCK_VALUES = 2**25
_TOP_CLASS_COUNT = 5


def _split_into_blocks(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split batches of the same shape alike, so that temporary tensors have a bounded size."""
    value_count = _GPU_BLOCK_VALUES if batches[0].is_cuda else _CPU_BLOCK_VALUES
    block_size = value_count // batches[0][0].numel() + 1
    return zip(*(batch.split(block_size) for batch in batches), strict=True)


def validate_perturbations(clean: Tensor, x_adv: Tensor, threat_model: ThreatModel) -> tuple[Tensor, Array]:
    """Check adversarial images against the threat model, and quantize them if the data is 8-bit.

    Args:
        clean: The clean images, as uint8 or float32.
        x_adv: The attack's float images, on the same device.
        threat_model: The permitted perturbations. Its mask, if any, is for these images and on their device.

    Returns:
        The images to score, in the dtype of `clean`, and each one's status. A rejected image is replaced
        by the clean one. An accepted image that is 8-bit already is not changed.
    """
    pixels = torch.empty_like(clean)
    status_codes = []
    start = 0
    for clean_block, adversarial_block, output_block in _split_into_blocks(clean, x_adv, pixels):
        block_threat_model = threat_model.select_samples(slice(start, start + len(clean_block)))
        start += len(clean_block)
        x = as_float(clean_block)
        candidates = adversarial_block.float()
        violations = [
            ~block_threat_model.is_within_budget(x, candidates),
            ~block_threat_model.is_within_mask(x, candidates),
            compute_batch_norms(candidates - 0.5, math.inf).flatten() > 0.5 + ROUNDING_TOLERANCE,
            ~candidates.isfinite().flatten(1).all(1),
        ]
        codes = torch.stack([code * is_violated for code, is_violated in enumerate(violations, 1)]).amax(0)
        accepted = torch.where(codes.view(-1, 1, 1, 1) > 0, x, candidates).clamp_(0, 1)
        if not clean.is_floating_point():
            levels = accepted * 255
            rounded = levels.round()
            is_8_bit = compute_batch_norms(levels.sub_(rounded), math.inf) < LEVEL_TOLERANCE
            accepted = torch.where(
                is_8_bit, rounded, block_threat_model.quantize_images(clean_block, accepted)
            )
        output_block.copy_(accepted)
        status_codes.append(codes)
    return pixels, _STATUSES[torch.cat(status_codes).cpu().numpy()]


def measure_distances(clean: Tensor, pixels: Tensor, threat_model: ThreatModel) -> dict[str, Array]:
    """Measure perturbations in float64.

    Args:
        clean: The clean images, as uint8 or float32.
        pixels: The adversarial images, likewise.
        threat_model: Its norm defines `distance`.

    Returns:
        For each of `DISTANCE_NAMES`, one value for each image. `rmsd` is on the 0–255 scale.
    """
    blocks = []
    for clean_block, adversarial_block in _split_into_blocks(clean, pixels):
        delta = as_float(adversarial_block).double() - as_float(clean_block)
        distances = [
            compute_rmsd(delta),
            compute_batch_norms(delta, math.inf),
            compute_batch_norms(delta),
            threat_model.compute_distance(delta),
        ]
        blocks.append(torch.stack([distance.flatten().double() for distance in distances]))
    return dict(zip(DISTANCE_NAMES, torch.cat(blocks, 1).cpu().numpy(), strict=True))


def apply_perturbation(clean: Tensor, perturbation: Tensor | Array) -> Tensor:
    """Reconstruct adversarial images.

    Args:
        clean: The clean images, as uint8 or float32.
        perturbation: The stored difference. As uint8 it wraps around, and so does the sum.

    Returns:
        The images, in the dtype of `perturbation`, on the device of `clean`.
    """
    if not isinstance(perturbation, Tensor):
        perturbation = torch.tensor(perturbation, device=clean.device)
    if perturbation.is_floating_point():
        return (as_float(clean) + perturbation).clamp_(0, 1)
    return clean + perturbation


@torch.no_grad()
@use_original_model()
def compute_outputs(model: Model, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run the unmodified model in float32.

    Args:
        model: The model.
        pixels: Any number of images, as uint8 or float32.

    Returns:
        The logits and the alarms, on the model's device.
    """
    pixels = pixels.to(model.device)
    # A copy of each batch, as a model may write to its input.
    batches = (
        batch.clone() if batch.is_floating_point() else as_float(batch)
        for batch in pixels.split(get_max_batch_size(pixels))
    )
    logits, alarms = zip(*map(model.screen, batches), strict=True)
    return torch.cat(logits), torch.cat(alarms)


def predict_top_k(model: Model, pixels: Tensor, draw_count: int, *seed_parts: object) -> dict[str, Array]:
    """Score images on the unmodified model.

    Args:
        model: The model.
        pixels: The images, as uint8 or float32.
        draw_count: How often each image is scored.
        *seed_parts: The seed of a random model's draws, which are independent of the attacker's.

    Returns:
        For each image and draw: `top`, up to five classes with the best first, and the detector's `alarm`.
        Where the output is not finite, the classes are `NO_ANSWER`.
    """
    top_classes = []
    alarms = []
    for draw_index in range(draw_count):
        with fork_seeded_rng("score", draw_index, *seed_parts):
            logits, alarm = compute_outputs(model, pixels)
        ranking = logits.argsort(dim=1, descending=True, stable=True)[:, :_TOP_CLASS_COUNT]
        has_no_answer = ~logits.amax(1).isfinite() | alarm.isnan()
        top_classes.append(ranking.masked_fill(has_no_answer[:, None], NO_ANSWER).int())
        alarms.append(alarm)
    return {"top": torch.stack(top_classes, 1).cpu().numpy(), "alarm": torch.stack(alarms, 1).cpu().numpy()}


def compute_success_mask(scores: dict[str, Array], goals: Array, targeted: bool) -> Array:
    """Apply the attack's `Criterion` to scores.

    Args:
        scores: The result of `predict_top_k`.
        goals: Each image's label or, when `targeted`, its target class.
        targeted: Whether the attack is targeted.

    Returns:
        One boolean for each image and draw.
    """
    return np.asarray(
        Criterion(goals[:, None], targeted).is_satisfied(scores["top"][..., 0], scores["alarm"])
    )
