"""Turns a name, a file or a framework's object into a `Model`."""

import os
import re
from collections.abc import Mapping
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from advhub import component_spec
from advhub.errors import InputError, convert_validation_error, make_unknown_name_error
from advhub.models.adapter import Network
from advhub.models.base import Model
from advhub.models.classifier import Classifier
from advhub.models.file_loading import reject_non_model_file, summarize_error
from advhub.models.model_config import ModelConfig
from advhub.registry import Component, get_registry
from advhub.user_code import record_dependencies

_DOWNLOAD_ERROR_PATTERN = re.compile(r"https?://|connect|offline|\bhub\b|urlopen|repository", re.IGNORECASE)


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve a device name.

    Args:
        name: `auto` (CUDA if it is available), `cpu`, `cuda` or `cuda:N`.

    Returns:
        The device, with its index if it is a GPU.

    Raises:
        InputError: The name is unknown, or the GPU does not exist.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name).partition(":")
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type != "cuda" or not (index or "0").isdecimal():
        raise make_unknown_name_error("device", name, ["auto", "cpu", "cuda", "cuda:N"])
    gpu_count = torch.cuda.device_count()
    if int(index or 0) >= gpu_count:
        raise InputError(
            f"Device {name} was asked for, but PyTorch sees {gpu_count} GPUs. Use 'cpu' or 'auto'."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def split_source(text: str, directory: Path = Path()) -> tuple[Component, str, dict[str, Any]]:
    """Parse a model's text form, such as `timm:resnet18(size=160)` or `net.keras(size=160)`.

    Args:
        text: `LOADER:NAME` or a path, with optional options in parentheses.
        directory: The base of a relative path. Default: the working directory.

    Returns:
        The loader, the name or path to pass to it, and the options.

    Raises:
        InputError: Neither a prefix nor a file suffix identifies a loader.
    """
    name = text
    options: dict[str, Any] = {}
    options_start = re.search(r"\(\s*\w+\s*=", text)  # a path may contain parentheses too
    if options_start and text.endswith(")"):
        name = text[: options_start.start()]
        options = component_spec.parse_spec(text[options_start.start() :])[1]
    name = name.strip()
    prefix, _, source = name.partition(":")
    loaders = get_registry().list_components("models")
    if source and any(loader.entry.name == prefix for loader in loaders):
        return get_registry().find("models", prefix), source, options
    path = directory / os.path.expanduser(name)  # noqa: PTH111 - unlike Path's, it accepts an unknown user
    filename = "saved_model.pb" if (path / "saved_model.pb").is_file() else name.lower()
    for loader in loaders:
        if filename.endswith(loader.entry.suffixes):
            return loader, name, options
    if path.exists():
        raise _make_unknown_format_error(name, path, loaders)
    if not source:
        raise InputError(
            f"Write the model {text!r} as LOADER:NAME, such as timm:resnet18.a1_in1k. "
            "`advhub list models` shows the loaders."
        )
    if prefix.lower().endswith(".py"):
        raise InputError(f"Name the framework too, as in pytorch:{name}; or tensorflow:, jax: or numpy:.")
    return get_registry().find("models", prefix), source, options


def _make_unknown_format_error(name: str, path: Path, loaders: list[Component]) -> InputError:
    if (path / "config.json").is_file():
        return InputError(f"Name the library that saved the directory: timm:{name} or transformers:{name}.")
    if path.suffix.lower() == ".py":
        return InputError(f"Name the framework and the function, as in pytorch:{name}:FUNCTION.")
    suffixes = ", ".join(sorted(suffix for loader in loaders for suffix in loader.entry.suffixes))
    if path.is_dir():
        return InputError(f"{name} is a directory, but no SavedModel. Name a model file in it ({suffixes}).")
    reject_non_model_file(path)
    return InputError(
        f"The name of the file {name} does not tell its format; these suffixes do: {suffixes}. If it has "
        f"one of those formats, name the loader, as in pytorch:{name}."
    )


def _find_object_loader(model: object) -> Component:
    loader = get_registry().find_adapter("models", model)
    if not loader:
        raise InputError(
            f"Cannot tell the framework of a {type(model).__name__}. Give a torch.nn.Module or a Keras "
            "model, or for a function state framework='pytorch', 'tensorflow', 'jax' or 'numpy'."
        )
    return loader


def _split_options(loader: Component, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the validated overrides of `ModelConfig` from the options of `loader`."""
    parameters = loader.list_parameters()
    parameter_names = {parameter.name for parameter in parameters}
    config_options = {name: value for name, value in options.items() if name in ModelConfig.model_fields}
    loader_options = {name: value for name, value in options.items() if name not in config_options}
    if "trusted" not in parameter_names:
        loader_options.pop("trusted", None)  # this format needs no trust
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name in loader_options.keys() - parameter_names:
            raise make_unknown_name_error("model option", name, {*ModelConfig.model_fields, *parameter_names})
    try:
        config = ModelConfig(**config_options)
    except ValidationError as error:
        raise convert_validation_error("the model", error) from None
    overrides = {name: value for name, value in config if name in config_options and value is not None}
    return overrides, loader_options


def _make_load_error(loader: Component, source: Any, error: Exception) -> InputError:
    summary = summarize_error(error)
    if not isinstance(source, str):
        return InputError(f"{loader.entry.name} cannot load the {type(source).__name__}: {summary}")
    path = Path(os.path.expanduser(source.partition(".py:")[0]))  # noqa: PTH111
    reject_non_model_file(path)
    advice = ""
    if not path.exists() and ".py:" not in source and _DOWNLOAD_ERROR_PATTERN.search(str(error)):
        advice = "\nCheck the name and the network connection."
    return InputError(f"{loader.entry.name} cannot load {source!r}: {summary}{advice}")


def _reload_network(
    loader: Component, source: str, device_type: str, options: dict[str, Any], directory: Path
) -> Network:
    with chdir(directory if directory.is_dir() else "."), record_dependencies():
        loaded = loader.build(source, choose_device(device_type), **options)
    return loaded.network if isinstance(loaded, Classifier) else loaded


def _apply_overrides(config: ModelConfig, overrides: Mapping[str, Any]) -> ModelConfig:
    """Replace fields of `config`. With another `size`, the crop keeps its fraction of the image."""
    if "size" in overrides and config.size and config.crop and config.crop.resize_size:
        lengths = zip(config.crop.resize_size, overrides["size"], config.size, strict=True)
        resize_size = tuple(resized * requested // stated for resized, requested, stated in lengths)
        overrides = {"crop": config.crop.model_copy(update={"resize_size": resize_size}), **overrides}
    return config.model_copy(update=overrides)


def _record_config_decisions(network: Network, config: ModelConfig, overrides: Mapping[str, Any]) -> None:
    """Record the origin of each setting for which the loader has recorded no more specific reason."""
    defaults = ModelConfig()
    for name, value in config:
        text = f"{value!s:.100}"
        if name == "classes" and value:
            text = f"{len(value)} names, in the order {', '.join(map(repr, value[:3])):.80}, ..."
        if name in overrides:
            network.record_decision(name, text, f"the option {name}= states it")
        elif name not in network.decisions and value != getattr(defaults, name):
            network.record_decision(name, text, "the model or its publisher states it")


def load_model(
    source: Any, *, device: str | torch.device = "auto", framework: str | None = None, **options: Any
) -> Model:
    """Load a model by name or from a file, or wrap a framework's object without changing it.

    Args:
        source: `LOADER:NAME`, a path, a framework's model, a function, or a `Model`, which is returned.
        device: `auto` (the default: CUDA if it is available), `cpu`, `cuda` or `cuda:N`.
        framework: `pytorch`, `tensorflow`, `jax` or `numpy`. A plain function needs it.
        **options: Fields of `ModelConfig`, such as `input_range`, `mean`, `std`, `size`, `classes` and
            `output`, override what the model states. Others, such as `weights`, go to the loader.

    Returns:
        A module from NCHW pixels in [0, 1] to logits.

    Raises:
        InputError: The model cannot be read, or an option is unknown, invalid or missing.
    """
    if isinstance(source, Model):
        if options:
            raise InputError(
                f"This model is already loaded. Give {', '.join(options)} when loading the original."
            )
        return source
    if isinstance(source, str | os.PathLike):
        loader, source, parsed_options = split_source(os.fspath(source))
        options = parsed_options | options
        device = options.pop("device", device)
    else:
        loader = get_registry().find("models", framework) if framework else _find_object_loader(source)
    overrides, options = _split_options(loader, options)
    torch_device = choose_device(device)
    try:
        with torch.inference_mode(False), record_dependencies() as recorder:
            loaded: Network | Classifier = loader.build(source, torch_device, **options)
    except InputError:
        raise
    except Exception as error:
        raise _make_load_error(loader, source, error) from error
    network = loaded.network if isinstance(loaded, Classifier) else loaded
    if device != "auto" and network.device.type != torch_device.type:
        raise InputError(f"{network.framework} cannot use device {device}. Use 'cpu' or 'auto'.")
    identity = {"source": "", "files": recorder.list_digests()}
    if isinstance(source, str):
        network.reload = partial(_reload_network, loader, source, torch_device.type, options, Path.cwd())
        identity["source"] = source
    config = _apply_overrides(loaded.config, overrides)
    _record_config_decisions(network, config, overrides)
    identity |= {
        name: value for name, value in options.items() if name not in {*network.execution_options, *identity}
    }
    with torch.inference_mode(False):
        return network.wrap_model(Classifier(network, config, loader.compute_fingerprint(identity)))
