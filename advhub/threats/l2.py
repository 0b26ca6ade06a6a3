"""The L2 threat model."""

import torch
from torch import Tensor

from advhub.threats.base import ThreatModel
from advhub.threats.norms import remove_blocked_values


class L2ThreatModel(ThreatModel):
    """The Euclidean length of the perturbation may be at most `eps`.

    Args:
        eps: The budget, for pixels in [0, 1]. Default: no limit but the pixel range.

    Raises:
        InputError: `eps` is negative or not finite.
    """

    norm = "l2"
    order = 2

    def project_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Scale down the perturbations that are longer than `radius`."""
        return delta.mul_((radius / self.compute_distance(delta).clamp_min(1e-30)).clamp_(max=1))

    def sample_perturbation(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Draw a uniform direction, and a radius that makes the density uniform in the ball."""
        radius = x.new_empty(len(x), 1, 1, 1).uniform_(generator=generator) ** (1 / x[0].numel())
        direction = self.normalize_direction(torch.empty_like(x).normal_(generator=generator))
        return direction * radius * self.require_eps()

    def get_ascent_direction(self, gradient: Tensor, x_adv: Tensor | None = None) -> Tensor:
        """Return the normalized gradient. With `x_adv`, omit the pixels that it would push out of range."""
        return self.normalize_direction(remove_blocked_values(gradient, x_adv))
