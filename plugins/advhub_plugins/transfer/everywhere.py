"""The Everywhere attack (Zeng et al., AAAI 2025), in the authors' combination with clean feature mixup."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advhub import InputError
from advhub.attacks import BatchContext, Gradient, Iterative, estimators, losses, resize_and_pad
from advhub.models import as_tensor_like
from advhub_plugins.transfer.cfm import FeatureMixupLoss
from advhub_plugins.transfer.momentum_family import create_momentum_attack
from advhub_plugins.transfer.parameter_types import NonNegativeFloat, PositiveCount, StepSize, UnitInterval

_MEAN_COLOR = (0.485, 0.456, 0.406)  # of ImageNet
_SHRINK_PROBABILITY = 0.7
# The authors shrink a side by up to 29 pixels. Below `_MIN_REFERENCE_SIDE`, the same fraction is removed.
_MAX_SHRINK_PIXELS = 29
_MIN_REFERENCE_SIDE = 224


def _sample_regions(grid: int, inner: Gradient, images: Tensor, batch: BatchContext) -> Tensor:
    """Draw the region of each copy in this step: 0 for the whole image, then distinct cells from 1."""
    cell_numbers = batch.state.sample_uniform(0, 1, len(images), grid**2).argsort() + 1
    batch.state.buffers["regions"] = F.pad(cell_numbers, (1, 0))
    return inner(images, batch)


def _get_regions(batch: BatchContext) -> Tensor:
    return batch.state.buffers["regions"][batch.sample_index, batch.copy_index]


def _isolate_regions(images: Tensor, regions: Tensor, grid: int) -> Tensor:
    """Replace all pixels outside each image's region by the mean color."""
    rows, columns = (torch.arange(side, device=images.device) * grid // side for side in images.shape[2:])
    regions = regions[..., None, None, None]
    is_visible = (regions == 0) | (regions == rows[:, None] * grid + columns + 1)
    color = _MEAN_COLOR if images.shape[1] == len(_MEAN_COLOR) else np.mean(_MEAN_COLOR)
    return images.where(is_visible, as_tensor_like(images, color).view(-1, 1, 1))


def _transform_copies(grid: int, images: Tensor, batch: BatchContext) -> Tensor:
    rng = batch.state.rng
    min_scale = 1 - _MAX_SHRINK_PIXELS / max(_MIN_REFERENCE_SIDE, min(images.shape[2:]))
    is_shrunk = rng.random(len(images)) < _SHRINK_PROBABILITY
    scales = np.where(is_shrunk, rng.uniform(min_scale, 1, len(images)), 1)
    return resize_and_pad(_isolate_regions(images, _get_regions(batch), grid), scales, 1, rng, "nearest")


@dataclass(frozen=True)
class _RegionMixupLoss(FeatureMixupLoss):
    """Mixes each region with the features of the same region of a clean image."""

    grid: int

    def make_variants(self, x: Tensor) -> Tensor:
        return _isolate_regions(x, torch.arange(1 + self.grid**2, device=x.device)[:, None], self.grid)

    def get_variant_indices(self, batch: BatchContext) -> Tensor:
        return _get_regions(batch)


def everywhere(
    steps: PositiveCount = 200,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    kernel: PositiveCount = 5,
    grid: PositiveCount = 3,
    cells: PositiveCount = 4,
    probability: UnitInterval = 0.1,
    most: UnitInterval = 0.75,
    partners: PositiveCount = 5,
) -> Iterative:
    """Everywhere: clean feature mixup on the whole image, and on random cells that are each shown alone.

    It costs `steps * (1 + cells)` gradients for each image.

    Args:
        steps: The number of steps. Default: 200.
        step_size: The length of a step in the threat model's norm. Default: eps / 8.
        decay: The decay of the momentum. Default: 1.
        kernel: The side of the Gaussian that smooths the gradient, in pixels. Default: 5.
        grid: Cells along each axis. Default: 3.
        cells: Distinct cells in each step. Default: 4.
        probability: The probability that a layer is mixed. With 0, no layers are needed. Default: 0.1.
        most: The maximum weight of the clean features. Default: 0.75.
        partners: The maximum number of images whose clean features are stored. Default: 5.

    Returns:
        The attack.

    Raises:
        InputError: `cells` exceeds the number of cells in the grid.
    """
    if cells > grid**2:
        raise InputError(f"cells={cells} exceeds the {grid**2} cells of grid={grid}.")
    return create_momentum_attack(
        steps,
        step_size,
        decay,
        kernel,
        reach=steps / 8,
        loss=_RegionMixupLoss(probability, most, partners, grid) if probability else losses.logit,
        views=[partial(_transform_copies, grid)],
        estimators=[partial(_sample_regions, grid), estimators.mean_over(1 + cells)],
    )
