"""Explains why a network failed on its first input."""

import re
import textwrap

from advhub.errors import InputError

_MAX_MESSAGE_LENGTH = 500
_SHAPE_TERMS = re.compile(r"shape|size|dimension|\bdims?\b|channel|\brank\b|features|\d-?D\b", re.IGNORECASE)


def make_call_error(error: Exception, input_shape: tuple[int, ...]) -> Exception:
    """Convert a framework's exception to an error that fits on a screen.

    Args:
        error: What the network raised.
        input_shape: The shape of the network's input.

    Returns:
        An `InputError`, which mentions the input options only if `error` concerns a shape. Errors that are
        already explained, and those for lack of memory, keep their type and message.
    """
    message = str(error)
    if isinstance(error, InputError):
        return type(error)(message)
    if isinstance(error, MemoryError) or re.search(r"out of memory|RESOURCE_EXHAUSTED|\bOOM\b", message):
        return error
    if "TorchScript" in message:  # the cause follows the interpreter's traceback
        message = message.strip().splitlines()[-1]
    summary = textwrap.shorten(message, _MAX_MESSAGE_LENGTH, placeholder=" ...")
    advice = (
        "\nState what it expects with size=, channels= or layout=." if _SHAPE_TERMS.search(message) else ""
    )
    return InputError(
        f"The model failed on an input of shape {input_shape}: {type(error).__name__}: {summary}{advice}"
    )
