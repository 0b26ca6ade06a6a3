"""The L0 threat models, which count changed values or changed pixels."""

from typing import ClassVar

from torch import Tensor

from advhub.errors import InputError
from advhub.threats.norms import select_largest_values
from advhub.threats.support import SupportThreatModel, find_changed_values


class L0ThreatModel(SupportThreatModel):
    """At most `eps` values may change, each by any amount. A color pixel has three values.

    Args:
        eps: The number of values. Default: no limit.

    Attributes:
        counts_pixels: Whether all channels at one position count as one.

    Raises:
        InputError: `eps` is not a whole number from 0 up.
    """

    norm = "l0"
    counts_pixels: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and self.eps != int(self.eps):
            units = "pixels" if self.counts_pixels else "values"
            raise InputError(
                f"Under norm={self.norm!r}, eps is the number of {units} that may change, "
                f"so it must be a whole number, not {self.eps:g}."
            )

    def sum_counted_units(self, values: Tensor) -> Tensor:
        """Return `values` with one element for each counted unit: summed over channels if pixels count."""
        return values.sum(1, keepdim=True) if self.counts_pixels else values

    def select_support(self, scores: Tensor, radius: float | Tensor) -> Tensor:
        """Select the `radius` units with the highest scores."""
        return select_largest_values(self.sum_counted_units(scores), radius)

    def get_max_eps(self, x: Tensor) -> float:
        """Return the number of units in one image of `x`."""
        return float(x.shape[2] * x.shape[3] * (1 if self.counts_pixels else x.shape[1]))

    def compute_distance(self, delta: Tensor) -> Tensor:
        """Count the changed units of each perturbation in `delta`, with the shape (N, 1, 1, 1)."""
        is_changed = find_changed_values(delta)
        if self.counts_pixels:
            is_changed = is_changed.any(1, keepdim=True)
        return is_changed.sum((1, 2, 3), keepdim=True, dtype=delta.dtype)


class PixelL0ThreatModel(L0ThreatModel):
    """At most `eps` pixels may change, each to any color.

    Args:
        eps: The number of pixels. Default: no limit.

    Raises:
        InputError: `eps` is not a whole number from 0 up.
    """

    norm = "l0-pixels"
    counts_pixels = True
