"""Merges a command's settings from its flags, its experiment file and its default output directory."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel


def collect_flags(arguments: dict[str, Any], *excluded_names: str) -> dict[str, Any]:
    """Select the flags that the user set. The defaults of the others are in `ExperimentConfig`.

    Args:
        arguments: A command's `locals()`.
        *excluded_names: The names in it that are not settings.

    Returns:
        The remaining values that are not `None`.
    """
    return {
        name: value for name, value in arguments.items() if value is not None and name not in excluded_names
    }


def merge_settings(
    command_name: str, arguments: dict[str, Any], config_class: "type[BaseModel] | None" = None
) -> dict[str, Any]:
    """Combine a command's settings. Flags override the experiment file, which overrides the default `out`.

    Args:
        command_name: Without an experiment file, the default `out` is `runs/COMMAND_NAME`. With one, it is
            `runs/` and the file's stem.
        arguments: The command's arguments. `experiment` is the path of the file, or `None`.
        config_class: Its fields are the valid settings of the file. Default: `ExperimentConfig`.

    Returns:
        The settings by name.

    Raises:
        InputError: The file cannot be read, or has an unknown setting.
    """
    from advhub.evaluation.config.experiment_config import ExperimentConfig
    from advhub.evaluation.config.yaml_loader import read_settings

    path = arguments["experiment"]
    defaults = {"out": Path("runs", path.stem if path else command_name)}
    file_settings = read_settings(path, config_class or ExperimentConfig) if path else {}
    return defaults | file_settings | collect_flags(arguments, "experiment")
