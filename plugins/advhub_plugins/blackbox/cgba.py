"""CGBA (Reza et al., ICCV 2023): follows the decision boundary on half circles through the clean image."""

import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import idctn
from torch import Tensor

from advhub.queries import Access, Answer, Query, QueryAttack, QueryLimit, Sample, Search
from advhub.threats import L2ThreatModel

_STAGE = "cgba"
_INITIAL_PROBE_COUNT = 30
_FREQUENCY_REDUCTION = 4  # probes hold the lowest quarter of the frequencies on each axis
_MIN_FREQUENCY_COUNT = 14
_PROBE_FRACTION = 0.1  # a probe's length, divided by the distance to the clean image
_BISECTION_STEPS = 10
_START_ATTEMPTS = 100
_START_GROWTH = 1.3


def _normalize_vector(vector: Tensor) -> Tensor:
    return F.normalize(vector.flatten(), dim=0).view_as(vector)


def _sample_direction(sample: Sample) -> Tensor:
    """Return a random unit vector of low spatial frequencies."""
    size = tuple(sample.x.shape[2:])
    counts = [min(length, max(length // _FREQUENCY_REDUCTION, _MIN_FREQUENCY_COUNT)) for length in size]
    coefficients = sample.rng.standard_normal((*sample.x.shape[:2], *counts), dtype=np.float32)
    return _normalize_vector(sample.to_tensor(idctn(coefficients, s=size, axes=(2, 3), norm="ortho")))


def _query_point(sample: Sample, point: Tensor) -> Query:
    return Query(sample.dither_image(point), _STAGE)


def _bisect_path(sample: Sample, get_point: Callable[[float], Tensor]) -> Generator[Query, Answer, Tensor]:
    """Return the last adversarial point on a path that is adversarial at 0, and not at 1."""
    low = 0.0
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if (yield _query_point(sample, get_point(middle))).is_adversarial:
            low = middle
        else:
            high = middle
    return get_point(low).clamp(0, 1)


def _find_start(sample: Sample) -> Generator[Query, Answer, Tensor | None]:
    """Return an adversarial image: the example of the target class, or noise of growing length."""
    if sample.criterion.targeted and sample.target_example is not None:
        return sample.target_example
    per_pixel_eps = sample.threat_model.get_per_pixel_eps(sample.x)
    for attempt in range(_START_ATTEMPTS):
        amplitude = min(per_pixel_eps * _START_GROWTH**attempt, 2)
        noise = _sample_direction(sample) * amplitude * math.sqrt(sample.x.numel())
        answer = yield _query_point(sample, sample.x + noise)
        if answer.is_adversarial:
            return answer.image
    return None


def _estimate_normal(sample: Sample, point: Tensor, probe_count: int) -> Generator[Query, Answer, Tensor]:
    """Return the boundary's unit normal at `point`, towards the adversarial side."""
    length = _PROBE_FRACTION * float((point - sample.x).norm())
    sums = {False: torch.zeros_like(point), True: torch.zeros_like(point)}
    adversarial_count = 0
    for _ in range(probe_count):
        direction = _sample_direction(sample)
        is_adversarial = (yield _query_point(sample, point + length * direction)).is_adversarial
        sums[is_adversarial] += direction
        adversarial_count += is_adversarial
    # Subtracting the mean answer removes the noise that an offset from the boundary causes.
    rate = adversarial_count / probe_count if 0 < adversarial_count < probe_count else 0.5
    return _normalize_vector((1 - rate) * sums[True] - rate * sums[False])


def _get_arc_point(x: Tensor, diameter: Tensor, tangent: Tensor, position: float) -> Tensor:
    """Return the point on the half circle from `x + diameter` (position 0) to `x` (position 1)."""
    angle = position * math.pi / 2
    chord = math.cos(angle) * diameter + math.sin(angle) * float(diameter.norm()) * tangent
    return x + math.cos(angle) * chord


def search_boundary(sample: Sample) -> Search:
    """Run CGBA on `sample`. Without an adversarial image to start from, its status is `no-start`."""
    start = yield from _find_start(sample)
    if start is None:
        return "no-start"
    x = sample.x
    point = yield from _bisect_path(sample, partial(torch.lerp, start, x))
    for round_number in itertools.count(1):
        if not isinstance(sample.threat_model, L2ThreatModel):
            yield Query(sample.project(point.clone()), _STAGE)
        probe_count = round(_INITIAL_PROBE_COUNT * math.sqrt(round_number))
        normal = yield from _estimate_normal(sample, point, probe_count)
        axis = _normalize_vector(point - x)
        tangent = _normalize_vector(normal - (normal * axis).sum() * axis)
        point = yield from _bisect_path(sample, partial(_get_arc_point, x, point - x, tangent))
    return None


@dataclass(frozen=True)
class CGBA(QueryAttack):
    """Estimates the boundary's normal, and bisects along a half circle in its plane. It needs labels only.

    It shortens the L2 distance; under L∞, each round also queries the projection into the budget. A targeted
    search starts from an image of the run that the victim assigns to the target class.

    Args:
        queries: The budget for each image. Default: `max_queries` in a black-box audit, else 1,000.
    """

    queries: QueryLimit | None = None

    def uses_target_examples(self, access: Access, surrogate_count: int) -> bool:
        """Return true: a targeted search starts from one."""
        return True

    def search_sample(self, sample: Sample) -> Search:
        """Return the search along the boundary."""
        return search_boundary(sample)
