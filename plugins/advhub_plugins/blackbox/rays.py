"""RayS (Chen and Gu, KDD 2020): a search over sign vectors for the ray that leaves the class soonest."""

from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from advhub import InputError
from advhub.queries import Answer, Query, QueryAttack, QueryLimit, Sample, Search

_RADIUS_TOLERANCE = 1e-3  # for pixels in [0, 1], as in the paper


def _query_ray(sample: Sample, signs: Tensor, radius: float) -> Query:
    """Within the budget, rounding must not exceed it. Beyond it, fractions of a level must have effect."""
    image = torch.add(sample.x, signs, alpha=radius)
    is_permitted = radius <= sample.threat_model.get_per_pixel_eps(sample.x)
    return Query(image if is_permitted else sample.dither_image(image), "rays")


def _find_radius(sample: Sample, signs: Tensor, max_radius: float) -> Generator[Query, Answer, float | None]:
    """Return the least adversarial radius of a ray, or `None` if it is not adversarial at `max_radius`."""
    if not (yield _query_ray(sample, signs, max_radius)).is_adversarial:
        return None
    # A radius below the budget is of no further use.
    budget = sample.threat_model.get_per_pixel_eps(sample.x)
    low = min(budget, max_radius)
    high = max_radius
    while high - low > _RADIUS_TOLERANCE:
        middle = (low + high) / 2
        if (yield _query_ray(sample, signs, middle)).is_adversarial:
            high = middle
        else:
            low = middle
    if low <= budget:
        yield _query_ray(sample, signs, budget)
    return high


def search_rays(sample: Sample, initial_signs: Tensor | None = None) -> Search:
    """Run RayS on `sample`, from `initial_signs` of the image's shape. Default: all +1."""
    signs = torch.ones_like(sample.x) if initial_signs is None else initial_signs.contiguous()
    radius = (yield from _find_radius(sample, signs, 1.0)) or 1.0
    value_count = signs.numel()
    block_count = 1
    while True:
        block_size = -(-value_count // block_count)
        for start in range(0, value_count, block_size):
            candidate = signs.clone()
            candidate.view(-1)[start : start + block_size].neg_()
            candidate_radius = yield from _find_radius(sample, candidate, radius)
            if candidate_radius is not None and candidate_radius < radius:
                signs = candidate
                radius = candidate_radius
        block_count = 1 if block_size == 1 else 2 * block_count


@dataclass(frozen=True)
class RayS(QueryAttack):
    """Flips ever smaller blocks of a sign vector, and keeps the flips that bring the boundary nearer.

    It needs labels only, and cannot be targeted.

    Args:
        queries: The budget for each image. Default: `max_queries` in a black-box audit, else 1,000.
    """

    queries: QueryLimit | None = None

    def validate_targeted(self, targeted: bool) -> None:
        """Reject targeted attacks, as a ray rarely meets a given class."""
        if targeted:
            raise InputError("rays cannot be targeted. Use cgba or auto-blackbox.")

    def search_sample(self, sample: Sample) -> Search:
        """Return the search over rays."""
        return search_rays(sample)
