"""Turns a name, a function, a module or a layer into a defended model."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any
from zipfile import BadZipFile

import numpy as np
from torch import nn

from advhub import component_spec, keys
from advhub.defenses.bpda import Defense
from advhub.defenses.defended_model import DefendedModel, PreprocessedModel
from advhub.errors import InputError, make_unknown_name_error
from advhub.models import Model, load_model, require_existing_path
from advhub.registry import get_registry

_LAYOUTS = ("nchw", "nhwc")


class Guard(ABC):
    """What a factory returns for a defense that needs the model itself, as ensembles and detectors do."""

    @abstractmethod
    def wrap(self, model: Model) -> DefendedModel:
        """Defend a model.

        Args:
            model: The model, which may already be defended. It must not be modified.

        Returns:
            A new defended model.
        """


@dataclass(frozen=True)
class DefenseSpec:
    """One stage of a defense, before it is applied to a model.

    Attributes:
        defense: A function, a module or a `Guard`.
        key: A digest of its parameters and source, or `None` if its results must not be reused.
        fitted_path: A file from `DefendedModel.save`, or `None`.
    """

    defense: Any
    key: str | None
    fitted_path: Any = None


def _build_named_stage(text: str, overrides: dict[str, Any]) -> DefenseSpec:
    name, parsed_parameters = component_spec.parse_spec(text)
    parameters = parsed_parameters | overrides
    fitted_path = parameters.pop("fitted", None)
    defense, fingerprint = get_registry().build("defenses", name, parameters)
    return DefenseSpec(
        defense, keys.combine_cache_keys(fingerprint, keys.compute_source_digest(__name__)), fitted_path
    )


def build_defense(defense: Any, /, **parameters: Any) -> list[DefenseSpec]:
    """Build the stages of a defense.

    Args:
        defense: Text such as `a+b(x=1)`, a function, a torch module, a Keras layer, a `Guard`, or a list of
            these.
        **parameters: Parameters of each named stage, or `fitted`, the path of a saved state.

    Returns:
        The stages, in the order in which they receive an image.

    Raises:
        InputError: A name or a parameter is unknown or invalid, or `defense` has another type.
    """
    if isinstance(defense, list | tuple):
        return [stage for element in defense for stage in build_defense(element, **parameters)]
    if isinstance(defense, str):
        return [_build_named_stage(text, parameters) for text in component_spec.split_pipeline(defense)]
    adapter = get_registry().find_adapter("defenses", defense)
    if adapter:
        return [DefenseSpec(adapter.build(layer=defense, **parameters), None)]
    if not (callable(defense) or isinstance(defense, Guard)):
        raise InputError(
            f"A defense is a name, a function, a torch module or a Keras layer, not {defense!r:.80}."
        )
    unexpected_names = sorted(parameters.keys() - {"fitted"})
    if unexpected_names:
        raise InputError(f"Only a defense that is given by name takes parameters such as {unexpected_names}.")
    return [DefenseSpec(defense, None, parameters.get("fitted"))]


def _apply_stage(model: Model, stage: DefenseSpec, layout: str, backward: Defense | None) -> DefendedModel:
    defense = stage.defense
    if isinstance(defense, Guard):
        defended_model = defense.wrap(model)
    else:
        if isinstance(defense, nn.Module):
            defense = copy.deepcopy(defense).eval().to(model.device)
        defended_model = PreprocessedModel(model, defense, layout == "nhwc", backward)
    defended_model.key = stage.key if layout == "nchw" and not backward else None
    if stage.fitted_path:
        defended_model.load_fitted_state(_read_fitted_state(stage.fitted_path))
    return defended_model


def _read_fitted_state(path: Any) -> dict[str, Any]:
    existing_path = require_existing_path(path)
    try:
        with existing_path.open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
    except OSError as error:
        raise InputError(f"Cannot read the fitted detector {path}: {error}") from None
    except (EOFError, BadZipFile, TypeError, ValueError):
        raise InputError(f"fitted={path} is not a .npz file that a detector's .save() wrote.") from None


def defend(
    model: Any, defense: Any, /, *, layout: str = "nchw", backward: Defense | None = None, **parameters: Any
) -> DefendedModel:
    """Put a model behind a defense.

    Args:
        model: Anything that `advhub.load_model` accepts.
        defense: A name with optional parameters, a function, a torch module or a Keras layer. In `a+b` or
            `[a, b]`, images pass through `a` first. A function receives a batch of floats in [0, 1], as a
            tensor or, if that fails, as a NumPy array.
        layout: The axis order that a function takes and returns: `nchw` (default) or `nhwc`.
        backward: A differentiable function whose gradient replaces the defense's. By default, the identity
            replaces only a gradient that is missing, zero or not finite.
        **parameters: Parameters of a named defense, or `fitted`, the path of a saved detector.

    Returns:
        The defended model.

    Raises:
        InputError: An argument is invalid, or the saved detector belongs to another model.
    """
    if layout not in _LAYOUTS:
        raise make_unknown_name_error("layout", layout, _LAYOUTS)
    inner_model = load_model(model)
    stages = build_defense(defense, **parameters)
    if not stages:
        raise InputError(f"Give at least one defense, not {defense!r}.")
    defended_model = _apply_stage(inner_model, stages[-1], layout, backward)
    for stage in reversed(stages[:-1]):
        defended_model = _apply_stage(defended_model, stage, layout, backward)
    return defended_model
