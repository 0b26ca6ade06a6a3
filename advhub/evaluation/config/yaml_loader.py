"""Reads an experiment's settings from YAML.

YAML 1.1 infers a scalar's type from its spelling, so that `no` is a boolean, `050` is 40 and `1.10` is 1.1.
Here an unquoted scalar stays text until the type of its setting converts it.
"""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel

from advhub import component_spec
from advhub.data import split_reader_prefix
from advhub.errors import InputError, make_unknown_name_error, prefix_errors
from advhub.evaluation.config.experiment_config import (
    AttackConfig,
    ExperimentConfig,
    parse_named_models,
    parse_named_surrogates,
)
from advhub.models.loading import split_source

MAX_FILE_BYTES = 1_000_000
MAX_VALUE_COUNT = 100_000
MAX_NESTING_DEPTH = 30

_PATH_SETTINGS = {"data", "labels", "calibration", "mask", "test_data", "out"}
_COMPONENT_SETTINGS = {"attacks", "defenses", "metrics"}
_PATH_OPTIONS = ("weights", "classes", "fitted")
_UNQUOTED_TAG = "!unquoted"
_NULL_AND_MERGE_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _UnquotedText(str):
    """A scalar that was written without quotes or a tag."""


class _MappingWithLines(dict[Hashable, Any]):
    line_numbers: dict[str, int]


class _StrictYamlLoader(yaml.SafeLoader):
    """Infers no scalar type but null, records each key's line, and rejects repeated keys."""

    def resolve(self, node_class: type, value: Any, implicit: Any) -> Any:
        tag = super().resolve(node_class, value, implicit)
        is_unquoted = node_class is yaml.ScalarNode and implicit[0]
        return _UNQUOTED_TAG if is_unquoted and tag not in _NULL_AND_MERGE_TAGS else tag

    def construct_mapping_with_lines(self, node: yaml.MappingNode) -> _MappingWithLines:
        line_numbers: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in line_numbers:
                    raise yaml.YAMLError(f"{key.value!r} is given twice (line {key.start_mark.line + 1})")
                line_numbers[key.value] = key.start_mark.line + 1
                if key.tag != "tag:yaml.org,2002:merge":
                    key.tag = self.DEFAULT_SCALAR_TAG  # a key is a name
        mapping = _MappingWithLines(self.construct_mapping(node, deep=True))
        mapping.line_numbers = line_numbers
        return mapping


_StrictYamlLoader.add_constructor("tag:yaml.org,2002:map", _StrictYamlLoader.construct_mapping_with_lines)
_StrictYamlLoader.add_constructor(_UNQUOTED_TAG, lambda _, node: _UnquotedText(node.value))


def _validate_expanded_size(content: bytes) -> None:
    """Count the values as they will be once aliases are expanded, without expanding them."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections = []
    for event in yaml.parse(content, _StrictYamlLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = MAX_VALUE_COUNT  # an alias inside its own anchor is infinite
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if isinstance(event, yaml.AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            value_count += 1
        if value_count > MAX_VALUE_COUNT or len(open_collections) > MAX_NESTING_DEPTH:
            raise yaml.YAMLError(
                f"it has more than {MAX_VALUE_COUNT:,} values, "
                f"or is nested more than {MAX_NESTING_DEPTH} deep"
            )


def _convert_scalars(value: Any, infer_types: bool) -> Any:
    """Convert each `_UnquotedText` to `str` or, with `infer_types`, to the boolean or decimal it spells."""
    if isinstance(value, dict):
        return {key: _convert_scalars(item, infer_types) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_scalars(item, infer_types) for item in value]
    if not isinstance(value, _UnquotedText):
        return value
    text = str(value)
    if not infer_types:
        return text
    if re.fullmatch(r"[-+]?[0-9]{1,100}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def _convert_setting(name: str, value: Any) -> Any:
    if name in ("models", "surrogates", "trials"):  # converted with their own fields' types
        return value
    if name == "targets" and isinstance(value, _UnquotedText) and re.fullmatch("0|[1-9][0-9]{0,17}", value):
        return int(value)  # a class index; any other spelling may be a class name
    return _convert_scalars(value, infer_types=False)


def _parse_settings(mapping: Any, path: Path, config_class: type[BaseModel]) -> dict[str, Any]:
    """Keys may be spelled like the flags, in any letter case. An empty value selects the default."""
    if not isinstance(mapping, _MappingWithLines):
        raise InputError(f"{path} must hold settings such as 'models:', 'data:' and 'eps:'.")
    settings = {}
    for key, value in mapping.items():
        name = str(key).lower().replace("-", "_")
        with prefix_errors(f"{path}, line {mapping.line_numbers.get(str(key), '?')}"):
            if name not in config_class.model_fields:
                raise make_unknown_name_error("setting", key, config_class.model_fields)
            if name in settings:
                raise InputError(f"{name} is given in two spellings. Keep one.")
        settings[name] = _convert_setting(name, value)
    return {name: value for name, value in settings.items() if value is not None or name == "eps"}


def _resolve_path(name: str, directory: Path) -> str:
    return str(directory / Path(name).expanduser())


def _resolve_path_options(options: dict[str, Any], directory: Path) -> dict[str, Any]:
    return options | {
        name: _resolve_path(value, directory)
        for name, value in options.items()
        # `weights` without a suffix names a hub's weights.
        if name in _PATH_OPTIONS and isinstance(value, str) and (name != "weights" or "." in value)
    }


def _is_text_type(annotation: Any) -> bool:
    member_types = get_args(annotation) or (annotation,)
    return str in member_types and not any(other in member_types for other in (bool, int, float, Any))


def _resolve_model(model: Any, directory: Path) -> Any:
    """Convert a model's options by their types, and resolve its paths."""
    options = dict(model) if isinstance(model, dict) else {"source": model}
    text = options.pop("source", None)
    if not isinstance(text, str):
        return _convert_scalars(model, infer_types=False)
    loader, source, inline_options = split_source(str(text), directory)
    text_options = {*_PATH_OPTIONS, "device"}
    if options:
        text_options |= {item.name for item in loader.list_parameters() if _is_text_type(item.annotation)}
    options = {name: _convert_scalars(value, name not in text_options) for name, value in options.items()}
    file_name = source.rpartition(":")[0] if ".py:" in source.lower() else source
    file_path = _resolve_path(file_name, directory)
    if Path(file_path).exists() or file_name.lower().endswith((".py", *loader.entry.suffixes)):
        source = file_path + source.removeprefix(file_name)
    resolved_options = _resolve_path_options(inline_options | options, directory)
    return {"source": f"{loader.entry.name}:{source}"} | resolved_options


