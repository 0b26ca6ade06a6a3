"""The L∞ threat model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advhub.errors import InputError
from advhub.threats.base import ThreatModel


class LinfThreatModel(ThreatModel):
    """Each pixel value may change by at most `eps`.

    Args:
        eps: The budget, from 0 to 1. Default: no limit but the pixel range.

    Raises:
        InputError: `eps` is outside [0, 1].
    """

    norm = "linf"
    order = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and self.eps > 1:
            raise InputError(
                f"eps={self.eps:g} exceeds the pixel range [0, 1]. Did you mean {self.eps:g}/255?"
            )

    def project_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Clip each value to ±`radius`."""
        return delta.clamp_(-radius, radius)  # type: ignore[arg-type]

    def sample_perturbation(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Draw each value uniformly from ±`eps`."""
        eps = self.require_eps()
        return torch.empty_like(x).uniform_(-eps, eps, generator=generator)

    def get_ascent_direction(self, gradient: Tensor, x_adv: Tensor | None = None) -> Tensor:
        """Return the sign of the gradient."""
        return gradient.sign()

    def make_projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Create a projection that applies the ball and the pixel range in one pass."""
        if self.eps is None:
            return super().make_projector(x)
        lower_bound = (x - self.eps).clamp_(min=0)
        upper_bound = (x + self.eps).clamp_(max=1)
        return lambda x_adv: x_adv.clamp_(lower_bound, upper_bound)

    def quantize_images(self, clean: Tensor, x_adv: Tensor) -> Tensor:
        """Round to the nearest level within `eps`, which is rounded down to whole levels."""
        if self.eps is None:
            return super().quantize_images(clean, x_adv)
        original = clean.float()
        level_count = math.floor(self.get_eps_in_levels())
        return (original + (x_adv * 255 - original).round().clamp(-level_count, level_count)).byte()
