"""Updates of the form `f(gradient, state)`, which are chained to turn a gradient into a direction."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.attacks.state import AttackState, Update
from advhub.threats import compute_rmsd

UpdateFunction = TypeVar("UpdateFunction", bound=Update)


def _mark_capturable(update: UpdateFunction) -> UpdateFunction:
    """Declare that `update` launches the same kernels in every step, so that a CUDA graph can replay it."""
    update.is_capturable = True  # type: ignore[attr-defined]
    return update


@_mark_capturable
def steepest(gradient: Tensor, state: AttackState) -> Tensor:
    """Return the threat model's steepest ascent direction: the sign under L∞, the unit gradient under L2."""
    threat_model = state.threat_model
    return threat_model.get_ascent_direction(gradient, state.x_adv if threat_model.is_sparse else None)


@_mark_capturable
def steepest_in_range(gradient: Tensor, state: AttackState) -> Tensor:
    """Return the steepest ascent direction that wastes no length on pixels already at 0 or 1."""
    return state.threat_model.get_ascent_direction(gradient, state.x_adv)


@_mark_capturable
def unit(gradient: Tensor, state: AttackState) -> Tensor:
    """Return the gradient scaled to length 1 in the threat model's norm."""
    return state.threat_model.normalize_direction(gradient)


@_mark_capturable
def l1_normalise(gradient: Tensor, state: AttackState | None = None) -> Tensor:
    """Return each image's gradient scaled to a mean magnitude of 1."""
    gradient = gradient.detach()
    magnitudes = gradient.abs()
    mean_magnitude = magnitudes.mean((1, 2, 3), keepdim=True).clamp_min(torch.finfo(gradient.dtype).tiny)
    return torch.mul(gradient, 1 / mean_magnitude, out=magnitudes)


def _get_buffer(state: AttackState, name: str, template: Tensor) -> Tensor:
    if name not in state.buffers:
        state.buffers[name] = torch.zeros_like(template)
    return state.buffers[name]


def momentum(decay: float = 1.0) -> Update:
    """Accumulate gradients in the buffer `momentum`, which `estimators.look_ahead` reads.

    Args:
        decay: The factor applied to the previous sum in each step.

    Returns:
        The update. The next step overwrites the tensor that it returns.
    """

    @_mark_capturable
    def apply_momentum(gradient: Tensor, state: AttackState) -> Tensor:
        accumulated = _get_buffer(state, "momentum", gradient)
        return torch.add(gradient, accumulated, alpha=decay, out=accumulated)

    return apply_momentum


def smooth(size: int = 15) -> Update:
    """Blur the gradient with a Gaussian kernel that spans three standard deviations to each side.

    Args:
        size: The kernel's side, in pixels.

    Returns:
        The update.
    """
    weights = torch.linspace(-3, 3, size).square().div(-2).softmax(0)

    def apply_smoothing(gradient: Tensor, state: AttackState) -> Tensor:
        channel_count = gradient.shape[1]
        kernel = weights.to(gradient, non_blocking=True)
        for shape in ((size, 1), (1, size)):
            filters = kernel.view(shape).expand(channel_count, 1, *shape)
            gradient = F.conv2d(gradient, filters, padding="same", groups=channel_count)
        return gradient

    return apply_smoothing


def adam(beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> Update:
    """Apply Adam (Kingma and Ba, 2015). The attack's step size is the learning rate.

    Args:
        beta1: Decay of the mean gradient.
        beta2: Decay of the mean squared gradient.
        eps: Added to the denominator.

    Returns:
        The update.
    """

    def apply_adam(gradient: Tensor, state: AttackState) -> Tensor:
        first_moment = _get_buffer(state, "adam_first_moment", gradient).lerp_(gradient, 1 - beta1)
        second_moment = _get_buffer(state, "adam_second_moment", gradient)
        second_moment.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = second_moment.div(1 - beta2 ** (state.step + 1)).sqrt_().add_(eps)
        return first_moment.div(denominator).div_(1 - beta1 ** (state.step + 1))

    return apply_adam


def distance_penalty(weight: float) -> Update:
    """Subtract the gradient of a penalty on the perturbation's RMSD.

    Args:
        weight: The factor of the RMSD, which is on the 0–255 scale.

    Returns:
        The update.
    """

    def apply_penalty(gradient: Tensor, state: AttackState) -> Tensor:
        delta = state.x_adv - state.x
        return gradient - delta * (weight * 255**2 / delta[0].numel() / compute_rmsd(delta).clamp_min(1e-12))

    return apply_penalty