def _resolve_nested_paths(value: Any, directory: Path) -> Any:
    if isinstance(value, dict):
        return {label: _resolve_nested_paths(item, directory) for label, item in value.items()}
    if isinstance(value, list):
        return [_resolve_nested_paths(item, directory) for item in value]
    return _resolve_path(value, directory) if isinstance(value, str) and "://" not in value else value


def _resolve_fitted_path(stage: str, directory: Path) -> str:
    name, options = component_spec.parse_spec(stage)
    path_names = options.keys() & {"fitted", "file"}
    if not path_names:
        return stage
    # Square brackets, so that a sweep remains one.
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    options |= {key: _resolve_nested_paths(options[key], directory) for key in path_names}
    return component_spec.format_spec(name, options)


def _resolve_component(component: Any, directory: Path) -> Any:
    if not isinstance(component, str):
        return component
    resolved = component
    if ".py:" in component.lower():
        resolved = component_spec.resolve_file_specs(component, directory)
    if not re.search(r"fitted|\bfile *=", component):
        return resolved
    stages = component_spec.split_pipeline(resolved)
    return "+".join(_resolve_fitted_path(stage, directory) for stage in stages)


def _resolve_components(components: Any, directory: Path) -> Any:
    """Resolve the paths in attacks, defenses or metrics. Their labels stay as the user wrote them."""
    labeled = components
    if not isinstance(components, dict):
        items = components if isinstance(components, list) else [components]
        labeled = {str(component).strip(): component for component in items}
    resolved = {label: _resolve_component(component, directory) for label, component in labeled.items()}
    return components if resolved == labeled else resolved


def _load_document(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than 1 MB, so it cannot be an experiment file.")
        content = path.read_bytes()
        _validate_expanded_size(content)
        return yaml.load(content, _StrictYamlLoader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        if isinstance(error, InputError):
            raise
        for mark in filter(None, (getattr(error, name, None) for name in ("context_mark", "problem_mark"))):
            mark.buffer = None  # omits the excerpt of the file, which may contain a secret
        raise InputError(f"Cannot read the experiment {path}: {error}") from None


def read_settings(path: Path, config_class: type[BaseModel] = ExperimentConfig) -> dict[str, Any]:
    """Read an experiment file.

    Args:
        path: The YAML file. Relative paths in it are resolved against its directory.
        config_class: Its fields are the valid settings. Default: those of a run.

    Returns:
        The settings, for `config_class.from_dict`. It converts the numbers and booleans.

    Raises:
        InputError: The file cannot be read, is too large, or has an unknown or repeated setting.
    """
    settings = _parse_settings(_load_document(path), path, config_class)
    if isinstance(settings.get("trials"), list):
        settings["trials"] = [_parse_settings(trial, path, AttackConfig) for trial in settings["trials"]]
    for name in settings.keys() & _PATH_SETTINGS:
        value = settings[name]
        if isinstance(value, str) and not split_reader_prefix(value)[0] and "://" not in value:
            settings[name] = _resolve_path(value, path.parent)
    for setting, parse_models in (("models", parse_named_models), ("surrogates", parse_named_surrogates)):
        if setting in settings:
            models = parse_models(settings[setting])
            settings[setting] = {name: _resolve_model(model, path.parent) for name, model in models.items()}
    if "adversarial" in settings:
        settings["adversarial"] = _resolve_nested_paths(settings["adversarial"], path.parent)
    trials = settings["trials"] if isinstance(settings.get("trials"), list) else []
    for section in (settings, *trials):
        for name in section.keys() & _COMPONENT_SETTINGS:
            section[name] = _resolve_components(section[name], path.parent)
    return settings
