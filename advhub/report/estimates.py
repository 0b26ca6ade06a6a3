"""Means of rates, and their paired differences, with the image as the sampling unit.

Targets and seeds share images, so their outcomes are not independent. Each estimate therefore has every
image's influence on it (the delta method), and a variance is a sum over images, never over cells.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, Self

import numpy as np

from advhub.metrics import Array, compute_wilson_interval
from advhub.results.spill_store import SpillStore

_Z_95 = NormalDist().inv_cdf(0.975)


class ImageInfluences(NamedTuple):
    """The part of an estimate that has a value for each image.

    Attributes:
        influence: Its first-order contribution to the error of the estimate. The sum is 0.
        is_counted: Whether it is in the denominator of any rate.
    """

    influence: Array
    is_counted: Array


@dataclass(frozen=True, eq=False)
class Estimate:
    """A rate, a mean of rates, or a difference of two. All are fractions.

    Attributes:
        value: The estimate, averaged over seeds.
        values_by_seed: The estimate for each seed. It has one item for a deterministic attack.
        load_influences: Returns the values of the images. A mean or a difference computes them from those
            of its operands on each call, so that a report does not hold them for all cells.
    """

    value: float
    values_by_seed: dict[int, float]
    load_influences: Callable[[], ImageInfluences]

    @classmethod
    def from_outcomes(cls, value: float, seed: int, outcomes: Array, is_counted: Array) -> Self:
        """Create the estimate of one rate.

        Args:
            value: The rate.
            seed: The seed that gave it.
            outcomes: For each image, its outcome from 0 to 1.
            is_counted: For each image, whether it is in the denominator.

        Returns:
            The estimate.
        """
        influence = np.zeros(len(outcomes))
        if is_counted.any():
            counted_outcomes = outcomes[is_counted]
            influence[is_counted] = (counted_outcomes - counted_outcomes.mean()) / len(counted_outcomes)
        return cls(value, {seed: value}, partial(ImageInfluences, influence, is_counted))

    def spill_influences(self, store: SpillStore) -> Self:
        """Return the same estimate, with the values of its images in `store` rather than in memory."""
        object_id = store.store_object(self.load_influences())
        return replace(self, load_influences=partial(store.load_object, object_id))

    @property
    def standard_deviation(self) -> float:
        """The sample standard deviation over seeds, or NaN with one seed."""
        if len(self.values_by_seed) < 2 or math.isnan(self.value):
            return math.nan
        return stdev(self.values_by_seed.values())

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% interval of a mean of rates. For one rate, it is Wilson's."""
        outcomes = self._compute_image_values()
        if np.allclose(outcomes * (1 - outcomes), 0):
            return compute_wilson_interval(round(outcomes.sum()), len(outcomes))
        low, high = _compute_adjusted_interval(outcomes, {0: 2, 1: 2})
        return max(low, 0), min(high, 1)

    def compute_difference_interval(self) -> tuple[float, float]:
        """Return the 95% interval of a difference. For two rates, it is that of Agresti and Min (2005)."""
        low, high = _compute_adjusted_interval(self._compute_image_values(), {-1: 0.5, 0: 1, 1: 0.5})
        return max(low, -1), min(high, 1)

    def _compute_image_values(self) -> Array:
        """Return one value for each counted image, such that their mean is `value`."""
        influence, is_counted = self.load_influences()
        return np.asarray(self.value + is_counted.sum() * influence[is_counted])

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, {}, partial(_sum_influences, [self, other], [1, -1]))


def _compute_adjusted_interval(image_values: Array, pseudo_counts: dict[int, float]) -> tuple[float, float]:
    """Pseudo-observations keep the interval from collapsing where all images have the same outcome."""
    if not len(image_values):
        return math.nan, math.nan
    values = np.append(image_values, list(pseudo_counts))
    weights = np.append(np.ones(len(image_values)), list(pseudo_counts.values()))
    center = float(np.average(values, weights=weights))
    half_width = _Z_95 * math.sqrt(np.average((values - center) ** 2, weights=weights) / weights.sum())
    return center - half_width, center + half_width


def _sum_influences(estimates: Sequence[Estimate], weights: Sequence[float]) -> ImageInfluences:
    total = ImageInfluences(np.zeros(1), np.zeros(1, bool))
    for estimate, weight in zip(estimates, weights, strict=True):
        influence, is_counted = estimate.load_influences()
        total = ImageInfluences(total.influence + weight * influence, total.is_counted | is_counted)
    return total


def _combine_estimates(estimates: Sequence[Estimate], values_by_seed: dict[int, float]) -> Estimate:
    weights = [1 / len(estimates)] * len(estimates)
    value = fmean(estimate.value for estimate in estimates)
    return Estimate(value, values_by_seed, partial(_sum_influences, estimates, weights))


def average_over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of `estimates` of one cell, each of which has a different seed."""
    values_by_seed = {seed: value for item in estimates for seed, value in item.values_by_seed.items()}
    return _combine_estimates(estimates, values_by_seed)


def average_over_cells(estimates: Sequence[Estimate]) -> Estimate:
    """Return the unweighted mean of `estimates`. One that ran once has the same value for every seed."""
    seeds = {seed for item in estimates for seed in item.values_by_seed}
    values_by_seed = {
        seed: fmean(item.values_by_seed.get(seed, item.value) for item in estimates) for seed in sorted(seeds)
    }
    return _combine_estimates(estimates, values_by_seed)
