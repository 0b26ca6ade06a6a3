"""Pastes a patch into images at a random position, scale, rotation and lighting."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from advhub.models import resize_images, sample_grid

_TIE_BREAK = 1e-3  # orders the pixels of an upright edge, so that its ends go first, not all of it


def compute_patch_side(area: float, x: Tensor) -> float:
    """Return the side, in pixels, of a square that covers the fraction `area` of an image of `x`."""
    return math.sqrt(area * x.shape[2] * x.shape[3])


@dataclass(frozen=True, kw_only=True)
class PatchPlacement:
    """The distribution of a patch's appearance. Each quantity is drawn uniformly, for each image.

    Attributes:
        min_scale: The smallest side, as a fraction of the side that eps permits.
        rotation: The largest rotation, in whole degrees.
        lighting: The largest change of the patch's brightness, and relative change of its contrast.
    """

    min_scale: Annotated[float, Field(gt=0, le=1)] = 0.9
    rotation: Annotated[int, Field(ge=0, le=180)] = 20
    lighting: Annotated[float, Field(ge=0, le=0.5)] = 0.1

    def paste_patch(self, area: float, patch: Tensor, x: Tensor, generator: torch.Generator) -> Tensor:
        """Paste a patch differentiably. It lies wholly inside the image, wherever it fits.

        Args:
            area: The largest fraction of an image that it may cover.
            patch: The patch, of the shape (1, C, H, W) and any size.
            x: The clean images.
            generator: A generator on the CPU. Its draws do not depend on `area` or `patch`.

        Returns:
            The images.
        """
        height, width = x.shape[2:]
        max_side = compute_patch_side(area, x)
        draws = torch.rand(len(x), 6, 1, 1, generator=generator).to(x.device)
        scale, turn, left, top, contrast, brightness = draws.unbind(1)
        half_side = max_side / 2 * (self.min_scale + (1 - self.min_scale) * scale)
        angle = ((turn * (2 * self.rotation + 1)).floor() - self.rotation).deg2rad()
        extent = 2 * half_side * (angle.cos().abs() + angle.sin().abs())
        columns = torch.arange(width, device=x.device) + 0.5 - extent / 2 - left * (width - extent)
        rows = torch.arange(height, device=x.device)[:, None] + 0.5 - extent / 2 - top * (height - extent)
        across = (columns * angle.cos() + rows * angle.sin()) / half_side
        down = (rows * angle.cos() - columns * angle.sin()) / half_side

        # A square may contain a few more pixel centers than its area, so the outermost are dropped.
        radii = across.abs().maximum(down.abs()) + _TIE_BREAK * across.abs().minimum(down.abs())
        max_count = int(area * height * width + 1e-6)
        limit = radii.flatten(1).kthvalue(min(max_count + 1, height * width)).values.clamp(max=1)
        is_covered = radii < limit.view(-1, 1, 1)

        if max(patch.shape[2:]) > math.ceil(max_side):  # bilinear sampling alone would alias
            patch = resize_images(patch, (math.ceil(max_side), math.ceil(max_side)))
        gain = 1 + self.lighting * (2 * contrast[:, None] - 1)
        lit_patches = (patch - 0.5) * gain + 0.5 + self.lighting * (2 * brightness[:, None] - 1)
        # The clip passes the gradient on, so that a saturated value can still return.
        lit_patches = lit_patches + (lit_patches.clamp(0, 1) - lit_patches).detach()
        pasted = sample_grid(lit_patches, torch.stack([across, down], 3), "border")
        return pasted.where(is_covered[:, None], x)
