"""Keeps float16 gradients from underflowing."""

from collections.abc import Callable

import torch
from torch import Tensor

# The largest input gradient is scaled to about this value, which is 2^12 below float16's maximum.
_SCALED_INPUT_GRADIENT = 16.0
_MIN_LOSS_SCALE = 2.0**-8
_MAX_LOSS_SCALE = 2.0**10


def select_loss_scale(input_gradient: Tensor) -> float:
    """Return a power-of-two loss scale, given the float32 `input_gradient` of output gradients up to 1."""
    scale = (_SCALED_INPUT_GRADIENT / input_gradient.abs().max()).nan_to_num(1).log2().floor().exp2()
    return float(scale.clamp(_MIN_LOSS_SCALE, _MAX_LOSS_SCALE))


def call_with_loss_scale(function: Callable[[Tensor], Tensor], loss_scale: float, x: Tensor) -> Tensor:
    """Call a float16 network so that each image's gradient is backpropagated at a fixed magnitude.

    The gradient of a saturated loss can be as small as 1e-13, so one scale for all images would not do.

    Args:
        function: The network. It must treat the images of a batch independently.
        loss_scale: The largest magnitude of each image's scaled output gradient.
        x: Its float32 input.

    Returns:
        The output in float32. Its gradient with respect to `x` is unscaled.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return function(x).float()
    inverse_scales: list[Tensor] = []

    def scale_gradient(gradient: Tensor) -> Tensor:
        magnitude = gradient.reshape(len(gradient), -1).abs().amax(1).clamp_min(1e-30)
        inverse_scales[:] = [magnitude / loss_scale]
        return gradient / inverse_scales[0].view(-1, *[1] * (gradient.ndim - 1))

    def unscale_gradient(gradient: Tensor) -> Tensor:
        max_value = torch.finfo(torch.float16).max
        finite = gradient.nan_to_num(0, max_value, -max_value)
        return finite.mul_(inverse_scales[0].view(-1, *[1] * (gradient.ndim - 1)))

    network_input = x.view_as(x)
    network_input.register_hook(unscale_gradient)
    output = function(network_input).float()
    output.register_hook(scale_gradient)
    return output
