"""OPS: operator- and perturbation-based stochastic optimization (Guo et al., CVPR 2025)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advhub.attacks import AttackState, BatchContext, Iterative, estimators, resize_and_pad, views
from advhub.models import as_tensor_like, gather_pixels
from advhub_plugins.transfer.momentum_family import create_momentum_attack
from advhub_plugins.transfer.parameter_types import NonNegativeFloat, PositiveCount, StepSize

_ANGLES = np.radians([5, -5, 15, -15, 45, -45, 90, -90, 180])
# The identity, both flips and the rotations, each as the steps of `views.sample_affine_windows`.
_ORTHOGONAL_MATRICES = np.array(
    [
        *map(np.diag, [(1, 1), (1, -1), (-1, 1)]),
        *([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] for angle in _ANGLES),
    ]
)
_SHIFT_AXES = np.eye(2, dtype=int)
_DIVISORS = np.arange(2, 9)
_RESIZE_RATES = np.arange(11, 30, 2) / 10
_SEQUENCE_LENGTHS = (2, 3, 4)
_RADIUS_FRACTIONS = np.arange(1, 7) / 6


def _flip_or_rotate(images: Tensor, batch: BatchContext) -> Tensor:
    matrices = as_tensor_like(images, batch.state.rng.choice(_ORTHOGONAL_MATRICES, len(images)))
    x_step, y_step = matrices.unbind(1)
    size = (images.shape[2], images.shape[3])
    center = torch.zeros_like(x_step)
    return views.sample_affine_windows(images, size, x_step, y_step, center, "zeros", "nearest")


def _shift_cyclically(images: Tensor, batch: BatchContext) -> Tensor:
    rng = batch.state.rng
    count, _, height, width = images.shape
    shifts = rng.integers((height, width), size=(count, 2)) * rng.choice(_SHIFT_AXES, count)
    rows = as_tensor_like(batch.sample_index, (np.arange(height) - shifts[:, :1]) % height)
    columns = as_tensor_like(batch.sample_index, (np.arange(width) - shifts[:, 1:]) % width)
    return gather_pixels(images, rows[:, :, None] * width + columns[:, None])


def _divide_intensity(images: Tensor, batch: BatchContext) -> Tensor:
    return images / as_tensor_like(images, batch.state.rng.choice(_DIVISORS, (len(images), 1, 1, 1)))


def _resize_and_pad(images: Tensor, batch: BatchContext) -> Tensor:
    rng = batch.state.rng
    rates = rng.choice(_RESIZE_RATES, len(images))
    return resize_and_pad(images, rng.uniform(1, rates), rates, rng)


# The authors' 31 equally likely operators, in four groups that each run as one batch.
OPERATORS = [
    (len(_ORTHOGONAL_MATRICES), _flip_or_rotate),
    (len(_SHIFT_AXES), _shift_cyclically),
    (len(_DIVISORS), _divide_intensity),
    (len(_RESIZE_RATES), _resize_and_pad),
]
_apply_operators = views.chain_randomly(OPERATORS, _SEQUENCE_LENGTHS)


@dataclass(frozen=True)
class _NeighborTransform:
    """Leaves copy 0 unchanged. Every other copy is a noisy neighbor under a sequence of operators."""

    neighbor_count: int
    max_radius: float

    def __call__(self, images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        if state.cache.get("ops_step") != state.step:
            state.cache["ops_step"] = state.step
            state.cache["ops_noise"] = self._sample_noise(state)
        neighbors = images + state.cache["ops_noise"][batch.copy_index % self.neighbor_count]
        return images.where(batch.copy_index.view(-1, 1, 1, 1) == 0, _apply_operators(neighbors, batch))

    def _sample_noise(self, state: AttackState) -> Tensor:
        """Return the offset of each neighbor. All images share it, as in the authors' code."""
        fractions = state.rng.choice(_RADIUS_FRACTIONS, (self.neighbor_count, 1, 1, 1))
        max_offset = self.max_radius * state.threat_model.get_per_pixel_eps(state.x)
        noise = state.sample_uniform(-max_offset, max_offset, self.neighbor_count, *state.x.shape[1:])
        return noise.mul_(as_tensor_like(noise, fractions))


def ops(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    neighbours: PositiveCount = 30,
    copies: PositiveCount = 30,
    radius: NonNegativeFloat = 3.0,
) -> Iterative:
    """OPS: MI-FGSM on the image and on transformed noisy neighbors.

    It costs `steps * (1 + neighbours * copies)` gradients for each image.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        neighbours: Random neighbors in each step. Default: 30.
        copies: Copies of each neighbor, each under two to four random operators. Default: 30.
        radius: The largest of six evenly spaced noise radii, in units of the per-pixel eps. Default: 3.

    Returns:
        The attack.
    """
    return create_momentum_attack(
        steps,
        step_size,
        decay,
        views=[_NeighborTransform(neighbours, radius)],
        estimators=[estimators.mean_over(1 + neighbours * copies)],
    )
