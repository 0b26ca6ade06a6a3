"""Models to and from Foolbox."""

from typing import Any

import torch

from advhub import InputError, load_model
from advhub.models import FrozenModule, Model
from advhub_plugins.foolbox._import import foolbox

_FRAMEWORKS = {
    foolbox.PyTorchModel: "pytorch",
    foolbox.TensorFlowModel: "tensorflow",
    foolbox.JAXModel: "jax",
}


def export_foolbox_model(model: Model) -> Any:
    """Wrap a model for Foolbox.

    Args:
        model: The model. Foolbox cannot move it.

    Returns:
        A `PyTorchModel` for NCHW pixels in [0, 1].
    """
    return foolbox.PyTorchModel(FrozenModule(model), (0, 1), model.device)


def _unwrap_model(model: Any) -> Any:
    """Return the innermost Foolbox model. Wrappers, such as the one for EOT, state no framework or layout."""
    inner_models = [value for value in vars(model).values() if isinstance(value, foolbox.Model)]
    return _unwrap_model(inner_models[0]) if inner_models else model


def load_foolbox_model(source: Any, device: torch.device) -> Model:
    """Load a Foolbox model, with its bounds, preprocessing and wrappers.

    Args:
        source: The Foolbox model.
        device: Where a TensorFlow or JAX model runs. A PyTorch model stays where Foolbox put it.

    Returns:
        The model.

    Raises:
        InputError: `source` is no Foolbox model.
    """
    if not isinstance(source, foolbox.Model):
        raise InputError(
            f"The foolbox loader takes a Foolbox model from Python, not a {type(source).__name__}."
        )
    base_model = _unwrap_model(source)
    frameworks = [name for model_class, name in _FRAMEWORKS.items() if isinstance(base_model, model_class)]
    framework = frameworks[0] if frameworks else "numpy"
    model_device = device if device.type == "cpu" else "auto"
    model: Any = load_model(
        lambda x: source(x),
        framework=framework,
        device=base_model.device if framework == "pytorch" else model_device,
        input_range=tuple(source.bounds),
        layout="nhwc" if getattr(base_model, "data_format", None) == "channels_last" else "nchw",
    )
    model.network.record_decision(
        "input_range", model.config.input_range, "the Foolbox model's bounds state it"
    )
    model.network.record_decision("layout", model.config.layout, "the Foolbox model's data_format states it")
    return model  # type: ignore[no-any-return]
