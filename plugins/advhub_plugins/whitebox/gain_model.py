"""Estimates the probability that more search breaks an image, from the margin gains on other images.

Successes are too rare to show a small gap, but every attacked image shows how much an attack raises its
margin. An image is at risk where such gains are comparable to its remaining distance from the boundary.
"""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

_PRIOR_GAIN = 0.02  # the gain that is expected before any observation, in units of `margin_scale`
_PRIOR_WEIGHT = 4  # of the previous level's estimate, in observations
_LEVEL_DECAY = 0.5  # the expected ratio between the success probabilities of consecutive levels
# An attack stops at its first success, so that gain is censored. It counts as this multiple of the gap.
_CENSORED_GAIN_FACTOR = 2
_TAIL_EXPONENT = 4
_MAX_QUANTILE_COUNT = 256  # more gains are summarized by quantiles, to keep the time linear


class GainModel:
    """The gains of one attack family at each level of effort.

    A gap is the distance of an image's best margin below 0. Each observed gain stands for a log-logistic
    distribution with that median, so that gains beyond the largest observed one remain possible.

    Args:
        margin_scale: A typical increase of the margin under attack, above 0. It scales the prior.
    """

    def __init__(self, margin_scale: float) -> None:
        self._margin_scale = margin_scale
        self._gains: dict[int, FloatArray] = {}

    def add_observations(
        self, level: int, gaps: FloatArray, gains: FloatArray, is_broken: NDArray[np.bool_]
    ) -> None:
        """Record the outcome of an attack.

        Args:
            level: The level of effort, from 0.
            gaps: Each attacked image's gap before the attack.
            gains: The increase of its best margin.
            is_broken: Whether the attack succeeded on it.
        """
        gains = np.where(is_broken, _CENSORED_GAIN_FACTOR * gaps, gains)
        self._gains[level] = np.concatenate([self._gains.get(level, ()), gains])

    def predict_success(self, gaps: FloatArray, levels: NDArray[np.int64]) -> FloatArray:
        """Estimate the probability of success.

        Args:
            gaps: Each image's gap.
            levels: The level of effort at which each would be attacked.

        Returns:
            One probability for each image.
        """
        probabilities = np.zeros_like(gaps)
        estimate = np.exp(-gaps / (_PRIOR_GAIN * self._margin_scale))
        for level in range(levels.max(initial=0) + 1):
            gains = self._gains.get(level, np.empty(0))
            prior_count = _PRIOR_WEIGHT * _LEVEL_DECAY * estimate
            estimate = (_count_sufficient_gains(gains, gaps) + prior_count) / (len(gains) + _PRIOR_WEIGHT)
            probabilities = np.where(levels == level, estimate, probabilities)
        return probabilities


def _count_sufficient_gains(gains: FloatArray, gaps: FloatArray) -> FloatArray:
    """Return the expected number of `gains` that exceed each of `gaps`."""
    gains = gains[gains > 1e-30]
    weight = max(len(gains) / _MAX_QUANTILE_COUNT, 1)
    if weight > 1:
        gains = np.quantile(gains, np.linspace(0, 1, _MAX_QUANTILE_COUNT))
    return np.asarray(weight * (1 / (1 + (gaps[:, None] / gains).clip(max=1e9) ** _TAIL_EXPONENT)).sum(1))
