"""Arranges methods in comparisons, each with means over targets and paired differences from a baseline."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from advhub.errors import make_unknown_name_error
from advhub.report.estimates import Estimate, average_over_cells
from advhub.report.methods import Method, MethodCell, MetricName, group_items, pool_sources, read_methods
from advhub.results.run import Run

# The fields that identify a method. A baseline is matched on them in this order of priority.
LABEL_FIELDS = ("threat", "defense", "source", "attack", "run")


def list_labels(methods: Sequence[Method], field: str) -> list[str]:
    """Return the distinct values of `field`, one of `LABEL_FIELDS`, among `methods`."""
    return list(dict.fromkeys(getattr(method, field) for method in methods))


@dataclass(frozen=True, eq=False)
class Comparison:
    """One table of methods.

    Attributes:
        methods: Its rows.
        metric: What their cells estimate. A higher value is better.
        dimension: The field of `Method` that is compared, such as `attack`.
        requested_baseline: The user's baseline. If no method has it in `dimension`, the first is used.
    """

    methods: list[Method]
    metric: MetricName
    dimension: str
    requested_baseline: str | None = None

    @cached_property
    def baseline(self) -> str:
        """The value of `dimension` that the other methods are compared with."""
        labels = list_labels(self.methods, self.dimension)
        return str(self.requested_baseline) if self.requested_baseline in labels else labels[0]

    @cached_property
    def baseline_methods(self) -> list[Method]:
        """The methods that have the value `baseline`."""
        return [method for method in self.methods if getattr(method, self.dimension) == self.baseline]

    @cached_property
    def targets(self) -> list[str]:
        """The names of the columns."""
        return list(dict.fromkeys(target for method in self.methods for target in method.cells))

    @cached_property
    def varying_fields(self) -> list[str]:
        """The fields that tell the rows apart, or `dimension` if there is one row."""
        fields = [field for field in reversed(LABEL_FIELDS) if len(list_labels(self.methods, field)) > 1]
        return fields or [self.dimension]

    @cached_property
    def is_white_box(self) -> bool:
        """Whether no target is held out. The means are then over the white-box cells."""
        return all(cell.is_white_box for method in self.methods for cell in method.cells.values())

    def format_label(self, method: Method) -> str:
        """Return the text that identifies `method` among the rows."""
        return ", ".join(getattr(method, field) for field in self.varying_fields)

    def select_cells(self, method: Method) -> dict[str, MethodCell]:
        """Return the cells of `method` that its mean includes, by target."""
        return {
            target: cell
            for target, cell in method.cells.items()
            if cell.is_white_box == self.is_white_box and not cell.is_empty
        }

    def list_warnings(self, method: Method) -> list[str]:
        """Return what qualifies the mean of `method`: an audit's verdicts, and `incomplete` after errors."""
        cells = self.select_cells(method).values()
        warnings = [cell.verdict_warning for cell in cells] + [
            "incomplete" for cell in cells if cell.error_count
        ]
        return list(dict.fromkeys(filter(None, warnings)))

    def compute_mean(self, method: Method) -> Estimate | None:
        """Return the mean of `method` over its held-out targets; `None` without any, or if one failed."""
        estimates = [cell.estimate for cell in self.select_cells(method).values()]
        if not estimates or any(math.isnan(estimate.value) for estimate in estimates):
            return None
        return average_over_cells(estimates)

    def find_baseline(self, method: Method) -> Method | None:
        """Return the baseline that is most similar to `method`, or `None` if it is a baseline itself."""
        if getattr(method, self.dimension) == self.baseline:
            return None
        return max(
            self.baseline_methods,
            key=lambda other: [getattr(other, field) == getattr(method, field) for field in LABEL_FIELDS],
        )

    def pair_cells(self, method: Method, other: Method) -> dict[str, tuple[MethodCell, MethodCell]]:
        """Return the cells of the targets that both means include. A run's only model may be renamed."""
        cells = self.select_cells(method)
        other_cells = self.select_cells(other)
        if len(method.cells) == len(other.cells) == len(cells) == len(other_cells) == 1:
            other_cells = dict(zip(cells, other_cells.values(), strict=True))
        return {
            target: (cell, other_cells[target]) for target, cell in cells.items() if target in other_cells
        }

    def compute_difference(self, method: Method, other: Method) -> Estimate | None:
        """Return `method` minus `other` over `pair_cells`; `None` without any, or if one failed."""
        differences = [
            first.estimate - second.estimate for first, second in self.pair_cells(method, other).values()
        ]
        if not differences or any(math.isnan(difference.value) for difference in differences):
            return None
        return average_over_cells(differences)


