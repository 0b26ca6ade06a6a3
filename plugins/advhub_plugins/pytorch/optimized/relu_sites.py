"""Lets backward rules replace the derivative of a ReLU in an optimized copy."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from advhub.models import SiteBackward
from advhub_plugins.pytorch.optimized.activations import InplaceActivation


class _ReplacedGradientReLU(InplaceActivation):
    """Saves its input for `backward`, so it cannot run inside a convolution's kernel."""

    def __init__(self, original: nn.Module, backward: SiteBackward) -> None:
        super().__init__(original, owns_gradient=False)
        self.spec = self.spec._replace(post_op=None)
        self._backward = backward

    def compute_input_gradient(self, gradient: Tensor, saved: Tensor) -> Tensor:
        return self._backward(saved, gradient)


class SiteReLU(InplaceActivation):
    """A ReLU that is a backward site.

    Attributes:
        visit_site: If set, it receives the shape of each input without the batch axis, and returns the
            function that replaces the gradient, if any.
    """

    visit_site: Callable[[Sequence[int]], SiteBackward | None] | None = None

    def forward(self, x: Any) -> Any:
        """Activate a tensor or a deferred convolution."""
        backward = None
        if self.visit_site:
            is_tensor = isinstance(x, Tensor)
            shape = x.shape if is_tensor else x.conv.compute_output_shape(x.x)
            backward = self.visit_site(shape[1:]) if (x if is_tensor else x.x).requires_grad else None
        return _ReplacedGradientReLU(self.original, backward)(x) if backward else super().forward(x)
