"""The validated settings of an experiment. Command-line flags, YAML files and Python calls all produce it."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from advhub import component_spec
from advhub.errors import InputError, convert_validation_error, make_unknown_name_error
from advhub.evaluation.config.parameter_sweeps import expand_parameter_sweeps
from advhub.models import Fusion
from advhub.models.model_config import SizeOption, to_lowercase
from advhub.redaction import redact_spec, redact_urls, register_secrets
from advhub.runtime import ExecutionContext, Precision

MAX_CALIBRATION_IMAGES = 2000

ResizeMode = Literal["crop", "stretch"]


def _to_list(value: Any) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_numbers(value: Any) -> list[float]:
    items = value.split(",") if isinstance(value, str) else _to_list(value)
    return [component_spec.parse_number(item) for item in items]


def _parse_eps_values(value: Any) -> list[float | None]:
    return [None if eps is None else component_spec.parse_number(eps) for eps in _to_list(value)] or [None]


def _parse_threats(value: Any) -> dict[str, list[float]]:
    """Return the values of eps by norm, from a mapping of norms to one or more, or from `NORM=EPS` texts."""
    pairs = (
        value.items()
        if isinstance(value, Mapping)
        else [str(item).partition("=")[::2] for item in _to_list(value)]
    )
    threats: dict[str, list[float]] = {}
    for norm, budgets in pairs:
        eps_values = [eps for eps in _to_list(budgets) if eps != ""]
        if not eps_values:
            raise InputError(f"threats needs a norm and its eps, such as linf=8/255, but has only {norm!r}.")
        threats.setdefault(str(norm).strip().lower(), []).extend(map(component_spec.parse_number, eps_values))
    return threats


def _split_seeds(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, range) else _to_list(value)


def _to_labeled_pairs(value: Any) -> list[tuple[Any, Any]]:
    """Return (label, component) pairs. An empty label is derived from the component later."""
    if isinstance(value, Mapping):
        return list(value.items())
    return [("", component) for component in _to_list(value)]


def _split_model_name(text: str) -> tuple[str, str]:
    """Split `NAME=SOURCE`. Without `NAME=`, the name is the last component of the source."""
    name, _, source = text.partition("=")
    if source and "(" not in name and ":" not in name:  # otherwise the sign belongs to an option
        return name, source
    location = redact_urls(text).partition("(")[0]
    return location.replace(":", "/").rstrip("/").rpartition("/")[2], text


def parse_named_models(value: Any, default_prefix: str = "model") -> dict[str, Any]:
    """Normalize the `models` setting.

    Args:
        value: A mapping from names to models, a list of models, or one model.
        default_prefix: Precedes the number of an object without a name.

    Returns:
        The models by name.

    Raises:
        InputError: There is no model, or a name is invalid or repeated.
    """
    models = {}
    for number, (name, model) in enumerate(_to_labeled_pairs(value), 1):
        if isinstance(model, os.PathLike):
            model = os.fspath(model)
        if not name and isinstance(model, str):
            name, model = _split_model_name(model)
        register_secrets({"model": model})
        name = redact_spec(str(name).strip()) or f"{default_prefix}{number}"
        if "+" in name or not name.isprintable():
            raise InputError(f"Rename the model {name!r}: a name is printable text without '+'.")
        if name in models:
            raise InputError(f"Two models are called {name!r}. Name each one, as in a=timm:resnet18.a1_in1k.")
        models[name] = model
    if not models:
        raise InputError("models is empty. Give at least one model, such as a=timm:resnet18.a1_in1k.")
    return models


def parse_named_surrogates(value: Any) -> dict[str, Any]:
    """Normalize the `surrogates` setting `value` as `parse_named_models` does. It may be empty."""
    return parse_named_models(value, "surrogate") if _to_labeled_pairs(value) else {}


def _join_ensemble_members(value: Any) -> list[Any]:
    return [
        "+".join(map(str, source)) if isinstance(source, list | tuple) else source
        for source in _to_list(value)
    ]


def _parse_shard(value: Any) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", "/".join(map(str, _to_list(value))).replace(" ", ""))
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"Write the shard {value!r} as I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def _convert_path_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike) else value


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value} is a boolean, which this setting does not take")
    return value


LabeledComponents = Annotated[list[tuple[str, Any]], BeforeValidator(_to_labeled_pairs)]
_ATTACK_SWEEPS = AfterValidator(partial(expand_parameter_sweeps, component_type="attacks"))
_DEFENSE_SWEEPS = AfterValidator(partial(expand_parameter_sweeps, component_type="defenses"))
_NOT_BOOLEAN = BeforeValidator(_reject_boolean)  # pydantic would read it as 0 or 1


class AttackConfig(BaseModel):
    """The settings that a trial may override. Each combination of source, attack and eps is one case.

    docs/runs.md describes each field.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    sources: Annotated[list[str], BeforeValidator(_join_ensemble_members)] = []
    leave_one_out: bool = False
    fusion: Annotated[Fusion, BeforeValidator(to_lowercase)] = "logits"
    weights: Annotated[list[float], BeforeValidator(_parse_numbers)] = []
    attacks: Annotated[LabeledComponents, _ATTACK_SWEEPS] = []
    eps: Annotated[list[float | None], BeforeValidator(_parse_eps_values)] = [None]
    norm: Annotated[str, BeforeValidator(to_lowercase)] = "linf"
    threats: Annotated[dict[str, list[float]], BeforeValidator(_parse_threats)] = {}  # for norm and eps
    targeted: bool = False
    targets: Annotated[int | str | None, _NOT_BOOLEAN] = None  # table, random, least-likely, or one class

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_settings(cls, settings: Any) -> Any:
        for name in settings if isinstance(settings, Mapping) else ():
            if name not in cls.model_fields:
                raise make_unknown_name_error("setting", name, cls.model_fields)
        return settings

    @model_validator(mode="after")
    def _validate_threats(self) -> Self:
        if self.threats and (self.eps != [None] or "norm" in self.model_fields_set):
            raise InputError("threats replaces norm and eps, so give either threats or those two.")
        return self

    def list_budgets(self, defaults: tuple[str, tuple[float, ...]] | None) -> list[tuple[str, float | None]]:
        """Return the (norm, eps) pairs. `defaults` is `Attack.default_budgets`."""
        if self.threats:
            return [(norm, eps) for norm, budgets in self.threats.items() for eps in budgets]
        if (
            defaults
            and self.eps == [None]
            and (self.norm == defaults[0] or "norm" not in self.model_fields_set)
        ):
            return [(defaults[0], eps) for eps in defaults[1]]
        return [(self.norm, eps) for eps in self.eps]


