"""The inputs and interfaces of metrics. This module imports no framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from advhub.criteria import Criterion

if TYPE_CHECKING:
    from torch import Tensor

    from advhub.models import Model

Array = NDArray[Any]
Columns = Mapping[str, float]


@dataclass(frozen=True)
class Records:
    """The per-image values behind one row of the results.

    Where `valid` is false, only the clean fields are meaningful. A stochastic target gives one instance for
    each draw, and a metric's columns are averaged over them.

    Attributes:
        label: The true classes.
        goal: The target classes, or `None` when untargeted.
        valid: Whether the validator accepted the image, and the target's output was finite.
        clean_top: The target's highest-scoring classes on the clean image, best first, up to five.
        top: The same on the adversarial image.
        rmsd: The root mean square of the perturbation, on the 0–255 scale.
        linf: Its L∞ norm, for pixels in [0, 1].
        l2: Its L2 norm, for pixels in [0, 1].
        measured: What this metric's `measure` returned, if it is a `Measured`.
        clean_alarm: The detection score of the clean image, above 0 if rejected; `None` without a detector.
        alarm: The same for the adversarial image.
    """

    label: Array
    goal: Array | None
    valid: Array
    clean_top: Array
    top: Array
    rmsd: Array
    linf: Array
    l2: Array
    measured: Array | None = None
    clean_alarm: Array | None = None
    alarm: Array | None = None

    @property
    def correct(self) -> Array:
        """Whether the target accepted the clean image, and classified it correctly."""
        return np.asarray((self.clean_top[:, 0] == self.label) & ~self.clean_rejected)

    @property
    def clean_rejected(self) -> Array:
        """Whether the detector rejected the clean image."""
        return np.zeros_like(self.valid) if self.clean_alarm is None else self.clean_alarm > 0

    @property
    def rejected(self) -> Array:
        """Whether the detector rejected the adversarial image."""
        return np.zeros_like(self.valid) if self.alarm is None else self.alarm > 0

    @property
    def robust(self) -> Array:
        """Whether the clean image is correct, and the adversarial image is correct or rejected."""
        return np.asarray(self.correct & ((self.top[:, 0] == self.label) | self.rejected))

    @property
    def eligible(self) -> Array:
        """Whether the image counts in the denominator of the success rate."""
        return np.asarray(self.correct & self.valid & (self.goal != self.label))

    @property
    def success(self) -> Array:
        """Whether the image is eligible, and its adversarial version satisfies the criterion."""
        criterion = Criterion(self.label) if self.goal is None else Criterion(self.goal, targeted=True)
        alarm = 0.0 if self.alarm is None else self.alarm
        return np.asarray(self.eligible & criterion.is_satisfied(self.top[:, 0], alarm))

    def mean(self, values: Array) -> float:
        """Return the mean of `values` over the valid images, or NaN if there is none."""
        return float(values[self.valid].mean()) if self.valid.any() else np.nan


Metric = Callable[[Records], Columns]


class Measured(ABC):
    """A metric that queries the models itself. Its measurements are cached like predictions."""

    @abstractmethod
    def measure(self, source: "Model", target: "Model", x: "Tensor", y: "Tensor", targeted: bool) -> Array:
        """Measure one chunk.

        Args:
            source: The model that the attack uses.
            target: The model that is scored.
            x: The clean NCHW images in [0, 1].
            y: Their labels or, when `targeted`, their target classes.
            targeted: Whether the case is targeted.

        Returns:
            One number for each image.
        """

    @abstractmethod
    def __call__(self, records: Records) -> Columns:
        """Return the metric's columns. `records.measured` holds the results of `measure`."""


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Compute Wilson's 95% confidence interval for a rate.

    Args:
        successes: The number of successes.
        trials: The number of trials.

    Returns:
        The lower and the upper bound, as fractions; NaN without trials.
    """
    if not trials:
        return np.nan, np.nan
    z = NormalDist().inv_cdf(0.975)
    center = successes + z**2 / 2
    half_width = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5
    low = 0.0 if successes == 0 else (center - half_width) / (trials + z**2)
    high = 1.0 if successes == trials else (center + half_width) / (trials + z**2)
    return low, high
