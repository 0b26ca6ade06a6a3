"""The interface that every norm implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from advhub.component_spec import parse_number
from advhub.errors import InputError
from advhub.registry import get_registry
from advhub.threats.norms import bisect_max_scale, compute_batch_norms, normalize_by_max_abs

ROUNDING_TOLERANCE = 1e-6  # a few units of float32 rounding, for pixels near 1


@dataclass(frozen=True)
class ThreatModel(ABC):
    """Images stay in [0, 1] and, unless `eps` is `None`, within the distance `eps` of the originals.

    A subclass sets `norm` and `order`, and implements the three abstract methods. The other methods are
    derived from those for an Lp ball, and may be overridden. Tensors are NCHW.

    Attributes:
        eps: The budget, for pixels in [0, 1].
        norm: The name that users pass as `norm=`.
        order: The p of the Lp norm.
        is_sparse: Whether a step moves few values, so that it must avoid those at the end of their range.

    Raises:
        InputError: `eps` is negative or not finite.
    """

    eps: float | None = None
    norm: ClassVar[str]
    order: ClassVar[float]
    is_sparse: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.eps is not None and not 0 <= self.eps < math.inf:
            raise InputError(f"eps must be a finite number from 0 up, not {self.eps}.")

    @abstractmethod
    def project_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Project perturbations onto the ball around 0.

        Args:
            delta: The perturbations. They may be overwritten.
            radius: One radius, or one for each image with the shape (N, 1, 1, 1).

        Returns:
            The projected perturbations.
        """

    @abstractmethod
    def sample_perturbation(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Draw perturbations uniformly from the ball of radius `eps`.

        Args:
            x: The images, for their shape, dtype and device.
            generator: The source of randomness.

        Returns:
            One perturbation for each image.
        """

    @abstractmethod
    def get_ascent_direction(self, gradient: Tensor, x_adv: Tensor | None = None) -> Tensor:
        """Compute the step of norm 1 that increases a linear loss most.

        Args:
            gradient: The gradient of the loss. Where it is zero, so is the step.
            x_adv: The current images. With them, the step may exclude pixels that cannot move further.

        Returns:
            One step for each image.
        """

    @property
    def dual_order(self) -> float:
        """The order of the norm that measures gradients: q in 1/p + 1/q = 1."""
        return math.inf if self.order == 1 else 1 / (1 - 1 / self.order)

    @property
    def mask(self) -> Tensor | None:
        """Where images may change, as booleans of the shape (1 or N, 1 or C, H, W); `None` for everywhere."""
        return None

    @property
    def unmasked(self) -> "ThreatModel":
        """The same threat model without its mask. Test its class to tell which norm applies."""
        return self

    def select_samples(self, indices: Tensor | slice | Sequence[int]) -> Self:
        """Return the threat model of the images at `indices`. It differs if each image has its own mask."""
        return self

    def bind_images(self, x: Tensor) -> Self:
        """Return the threat model for the images `x`, with any mask on their device.

        Raises:
            InputError: The mask does not fit `x`.
        """
        return self

    def apply_mask(self, values: Tensor, outside: Tensor | float = 0.0) -> Tensor:
        """Return `values` within the mask and `outside` elsewhere; without a mask, `values` itself."""
        return values

    def is_within_mask(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Return, for each image, whether `x_adv` equals `x` outside the mask."""
        return x.new_ones(len(x), dtype=torch.bool)

    def require_eps(self) -> float:
        """Return `eps`, for attacks that cannot run without it.

        Raises:
            InputError: `eps` is `None`.
        """
        if self.eps is None:
            raise InputError("This attack needs a budget, but eps is None. Pass a value such as eps=8/255.")
        return self.eps

    def with_eps(self, eps: float | None) -> Self:
        """Return the same threat model with the budget `eps`."""
        return replace(self, eps=eps)

    def get_max_eps(self, x: Tensor) -> float:
        """Return the distance between a black and a white image of the size of `x`."""
        return float(math.prod(x.shape[1:]) ** (1 / self.order))

    def get_per_pixel_eps(self, x: Tensor) -> float:
        """Return how far each value of `x` moves when `eps` is spread evenly over all of them."""
        return self.require_eps() / self.get_max_eps(x)

    def compute_distance(self, delta: Tensor) -> Tensor:
        """Return the norm of each perturbation in `delta`, with the shape (N, 1, 1, 1)."""
        return compute_batch_norms(delta, self.order)

    def normalize_direction(self, direction: Tensor) -> Tensor:
        """Return each image of `direction` scaled to norm 1. Zero stays zero."""
        scaled = normalize_by_max_abs(direction)
        return scaled / self.compute_distance(scaled).clamp_min(1)

    def project_images(self, x: Tensor, x_adv: Tensor, radius: float | Tensor) -> Tensor:
        """Project images into both the ball and the pixel range.

        Args:
            x: The clean images.
            x_adv: The candidate images. They may be overwritten.
            radius: As for `project_perturbation`.

        Returns:
            The projected images.
        """
        return self.project_perturbation(x_adv.sub_(x), radius).add_(x).clamp_(0, 1)

    def make_projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Create the projection onto the permitted set.

        Args:
            x: The clean images.

        Returns:
            A function from candidate images to permitted images. It may overwrite its argument.
        """
        eps = self.eps
        if eps is None:
            return lambda x_adv: x_adv.clamp_(0, 1)
        return lambda x_adv: self.project_images(x, x_adv, eps)

    def is_within_budget(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Test the distance to the clean images, allowing for float32 rounding.

        Args:
            x: The clean images.
            x_adv: The candidate images.

        Returns:
            One boolean for each image.
        """
        if self.eps is None:
            return x.new_ones(len(x), dtype=torch.bool)
        limit = self.eps * (1 + ROUNDING_TOLERANCE) + ROUNDING_TOLERANCE * self.get_max_eps(x)
        return self.compute_distance(x_adv.double() - x).flatten() <= limit

    def get_eps_in_levels(self) -> float:
        """Return `eps` on the 0–255 scale, allowing for float32 rounding; infinity without a budget."""
        return math.inf if self.eps is None else (self.eps + ROUNDING_TOLERANCE / 10) * 255

    def validate_quantization(self) -> None:
        """Check that an 8-bit image can change within the budget.

        Raises:
            InputError: `eps` is above 0 and below 1/255.
        """
        if self.eps and self.get_eps_in_levels() < 1:
            raise InputError(
                f"eps={self.eps:g} is less than 1/255, so rounding to 8 bits would erase the attack. "
                "Use at least 1/255, or pass float images that are not on the 8-bit grid."
            )

    def quantize_images(self, clean: Tensor, x_adv: Tensor) -> Tensor:
        """Round adversarial images to 8 bits without leaving the budget.

        Rounding lengthens a large perturbation and erases a small one, so each is rescaled first.

        Args:
            clean: The clean images, as uint8.
            x_adv: Permitted images in [0, 1].

        Returns:
            The uint8 images.
        """
        original = clean.float()
        delta = x_adv * 255 - original
        if self.eps is None:
            return (original + delta).round().byte()
        # Without the ramp, equally perturbed pixels would all cross a level at the same scale.
        ramp = torch.linspace(1, 1.01, delta[0].numel(), device=delta.device).view_as(delta[0])
        ramped = delta * ramp

        def round_scaled(scale: Tensor) -> Tensor:
            return (original + scale * ramped).round().clamp(0, 255) - original

        distance = self.compute_distance(delta).maximum(self.compute_distance(delta.round()))
        max_distance = (distance.double() + 1e-3).clamp(max=self.get_eps_in_levels())
        max_scale = (1 / compute_batch_norms(delta, math.inf).clamp_min(1e-3)).clamp_min(64)
        scale = bisect_max_scale(
            lambda scale: self.compute_distance(round_scaled(scale).double()) <= max_distance, max_scale
        )
        return (original + round_scaled(scale)).byte()


def create_threat_model(norm: str = "linf", eps: float | str | None = None) -> ThreatModel:
    """Create a threat model that a plugin has registered.

    Args:
        norm: Its name, such as `linf` or `l2`.
        eps: The budget for pixels in [0, 1], as a number or a fraction such as `"8/255"`. `None` means
            that only the pixel range limits the attack.

    Returns:
        The threat model.

    Raises:
        InputError: No plugin offers `norm`, or `eps` is not valid for it.
    """
    factory = get_registry().find("norms", norm).load_factory()
    threat_model: ThreatModel = factory(eps=None if eps is None else parse_number(eps))
    return threat_model
