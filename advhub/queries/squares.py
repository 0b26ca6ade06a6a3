"""The proposals of Square Attack (Andriushchenko et al., ECCV 2020), for any source of random numbers."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.threats import ThreatModel, compute_batch_norms

_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the square's area halves after each
_L2_TILES_PER_SIDE = 5


def compute_square_side(x: Tensor, initial_fraction: float, step: int) -> int:
    """Return the side in pixels at `step`, if the first squares cover `initial_fraction` of `x`."""
    area_fraction = initial_fraction / 2 ** bisect_left(_HALVING_STEPS, step)
    return round(math.sqrt(area_fraction * math.prod(x.shape[2:])))


@dataclass(frozen=True)
class SquareSampler(ABC):
    """Draws perturbations. As in the reference implementation, all images of a batch share each position.

    Attributes:
        threat_model: The threat model, whose norm selects the subclass in `SQUARE_SAMPLERS`.
        sample_integer: Maps `high` to a uniform integer from 0 to `high - 1`.
        sample_signs: Maps a column count W to values of ±1, with the shape (1 or N, C, 1, W).
    """

    threat_model: ThreatModel
    sample_integer: Callable[[int], int]
    sample_signs: Callable[[int], Tensor]

    def _sample_window(self, x: Tensor, side: int) -> tuple[slice, ...]:
        starts = [self.sample_integer(length - side + 1) for length in x.shape[2:]]
        return (slice(None), slice(None), *(slice(start, start + side) for start in starts))

    @abstractmethod
    def sample_initial_perturbation(self, x: Tensor) -> Tensor:
        """Return a perturbation of norm `eps` for each image of `x`."""

    @abstractmethod
    def modify_perturbation(self, delta: Tensor, side: int) -> Tensor:
        """Return `delta`, which may be overwritten, with a square of about `side` pixels resampled."""


class _LinfSquareSampler(SquareSampler):
    def sample_initial_perturbation(self, x: Tensor) -> Tensor:
        return (self.threat_model.require_eps() * self.sample_signs(x.shape[3])).expand_as(x)

    def modify_perturbation(self, delta: Tensor, side: int) -> Tensor:
        values = self.threat_model.require_eps() * self.sample_signs(1)
        delta[self._sample_window(delta, min(max(side, 1), *delta.shape[2:]))] = values
        return delta


@cache
def _make_dipole(side: int, device: torch.device) -> Tensor:
    """Return two peaks of opposite sign, one above the other, with an L2 norm of 1."""

    def make_peak(height: int) -> Tensor:
        rows, columns = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        ring_index = torch.maximum(rows[:, None], columns)
        ring_values = (1 / torch.arange(1, side // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)
        return F.normalize(ring_values[ring_index], dim=(0, 1))  # type: ignore[arg-type]

    dipole = torch.cat([make_peak(side // 2), -make_peak(side - side // 2)])
    return (dipole / dipole.square().sum().sqrt()).to(device)


def _normalize_channels(planes: Tensor) -> Tensor:
    return planes / planes.square().sum((2, 3), keepdim=True).sqrt().clamp_min(1e-12)


class _L2SquareSampler(SquareSampler):
    def _sample_pattern(self, side: int, device: torch.device) -> Tensor:
        dipole = _make_dipole(side, device)
        return (dipole.T if self.sample_integer(2) else dipole) * self.sample_signs(1)

    def sample_initial_perturbation(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        side = max(min(height, width) // _L2_TILES_PER_SIDE, 1)
        delta = torch.zeros_like(x)
        for top in range(height % side // 2, height - side + 1, side):
            for left in range(width % side // 2, width - side + 1, side):
                delta[:, :, top : top + side, left : left + side] = self._sample_pattern(side, x.device)
        return self.threat_model.require_eps() * self.threat_model.normalize_direction(delta)

    def modify_perturbation(self, delta: Tensor, side: int) -> Tensor:
        """Move the energy of a second square, and any unused budget, into the first."""
        eps = self.threat_model.require_eps()
        side = min(max(side, 3) | 1, *delta.shape[2:])
        destination = self._sample_window(delta, side)
        source = self._sample_window(delta, side)
        mask = torch.zeros_like(delta[:1, :1])
        mask[destination].fill_(1)
        mask[source].fill_(1)
        unused_energy = (eps**2 - compute_batch_norms(delta) ** 2).clamp_min(0) / delta.shape[1]
        norm = (unused_energy + (delta * mask).square().sum((2, 3), keepdim=True)).sqrt()
        pattern = self._sample_pattern(side, delta.device)
        values = _normalize_channels(_normalize_channels(delta[destination]) + pattern)
        delta[source].fill_(0)
        delta[destination] = values * norm
        return eps * self.threat_model.normalize_direction(delta)


SQUARE_SAMPLERS: dict[str, Callable[..., SquareSampler]] = {
    "linf": _LinfSquareSampler,
    "l2": _L2SquareSampler,
}
