"""Keeps the gradient of a float16 model from underflowing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from advhub.models import VjpCallback, VjpFunction

# The largest output gradient is scaled to each of these in turn, until no input gradient overflows.
_TARGET_MAGNITUDES = (2.0**8, 1.0, 2.0**-8)


def _scale_rows(tensors: Sequence[Tensor], scales: Tensor) -> list[Tensor]:
    """Multiply in float64, since the reciprocal of a float32 gradient can exceed the float32 range."""
    return [(tensor * scales.view(-1, *(1,) * (tensor.ndim - 1))).float() for tensor in tensors]


class LossScaledVjp:
    """Scales the output gradients into the range of float16, and divides the input gradients by that scale.

    Each image gets its own scale: within one batch, cross-entropy gradients span more orders of magnitude
    than float16 represents.

    Args:
        backend: A function whose inputs and outputs have the batch as their first dimension.
        uses_float16: Tells whether the latest forward pass computed in float16. If not, nothing is scaled.
    """

    def __init__(self, backend: VjpFunction, uses_float16: Callable[[], bool]) -> None:
        self._backend = backend
        self._uses_float16 = uses_float16

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's outputs for `inputs`."""
        return self._backend.forward(inputs)

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        """Return the outputs for `inputs`, and a callback from their gradients to those of `inputs`."""
        outputs, compute_scaled_gradients = self._backend.vjp(inputs)
        if not self._uses_float16():
            return outputs, compute_scaled_gradients
        has_broadcast_input = any(len(tensor) != len(inputs[0]) for tensor in inputs)

        def compute_input_gradients(output_gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            row_maxima = [gradient.abs().reshape(len(gradient), -1).amax(1) for gradient in output_gradients]
            magnitudes = torch.stack(row_maxima).amax(0).double()
            if has_broadcast_input:  # its gradient is a sum over the images, so they must share one scale
                magnitudes = magnitudes.amax(0, keepdim=True)
            magnitudes = torch.where(magnitudes > 0, magnitudes, 1.0)
            for target_magnitude in _TARGET_MAGNITUDES:
                scales = target_magnitude / magnitudes
                scaled_gradients = _scale_rows(output_gradients, scales)
                if magnitudes.is_cuda:  # TensorFlow reads them on another stream
                    torch.cuda.current_stream(magnitudes.device).synchronize()
                gradients = compute_scaled_gradients(scaled_gradients)
                if all(gradient.isfinite().all() for gradient in gradients):
                    break
            return _scale_rows(gradients, 1 / scales)

        return outputs, compute_input_gradients
