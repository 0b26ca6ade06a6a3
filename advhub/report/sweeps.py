"""Finds the parameter sweeps among a comparison's methods, by their labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from advhub.report.comparison import Comparison
from advhub.report.methods import Method

_ASSIGNMENT = re.compile(r"(?P<name>\w+)\s*=\s*(?P<value>\[[^]]*]|\([^)]*\)|[^,()]+)")


class Sweep(NamedTuple):
    """The curves of one parameter.

    Attributes:
        comparison: The comparison that contains its methods.
        parameter: The parameter's name.
        curves: By label without the parameter's value, the methods by that value as written.
    """

    comparison: Comparison
    parameter: str
    curves: dict[str, dict[str, Method]]


def find_sweeps(comparisons: Sequence[Comparison]) -> list[Sweep]:
    """Return a sweep for each parameter in which alone some methods of one of `comparisons` differ."""
    sweeps = []
    for comparison in comparisons:
        if comparison.dimension == "source":
            continue
        curves: dict[str, dict[str, dict[str, Method]]] = defaultdict(lambda: defaultdict(dict))
        for method in comparison.methods:
            label = comparison.format_label(method)
            for match in _ASSIGNMENT.finditer(label):
                curve_label = f"{label[: match.start('value')]}…{label[match.end() :]}"
                curves[match["name"]][curve_label][match["value"].strip()] = method
        for parameter, candidates in curves.items():
            swept_curves = {label: points for label, points in candidates.items() if len(points) > 1}
            if swept_curves:
                sweeps.append(Sweep(comparison, parameter, swept_curves))
    return sweeps
