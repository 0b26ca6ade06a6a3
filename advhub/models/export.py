"""Exports a model to another attack library."""

import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from advhub.errors import InputError
from advhub.models.base import Model
from advhub.models.loading import load_model
from advhub.registry import get_registry


class FrozenModule(nn.Module):
    """Shields a model from libraries that move, train or clear the module that they receive.

    Args:
        model: The model. It is not registered as a submodule.
        probabilities: Whether to return the softmax of the logits.
    """

    def __init__(self, model: Model, probabilities: bool = False) -> None:
        super().__init__()
        self._unregistered = (model,)
        self.probabilities = probabilities
        self.training = False
        # The libraries infer the device from the first parameter.
        self.device_marker = nn.Parameter(torch.empty(0, device=model.device), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the class scores of the NCHW images `x`, which may have any floating-point dtype."""
        logits: Tensor = self._unregistered[0](x.float())
        return logits.softmax(1) if self.probabilities else logits


def export_model(model: Any, library: str, /, **options: Any) -> Any:
    """Wrap a model in another library's model class, which then takes NCHW pixels in [0, 1].

    Args:
        model: Anything that `load_model` accepts.
        library: `art` or `foolbox`.
        **options: For `art`: `input_shape` as (channels, height, width), if the model states no size, and
            `probabilities` (default `False`).

    Returns:
        An ART estimator or a Foolbox model.

    Raises:
        InputError: The library is not installed, or takes no exported models.
    """
    component = get_registry().find("models", library)
    if not component.entry.export:
        raise InputError(f"Models cannot be exported to library={library!r}. Choose art or foolbox.")
    component.load_factory()  # raises with the install command if the library is missing
    return pkgutil.resolve_name(component.entry.export)(load_model(model), **options)
