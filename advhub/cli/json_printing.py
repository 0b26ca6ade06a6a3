"""The output of `--json`: one document on standard output, and all else on standard error."""

import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

import typer


def reserve_stdout(as_json: bool) -> AbstractContextManager[Any]:
    """Return a context that, with `as_json`, sends what models and plugins print to standard error."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def print_json(value: Any) -> None:
    """Print `value` as strict JSON."""
    from advhub.report.json_output import encode_json

    typer.echo(encode_json(value), nl=False)
