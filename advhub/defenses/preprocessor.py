"""Calls a user's image function in the format that it accepts, and gives it a gradient."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub.defenses.bpda import (
    BPDA,
    Defense,
    attach_approximate_gradient,
    attach_native_or_identity_gradient,
)
from advhub.errors import InputError
from advhub.models import SurrogateKind, compute_projected_gradient, isolate_inspection
from advhub.runtime import get_current_context

_INSPECTED_IMAGE_COUNT = 2
_MAX_PIXEL_VALUE = 50  # noise may leave [0, 1], but only pixels scaled to 255 exceed this
_GIVEN_BACKWARD = "the given backward approximation (BPDA)"


@dataclass(frozen=True)
class _FormatAdapter:
    """Converts NCHW tensors to a function's format, and validates what it returns."""

    function: Any
    is_channels_last: bool
    uses_numpy: bool

    def __call__(self, x: Tensor) -> Tensor:
        inputs = x.permute(0, 2, 3, 1) if self.is_channels_last else x
        output = self.function(inputs.cpu().contiguous().numpy() if self.uses_numpy else inputs)
        if isinstance(output, np.ndarray):
            output = torch.from_numpy(np.array(output, order="C"))
        if not isinstance(output, Tensor) or output.ndim != 4 or len(output) != len(x):
            description = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                "A defense must return a tensor or an array with one image for each input, but for the "
                f"shape {tuple(inputs.shape)} it returned {description}."
            )
        if output.dtype == torch.uint8:
            raise InputError("A defense must return floats on the scale of its input, 0 to 1, not uint8.")
        return (output.permute(0, 3, 1, 2) if self.is_channels_last else output).to(x.device, torch.float32)


class Preprocessor:
    """A differentiable function from NCHW tensors to NCHW tensors, which never modifies its input.

    The format and the gradient follow the images of each call: a format that fails is exchanged for the
    other, and an image without a usable gradient gets that of the identity.

    Args:
        function: A function on tensors or on NumPy arrays.
        is_channels_last: Whether it takes and returns NHWC images.
        backward: A differentiable function whose gradient replaces that of `function`, or `None`.

    Attributes:
        adapter: `function` on NCHW tensors, in the format that last worked. It may modify its input.
    """

    def __init__(self, function: Any, is_channels_last: bool, backward: Defense | None) -> None:
        self._declares_approximation = backward is not None
        if isinstance(function, BPDA) and not is_channels_last:
            self._declares_approximation = True
            backward = backward or function.backward
            function = function.function
        self._backward = backward
        self.adapter = _FormatAdapter(function, is_channels_last, uses_numpy=False)
        self._is_inspected = False
        self._has_used_fallback: Tensor | bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the function.

        Args:
            x: NCHW images in [0, 1].

        Returns:
            The transformed images, on the same device.

        Raises:
            InputError: The function returns another number of images, uint8, or pixels scaled to 255.
        """
        self.inspect_once(x)
        output = self._apply_differentiably(x)
        if not get_current_context().is_proposal and output.numel():
            max_value = float(output.detach().max())
            if max_value > _MAX_PIXEL_VALUE:
                raise InputError(f"A defense must return pixels from 0 to 1, not up to {max_value:.0f}.")
        return output

    def get_digest_state(self) -> object:
        """Return what determines the outputs and the gradients, without what calls have recorded."""
        return self.adapter.function, self.adapter.is_channels_last, self._backward

    def inspect_once(self, x: Tensor) -> None:
        """Find the format and the kind of gradient on the first images of `x`, with forked generators."""
        if self._is_inspected:
            return
        with isolate_inspection("defense format"):
            images = x[:_INSPECTED_IMAGE_COUNT].detach().clone()
            self._apply_without_gradient(images)
            if not self._declares_approximation:
                compute_projected_gradient(self._apply_differentiably, images)
        self._is_inspected = True

    def has_native_gradient(self, x: Tensor) -> bool:
        """Return whether gradients come from the function itself for any of the images `x`."""
        self.inspect_once(x)
        if self._declares_approximation or self.adapter.uses_numpy:
            return False
        gradient = compute_projected_gradient(lambda leaf: self.adapter(leaf.clone()), x)
        return bool(gradient.nan_to_num(0, 0, 0).any())

    def describe_approximation(self) -> str:
        """Return the approximation that has replaced the gradient so far, or an empty string."""
        if self._backward:
            return _GIVEN_BACKWARD
        return SurrogateKind.IDENTITY.value if self._declares_approximation or self._has_used_fallback else ""

    def _record_fallback(self, is_used: Tensor | bool) -> None:
        self._has_used_fallback = is_used | self._has_used_fallback

    @torch.no_grad()
    def _apply_without_gradient(self, x: Tensor) -> Tensor:
        errors = []
        for adapter in (self.adapter, replace(self.adapter, uses_numpy=not self.adapter.uses_numpy)):
            try:
                output = adapter(x.detach().clone())
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # a function of the other format may fail in any way
                errors.append(error)
            else:
                self.adapter = adapter
                return output
        raise next((error for error in errors if isinstance(error, InputError)), errors[0])

    def _apply_differentiably(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self._apply_without_gradient(x)
        output = None
        if not (self._declares_approximation or self.adapter.uses_numpy):
            leaf = x.detach().requires_grad_()
            output = self._try_with_gradient(leaf)
            if output is not None and output.requires_grad:
                return attach_native_or_identity_gradient(x, leaf, output, self._record_fallback)
        if output is None:
            output = self._apply_without_gradient(x)
        self._record_fallback(True)
        return attach_approximate_gradient(x, output, self._backward)

    def _try_with_gradient(self, leaf: Tensor) -> Tensor | None:
        try:
            return self.adapter(leaf.clone())
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:  # such as `x.numpy()`; any other failure recurs without a gradient, and is raised
            return None
