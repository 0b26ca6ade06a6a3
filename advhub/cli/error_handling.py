"""Converts errors and warnings to messages without credentials, and to exit codes."""

import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NoReturn, ParamSpec

import typer

from advhub.errors import InputError
from advhub.redaction import redact_credentials

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INCOMPLETE = 3

P = ParamSpec("P")


def exit_with_error(message: str, exit_code: int, details: Iterable[str] = ()) -> NoReturn:
    """Print a message to standard error, and end the command.

    Args:
        message: The first line.
        exit_code: The process's exit code.
        details: Further lines, which are indented.

    Raises:
        typer.Exit: Always.
    """
    typer.echo(redact_credentials("\n  ".join([message, *details])), err=True)
    raise typer.Exit(exit_code)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(redact_credentials(f"Warning: {message}"), err=True)


def handle_errors(command: Callable[P, None]) -> Callable[P, None]:
    """Wrap `command` so that each exception ends it with the documented exit code."""

    @wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _print_warning
                warnings.simplefilter("ignore", FutureWarning)  # addressed to the libraries' callers
                command(*args, **kwargs)
        except InputError as error:
            exit_with_error(f"Error: {error}", EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            exit_with_error("Interrupted. Run the same command again to resume.", EXIT_INCOMPLETE)
        except (typer.Exit, BrokenPipeError):
            raise
        except OSError as error:
            exit_with_error(
                f"Error: {error}. After that is fixed, the same command resumes.", EXIT_INCOMPLETE
            )
        except Exception:  # Python's own exit code, 1, would read as a failed gate
            exit_with_error(traceback.format_exc(), EXIT_INCOMPLETE)

    return run_command
