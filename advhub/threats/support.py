"""The base class of threat models that limit where an image changes, but not by how much."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from advhub.threats.base import ROUNDING_TOLERANCE, ThreatModel
from advhub.threats.norms import normalize_by_max_abs, remove_blocked_values


def find_changed_values(delta: Tensor) -> Tensor:
    """Return where `delta` is more than a rounding error, or is NaN."""
    return ~(delta.abs() <= ROUNDING_TOLERANCE)


class SupportThreatModel(ThreatModel):
    """Limits the support of the perturbation: the set of values that change.

    Distance does not scale with the perturbation here, so directions have no norm of 1. They are scaled so
    that a step of length `eps` moves a value across the whole pixel range.
    """

    order = 0
    is_sparse = True

    @abstractmethod
    def select_support(self, scores: Tensor, radius: float | Tensor) -> Tensor:
        """Find the permitted support with the highest total score.

        Args:
            scores: A score from 0 up for each value of each image.
            radius: One budget, or one for each image with the shape (N, 1, 1, 1).

        Returns:
            A boolean mask that broadcasts to `scores`.
        """

    @property
    def dual_order(self) -> float:
        """Infinity, as the largest gradient values decide the best support."""
        return math.inf

    def project_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Keep the support with the most energy."""
        return delta.mul_(self.select_support(delta.square(), radius))

    def project_images(self, x: Tensor, x_adv: Tensor, radius: float | Tensor) -> Tensor:
        """Keep the support on which the clipped values reduce the squared distance to `x_adv` most."""
        clipped = x_adv.clamp(0, 1)
        gains = (clipped - x).mul_(2 * x_adv - x - clipped)
        return clipped.where(self.select_support(gains, radius), x)

    def sample_perturbation(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Replace a random support by uniformly random values."""
        scores, values = x.new_empty(2, *x.shape).uniform_(generator=generator).unbind()
        return (values - x) * self.select_support(scores, self.require_eps())

    def get_ascent_direction(self, gradient: Tensor, x_adv: Tensor | None = None) -> Tensor:
        """Return the gradient, clipped at the magnitude of the largest values that fit into the budget."""
        gradient = remove_blocked_values(gradient, x_adv)
        magnitudes = gradient.abs().flatten(1)
        fraction = min((self.eps or 0) / self.get_max_eps(gradient), 1)
        largest = magnitudes.topk(max(round(fraction * magnitudes.shape[1]), 1), sorted=False).values
        limit = largest.where(largest > 0, torch.inf).amin(1).view(-1, 1, 1, 1)
        return self.normalize_direction(gradient.clamp(-limit, limit))

    def normalize_direction(self, direction: Tensor) -> Tensor:
        """Scale each image of `direction` to a largest magnitude of 1/`eps`. Zero stays zero."""
        return normalize_by_max_abs(direction) / (self.eps or 1)

    def is_within_budget(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Test the size of the support. A change within float32 rounding does not count."""
        limit = math.inf if self.eps is None else self.eps * (1 + ROUNDING_TOLERANCE)
        return self.compute_distance(x_adv.double() - x).flatten() <= limit

    def validate_quantization(self) -> None:
        """Accept any budget, since the changed values are free."""

    def quantize_images(self, clean: Tensor, x_adv: Tensor) -> Tensor:
        """Round to the nearest level, which never enlarges the support."""
        return (x_adv * 255).round().byte()
