"""Prints the outcomes of checks, for `advhub doctor` and `advhub check`."""

from collections.abc import Iterable

import typer

from advhub.cli.error_handling import exit_with_error
from advhub.cli.json_printing import print_json, reserve_stdout

_COLORS = {"ok": "green", "FAILED": "red"}


def print_outcomes(
    outcomes: Iterable[tuple[str, str]], failure_exit_code: int, as_json: bool = False
) -> None:
    """Print each outcome as soon as it is available.

    Args:
        outcomes: The status and the description of each check.
        failure_exit_code: The exit code if any status is `FAILED`.
        as_json: Whether to print one JSON object at the end, and the lines to standard error.

    Raises:
        typer.Exit: A check failed.
    """
    checks = []
    with reserve_stdout(as_json):
        for status, description in outcomes:
            line = typer.style(f"{status:8}", _COLORS.get(status, "yellow")) + description
            typer.echo(line, err=as_json)
            checks.append({"status": status, "description": description})
    failure_count = sum(check["status"] == "FAILED" for check in checks)
    if as_json:
        print_json({"passed": not failure_count, "checks": checks})
    if failure_count:
        exit_with_error(f"{failure_count} of the checks failed.", failure_exit_code)
