"""Checks a gradient against finite differences."""

from collections.abc import Callable

import torch
from torch import Tensor

from advhub.runtime import compute_input_gradient
from advhub.seeding import fork_seeded_rng

TOLERANCE = 0.15  # nondifferentiable points and float32 rounding cause errors of a few percent
_STEP_SIZES = (1e-2, 1e-3, 1e-4, 1e-5, 2e-6)


def compute_gradient_error(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """Compare a function's derivative along the sign of its gradient with central differences.

    Args:
        function: A function of images. A stochastic one receives the same random numbers in each call.
        x: The images. They are clamped to [0.02, 0.98], so that each step stays in [0, 1].

    Returns:
        The smallest relative error over several step sizes, or 1 if the gradient is zero or NaN.

    Raises:
        NoGradientError: The function's output is not connected to its input.
    """

    def compute_projection(point: Tensor) -> Tensor:
        with fork_seeded_rng("finite differences"):
            output = function(point).flatten(1).double()
        weights = torch.arange(1, output.shape[1] + 1, device=output.device).sin()
        return (output * (weights - weights.mean())).sum()

    x = x.clamp(0.02, 0.98)
    gradient = compute_input_gradient(x, compute_projection)
    direction = gradient.sign()
    derivative = float(gradient.abs().sum())
    if not derivative > 0:
        return 1.0
    with torch.no_grad():
        estimates = [
            float(compute_projection(x + step * direction) - compute_projection(x - step * direction))
            / (2 * step)
            for step in _STEP_SIZES
        ]
    return min(abs(estimate - derivative) for estimate in estimates) / derivative