def find_baseline_field(methods: Sequence[Method], baseline: str, fields: Sequence[str]) -> str:
    """Find what a baseline denotes.

    Args:
        methods: All methods.
        baseline: The user's text.
        fields: The fields of `Method` to search, in order.

    Returns:
        The first field in which a method has this label.

    Raises:
        InputError: No method has it.
    """
    for field in fields:
        if baseline in list_labels(methods, field):
            return field
    labels = {label for field in fields for label in list_labels(methods, field) if label}
    raise make_unknown_name_error("baseline", baseline, labels)


def _is_full_grid(methods: Sequence[Method], first_field: str, second_field: str) -> bool:
    return len(methods) == len(list_labels(methods, first_field)) * len(list_labels(methods, second_field))


def _compare_attacks(methods: Sequence[Method], baseline: str | None) -> Iterator[Comparison]:
    for group in group_items(methods, attrgetter("threat", "defense")):
        attacks = list_labels(group, "attack")
        sources = list_labels(group, "source")
        compares_sources = len(attacks) == 1 or (len(sources) > 1 and baseline in sources)
        dimension, other_field = ("source", "attack") if compares_sources else ("attack", "source")
        if not _is_full_grid(group, "attack", "source"):
            yield Comparison(group, "rate", dimension, baseline)
            continue
        if dimension == "attack" and len(sources) > 1:
            pooled_methods = list(map(pool_sources, group_items(group, attrgetter("attack"))))
            yield Comparison(pooled_methods, "rate", dimension, baseline)
        for rows in group_items(group, attrgetter(other_field)):
            yield Comparison(rows, "rate", dimension, baseline)


def _compare_defenses(run: Run, baseline: str | None) -> Iterator[Comparison]:
    """By robust accuracy: the success rate ignores the clean images that a defense loses."""
    if run.headline.defense.nunique() < 2:
        return
    for group in group_items(read_methods({"": run}, "robust_accuracy"), attrgetter("threat", "attack")):
        pooled_methods = list(map(pool_sources, group_items(group, attrgetter("defense"))))
        yield Comparison(pooled_methods, "robust_accuracy", "defense", baseline)


def build_comparisons(run: Run) -> list[Comparison]:
    """Compare the attacks, sources and defenses of a run.

    Args:
        run: A finished run. Its setting `baseline` applies.

    Returns:
        The comparisons. Defenses come first if there is one attack, or if the baseline is a defense. An audit
        has none unless it has defenses or several requested attacks.
    """
    if run.is_certification:
        return []
    baseline = run.manifest.get("settings", {}).get("baseline")
    defense_comparisons = list(_compare_defenses(run, baseline))
    if run.is_audit:
        rows = run.results[run.results.attack.isin(list(run.manifest.get("attacks", {})))]
        methods = read_methods({"": run}, "rate", lambda _: rows) if rows.attack.nunique() > 1 else []
        return defense_comparisons + [
            item for item in _compare_attacks(methods, baseline) if item.methods[1:]
        ]
    attack_comparisons = list(_compare_attacks(read_methods({"": run}, "rate"), baseline))
    if run.results.attack.nunique() == 1 or baseline in set(run.results.defense):
        return defense_comparisons + attack_comparisons
    return attack_comparisons + defense_comparisons
