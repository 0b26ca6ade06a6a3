"""The validated settings of a training."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from advhub import component_spec
from advhub.errors import InputError, convert_validation_error, make_unknown_name_error
from advhub.evaluation.config.experiment_config import ExperimentConfig, ResizeMode, parse_named_models
from advhub.models.model_config import ModelConfig, SizeOption, to_lowercase
from advhub.recipes.trainer import OptimizerName
from advhub.registry import get_registry


def _parse_eps(value: Any) -> float | None:
    if isinstance(value, list | tuple):
        raise InputError(f"Training takes one eps, not {value!r}.")
    return None if value is None else component_spec.parse_number(value)


def _convert_path_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike) else value


class TrainingConfig(BaseModel):
    """All settings of a training. docs/hardening.md describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The first model is trained. Any others are the `sources` of the method.
    models: Annotated[dict[str, Any], BeforeValidator(parse_named_models)]
    data: Any
    labels: Any = None
    limit: PositiveInt | None = None
    size: SizeOption | None = None
    resize: Annotated[ResizeMode, BeforeValidator(to_lowercase)] = "crop"
    method: Any = "pgd-at"
    parameters: dict[str, Any] = {}  # of `method`
    eps: Annotated[float | None, BeforeValidator(_parse_eps)] = None
    norm: Annotated[str, BeforeValidator(to_lowercase)] = "linf"
    epochs: PositiveInt = 10
    batch_size: Annotated[int, Field(ge=2)] = 128
    optimizer: Annotated[OptimizerName, BeforeValidator(to_lowercase)] = "adam"
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0.0
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.2
    validation_count: NonNegativeInt | None = None
    audit_count: NonNegativeInt | None = None
    test_data: Any = None
    seed: NonNegativeInt = 0
    device: Annotated[str, BeforeValidator(str)] = "auto"
    out: Annotated[str | None, BeforeValidator(_convert_path_to_text), Field(repr=False)] = None
    progress: bool = True

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Validate settings.

        Args:
            settings: Values by field name. They may also include parameters of the method, and the input
                format of the trained model.

        Returns:
            The configuration.

        Raises:
            InputError: A setting is unknown, missing or invalid.
        """
        fields = {name: value for name, value in settings.items() if name in cls.model_fields}
        try:
            config = cls.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error("the training", error) from None
        parameter_names = _list_parameter_names(config.method)
        parameters = dict(config.parameters)
        model_options = {}
        for name in settings.keys() - fields.keys():
            if name in parameter_names:
                parameters[name] = settings[name]
            elif name in ModelConfig.model_fields:
                model_options[name] = settings[name]
            else:
                raise make_unknown_name_error("setting", name, {*cls.model_fields, *parameter_names})
        name, *source_names = config.models
        if source_names and "sources" not in parameter_names - parameters.keys():
            raise InputError(
                f"Training takes one model, not {', '.join(config.models)}. Further models are only the "
                "sources of a method such as ensemble-at."
            )
        model = config.models[name]
        if model_options:
            model = {**(model if isinstance(model, Mapping) else {"source": model}), **model_options}
        return config.model_copy(update={"parameters": parameters, "models": config.models | {name: model}})

    def get_data_settings(self) -> ExperimentConfig:
        """Return the settings that select and resize the images, as those of a run."""
        names = ("models", "data", "labels", "limit", "size", "resize")
        return ExperimentConfig.from_dict({name: getattr(self, name) for name in names})


def _list_parameter_names(method: Any) -> set[str]:
    if not isinstance(method, str):
        return set()
    component = get_registry().find("recipes", component_spec.parse_spec(method)[0])
    return {parameter.name for parameter in component.list_parameters()}
