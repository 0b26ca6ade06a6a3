"""The threat model of a square patch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.errors import InputError
from advhub.threats.base import ROUNDING_TOLERANCE
from advhub.threats.norms import expand_to_image_dims
from advhub.threats.support import SupportThreatModel, find_changed_values

_QUARTER_TURN_DEGREES = 90


def _compute_enclosing_side(is_changed: Tensor) -> Tensor:
    """Return the side of the least square, at any whole angle, around the centers of the NHW pixels."""
    height, width = is_changed.shape[1:]
    columns = torch.arange(width, dtype=torch.float64, device=is_changed.device)
    rows = torch.arange(height, dtype=torch.float64, device=is_changed.device)
    angles = torch.arange(2 * _QUARTER_TURN_DEGREES, dtype=torch.float64, device=is_changed.device).deg2rad()
    # Along any direction, the extreme pixels are the first or the last of their rows.
    ends = torch.stack([columns.where(is_changed, width).amin(2), columns.where(is_changed, -1).amax(2)], 1)
    positions = ends[..., None] * angles.cos() + rows[:, None] * angles.sin()
    has_change = is_changed.any(2)[:, None, :, None]
    highest = positions.where(has_change, -torch.inf).amax((1, 2))
    lowest = positions.where(has_change, torch.inf).amin((1, 2))
    return (highest - lowest).clamp_min(0).view(-1, 2, _QUARTER_TURN_DEGREES).amax(1).amin(1)


class PatchThreatModel(SupportThreatModel):
    """The changed pixels lie in one square, which may be rotated, and covers at most `eps` of the image.

    Projection is onto the upright squares, and leaves a permitted rotated one unchanged.

    Args:
        eps: The fraction of the image's area, from 0 to 1. Default: no limit.

    Raises:
        InputError: `eps` is outside [0, 1].
    """

    norm = "patch"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and self.eps > 1:
            raise InputError(
                f"Under norm='patch', eps is a fraction of the image's area, from 0 to 1, not {self.eps:g}."
            )

    def select_support(self, scores: Tensor, radius: float | Tensor) -> Tensor:
        """Select the upright square of area `radius` with the highest total score."""
        if isinstance(radius, Tensor):
            pairs = zip(scores.split(1), radius.expand(len(scores), 1, 1, 1), strict=True)
            return torch.cat([self.select_support(row, float(area)) for row, area in pairs])
        height, width = scores.shape[2:]
        side = math.isqrt(int(radius * (1 + ROUNDING_TOLERANCE) * height * width))
        if side == 0 or radius >= 1:
            return torch.full_like(scores[:, :1], side > 0, dtype=torch.bool)
        totals = F.avg_pool2d(scores.sum(1, keepdim=True), (min(side, height), 1), 1)
        totals = F.avg_pool2d(totals, (1, min(side, width)), 1)
        corners = expand_to_image_dims(totals.flatten(1).argmax(1))
        rows = torch.arange(height, device=scores.device)[:, None] - corners // totals.shape[3]
        columns = torch.arange(width, device=scores.device) - corners % totals.shape[3]
        return (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)

    def project_images(self, x: Tensor, x_adv: Tensor, radius: float | Tensor) -> Tensor:
        """Keep a permitted image, and otherwise the best upright square."""
        clipped = x_adv.clamp(0, 1)
        is_permitted = self.compute_distance(clipped - x) <= radius * (1 + ROUNDING_TOLERANCE)
        return clipped.where(is_permitted, super().project_images(x, x_adv, radius))

    def get_max_eps(self, x: Tensor) -> float:
        """Return 1, the whole area."""
        return 1.0

    def compute_distance(self, delta: Tensor) -> Tensor:
        """Return the area of the changed pixels or, if larger, of the square that encloses their centers."""
        is_changed = find_changed_values(delta).any(1)
        area = _compute_enclosing_side(is_changed).square().maximum(is_changed.sum((1, 2)))
        return expand_to_image_dims(area / math.prod(delta.shape[2:])).clamp(max=1).to(delta.dtype)
