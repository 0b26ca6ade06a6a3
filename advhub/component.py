"""A registered component: its parameters, its construction and its cache key."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, get_origin

from advhub import keys
from advhub.errors import InputError, convert_validation_error, make_unknown_name_error
from advhub.file_digests import find_named_paths
from advhub.hookspecs import Entry
from advhub.source_digests import compute_plugin_digest

# The suffix of each hook's name, and the noun for one of its components.
COMPONENT_TYPES = {
    "models": "model loader",
    "attacks": "attack",
    "norms": "norm",
    "defenses": "defense",
    "recipes": "training method",
    "trainers": "trainer",
    "metrics": "metric",
    "diagnostics": "diagnostic",
    "datasets": "dataset",
    "executors": "executor",
    "exporters": "export format",
}
_HOST_ARGUMENT_COUNTS = {"models": 2, "datasets": 2, "trainers": 2, "exporters": 1}
_VARIADIC_KINDS = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def format_install_command(distribution: str, extra: str) -> str:
    """Return the pip command that adds `extra` to the installed `distribution`."""
    return f"pip install '{distribution}[{extra}]'"


@cache
def _is_installed(module_name: str) -> bool:
    return module_name in sys.modules or find_spec(module_name) is not None


@dataclass(frozen=True)
class Component:
    """An entry, with the plugin that offers it.

    Attributes:
        component_type: A key of `COMPONENT_TYPES`.
        entry: What the plugin's hook returned.
        plugin: The name of the plugin's entry point.
        distribution: The name of its distribution.
        module: The name of the module with its hooks.
    """

    component_type: str
    entry: Entry
    plugin: str
    distribution: str
    module: str

    @property
    def install_command(self) -> str:
        """The command that installs the missing requirements, or `""` if none is missing."""
        missing_modules = [name for name in self.entry.requires if not _is_installed(name)]
        if not missing_modules:
            return ""
        if self.entry.extra:
            return format_install_command(self.distribution, self.entry.extra)
        return f"pip install {' '.join(missing_modules)}"

    @property
    def title(self) -> str:
        """The component in a message, such as `attack 'pgd'`."""
        return f"{COMPONENT_TYPES[self.component_type]} {self.entry.name!r}"

    def load_factory(self) -> Callable[..., Any]:
        """Import the factory.

        Returns:
            The callable that builds the component.

        Raises:
            InputError: The entry is unusable, a requirement is missing, or the import fails.
        """
        if self.entry.unusable:
            raise InputError(f"The {self.title} cannot be used: {self.entry.unusable}.")
        if self.install_command:
            raise InputError(
                f"The {self.title} needs packages that are not installed. Run: {self.install_command}"
            )
        try:
            factory: Callable[..., Any] = pkgutil.resolve_name(self.entry.factory)
            if self.entry.variant:
                factory = factory(self.entry.variant)
        except Exception as error:
            raise InputError(
                f"Plugin {self.plugin!r} cannot import the {self.title}: {error!r}. Repair or reinstall it."
            ) from error
        return factory

    def list_parameters(self) -> list[inspect.Parameter]:
        """Return the factory's parameters, without the positional ones that advhub supplies."""
        parameters = list(inspect.signature(self.load_factory(), eval_str=True).parameters.values())
        return parameters[_HOST_ARGUMENT_COUNTS.get(self.component_type, 0) :]

    def build(self, /, *host_arguments: Any, **parameters: Any) -> Any:
        """Validate the parameters against the factory's annotations, and call it.

        Args:
            *host_arguments: The positional arguments that the hook's specification names.
            **parameters: The user's parameters.

        Returns:
            What the factory returns.

        Raises:
            InputError: A parameter is unknown, missing or invalid, or the factory cannot be imported.
        """
        from pydantic import ConfigDict, ValidationError, create_model

        declared_parameters = self.list_parameters()
        fields: dict[str, Any] = {
            parameter.name: (
                Any if parameter.annotation is parameter.empty else parameter.annotation,
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for parameter in declared_parameters
            if parameter.kind not in _VARIADIC_KINDS
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared_parameters):
            for name in parameters.keys() - fields.keys():
                raise make_unknown_name_error(f"parameter of {self.entry.name}:", name, fields)
        config = ConfigDict(arbitrary_types_allowed=True, extra="allow", allow_inf_nan=False)
        try:
            validated = create_model("Parameters", __config__=config, **fields)(**parameters)
        except ValidationError as error:
            raise convert_validation_error(self.title, error) from None
        arguments = {name: value for name, value in validated if name in parameters}
        return self.load_factory()(*host_arguments, **arguments)

    def compute_fingerprint(self, parameters: dict[str, Any]) -> str | None:
        """Compute a key of all that the factory's result depends on, as it is on disk now.

        Args:
            parameters: The user's parameters.

        Returns:
            A digest of the parameters, of the files and directories that they or their defaults name, of the
            plugin's code and data files, and of its requirements' versions. `None` if one cannot be read.
        """
        parameters = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in parameters.items()
        }
        values = dict(parameters)
        for parameter in self.list_parameters():
            if get_origin(parameter.annotation) is Literal:  # a choice, even if a file has the same name
                values.pop(parameter.name, None)
            else:
                values.setdefault(parameter.name, parameter.default)
        return keys.combine_cache_keys(
            self.entry.factory,
            self.entry.variant,
            parameters,
            compute_plugin_digest(self.module, self.entry.factory.partition(":")[0]),
            [str(getattr(sys.modules.get(name), "__version__", "")) for name in self.entry.requires],
            *map(keys.compute_path_digest, find_named_paths([values[name] for name in sorted(values)])),
        )
