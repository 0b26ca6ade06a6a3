"""Per-image norms and scales of NCHW tensors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def expand_to_image_dims(values: Tensor) -> Tensor:
    """Return `values`, one for each image, with the shape (N, 1, 1, 1)."""
    return values.view(-1, 1, 1, 1)


def compute_batch_norms(x: Tensor, order: float = 2) -> Tensor:
    """Compute the norm of each image.

    Args:
        x: An NCHW tensor.
        order: The p of the Lp norm.

    Returns:
        The norms, with the shape (N, 1, 1, 1).
    """
    norms: Tensor = torch.linalg.vector_norm(x, order, dim=(1, 2, 3), keepdim=True)
    return norms


def compute_rmsd(delta: Tensor) -> Tensor:
    """Compute the root mean square of each perturbation.

    Args:
        delta: NCHW perturbations on the [0, 1] scale.

    Returns:
        The values on the 0–255 scale, with the shape (N, 1, 1, 1).
    """
    return compute_batch_norms(delta) * (255 / math.sqrt(delta[0].numel()))


def normalize_by_max_abs(x: Tensor) -> Tensor:
    """Return each image divided by its largest magnitude, so that its squares do not underflow."""
    return x / x.abs().amax((1, 2, 3), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)


def remove_blocked_values(gradient: Tensor, x_adv: Tensor | None) -> Tensor:
    """Return `gradient` with zeros where it would push `x_adv` out of [0, 1]; unchanged without `x_adv`."""
    return gradient if x_adv is None else gradient * (x_adv != (gradient > 0))


def select_largest_values(scores: Tensor, count: float | Tensor) -> Tensor:
    """Select the highest scores of each image. Ties never increase their number.

    Args:
        scores: An NCHW tensor.
        count: How many to select, rounded down: one number, or one for each image.

    Returns:
        A boolean mask with the shape of `scores`.
    """
    rows = scores.flatten(1)
    is_selected = torch.zeros_like(rows, dtype=torch.bool)
    if isinstance(count, Tensor):
        is_in_count = torch.arange(1, rows.shape[1] + 1, device=rows.device) <= count.view(-1, 1)
        is_selected.scatter_(
            1, rows.argsort(dim=1, descending=True, stable=True), is_in_count.expand_as(rows)
        )
    else:
        is_selected.scatter_(1, rows.topk(int(min(count, rows.shape[1])), sorted=False).indices, True)
    return is_selected.view(scores.shape)


def bisect_max_scale(is_valid: Callable[[Tensor], Tensor], high: Tensor, iterations: int = 24) -> Tensor:
    """Find the largest valid scale for each image by bisection.

    Args:
        is_valid: Maps scales to a mask of the same shape. Scale 0 is assumed to be valid.
        high: The upper bound for each image.
        iterations: The number of halvings.

    Returns:
        The scales, with the shape of `high`.
    """
    low = torch.where(is_valid(high), high, 0)
    for _ in range(iterations):
        middle = (low + high) / 2
        is_middle_valid = is_valid(middle)
        low = torch.where(is_middle_valid, middle, low)
        high = torch.where(is_middle_valid, high, middle)
    return low
