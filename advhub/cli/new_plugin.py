"""`advhub new-plugin`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from advhub.errors import InputError, make_unknown_name_error
from advhub.registry import get_registry

_TEMPLATE_TYPES = ("model", "attack", "defense", "metric")
_RESERVED_NAMES = ("plugins", "none")
_MAX_NAME_LENGTH = 60


def create_plugin(
    component_type: Annotated[str, typer.Argument(metavar="KIND", help=", ".join(_TEMPLATE_TYPES))],
    name: Annotated[str, typer.Argument(metavar="NAME", help="Lower-case letters, digits and hyphens.")],
) -> None:
    """Create a plugin package from a template.

    It writes advhub-NAME/, with a working component and its test.
    """
    import jinja2

    component_type = component_type.lower().removesuffix("s")
    if component_type not in _TEMPLATE_TYPES:
        raise make_unknown_name_error("kind", component_type, _TEMPLATE_TYPES)
    _validate_name(component_type, name)
    directory = Path(f"advhub-{name}")
    if directory.exists():
        raise InputError(f"{directory} exists already. Choose another name, or move it away.")
    package = f"advhub_{name.replace('-', '_')}"
    paths_by_template = {
        "pyproject.toml": directory / "pyproject.toml",
        "hooks.py": directory / package / "__init__.py",
        f"{component_type}.py": directory / package / f"{component_type}.py",
        "test.py": directory / f"tests/test_{package}.py",
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader("advhub.cli"), keep_trailing_newline=True)
    for template_name, path in paths_by_template.items():
        template = environment.get_template(f"{template_name}.jinja")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(template.render(component_type=component_type, name=name, package=package))
    typer.echo(
        f"Wrote {directory}/. Edit {directory}/{package}/{component_type}.py, and then run:\n"
        f"  pip install -e ./{directory}\n  advhub check {name}"
    )


def _validate_name(component_type: str, name: str) -> None:
    is_identifier = re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name)
    if not is_identifier or len(name) > _MAX_NAME_LENGTH or name in _RESERVED_NAMES:
        raise InputError(
            f"{name!r} cannot be a plugin's name. Use lower-case letters, digits and hyphens, as in my-blur."
        )
    for component in get_registry().list_components(f"{component_type}s"):
        if component.entry.name == name:
            raise InputError(
                f"The plugin {component.plugin!r} already offers the {component.title}. Choose another name."
            )
