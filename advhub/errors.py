"""The errors for invalid input, and constructors for their common messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TYPE_CHECKING

from advhub.redaction import redact_credentials

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_LISTED_CHOICES = 50


class InputError(ValueError):
    """A value that the user supplied is invalid.

    Args:
        message: The cause and the fix. Credentials in URLs are masked.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_credentials(str(message)))


class NoGradientError(InputError):
    """A gradient was requested from a model that has none.

    Args:
        message: Replaces the default message, which suggests a gradient-free attack.
    """

    def __init__(self, message: str = "") -> None:
        advice = "Use it as a target only, or with a gradient-free attack such as square."
        super().__init__(message or f"The model gives no gradient for its input. {advice}")


@contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Prefix the message of any `InputError` that the block raises.

    Args:
        subject: What the error concerns, such as `Model 'a'`.

    Raises:
        InputError: The block raised one. Its class and cause are preserved.
    """
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__


def make_unknown_name_error(description: str, name: object, choices: Iterable[str]) -> InputError:
    """Create the error for a name that is not among the valid ones.

    Args:
        description: What the name denotes, such as `attack`.
        name: The invalid name.
        choices: The valid names.

    Returns:
        An error that suggests the closest valid name, and lists up to 50.
    """
    valid_names = sorted(choices)
    names_by_lowercase = {choice.lower(): choice for choice in valid_names}
    matches = get_close_matches(str(name).lower(), names_by_lowercase, n=1)
    hint = f" Did you mean {names_by_lowercase[matches[0]]!r}?" if matches else ""
    listing = ", ".join(valid_names) if len(valid_names) <= _MAX_LISTED_CHOICES else "see `advhub list`"
    return InputError(f"Unknown {description} {name!r}.{hint} Choices: {listing or 'none'}.")


def make_printable(text: object) -> str:
    """Return `str(text)` with a space for each control character, which XML and fonts cannot represent."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def make_aggregate_error(headline: str, problems: Sequence[str], max_count: int = 20) -> InputError:
    """Create one error for many invalid rows or files.

    Args:
        headline: The first line.
        problems: One line for each invalid item.
        max_count: How many of them to list. The rest are counted.

    Returns:
        The error.
    """
    lines = [headline, *problems[:max_count]]
    if len(problems) > max_count:
        lines.append(f"and {len(problems) - max_count} more")
    return InputError("\n  ".join(lines))


def convert_validation_error(description: str, error: "ValidationError") -> InputError:
    """Convert the first entry of a pydantic error to one sentence.

    Args:
        description: What was validated, such as `the experiment`.
        error: The pydantic error.

    Returns:
        An error that names the field and its value, or the `InputError` that a validator raised.
    """
    details = error.errors()[0]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    field = details["loc"][0] if details["loc"] else "value"
    if details["type"].startswith("missing"):
        return InputError(f"{description} needs {field!r}.")
    value = redact_credentials(repr(details["input"]))  # truncation could cut off the `@` after a password
    return InputError(f"Bad {field!r} for {description}: {details['msg']}, not {value:.80}.")
