"""A lower bound on the probability of a vote that is valid whenever the voting stops.

A fifth of alpha goes to Voráček's test (arXiv 2406.17830). Its wealth against the true probability p is a
martingale, so it ever reaches 5 / alpha with a probability of at most alpha / 5. The wealth against a larger
p0 below the observed rate is smaller, so that one event covers the false certificates of all radii.

The remainder is divided between Clopper–Pearson bounds at fixed vote counts, in proportion to each round's
votes. They are tighter in the late rounds, which dominate the cost. By the union bound, all of these bounds
hold together with a probability of at least 1 - alpha.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import special

from advhub.metrics import Array

_SEQUENTIAL_SHARE = 0.2  # of alpha
_MIN_ROUND_VOTES = 16
_ROUND_GROWTH = 1.2
_BISECTION_STEPS = 60
# A radius is abandoned if even an upper confidence bound of p would miss it at `max_votes`. The bound's error
# probability rises to this value with the square root of the votes, as fewer radii are still in doubt.
_MAX_FUTILITY_LEVEL = 0.3


def compute_log_wealth(win_counts: Array, vote_count: int, probability: Array | float) -> Array:
    """Compute the logarithm of the test's wealth, which does not depend on the order of the votes.

    Args:
        win_counts: The votes for each image's class.
        vote_count: The number of votes.
        probability: The hypothesis p0, between 0 and 1.

    Returns:
        The log ratio of the votes' Krichevsky–Trofimov probability to their probability under p0.
    """
    loss_counts = vote_count - win_counts
    log_mixture = special.betaln(win_counts + 0.5, loss_counts + 0.5) - math.log(math.pi)
    log_likelihood = special.xlogy(win_counts, probability) + special.xlog1py(loss_counts, -probability)
    return np.asarray(log_mixture - log_likelihood)


def compute_sequential_bounds(win_counts: Array, vote_count: int, alpha: float) -> Array:
    """Return the largest p0 below each rate `win_counts / vote_count` whose wealth reaches 1 / `alpha`."""
    low = np.zeros(len(win_counts))
    high = win_counts / vote_count
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_rejected = compute_log_wealth(win_counts, vote_count, middle) >= -math.log(alpha)
        low = np.where(is_rejected, middle, low)
        high = np.where(is_rejected, high, middle)
    return low


def compute_clopper_pearson_bounds(win_counts: Array, vote_count: int, alpha: float) -> Array:
    """Return the one-sided lower bounds at `alpha`, for `win_counts` in a fixed `vote_count`."""
    bounds = special.betaincinv(np.maximum(win_counts, 1), vote_count - win_counts + 1, alpha)
    return np.where(win_counts > 0, bounds, 0.0)


@dataclass(frozen=True)
class SequentialTest:
    """Decides after each round of votes which radii are certified, and which images need more votes.

    Attributes:
        sigma: The noise's standard deviation.
        radii: The L2 radii to decide.
        alpha: For each image, the probability that any of its certificates is false.
        max_votes: The votes after which an image is left undecided.
    """

    sigma: float
    radii: Sequence[float]
    alpha: float
    max_votes: int

    @cached_property
    def round_sizes(self) -> dict[int, int]:
        """The new votes of each round, by the total after it, in order. The last total is `max_votes`."""
        totals = [self.max_votes]
        while totals[-1] >= 2 * _MIN_ROUND_VOTES:
            totals.append(min(totals[-1] - _MIN_ROUND_VOTES, round(totals[-1] / _ROUND_GROWTH)))
        return {total: total - previous for previous, total in pairwise([0, *reversed(totals)])}

    def compute_radii(self, win_counts: Array, vote_count: int) -> Array:
        """Compute the radii within which the smoothed classifier keeps each image's class.

        Args:
            win_counts: The votes for each image's class, which earlier votes have chosen.
            vote_count: The number of votes.

        Returns:
            The radii. One that is not above 0 certifies nothing.
        """
        bounds = compute_sequential_bounds(win_counts, vote_count, _SEQUENTIAL_SHARE * self.alpha)
        if vote_count in self.round_sizes:
            alpha = (1 - _SEQUENTIAL_SHARE) * self.alpha * self.round_sizes[vote_count] / self.max_votes
            bounds = np.maximum(bounds, compute_clopper_pearson_bounds(win_counts, vote_count, alpha))
        return np.asarray(self.sigma * special.ndtri(bounds))

    @property
    def max_radius(self) -> float:
        """The radius that `max_votes` unanimous votes certify."""
        return float(self.compute_radii(np.array([self.max_votes]), self.max_votes)[0])

    def find_undecided_images(
        self, win_counts: Array, vote_count: int, radii: Array, is_correct: Array
    ) -> Array:
        """Find the images for which more votes may certify another radius. This never affects soundness.

        Args:
            win_counts: The votes for each image's class.
            vote_count: The number of votes.
            radii: The radii certified so far.
            is_correct: Whether each image's class is its label. If not, only radius 0 matters, which tells a
                wrong answer from an abstention.

        Returns:
            One boolean for each image.
        """
        candidates = np.array([*sorted({0.0, *self.radii}), np.inf])
        next_radii = candidates[np.searchsorted(candidates, radii)]
        level = _MAX_FUTILITY_LEVEL * math.sqrt(vote_count / self.max_votes)
        upper_bounds = 1 - compute_clopper_pearson_bounds(vote_count - win_counts, vote_count, level)
        best_counts = win_counts + np.ceil(upper_bounds * (self.max_votes - vote_count))
        best_radii = self.compute_radii(best_counts, self.max_votes)
        return np.asarray((best_radii > next_radii) & (is_correct | (next_radii == 0)))
