"""Expands a list in a component's parameters, as in `mi-fgsm(steps=[5, 10])`, into a sweep."""

import ast
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, get_args, get_origin

from advhub import component_spec
from advhub.errors import InputError
from advhub.redaction import redact_spec
from advhub.registry import get_registry

MAX_SWEEP_SIZE = 1000


def _is_sequence_type(annotation: Any) -> bool:
    base_type = get_origin(annotation) or annotation
    return base_type in (tuple, list, Sequence, Iterable) or any(map(_is_sequence_type, get_args(annotation)))


def _accepts_sequence(parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    return isinstance(parameter.default, tuple | list) or _is_sequence_type(parameter.annotation)


def _find_sweeps(text: str, component_type: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each swept `parameter=[...]` of a component, with a `parameter=value` for each item."""
    name, parameters = component_spec.parse_spec(text)
    source = "f" + text.strip().removeprefix(name)
    if not parameters or "[" not in source:
        return
    component = get_registry().find(component_type, name)
    declared_parameters = {parameter.name: parameter for parameter in component.list_parameters()}
    call: Any = ast.parse(source, mode="eval").body
    for keyword in call.keywords:
        if not isinstance(keyword.value, ast.List):
            continue
        items = keyword.value.elts
        is_nested = any(isinstance(item, ast.List | ast.Tuple) for item in items)
        if is_nested or not _accepts_sequence(declared_parameters.get(keyword.arg)):
            if not items:
                raise InputError(f"{keyword.arg}=[] in {text!r} is an empty sweep. List its values.")
            assignments = [f"{keyword.arg}={ast.get_source_segment(source, item)}" for item in items]
            yield str(ast.get_source_segment(source, keyword)), assignments


def _substitute_values(text: str, sweep_texts: Sequence[str], assignments: Sequence[str]) -> str:
    """Replace each sweep by its assignment. A label that does not spell out the sweeps gains a suffix."""
    if not all(sweep_text in text for sweep_text in sweep_texts):
        return text and f"{text}({', '.join(assignments)})"
    for sweep_text, assignment in zip(sweep_texts, assignments, strict=True):
        text = text.replace(sweep_text, assignment, 1)
    return text


def expand_parameter_sweeps(components: list[tuple[str, Any]], component_type: str) -> list[tuple[str, Any]]:
    """Replace each component that has lists in square brackets by all combinations of their values.

    A parameter that takes a sequence is swept only by a list of lists.

    Args:
        components: (label, component) pairs.
        component_type: `attacks` or `defenses`.

    Returns:
        The pairs. An explicit label gains the swept values, as in `mine(steps=5)`.

    Raises:
        InputError: A swept component is unknown, or a sweep is empty or too large.
    """
    expanded = []
    for label, component in components:
        if not (isinstance(component, str) and "[" in component):
            expanded.append((label, component))
            continue
        stages = component_spec.split_pipeline(component)
        sweeps = [sweep for stage in stages for sweep in _find_sweeps(stage, component_type)]
        size = math.prod(len(assignments) for _, assignments in sweeps)
        if size > MAX_SWEEP_SIZE:
            raise InputError(
                f"{redact_spec(component)!r:.80} has {size:,} combinations. "
                f"The maximum is {MAX_SWEEP_SIZE:,}."
            )
        sweep_texts = [sweep_text for sweep_text, _ in sweeps]
        for combination in product(*(assignments for _, assignments in sweeps)):
            variant = _substitute_values(component, sweep_texts, combination)
            expanded.append((_substitute_values(label, sweep_texts, combination), variant))
    return expanded
