"""Iterative attacks that need only input gradients."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advhub.attacks import (
    AttackState,
    BatchContext,
    Iterative,
    ModelLoss,
    estimators,
    losses,
    resize_and_pad,
    updates,
    views,
)
from advhub.models import Model
from advhub_plugins.transfer.parameter_types import (
    NonNegativeFloat,
    PositiveCount,
    ResizeRate,
    StepSize,
    UnitInterval,
)

# The authors of DI-FGSM and DEM resize by nearest neighbor, and pad pixels in [-1, 1] with zeros.
_make_diversity_view = partial(views.diverse, interpolation="nearest", fill=0.5)


def create_momentum_attack(
    steps: int, step_size: float | None, decay: float, kernel_size: int = 0, **parts: Any
) -> Iterative:
    """Create an attack that steps along the momentum of L1-normalized gradients.

    Args:
        steps: The number of steps.
        step_size: The length of a step, or `None` for the default of `Iterative`.
        decay: The decay of the momentum.
        kernel_size: The side of the Gaussian that smooths the gradient, or 0 for no smoothing.
        **parts: Further arguments of `Iterative`.

    Returns:
        The attack.
    """
    smoothing = [updates.smooth(kernel_size)] if kernel_size else []
    chain = [*smoothing, updates.l1_normalise, updates.momentum(decay), updates.steepest]
    return Iterative(steps=steps, step_size=step_size, updates=chain, **parts)


def bim(steps: PositiveCount = 10, step_size: StepSize = None) -> Iterative:
    """Basic Iterative Method: steepest ascent steps from the clean image.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.

    Returns:
        The attack.
    """
    return Iterative(steps=steps, step_size=step_size)


def pgd(steps: PositiveCount = 10, step_size: StepSize = None, random_start: bool = True) -> Iterative:
    """Projected gradient descent: steepest ascent steps from a random start.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: 2.5 eps / steps.
        random_start: Whether to start from a uniformly random permitted image. Default: true.

    Returns:
        The attack.
    """
    return Iterative(steps=steps, step_size=step_size, reach=2.5, random_start=random_start)


def mi_fgsm(
    steps: PositiveCount = 10, step_size: StepSize = None, decay: NonNegativeFloat = 1.0
) -> Iterative:
    """MI-FGSM: steps along the momentum of normalized gradients.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.

    Returns:
        The attack.
    """
    return create_momentum_attack(steps, step_size, decay)


def ni_fgsm(
    steps: PositiveCount = 10, step_size: StepSize = None, decay: NonNegativeFloat = 1.0
) -> Iterative:
    """NI-FGSM: MI-FGSM with Nesterov's look-ahead gradient.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.

    Returns:
        The attack.
    """
    return create_momentum_attack(steps, step_size, decay, estimators=[estimators.look_ahead(decay)])


def di_fgsm(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    rate: ResizeRate = 1.1,
    probability: UnitInterval = 0.5,
) -> Iterative:
    """DI-FGSM: MI-FGSM on images that are randomly resized and padded with gray.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        rate: The maximum enlargement. Default: 1.1.
        probability: The probability that an image is transformed in a step. Default: 0.5.

    Returns:
        The attack.
    """
    return create_momentum_attack(steps, step_size, decay, views=[_make_diversity_view(rate, probability)])


def ti_fgsm(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    kernel: PositiveCount | None = None,
) -> Iterative:
    """TI-FGSM: MI-FGSM on a gradient smoothed by a Gaussian.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        kernel: The Gaussian's side, in pixels. Default: 15, or 5 when targeted.

    Returns:
        The attack.
    """
    untargeted_smoothing = updates.smooth(kernel or 15)
    targeted_smoothing = updates.smooth(kernel or 5)

    def smooth_gradient(gradient: Tensor, state: AttackState) -> Tensor:
        return (targeted_smoothing if state.targeted else untargeted_smoothing)(gradient, state)

    attack = create_momentum_attack(steps, step_size, decay)
    return replace(attack, updates=[smooth_gradient, *attack.updates])


def si_fgsm(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    scales: PositiveCount = 5,
) -> Iterative:
    """SI-FGSM: MI-FGSM on the mean gradient of scaled copies.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        scales: The number of copies, each half as bright as the previous one. Default: 5.

    Returns:
        The attack.
    """
    return create_momentum_attack(
        steps, step_size, decay, views=[views.halved(scales)], estimators=[estimators.mean_over(scales)]
    )


def admix(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    scales: PositiveCount = 5,
    partners: PositiveCount = 3,
    share: UnitInterval = 0.2,
) -> Iterative:
    """Admix: SI-FGSM with other images of the same call mixed in.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        scales: The number of copies, each half as bright as the previous one. Default: 5.
        partners: The number of other images in each step. Default: 3.
        share: The weight of the other image. Default: 0.2.

    Returns:
        The attack.
    """
    transforms = [views.admixed(share, scales), views.halved(scales)]
    return create_momentum_attack(
        steps, step_size, decay, views=transforms, estimators=[estimators.mean_over(scales * partners)]
    )


@dataclass(frozen=True)
class _MultiScaleLogitLoss(ModelLoss):
    """Cross-entropy of the mean logits over several resize-and-pad rates."""

    rates: tuple[float, ...]

    def __call__(self, model: Model, images: Tensor, batch: BatchContext) -> Tensor:
        logits = torch.stack(
            [model(_make_diversity_view(rate, 1)(images, batch)) for rate in self.rates]
        ).mean(0)
        return losses.cross_entropy(logits, batch.state.y[batch.sample_index], batch.state.targeted)

    @property
    def pass_count(self) -> int:
        return len(self.rates)


def dem(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    rates: tuple[ResizeRate, ...] = (1.14, 1.27, 1.4, 1.53, 1.66),
    kernel: PositiveCount | None = None,
) -> Iterative:
    """Diversity-ensemble method: MI-FGSM on logits pooled over several resize-and-pad rates.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps.
        decay: The decay of the momentum. Default: 1.
        rates: The maximum enlargement of each copy. Default: five rates from 1.14 to 1.66.
        kernel: The side of a Gaussian that smooths the gradient; 15 in the authors' RF-DE-TIM. Default: none.

    Returns:
        The attack.
    """
    return create_momentum_attack(
        steps, step_size, decay, kernel or 0, reach=steps, loss=_MultiScaleLogitLoss(rates)
    )


def vmi_fgsm(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    neighbours: PositiveCount = 20,
    radius: NonNegativeFloat = 1.5,
) -> Iterative:
    """VMI-FGSM: MI-FGSM corrected by the gradients of random neighbors.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        neighbours: Random neighbors in each step. Default: 20.
        radius: Their maximum offset, in units of the per-pixel eps. Default: 1.5.

    Returns:
        The attack.
    """
    return create_momentum_attack(
        steps, step_size, decay, estimators=[estimators.variance_tuning(neighbours, radius)]
    )


def pgn(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    neighbours: PositiveCount = 20,
    radius: NonNegativeFloat = 3.0,
    share: UnitInterval = 0.5,
) -> Iterative:
    """Penalizing gradient norm: MI-FGSM towards flat regions of the loss.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        neighbours: Random neighbors in each step. Default: 20.
        radius: Their maximum offset, in units of the per-pixel eps. Default: 3.
        share: The weight of the gradient after a descent step. Default: 0.5.

    Returns:
        The attack.
    """
    chain = [estimators.mean_over(neighbours), estimators.neighbour(radius), estimators.with_downhill(share)]
    return create_momentum_attack(steps, step_size, decay, estimators=chain)


def sia(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    copies: PositiveCount = 20,
    blocks: PositiveCount = 3,
) -> Iterative:
    """Structure-invariant attack: MI-FGSM on copies whose blocks are transformed independently.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        copies: Transformed copies in each step. Default: 20.
        blocks: Blocks along each axis. Default: 3.

    Returns:
        The attack.
    """
    transforms = [views.changed_blocks(blocks)]
    return create_momentum_attack(
        steps, step_size, decay, views=transforms, estimators=[estimators.mean_over(copies)]
    )


def bsr(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    copies: PositiveCount = 20,
    blocks: PositiveCount = 3,
    degrees: NonNegativeFloat = 24,
) -> Iterative:
    """Block shuffle and rotation: MI-FGSM on copies whose blocks are shuffled and rotated.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        copies: Transformed copies in each step. Default: 20.
        blocks: Blocks along each axis. Default: 3.
        degrees: The maximum angle of rotation. Default: 24.

    Returns:
        The attack.
    """
    transforms = [views.shuffled_blocks(blocks, degrees)]
    return create_momentum_attack(
        steps, step_size, decay, views=transforms, estimators=[estimators.mean_over(copies)]
    )


def logit(
    steps: PositiveCount = 300,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    kernel: PositiveCount = 5,
    rate: ResizeRate = 330 / 299,
    probability: UnitInterval = 0.7,
) -> Iterative:
    """Many steps on the logit of the target or label, with input diversity and unnormalized momentum.

    Args:
        steps: The number of steps. Default: 300.
        step_size: The length of a step in the threat model's norm. Default: eps / 8.
        decay: The decay of the momentum. Default: 1.
        kernel: The side of the Gaussian that smooths the gradient, in pixels. Default: 5.
        rate: The size to which images are enlarged and padded, relative to their own. Default: 330/299.
        probability: The probability that a batch is transformed in a step. Default: 0.7.

    Returns:
        The attack.
    """

    def enlarge_and_pad(images: Tensor, batch: BatchContext) -> Tensor:
        rng = batch.state.rng
        if rng.random() >= probability:
            return images
        scales = rng.uniform(1, rate, len(images))
        return resize_and_pad(images, scales, rate, rng, "nearest", restores_size=False)

    return Iterative(
        steps=steps,
        step_size=step_size,
        reach=steps / 8,
        loss=losses.logit,
        views=[enlarge_and_pad],
        updates=[updates.smooth(kernel), updates.momentum(decay), updates.steepest],
    )
