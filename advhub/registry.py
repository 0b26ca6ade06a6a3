"""Finds the installed plugins, and builds their components by name."""

import warnings
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from advhub import hookspecs, keys
from advhub.component import COMPONENT_TYPES, Component, format_install_command
from advhub.component_spec import is_file_spec
from advhub.errors import InputError, make_unknown_name_error
from advhub.hookspecs import Entry, Progress
from advhub.redaction import redact_credentials
from advhub.user_component import (
    USER_COMPONENT_TYPES,
    UserComponent,
    compute_user_state_key,
    create_user_component,
    import_user_component,
    validate_component_name,
)

if TYPE_CHECKING:
    from advhub.results.run import Run

__all__ = [
    "COMPONENT_TYPES",
    "Component",
    "Registry",
    "format_install_command",
    "get_registry",
    "register_component",
]

_UNCACHED_TYPES = ("diagnostics", "executors", "recipes")  # no stored result depends on these


class Registry:
    """The components of a set of plugins. A plugin that fails to load does not affect the others.

    Args:
        plugin_entry_points: One entry point for each plugin.

    Attributes:
        components: All components, ordered by plugin name, and then those of `register_component`.
        failed_plugins: The name and the error of each plugin that failed to load.
    """

    def __init__(self, plugin_entry_points: Iterable[EntryPoint]) -> None:
        self.components: list[Component] = []
        self.failed_plugins: list[tuple[str, str]] = []
        self._managers: list[tuple[str, pluggy.PluginManager]] = []
        for entry_point in sorted(plugin_entry_points, key=lambda point: (point.name, point.value)):
            try:
                self._register_plugin(entry_point)
            except Exception as error:
                self.failed_plugins.append((entry_point.name, f"{type(error).__name__}: {error}"))

    def _register_plugin(self, entry_point: EntryPoint) -> None:
        # One manager for each plugin, so that entries and errors can be attributed to it.
        manager = pluggy.PluginManager("advhub")
        manager.add_hookspecs(hookspecs)
        manager.register(entry_point.load(), entry_point.name)
        manager.check_pending()
        distribution = entry_point.dist.name if entry_point.dist else ""
        components = []
        for component_type in COMPONENT_TYPES:
            hook_name = f"advhub_{component_type}"
            for entries in getattr(manager.hook, hook_name)():
                for entry in entries:
                    if not isinstance(entry, Entry):
                        raise TypeError(f"{hook_name} must return advhub.Entry objects, not {entry!r}")
                    components.append(
                        Component(component_type, entry, entry_point.name, distribution, entry_point.module)
                    )
        self.components += components
        self._managers.append((entry_point.name, manager))

    def add_user_component(self, component: UserComponent) -> None:
        """Add `component`, in place of an earlier one of its type and name that belongs to no plugin.

        Raises:
            InputError: A plugin offers that name.
        """
        for other in self.list_components(component.component_type):
            if other.entry.name == component.entry.name:
                if not isinstance(other, UserComponent):
                    raise InputError(
                        f"Plugin {other.plugin!r} offers the {other.title} already. Choose another name."
                    )
                self.components = [item for item in self.components if item is not other]
        self.components.append(component)

    def is_registered(self, component_type: str, name: str) -> bool:
        """Return whether `register_component` has added a `component_type` called `name`."""
        components = self.list_components(component_type)
        return any(isinstance(item, UserComponent) and item.entry.name == name for item in components)

    def compute_state_key(self, *values: Any) -> str | None:
        """Return a key of the user's objects `values`, and of the files and components that they name."""
        return compute_user_state_key(values, self.components)

    def list_components(self, component_type: str) -> list[Component]:
        """List the components of one type.

        Args:
            component_type: A key of `COMPONENT_TYPES`.

        Returns:
            The components, ordered by plugin name.

        Raises:
            InputError: `component_type` is unknown.
        """
        if component_type not in COMPONENT_TYPES:
            raise make_unknown_name_error("kind", component_type, COMPONENT_TYPES)
        return [component for component in self.components if component.component_type == component_type]

    def describe_name_conflict(self, component_type: str, name: str) -> str:
        """Return a message if several plugins offer `name` as a `component_type`, and `""` otherwise."""
        matches = [match for match in self.list_components(component_type) if match.entry.name == name]
        if len(matches) < 2:
            return ""
        owners = " and ".join(f"{match.plugin!r} ({match.distribution})" for match in matches)
        return f"Plugins {owners} both offer the {matches[0].title}. Uninstall one."

    def describe_failed_plugins(self) -> str:
        """Return one sentence for each plugin that failed to load, each with a leading space."""
        return "".join(f" Plugin {name!r} failed to load ({error})." for name, error in self.failed_plugins)

    def find(self, component_type: str, name: str) -> Component:
        """Look up a component.

        Args:
            component_type: A key of `COMPONENT_TYPES`.
            name: The name of its entry or, for an attack, a defense or a metric, `FILE.py:NAME`.

        Returns:
            The component.

        Raises:
            InputError: No plugin offers `name`, several do, or its file cannot be imported.
        """
        if component_type in USER_COMPONENT_TYPES and is_file_spec(name):
            return import_user_component(component_type, name)
        conflict = self.describe_name_conflict(component_type, name)
        if conflict:
            raise InputError(conflict)
        components = {component.entry.name: component for component in self.list_components(component_type)}
        if name not in components:
            error = make_unknown_name_error(COMPONENT_TYPES[component_type], name, components)
            raise InputError(f"{error}{self.describe_failed_plugins()}")
        return components[name]

    def find_adapter(self, component_type: str, instance: object) -> Component | None:
        """Find the component that accepts another library's object.

        Args:
            component_type: A key of `COMPONENT_TYPES`.
            instance: The object.

        Returns:
            The component that wraps the package of its most derived class, or `None`.
        """
        for base_class in type(instance).__mro__:
            for component in self.list_components(component_type):
                if base_class.__module__.partition(".")[0] in component.entry.wraps:
                    return component
        return None

    def build(self, component_type: str, name: str, parameters: dict[str, Any]) -> tuple[Any, str | None]:
        """Build a component, and compute its cache key.

        Args:
            component_type: A key of `COMPONENT_TYPES`.
            name: The name of its entry.
            parameters: The user's parameters.

        Returns:
            What the factory returns, and a key of its fingerprint and of the object's current state.
            With the key `None`, its results must not be reused.

        Raises:
            InputError: The name or a parameter is unknown or invalid.
        """
        component = self.find(component_type, name)
        instance = component.build(**parameters)
        if component_type in _UNCACHED_TYPES:
            return instance, None
        if isinstance(component, UserComponent):
            state_key = self.compute_state_key(component.definition, parameters, instance)
            return instance, keys.combine_cache_keys(state_key, component.file_digests)
        fingerprint = component.compute_fingerprint(parameters)
        if component.distribution == "advhub":  # a bundled factory reads nothing but its parameters
            return instance, fingerprint
        from advhub.state_digest import compute_state_digest

        return instance, keys.combine_cache_keys(fingerprint, compute_state_digest(instance))

    def emit_progress(self, event: Progress) -> None:
        """Pass `event` to each plugin's `advhub_progress` hook. An error in one becomes a warning."""
        for plugin_name, manager in self._managers:
            try:
                manager.hook.advhub_progress(event=event)
            except Exception as error:
                warnings.warn(f"Plugin {plugin_name!r} failed to show progress: {error!r}", stacklevel=2)

    def emit_run_finished(self, run: "Run") -> None:
        """Pass `run` to each plugin's `advhub_run_finished` hook. An error in one becomes a warning."""
        for plugin_name, manager in self._managers:
            try:
                manager.hook.advhub_run_finished(run=run)
            except Exception as error:
                message = (
                    f"Plugin {plugin_name!r} failed on the finished run: {type(error).__name__}: {error}"
                )
                warnings.warn(redact_credentials(message), stacklevel=2)


@cache
def get_registry() -> Registry:
    """Return the registry of the installed plugins, which the first call loads."""
    return Registry(entry_points(group="advhub"))


def register_component(component_type: str, name: str, factory: Any) -> None:
    """Make an attack, a defense or a metric available by name in this process, without a package.

    Its stored results are reused while its code, its parameters and the globals and files that it uses are
    unchanged. Registering a name again replaces the earlier component.

    Args:
        component_type: `attacks`, `defenses` or `metrics`.
        name: The name in settings, which may add parameters, as in `mine(steps=5)`.
        factory: A function or class from the parameters to the component, as in `advhub.hookspecs`; or the
            component itself. The further keyword arguments of a function are then its parameters.

    Raises:
        InputError: An argument is invalid, or an installed plugin offers `name`.
    """
    if component_type not in USER_COMPONENT_TYPES:
        raise make_unknown_name_error("component_type", component_type, USER_COMPONENT_TYPES)
    validate_component_name(name)
    get_registry().add_user_component(create_user_component(component_type, name, factory))