class ScoreSettings(BaseModel):
    """The settings that only `kind: score` has. docs/scoring.md describes them."""

    adversarial: Any = None  # another tool's images


class BlackboxSettings(BaseModel):
    """The settings that only `kind: blackbox` has. docs/blackbox.md describes them."""

    surrogates: Annotated[dict[str, Any], BeforeValidator(parse_named_surrogates)] = {}
    access: Annotated[str, BeforeValidator(to_lowercase)] = "scores"
    max_queries: Annotated[PositiveInt, _NOT_BOOLEAN] = 1000


class CertifySettings(BaseModel):
    """The settings that only `kind: certify` has. docs/certification.md describes them."""

    sigma: Annotated[list[float], BeforeValidator(_parse_numbers)] = []
    radii: Annotated[list[float], BeforeValidator(_parse_numbers)] = []
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.001
    max_votes: Annotated[PositiveInt, _NOT_BOOLEAN] = 100_000


# A protocol with settings of its own adds their class here, and to the bases of `ExperimentConfig`.
_SETTINGS_BY_KIND: dict[str, type[BaseModel]] = {
    "score": ScoreSettings,
    "blackbox": BlackboxSettings,
    "certify": CertifySettings,
}


class ExperimentConfig(ScoreSettings, BlackboxSettings, CertifySettings, AttackConfig):
    """All settings of a run. docs/runs.md describes each field."""

    kind: Annotated[
        Literal["transfer", "audit", "score", "blackbox", "certify"], BeforeValidator(to_lowercase)
    ] = "transfer"
    models: Annotated[dict[str, Any], BeforeValidator(parse_named_models)]
    data: Any
    labels: Any = None
    calibration: Any = None  # benign images for fitting detectors and universal attacks
    mask: Any = None  # where images may change
    limit: Annotated[PositiveInt | None, _NOT_BOOLEAN] = None
    size: SizeOption | None = None
    resize: Annotated[ResizeMode, BeforeValidator(to_lowercase)] = "crop"
    only_correct: bool = False
    check_accuracy: bool = True
    defenses: Annotated[LabeledComponents, _DEFENSE_SWEEPS] = []
    metrics: LabeledComponents = []
    trials: list[AttackConfig] = []  # each overrides the fields of `AttackConfig`
    seed: NonNegativeInt = 0
    seeds: Annotated[list[NonNegativeInt], BeforeValidator(_split_seeds)] = []  # of the attacks only
    baseline: str | None = None  # the label of an attack, a defense or a source
    device: Annotated[str, BeforeValidator(str)] = "auto"
    batch_size: Annotated[PositiveInt | None, _NOT_BOOLEAN] = None
    precision: Annotated[Precision, BeforeValidator(to_lowercase)] = ExecutionContext.precision
    executor: str = "local"
    ray_address: str | None = None
    devices: Annotated[list[int], BeforeValidator(_parse_numbers)] = []
    shard: Annotated[tuple[int, int], BeforeValidator(_parse_shard)] | None = None
    # A path or a URL. A URL may contain a password.
    out: Annotated[str | None, BeforeValidator(_convert_path_to_text), Field(repr=False)] = None
    save_images: bool = False
    keep_changes: bool = True
    report_images: bool = True
    progress: bool = True

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Validate settings.

        Args:
            settings: Values by field name.

        Returns:
            The configuration.

        Raises:
            InputError: A setting is unknown, missing or invalid.
        """
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise convert_validation_error("the experiment", error) from None

    @property
    def max_image_count(self) -> int | None:
        """How many images a data stream must yield: detectors may be calibrated on those after `limit`."""
        if self.limit and self.defenses:
            return self.limit + MAX_CALIBRATION_IMAGES
        return self.limit

    @model_validator(mode="after")
    def _reject_settings_of_other_kinds(self) -> Self:
        for protocol_name, settings_class in _SETTINGS_BY_KIND.items():
            for name in settings_class.model_fields.keys() & self.model_fields_set:
                if protocol_name != self.kind and getattr(self, name) is not None:
                    raise InputError(
                        f"{name} is a setting of kind: {protocol_name}, but kind is {self.kind!r}."
                    )
        return self

    @model_validator(mode="after")
    def _validate_storage_settings(self) -> Self:
        if self.shard and not self.out:
            raise InputError("shard needs a run directory, but out is not set. Give out=...")
        if self.save_images and not self.out:
            raise InputError("save_images=True needs a run directory, but out is not set. Give out=...")
        if self.shard and self.save_images and not self.keep_changes:
            raise InputError(
                "With shard, save_images=True reads the stored perturbations, so it needs keep_changes=True."
            )
        return self

    @model_validator(mode="after")
    def _reject_secret_baseline(self) -> Self:
        if self.baseline and redact_spec(self.baseline) != self.baseline:
            raise InputError(
                f"baseline must be a label as the tables show it, with credentials masked: {self.baseline}"
            )
        return self

    @model_validator(mode="after")
    def _validate_seeds(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"seeds={self.seeds} repeats a seed, which would understate the deviation.")
        if self.seeds and self.kind != "transfer":
            raise InputError(
                f"seeds={self.seeds} applies to kind=transfer, not {self.kind}. Use seed for each of several "
                "runs, and advhub compare."
            )
        return self

    def list_trials(self) -> list[AttackConfig]:
        """Return each trial merged with the top-level settings; without `trials`, those settings alone."""
        trials: list[AttackConfig] = []
        for trial in self.trials or [AttackConfig()]:
            overrides = {name: getattr(trial, name) for name in trial.model_fields_set}
            if overrides.keys() & {"sources", "leave_one_out"}:  # either one selects the sources
                overrides = {"sources": [], "leave_one_out": False} | overrides
            if overrides.keys() & {"norm", "eps"}:
                overrides.setdefault("threats", {})
            if overrides.get("targeted") is False:
                overrides.setdefault("targets", None)
            trials.append(self.model_copy(update=overrides))
        return trials
