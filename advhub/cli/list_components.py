"""`advhub list`."""

import inspect
import json
from functools import partial
from typing import Annotated, Any

import typer

from advhub.registry import COMPONENT_TYPES, Component, get_registry

Description = dict[str, Any]


def list_components(
    component_type: Annotated[
        str | None, typer.Argument(metavar="KIND", help=", ".join(COMPONENT_TYPES))
    ] = None,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Show this component's docstring and parameters.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the bundled components as Markdown tables.")
    ] = False,
) -> None:
    """List the model loaders, attacks, defenses and other components."""
    registry = get_registry()
    if markdown:
        _print_markdown()
        return
    if component_type and f"{component_type}s" in COMPONENT_TYPES:
        component_type += "s"
    if component_type and name:
        component = registry.find(component_type, name)
        descriptions = [_describe_entry(component) | _describe_factory(component)]
    else:
        descriptions = [
            _describe_entry(component)
            for listed_type in ([component_type] if component_type else COMPONENT_TYPES)
            for component in registry.list_components(listed_type)
        ]
        descriptions += [
            {"kind": "error", "name": plugin, "plugin": plugin, "error": error}
            for plugin, error in registry.failed_plugins
        ]
    if as_json:
        typer.echo(json.dumps(descriptions, indent=2, default=repr))
    elif name:
        _print_details(descriptions[0])
    else:
        _print_overview(descriptions)


def _describe_entry(component: Component) -> Description:
    entry = component.entry
    description = {
        "kind": component.component_type,
        "name": entry.name,
        "plugin": component.plugin,
        "summary": entry.summary,
        "citation": entry.citation,
        "missing": component.install_command,
        "unusable": entry.unusable,
    }
    conflict = get_registry().describe_name_conflict(component.component_type, entry.name)
    if conflict:
        description["error"] = conflict
    return description


def _describe_factory(component: Component) -> Description:
    factory = component.load_factory()
    while isinstance(factory, partial) and "__doc__" not in vars(factory):
        factory = factory.func
    parameters = [
        {"name": parameter.name}
        | ({} if parameter.default is parameter.empty else {"default": parameter.default})
        for parameter in component.list_parameters()
    ]
    return {"notes": inspect.cleandoc(factory.__doc__ or ""), "parameters": parameters}


def _print_details(description: Description) -> None:
    typer.echo(f"{description['name']} (plugin {description['plugin']})")
    for text in filter(None, (description["summary"], description["citation"])):
        typer.echo(text)
    if description["notes"]:
        typer.echo(f"\n{description['notes']}")
    typer.echo("\nParameters:" if description["parameters"] else "\nNo parameters.")
    for parameter in description["parameters"]:
        default = f"= {parameter['default']!r}" if "default" in parameter else "(required)"
        typer.echo(f"  {parameter['name']} {default}")


def _format_summary(description: Description) -> str:
    summary: str = (
        typer.style(description["error"], "red") if "error" in description else description["summary"]
    )
    if description.get("unusable"):
        summary += typer.style(f" (unusable: {description['unusable']})", dim=True)
    if description.get("missing"):
        summary += typer.style(f" (needs: {description['missing']})", "yellow")
    return summary


def _print_overview(descriptions: list[Description]) -> None:
    name_width = max((len(description["name"]) for description in descriptions), default=0)
    plugin_width = max((len(description["plugin"]) for description in descriptions), default=0)
    heading = None
    for description in descriptions:
        if description["kind"] != heading:
            heading = description["kind"]
            typer.secho(f"{heading:{name_width + 4}}plugin", bold=True)
        columns = f"{description['name']:{name_width}}  {description['plugin']:{plugin_width}}"
        typer.echo(f"  {columns}  {_format_summary(description)}")


def _print_markdown() -> None:
    for component_type in COMPONENT_TYPES:
        components = get_registry().list_components(component_type)
        entries = [component.entry for component in components if component.distribution == "advhub"]
        typer.echo(f"\n## {component_type.capitalize()}\n\n| Name | Summary | Source |\n|---|---|---|")
        variant_names: dict[str, list[str]] = {}
        for entry in entries:
            if entry.variant:
                heading = f"Unusable, as {entry.unusable}" if entry.unusable else "Adapted"
                variant_names.setdefault(heading, []).append(f"`{entry.name}`")
            else:
                typer.echo(f"| `{entry.name}` | {entry.summary} | {entry.citation} |")
        for heading, names in variant_names.items():
            typer.echo(f"\n{heading}: {', '.join(names)}.")
