"""`advhub check`."""

from typing import Annotated

from typer import Argument

from advhub.cli.check_output import print_outcomes
from advhub.cli.error_handling import EXIT_CHECK_FAILED
from advhub.cli.json_printing import reserve_stdout
from advhub.cli.options import Json


def check_component(
    name: Annotated[
        str,
        Argument(
            metavar="NAME", help="A component, with parameters if it needs any; or LOADER:NAME for a model."
        ),
    ],
    as_json: Json = False,
) -> None:
    """Run the conformance checks on a plugin's component.

    The component is a model loader, attack, defense or metric. Exits with 1 if a check fails.
    """
    from advhub.testing import checks

    with reserve_stdout(as_json):
        component_checks = checks(name)
    print_outcomes((check.compute_outcome() for check in component_checks), EXIT_CHECK_FAILED, as_json)
