"""The text form of a component: `name` or `name(parameter=value, ...)`. Parsing executes nothing."""

import ast
import os
import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from advhub.errors import InputError
from advhub.redaction import register_secrets

_KEYWORD_VALUES = {"true": True, "false": False, "none": None}
_FILE_SPEC = re.compile(r"\s*(?P<name>(?P<path>.+?\.py):\w+)\s*(?=$|[(+])", re.IGNORECASE)


def _match_file_spec(text: str) -> re.Match[str] | None:
    """Match `FILE.py:NAME` at the start of `text`, but not inside a parameter's value."""
    match = _FILE_SPEC.match(text)
    return match if match and match["path"].count("(") == match["path"].count(")") else None


def is_file_spec(name: str) -> bool:
    """Return whether the component's `name` has the form `FILE.py:NAME`."""
    return _match_file_spec(name) is not None


def resolve_file_specs(text: str, directory: Path) -> str:
    """Return `text` with the path of each `FILE.py:NAME` in its pipeline resolved against `directory`."""
    stages = []
    for stage in split_pipeline(text):
        match = _match_file_spec(stage)
        if match:
            stage = str(directory / Path(match["path"]).expanduser()) + stage[match.end("path") :]
        stages.append(stage)
    return "+".join(stages)


def parse_spec(text: str) -> tuple[str, dict[str, Any]]:
    """Parse a component's text form.

    Args:
        text: For example `pgd(steps=20, step_size=2/255)`. A value is a literal, a fraction or a bare word.

    Returns:
        The name and the parameters.

    Raises:
        InputError: The text has another syntax, or repeats a parameter.
    """
    match = _match_file_spec(text)
    path_length = match.end("path") if match else 0  # a path may contain parentheses
    name, parenthesis, arguments = text[path_length:].strip().partition("(")
    name = text[:path_length].lstrip() + name
    if not parenthesis:
        return name, {}
    with suppress(SyntaxError, ValueError, TypeError, ZeroDivisionError):
        call = ast.parse(f"f({arguments}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            parameters = {item.arg: _evaluate_node(item.value) for item in call.keywords if item.arg}
            if len(parameters) == len(call.keywords):
                register_secrets(parameters)
                return name.strip(), parameters
    raise InputError(f"Cannot read {text!r}. Write it as {name}(parameter=value, ...), each parameter once.")


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=word):
            return _KEYWORD_VALUES.get(word.lower(), word)
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _evaluate_node(left) / _evaluate_node(right)
        case ast.BinOp(left=left, op=ast.Sub(), right=ast.Name(id=word)):  # a hyphenated word
            return f"{_evaluate_node(left)}-{word}"
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_evaluate_node, items))
    return ast.literal_eval(node)


def format_spec(name: str, parameters: dict[str, Any]) -> str:
    """Return the text form of `name` with `parameters`: the inverse of `parse_spec`."""
    register_secrets(parameters)
    arguments = ", ".join(f"{key}={value!r}" for key, value in parameters.items())
    return f"{name}({arguments})" if arguments else name


def _is_inside_path(text: str, prefix: str) -> bool:
    match = _match_file_spec(text)
    return bool(match and match.end("path") > len(prefix) and os.path.isfile(match["path"]))  # noqa: PTH113


def split_pipeline(text: str) -> list[str]:
    """Split `text`, such as `a+b(x=1e+3)`, at each plus sign outside parentheses and file paths."""
    parts = [""]
    depth = 0
    for index, character in enumerate(text):
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "+" and depth == 0 and not _is_inside_path(text[index - len(parts[-1]) :], parts[-1]):
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def parse_number(value: str | float) -> float:
    """Convert a setting to a float.

    Args:
        value: A number, or its text, which may be a fraction such as `8/255` or `0.5/255`.

    Returns:
        The number.

    Raises:
        InputError: `value` is neither.
    """
    try:
        if not isinstance(value, str):
            return float(value)
        numerator, slash, denominator = value.replace(" ", "").partition("/")
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, TypeError, ZeroDivisionError):
        raise InputError(f"{value!r} is not a number. Write it like 0.03 or 8/255.") from None
