"""ART's preprocessors and postprocessors as defenses."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub.attacks import copy_signature
from advhub.defenses import DefendedModel, Guard, PreprocessedModel
from advhub.models import Model, ModelOutput, Size, SurrogateKind
from advhub_plugins.art._import import art

_ADAPTER_ARGUMENTS = {
    "clip_values": (0.0, 1.0),
    "channels_first": False,
    "apply_fit": False,
    "apply_predict": True,
    "augmentation": False,  # or GaussianAugmentation appends copies to the batch
    "verbose": False,
    "device_type": "cpu",
}
_DEFAULTS = {"GaussianAugmentation": {"sigma": 0.05}}  # ART's default is the whole pixel range
_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class _PreprocessorDefense(Guard):
    preprocessor: Any

    def wrap(self, model: Model) -> DefendedModel:
        return PreprocessedModel(model, self._preprocess_images, channels_last=True)

    def _preprocess_images(self, x: Any) -> Any:
        return self.preprocessor(x.detach().cpu().numpy())[0]


class _PostprocessedModel(DefendedModel):
    """Passes probabilities to a postprocessor, and rejects an image for which it zeroes them all."""

    def __init__(self, model: Model, postprocessor: Any) -> None:
        super().__init__(model)
        self.postprocessor = postprocessor
        self.has_detector = model.has_detector or hasattr(postprocessor, "cutoff")

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        logits, alarm = self.model.screen(x, original_size)
        # One image at a time, because ClassLabels mixes up the rows of a batch.
        rows = logits.detach().softmax(1).cpu().numpy()[:, None]
        probabilities = torch.tensor(np.concatenate(list(map(self.postprocessor, rows)))).to(logits)
        if hasattr(self.postprocessor, "cutoff"):
            alarm = alarm.maximum(self.postprocessor.cutoff - logits.softmax(1).amax(1))
        return ModelOutput(
            probabilities.clamp_min(_MIN_PROBABILITY).log() + (logits - logits.detach()), alarm
        )

    def describe_gradient_approximations(self) -> list[str]:
        return list(dict.fromkeys([*super().describe_gradient_approximations(), SurrogateKind.IDENTITY]))


@dataclass(frozen=True)
class _PostprocessorDefense(Guard):
    postprocessor: Any

    def wrap(self, model: Model) -> DefendedModel:
        return _PostprocessedModel(model, self.postprocessor)


def _create_factory(guard_class: Callable[[Any], Guard], defense_class: Any) -> Callable[..., Any]:
    signature = inspect.signature(defense_class).parameters
    arguments = {name: value for name, value in _ADAPTER_ARGUMENTS.items() if name in signature}
    defaults = _DEFAULTS.get(defense_class.__name__, {})

    def create_guard(parameters: dict[str, Any]) -> Guard:
        return guard_class(defense_class(**arguments | defaults | parameters))

    return copy_signature(create_guard, defense_class, arguments, **defaults)


def create_preprocessor_factory(name: str) -> Callable[..., Any]:
    """Create the component factory of an ART preprocessor.

    Args:
        name: A class in `art.defences.preprocessor`.

    Returns:
        A factory with the parameters of that class, except those that the adapter sets.
    """
    return _create_factory(_PreprocessorDefense, getattr(art.defences.preprocessor, name))


def create_postprocessor_factory(name: str) -> Callable[..., Any]:
    """Create the component factory of an ART postprocessor.

    Args:
        name: A class in `art.defences.postprocessor`.

    Returns:
        A factory with the parameters of that class, except those that the adapter sets.
    """
    return _create_factory(_PostprocessorDefense, getattr(art.defences.postprocessor, name))
