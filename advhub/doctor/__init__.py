"""Checks an installation, and the user's models on the user's data."""

from typing import NamedTuple

OK = "ok"
NOTE = "note"
FAILED = "FAILED"


class Finding(NamedTuple):
    """The result of one check.

    Attributes:
        status: `OK`, `NOTE` or `FAILED`.
        message: What was found and, for a failure, the remedy.
    """

    status: str
    message: str
