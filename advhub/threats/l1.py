"""The L1 threat model."""

import torch
from torch import Tensor

from advhub.threats.base import ROUNDING_TOLERANCE, ThreatModel
from advhub.threats.norms import remove_blocked_values, select_largest_values

_EXACT_ITERATIONS = 22  # the bracket is then as narrow as float32 resolves
_VALUE_ROUNDING_ERROR = 1e-7  # of one changed float32 value in [0, 1]
_MEAN_HEADROOM = 0.5  # how far a value can move before it leaves [0, 1]


def _shrink_magnitudes(
    magnitudes: Tensor, limits: Tensor, radius: float | Tensor, iterations: int = _EXACT_ITERATIONS
) -> Tensor:
    """Return clip(magnitudes − λ, 0, limits) for the least λ ≥ 0 at which the sum is at most `radius`.

    The sum is piecewise linear in λ. Bisection brackets λ without sorting, and interpolation between the
    bracket's ends then meets `radius` exactly, however wide the bracket is.
    """
    scratch = torch.empty_like(magnitudes)

    def shrink_by(threshold: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.sub(magnitudes, threshold, out=out).clamp_(min=0).clamp_(max=limits)

    width = magnitudes.amax((1, 2, 3), keepdim=True)
    low = torch.zeros_like(width)
    for _ in range(iterations):
        width = width / 2
        middle = low + width
        low = middle.where(shrink_by(middle, scratch).sum((1, 2, 3), keepdim=True) > radius, low)
    longer = shrink_by(low, scratch)
    shorter = shrink_by(low + width)
    short_sum = shorter.sum((1, 2, 3), keepdim=True)
    gap = (longer.sum((1, 2, 3), keepdim=True) - short_sum).clamp_min(1e-30)
    result = shorter.lerp_(longer, ((radius - short_sum) / gap).clamp_(0, 1))
    # Where λ is large, its rounding alone can leave the sum above `radius`.
    return result.mul_((radius / short_sum.clamp_min(1e-30)).clamp_(max=1))


def project_onto_l1_box(
    x: Tensor, x_adv: Tensor, radius: float | Tensor, iterations: int = _EXACT_ITERATIONS
) -> Tensor:
    """Project onto the intersection of an L1 ball and the pixel range (Croce and Hein, ICML 2021).

    Args:
        x: The clean images, which are the balls' centers.
        x_adv: The images to project. They may be overwritten.
        radius: One radius, or one for each image with the shape (N, 1, 1, 1).
        iterations: Bisection steps. With fewer than the default, the result is permitted but not nearest.

    Returns:
        The projected images.
    """
    limits = x_adv.clamp(0, 1).sub_(x).abs_()
    delta = x_adv.sub_(x)
    return _shrink_magnitudes(delta.abs(), limits, radius, iterations).copysign_(delta).add_(x).clamp_(0, 1)


class L1ThreatModel(ThreatModel):
    """The absolute changes of all values may sum to at most `eps`.

    Args:
        eps: The budget, for pixels in [0, 1]. Default: no limit but the pixel range.

    Raises:
        InputError: `eps` is negative or not finite.
    """

    norm = "l1"
    order = 1
    is_sparse = True

    def project_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Shrink all values by the same amount, until their magnitudes sum to at most `radius`."""
        magnitudes = delta.abs()
        return _shrink_magnitudes(magnitudes, magnitudes, radius).copysign_(delta)

    def project_images(self, x: Tensor, x_adv: Tensor, radius: float | Tensor) -> Tensor:
        """Project onto the ball and the pixel range jointly, so that no budget is lost to clipping."""
        return project_onto_l1_box(x, x_adv, radius)

    def sample_perturbation(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Divide Laplace noise by its norm plus one further exponential draw, which is uniform."""
        magnitudes = x.new_empty(len(x), x[0].numel() + 1).exponential_(generator=generator)
        fractions = (magnitudes / magnitudes.sum(1, keepdim=True))[:, 1:].reshape(x.shape)
        return fractions.copysign(torch.empty_like(x).normal_(generator=generator)) * self.require_eps()

    def get_ascent_direction(self, gradient: Tensor, x_adv: Tensor | None = None) -> Tensor:
        """Move the largest gradient values equally: as few as can absorb `eps` within the pixel range."""
        gradient = remove_blocked_values(gradient, x_adv)
        count = max(round((self.eps or 0) / _MEAN_HEADROOM), 1)
        return self.normalize_direction(gradient.sign() * select_largest_values(gradient.abs(), count))

    def is_within_budget(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Test the distance, allowing for the rounding of the changed values only."""
        if self.eps is None:
            return super().is_within_budget(x, x_adv)
        delta = x_adv.double() - x
        slack = ROUNDING_TOLERANCE * (1 + self.eps) + _VALUE_ROUNDING_ERROR * delta.count_nonzero((1, 2, 3))
        return self.compute_distance(delta).flatten() <= self.eps + slack.double()

    def quantize_images(self, clean: Tensor, x_adv: Tensor) -> Tensor:
        """Round magnitudes down, and give the levels that this frees to the largest remainders."""
        original = clean.float()
        delta = x_adv * 255 - original
        magnitudes = delta.abs()
        floors = magnitudes.floor()
        level_count = self.compute_distance(magnitudes.double()).round()
        level_count = level_count.clamp(max=self.get_eps_in_levels()).floor()
        spare_count = level_count - self.compute_distance(floors.double())
        remainders = magnitudes - floors
        is_raised = select_largest_values(remainders, spare_count) & (remainders > 0)
        levels = floors + is_raised
        if self.eps is not None:  # an image that was over `eps` by a rounding error
            levels -= select_largest_values(levels, -spare_count).float()
        return (original + levels.copysign(delta)).clamp(0, 255).byte()
