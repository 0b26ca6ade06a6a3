"""Loads an experiment's models, and builds its ensembles and defended models from them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advhub.defenses import DefendedModel, build_defense, defend
from advhub.errors import InputError, prefix_errors
from advhub.evaluation.config.cases import NO_DEFENSE, ModelSpec, assign_labels
from advhub.evaluation.prepare.oom_retry import OomRetryPolicy
from advhub.models import ClassIndex, Model, align_class_order, ensemble, find_shared_classes, load_model
from advhub.models.classifier import Classifier
from advhub.models.loading import choose_device, split_source

RANDOM_MODEL_DRAW_COUNT = 5


@dataclass(frozen=True)
class PreparedModel:
    """A source or target model that is ready to be attacked and scored.

    Attributes:
        spec: What it was built from.
        model: The model.
        cache_key: A digest of its weights, state and code. With `None`, its results are never reused.
        draw_count: How often each image is scored; above 1 for a random model.
        has_published_gradient: Whether it is a hub model without user code, so that the cache key and its
            outputs determine its gradient.
        members: The members of an ensemble without a defense; otherwise empty.
    """

    spec: ModelSpec
    model: Model
    cache_key: str | None
    draw_count: int
    has_published_gradient: bool = False
    members: tuple["PreparedModel", ...] = ()

    @property
    def name(self) -> str:
        """The model's name in the tables."""
        return self.spec.name

    @property
    def defense(self) -> str:
        """The label of its defense in the tables."""
        return str(self.spec.defense)


def _split_source_and_options(model_setting: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(model_setting, Mapping):
        return model_setting, {}
    options = {str(name): value for name, value in model_setting.items()}
    if "source" not in options:
        raise InputError(f"The options {', '.join(options)} need the model beside them: source: LOADER:NAME.")
    return options.pop("source"), options


def _is_unmodified_hub_model(model: Model) -> bool:
    return (
        isinstance(model, Classifier)
        and model.network.is_deterministic_pretrained
        and model.network.is_known_deterministic()
    )


def load_models(models: Mapping[str, Any], device: str, oom_policy: OomRetryPolicy) -> dict[str, Model]:
    """Load models, with their classes in one order.

    Args:
        models: By name, anything that `load_model` accepts, or a mapping with `source` and options.
        device: The `device` setting.
        oom_policy: Receives the loaded models.

    Returns:
        The models by name.

    Raises:
        InputError: The device or a model is invalid.
    """
    choose_device(device)  # the quick checks precede any download
    for name, model_setting in models.items():
        with prefix_errors(f"Model {name!r}"):
            source, _ = _split_source_and_options(model_setting)
            if isinstance(source, str | os.PathLike):
                split_source(os.fspath(source))[0].load_factory()
    for name, model_setting in models.items():
        source, options = _split_source_and_options(model_setting)
        load = partial(load_model, source, **{"device": device} | options)
        with prefix_errors(f"Model {name!r}"):
            oom_policy.models.append(oom_policy.run_with_oom_retry(load, []))
    return dict(zip(models, align_class_order(oom_policy.models), strict=True))


def find_common_classes(models: Mapping[str, Model], x: Tensor, oom_policy: OomRetryPolicy) -> ClassIndex:
    """Find the classes that all models predict.

    Args:
        models: The models by name.
        x: Images to run each model on.
        oom_policy: The policy for out-of-memory errors.

    Returns:
        The shared classes.

    Raises:
        InputError: A model fails on `x`, or the models' classes differ.
    """
    class_counts = {}
    for name, model in models.items():
        with prefix_errors(f"Model {name!r}"):
            class_counts[name] = oom_policy.run_with_oom_retry(partial(model.get_num_classes, x), [model])
    return find_shared_classes(class_counts, {name: model.classes for name, model in models.items()})


class ModelPool:
    """The loaded models of a run. Each ensemble and defended model is built once, when first requested.

    Args:
        models: The `models` setting.
        defenses: The `defenses` setting, as (label, defense) pairs.
        device: The `device` setting.
        batch_size: The `batch_size` setting.
        computes_cache_keys: Whether results may be cached, so that the models need keys.

    Attributes:
        models: The loaded models by name.
        defenses: The defenses by label.
        oom_policy: The run's policy for out-of-memory errors.

    Raises:
        InputError: A model or a defense is invalid.
    """

    def __init__(
        self,
        models: Mapping[str, Any],
        defenses: Iterable[tuple[str, Any]],
        device: str,
        batch_size: int | None,
        computes_cache_keys: bool,
    ) -> None:
        self.defenses = assign_labels(defenses, "defenses")
        if self.defenses.pop(NO_DEFENSE, NO_DEFENSE) != NO_DEFENSE:
            raise InputError(f"The name {NO_DEFENSE!r} is reserved for no defense. Choose another.")
        for defense in self.defenses.values():
            build_defense(defense)
        self.oom_policy = OomRetryPolicy(batch_size)
        self.models = load_models(models, device, self.oom_policy)
        self._computes_cache_keys = computes_cache_keys
        self._built_models: dict[ModelSpec, Model] = {}
        self._prepared_models: dict[ModelSpec, PreparedModel] = {}

    @property
    def device(self) -> torch.device:
        """The accelerator of the first model that uses one, or else the CPU."""
        devices = [model.device for model in self.models.values()]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    def get_model(self, spec: ModelSpec) -> Model:
        """Return the model, ensemble or defended model that `spec` identifies."""
        if spec not in self._built_models:
            self._built_models[spec] = self._build_model(spec)
        return self._built_models[spec]

    def _build_model(self, spec: ModelSpec) -> Model:
        if spec.defense == NO_DEFENSE:
            members = [self.models[name] for name in spec.members]
            return members[0] if len(members) == 1 else ensemble(members, spec.fusion, spec.weights)
        model = self.get_model(replace(spec, defense=NO_DEFENSE))
        if spec.defense is None:
            return model.bare if isinstance(model, DefendedModel) else model
        return defend(model, self.defenses[spec.defense])

    def list_defended_variants(self, specs: Sequence[ModelSpec]) -> list[ModelSpec]:
        """Return each of `specs` without a defense, then each behind each of the run's defenses."""
        return [replace(spec, defense=label) for label in (NO_DEFENSE, *self.defenses) for spec in specs]

    def prepare_model(self, spec: ModelSpec, x: Tensor) -> PreparedModel:
        """Check a model and compute its cache key. Its detectors must be fitted already.

        Args:
            spec: The model.
            x: Real images of the run, as floats.

        Returns:
            The prepared model.

        Raises:
            InputError: Its defense fails on `x`.
        """
        if spec not in self._prepared_models:
            model = self.get_model(spec)
            try:
                self.oom_policy.run_with_oom_retry(partial(model.get_num_classes, x), [model])
            except Exception as error:
                raise InputError(
                    f"The defense {spec.defense!r} fails before model {spec.name!r}: {error}"
                ) from error
            cache_key = model.compute_fingerprint(x.shape[1:]) if self._computes_cache_keys else None
            is_random = self.oom_policy.run_with_oom_retry(partial(model.is_random, x), [model], x)
            draw_count = RANDOM_MODEL_DRAW_COUNT if is_random else 1
            members: tuple[PreparedModel, ...] = ()
            if len(spec.members) > 1 and spec.defense == NO_DEFENSE:
                members = tuple(self.prepare_model(ModelSpec((name,)), x) for name in spec.members)
            self._prepared_models[spec] = PreparedModel(
                spec, model, cache_key, draw_count, _is_unmodified_hub_model(model), members
            )
        return self._prepared_models[spec]
