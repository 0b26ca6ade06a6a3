"""Components that belong to no package: those registered in this process, and those named as FILE.py:NAME."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from advhub import keys
from advhub.component import COMPONENT_TYPES, Component
from advhub.errors import InputError
from advhub.file_digests import find_named_paths
from advhub.hookspecs import Entry

# For each type: how many positional arguments a run passes to the component, and which keywords.
_CALL_SIGNATURES = {
    "attacks": (3, ("eps", "norm", "targeted", "seed")),
    "defenses": (1, ()),
    "metrics": (1, ()),
}
USER_COMPONENT_TYPES = tuple(_CALL_SIGNATURES)

_NAME_PATTERN = r"\w[\w.-]*"
_SCALAR_ANNOTATIONS = (int, float, str, bool, Path)


def _is_function(value: object) -> bool:
    return inspect.isroutine(inspect.unwrap(value)) or isinstance(value, partial)  # type: ignore[arg-type]


@dataclass(frozen=True)
class UserComponent(Component):
    """A component whose code is an object in this process.

    Attributes:
        definition: A factory, or the attack, defense or metric itself.
        file_digests: For FILE.py:NAME, digests of that file, its helper modules and the files that they read.
    """

    definition: Any
    file_digests: tuple[str, ...] = ()

    def load_factory(self) -> Callable[..., Any]:
        """Return `definition`, or a factory of it if it is an instance."""
        if inspect.isclass(self.definition) or _is_function(self.definition):
            factory: Callable[..., Any] = self.definition
            return factory
        return lambda: self.definition

    def build(self, /, *host_arguments: Any, **parameters: Any) -> Any:
        """Call the factory or, for a function that takes the run's own arguments, bind its `parameters`."""
        positional_count, keyword_names = _CALL_SIGNATURES[self.component_type]
        declared_parameters = self.list_parameters()
        expected_arguments = [
            parameter
            for parameter in declared_parameters[:positional_count]
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            and parameter.default is parameter.empty
            and parameter.name not in parameters
            and parameter.annotation not in _SCALAR_ANNOTATIONS
        ]
        if inspect.isclass(self.definition) or len(expected_arguments) < positional_count:
            return super().build(**parameters)

        def bind_parameters(**arguments: Any) -> Any:
            return partial(self.definition, **arguments)

        bind_parameters.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                parameter
                for parameter in declared_parameters[positional_count:]
                if parameter.name not in keyword_names and parameter.kind is not parameter.VAR_KEYWORD
            ]
        )
        return Component.build(replace(self, definition=bind_parameters), **parameters)


def create_user_component(
    component_type: str, name: str, definition: Any, file_digests: Sequence[str] = ()
) -> UserComponent:
    """Wrap a factory or a component.

    Args:
        component_type: One of `USER_COMPONENT_TYPES`.
        name: The name in settings.
        definition: See `UserComponent`.
        file_digests: See `UserComponent`.

    Returns:
        The component.

    Raises:
        InputError: `definition` is neither callable nor a `Guard`.
    """
    if not (callable(definition) or hasattr(definition, "wrap")):
        raise InputError(
            f"The {COMPONENT_TYPES[component_type]} {name!r} must be a function, a class or a callable "
            f"object, not {definition!r:.80}."
        )
    entry = Entry(name, "", (inspect.getdoc(definition) or "").partition("\n")[0])
    return UserComponent(component_type, entry, "user", "", "", definition, tuple(file_digests))


def validate_component_name(name: object) -> None:
    """Raise `InputError` unless `name` can be written in a component's text form."""
    if not (isinstance(name, str) and re.fullmatch(_NAME_PATTERN, name)) or name == "none":
        raise InputError(
            f"name={name!r:.80} must consist of letters, digits, '_', '-' and '.', and not be 'none'."
        )


def import_user_component(component_type: str, name: str) -> UserComponent:
    """Run a file as it is on disk now, and take a component from it.

    Args:
        component_type: One of `USER_COMPONENT_TYPES`.
        name: `FILE.py:NAME`.

    Returns:
        The component.

    Raises:
        InputError: The file or the name does not exist, or the file raises an exception.
    """
    from advhub.user_code import import_object, record_dependencies

    try:
        with record_dependencies() as recorder:
            definition = import_object(name)
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # a script may parse its arguments when it is imported
        raise InputError(f"Cannot import {name}: {type(error).__name__}: {error}") from error
    return create_user_component(component_type, name, definition, recorder.list_digests())


def _find_data_paths(texts: Iterable[str]) -> Iterator[Path]:
    """Yield the paths that code may assemble from the strings `texts` when it is called."""
    texts = sorted(text for text in texts if any(map(str.isalnum, text)) and not text.endswith(".log"))
    directories = set()
    for text in texts:
        for path in find_named_paths(text):
            # A bare word that names a directory is usually a key, so only the files that are named count.
            if path.is_file() or not text.isidentifier():
                yield path
            directories.add(path.parent if path.is_file() else path)
    for directory in sorted(directories):
        for text in texts:
            path = directory / text.lstrip("/")
            if os.path.isfile(path):  # noqa: PTH113 (unlike `Path`, it accepts any text)
                yield path


def compute_user_state_key(values: Sequence[Any], components: Sequence[Component]) -> str | None:
    """Compute a key of the current state of the user's objects, and of all that their strings name.

    Args:
        values: The objects.
        components: The known components. Code may build any of them by name.

    Returns:
        The key, or `None` ("never reuse") if some state cannot be read.
    """
    from advhub.state_digest import compute_state_digest

    texts: set[str] = set()
    parts = [compute_state_digest(*values, visit_string=texts.add)]
    remaining = [component for component in components if component.component_type in USER_COMPONENT_TYPES]
    while True:
        names = {
            name for text in texts for name in re.findall(rf"(?:^|\+)\s*({_NAME_PATTERN})\s*(?=$|[(+])", text)
        }
        named = [component for component in remaining if component.entry.name in names]
        if not named:
            return keys.combine_cache_keys(*parts, *map(keys.compute_path_digest, _find_data_paths(texts)))
        remaining = [component for component in remaining if component.entry.name not in names]
        for component in named:
            if isinstance(component, UserComponent):
                parts.append(compute_state_digest(component.definition, visit_string=texts.add))
            else:
                parts.append(keys.compute_source_digest(component.module))
