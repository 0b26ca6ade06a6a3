"""Restricts any threat model to a region of each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from advhub.errors import InputError
from advhub.threats.base import ThreatModel
from advhub.threats.support import find_changed_values


def convert_mask(mask: Any, image_count: int, channel_count: int) -> Tensor:
    """Convert a user's mask to booleans of the shape (1 or N, 1 or C, H, W).

    Args:
        mask: A tensor or an array that is true, 1 or 255 where an image may change, and 0 elsewhere. Its
            shape is HW or CHW for all images, and NHW or NCHW for one mask for each. C may be 1.
        image_count: N, the number of images.
        channel_count: C, the number of channels of an image.

    Returns:
        The mask.

    Raises:
        InputError: It has other values or another shape, its shape is ambiguous, or it is all 0.
    """
    try:
        values = mask.detach() if isinstance(mask, Tensor) else torch.tensor(np.ascontiguousarray(mask))
    except (TypeError, ValueError):
        raise InputError(f"mask must be an array of 0 and 1, not {type(mask).__name__}.") from None
    shape = tuple(values.shape)
    if values.ndim == 3 and len(values) == image_count == channel_count > 1:
        raise InputError(
            f"mask has the shape {shape}, which could mean {image_count} images or {channel_count} channels. "
            "Give it four axes: (images or 1, channels or 1, height, width)."
        )
    if values.ndim == 3:
        values = values[:, None] if len(values) == image_count else values[None]
    elif values.ndim == 2:
        values = values[None, None]
    if values.ndim != 4 or len(values) not in (1, image_count) or values.shape[1] not in (1, channel_count):
        raise InputError(
            f"mask has the shape {shape}. For {image_count} images of {channel_count} channels, it must be "
            f"(height, width) or ({image_count} or 1, {channel_count} or 1, height, width)."
        )
    is_inside = values != 0
    if not is_inside.any():
        raise InputError("mask is 0 everywhere, so no pixel could change. Use 1 where the attacker may act.")
    if values.dtype != torch.bool and not any((values[is_inside] == level).all() for level in (1, 255)):
        levels = ", ".join(f"{level:g}" for level in values.float().unique()[:5].tolist())
        raise InputError(f"mask must hold only 0 and 1, or 0 and 255, but it holds {levels}. Threshold it.")
    return is_inside


@dataclass(frozen=True, eq=False, kw_only=True)
class MaskedThreatModel(ThreatModel):
    """A threat model under which values outside a mask keep their clean value. See `restrict_to_mask`.

    Attributes:
        base: The threat model within the mask. It has the same `eps`.
        region: The result of `convert_mask`. With several rows, they correspond to the images.
    """

    base: ThreatModel
    region: Tensor

    def __post_init__(self) -> None:
        vars(self).update(norm=self.base.norm, order=self.base.order, is_sparse=self.base.is_sparse)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MaskedThreatModel) and self.base == other.base and self.mask is other.mask

    def __hash__(self) -> int:
        return hash(self.base)

    @property
    def mask(self) -> Tensor:
        """`region`."""
        return self.region

    @property
    def unmasked(self) -> ThreatModel:
        """`base`."""
        return self.base

    @property
    def dual_order(self) -> float:
        """That of `base`."""
        return self.base.dual_order

    def with_eps(self, eps: float | None) -> Self:
        """Return the same threat model and mask with the budget `eps`."""
        return replace(self, eps=eps, base=self.base.with_eps(eps))

    def select_samples(self, indices: Tensor | slice | Sequence[int]) -> Self:
        """Return the threat model with the masks at `indices`. A shared mask is kept."""
        return self if len(self.region) == 1 else replace(self, region=self.region[indices])

    def bind_images(self, x: Tensor) -> Self:
        """Check that the mask fits `x`, and move it to the device of `x`."""
        row_count, channel_count, *size = self.region.shape
        if row_count not in (1, len(x)) or channel_count not in (1, x.shape[1]) or size != list(x.shape[2:]):
            raise InputError(
                f"mask has the shape {tuple(self.region.shape)}, but the images have {tuple(x.shape)}."
            )
        return replace(self, region=self.region.to(x.device))

    def apply_mask(self, values: Tensor, outside: Tensor | float = 0.0) -> Tensor:
        """Return `values` within the mask, and `outside` elsewhere."""
        return values.where(self.region, outside)

    def is_within_mask(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Test that no value outside the mask differs by more than a rounding error."""
        return ~(find_changed_values(x_adv - x) & ~self.region).flatten(1).any(1)

    def is_within_budget(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Test both the distance and the mask."""
        return self.base.is_within_budget(x, x_adv) & self.is_within_mask(x, x_adv)

    def project_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Project the part of `delta` within the mask."""
        return self.apply_mask(self.base.project_perturbation(self.apply_mask(delta), radius))

    def project_images(self, x: Tensor, x_adv: Tensor, radius: float | Tensor) -> Tensor:
        """Project the changes within the mask."""
        return self.apply_mask(self.base.project_images(x, self.apply_mask(x_adv, x), radius), x)

    def make_projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Create the projection of `base`, applied to the changes within the mask."""
        project = self.base.make_projector(x)
        return lambda x_adv: self.apply_mask(project(self.apply_mask(x_adv, x)), x)

    def sample_perturbation(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Draw from `base`, and keep the part within the mask."""
        return self.apply_mask(self.base.sample_perturbation(x, generator))

    def get_ascent_direction(self, gradient: Tensor, x_adv: Tensor | None = None) -> Tensor:
        """Return the direction of `base` for the gradient within the mask."""
        return self.apply_mask(self.base.get_ascent_direction(self.apply_mask(gradient), x_adv))

    def normalize_direction(self, direction: Tensor) -> Tensor:
        """Normalize the part of `direction` within the mask."""
        return self.base.normalize_direction(self.apply_mask(direction))

    def compute_distance(self, delta: Tensor) -> Tensor:
        """Return the distance of `base`, over the whole image."""
        return self.base.compute_distance(delta)

    def get_max_eps(self, x: Tensor) -> float:
        """Return that of `base`, for the whole image."""
        return self.base.get_max_eps(x)

    def validate_quantization(self) -> None:
        """Apply the check of `base`."""
        self.base.validate_quantization()

    def quantize_images(self, clean: Tensor, x_adv: Tensor) -> Tensor:
        """Quantize as `base` does, and keep the clean values outside the mask."""
        return self.apply_mask(self.base.quantize_images(clean, x_adv), clean)


def restrict_to_mask(threat_model: ThreatModel, mask: Tensor | None) -> ThreatModel:
    """Restrict a threat model to a region.

    Args:
        threat_model: Any threat model. A mask that it has is replaced.
        mask: The result of `convert_mask`, or `None` for the whole image.

    Returns:
        The restricted threat model.
    """
    base = threat_model.unmasked
    return base if mask is None else MaskedThreatModel(base.eps, base=base, region=mask)
