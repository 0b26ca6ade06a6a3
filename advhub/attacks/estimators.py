"""Estimators choose the points at which gradients are computed, and combine those gradients."""

from functools import partial

import torch
from torch import Tensor

from advhub.attacks.state import AttackState, BatchContext, Estimator, Gradient
from advhub.attacks.updates import l1_normalise
from advhub.models.image_ops import index_add_deterministic
from advhub.runtime import get_max_batch_size


def _scale_to_pixel_step(length: float, state: AttackState) -> float:
    """Return how far each pixel moves when a step of `length` is spread evenly."""
    return length / state.threat_model.get_max_eps(state.x)


def mean_over(copies: int) -> Estimator:
    """Average the gradients of several copies, each with its own random input transforms.

    Copies share batches, and only one batch exists at a time, so memory does not grow with their number.

    Args:
        copies: The number of copies of each image.

    Returns:
        The estimator.
    """

    def estimate_gradient(inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
        total = torch.zeros_like(images)
        image_count = len(images)
        for indices in torch.arange(copies * image_count, device=images.device).split(
            get_max_batch_size(images)
        ):
            image_indices = indices % image_count
            copy_batch = BatchContext(batch.state, batch.sample_index[image_indices], indices // image_count)
            index_add_deterministic(total, image_indices, inner(images[image_indices], copy_batch))
        return total.div_(copies)

    return estimate_gradient


def look_ahead(decay: float = 1.0) -> Estimator:
    """Compute the gradient at the point that the momentum leads to (Nesterov's method).

    Args:
        decay: The decay of `updates.momentum`.

    Returns:
        The estimator.
    """

    def estimate_gradient(inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        if "momentum" in state.buffers:
            step_length = _scale_to_pixel_step(decay * state.step_size, state)
            images = images.add(state.buffers["momentum"][batch.sample_index], alpha=step_length)
        return inner(images, batch)

    return estimate_gradient


def neighbour(radius: float) -> Estimator:
    """Compute the gradient at a uniformly random point near the iterate.

    Args:
        radius: The maximum offset of each pixel, in units of the per-pixel eps.

    Returns:
        The estimator.
    """

    def estimate_gradient(inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
        max_offset = radius * batch.state.threat_model.get_per_pixel_eps(images)
        return inner(images + batch.state.sample_uniform(-max_offset, max_offset, *images.shape), batch)

    return estimate_gradient


def variance_tuning(neighbours: int = 20, radius: float = 1.5) -> Estimator:
    """Add the previous step's difference between the neighborhood's mean gradient and its own.

    It must come before `mean_over` in the list of estimators.

    Args:
        neighbours: The number of random points in the neighborhood.
        radius: Their maximum offset, in units of the per-pixel eps.

    Returns:
        The estimator.
    """

    def estimate_gradient(inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        gradient = inner(images, batch)
        tuned_gradient = gradient + state.buffers.get("variance", 0)
        if state.step < state.steps - 1:  # the last step's variance would never be used
            mean_gradient = mean_over(neighbours)(partial(neighbour(radius), inner), images, batch)
            state.buffers["variance"] = mean_gradient - gradient
        return tuned_gradient

    return estimate_gradient


def with_downhill(share: float = 0.5) -> Estimator:
    """Blend in the gradient from one descent step away, which favors flat regions of the loss.

    Args:
        share: The weight of the second gradient, from 0 to 1.

    Returns:
        The estimator.
    """

    def estimate_gradient(inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
        gradient = inner(images, batch)
        step_length = _scale_to_pixel_step(batch.state.step_size, batch.state)
        return gradient.lerp(inner(images - step_length * l1_normalise(gradient), batch), share)

    return estimate_gradient
