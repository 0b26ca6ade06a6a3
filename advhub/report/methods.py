"""Reads runs as methods: combinations of attack, source, defense and threat, with a cell for each target."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd

from advhub.errors import InputError
from advhub.metrics import Array
from advhub.report.estimates import Estimate, average_over_cells, average_over_seeds
from advhub.report.formatting import format_threat
from advhub.report.verdicts import read_verdict
from advhub.results.run import Run
from advhub.results.spill_store import SpillStore

MetricName = Literal["rate", "robust_accuracy"]
T = TypeVar("T")


def group_items(items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group `items` by `get_key`, in the order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class MethodCell:
    """A method's result on one target.

    Attributes:
        estimate: The metric, averaged over `rows`.
        rows: Its rows of the results: one for each seed and, in a pooled method, each source.
        is_white_box: Whether the target is part of the source. It is false in an audit.
    """

    estimate: Estimate
    rows: list[Any]
    is_white_box: bool

    @property
    def error_count(self) -> int:
        """The largest number of images that a row excludes because of a failure."""
        return max(int(row.errors) for row in self.rows)

    @property
    def is_empty(self) -> bool:
        """Whether the target has no eligible image, through no failure of the method."""
        return math.isnan(self.estimate.value) and not self.error_count

    @property
    def verdict_warning(self) -> str:
        """An audit's verdict unless it is `converged`; otherwise an empty string."""
        verdict = read_verdict(self.rows[0])
        return verdict.verdict if verdict and not verdict.is_converged else ""


@dataclass(frozen=True, eq=False)
class Method:
    """One row of a comparison.

    Attributes:
        run: The name of its run.
        attack: The attack's label.
        source: The source, with any fusion and weights. It is empty in an audit.
        defense: The defense's label.
        threat: The budget and goal, as text.
        cells: The results by target name.
    """

    run: str
    attack: str
    source: str
    defense: str
    threat: str
    cells: dict[str, MethodCell]

    @property
    def rows(self) -> list[Any]:
        """The rows of the results behind all cells."""
        return [row for cell in self.cells.values() for row in cell.rows]

    def average_column(self, column: str) -> float:
        """Return the mean of the results' `column` over the targets, such as `gradients` for each image."""
        return fmean(fmean(getattr(row, column) for row in cell.rows) for cell in self.cells.values())


def _format_source(row: Any) -> str:
    options = " ".join(filter(None, ["" if row.fusion == "logits" else row.fusion, row.weights]))
    return f"{row.source} ({options})" if options else str(row.source)


def _list_image_keys(names: Any) -> Any:
    """Identify each image by its name in the Series `names` and, as names may repeat, its occurrence."""
    return pd.MultiIndex.from_arrays([names, names.groupby(names, sort=False).cumcount()])


class _ImageIndex:
    """Numbers the images of `runs`. All rows of a run have the same images, usually in the same order."""

    def __init__(self, runs: Iterable[Run]) -> None:
        first_keys, *other_keys = (
            _list_image_keys(run.record_table.select_records(run.results.iloc[0], ["image"]).image)
            for run in runs
        )
        self._keys = first_keys.append(other_keys).unique()
        self._last_names: Any = None
        self._last_indices: Array = np.zeros(0, int)

    def __len__(self) -> int:
        return len(self._keys)

    def get_indices(self, names: Any) -> Array:
        """Return the number of each image in the Series `names`."""
        if not names.equals(self._last_names):
            self._last_indices = self._keys.get_indexer(_list_image_keys(names))
            self._last_names = names
        if (self._last_indices < 0).any():
            raise InputError("records.csv has other images in some rows than in its first. Run it again.")
        return self._last_indices


def _read_run_methods(
    name: str, run: Run, rows: Any, metric: MetricName, images: _ImageIndex
) -> list[Method]:
    has_sources = not (run.is_audit or run.is_certification)
    columns = ["image", "success", "eligible"] if metric == "rate" else ["image", "robust", "status"]
    store = SpillStore()

    def estimate_row(row: Any) -> Estimate:
        records = run.record_table.select_records(row, columns)
        indices = images.get_indices(records.image)
        outcomes = np.zeros(len(images))
        is_counted = np.zeros(len(images), bool)
        outcomes[indices] = records.success if metric == "rate" else records.robust
        is_counted[indices] = records.eligible if metric == "rate" else records.status == "ok"
        estimate = Estimate.from_outcomes(getattr(row, metric), getattr(row, "seed", 0), outcomes, is_counted)
        return estimate.spill_influences(store)

    cell_rows: dict[tuple[Any, ...], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    occurrence_counts: dict[Hashable, int] = defaultdict(int)
    for row in rows.itertuples():
        labels = (_format_source(row) if has_sources else "", row.defense, format_threat(row))
        # Two trials may give different attacks one label. They must not pass for two seeds.
        row_key = (row.attack, labels, row.target, getattr(row, "seed", 0))
        occurrence_counts[row_key] += 1
        occurrence = occurrence_counts[row_key]
        attack = row.attack if occurrence == 1 else f"{row.attack} #{occurrence}"
        cell_rows[attack, *labels][row.target].append(row)

    def create_cell(seed_rows: list[Any]) -> MethodCell:
        estimate = average_over_seeds(list(map(estimate_row, seed_rows)))
        return MethodCell(estimate, seed_rows, bool(seed_rows[0].white_box) and has_sources)

    return [
        Method(name, attack, source, defense, threat, {key: create_cell(item) for key, item in cells.items()})
        for (attack, source, defense, threat), cells in cell_rows.items()
    ]


def read_methods(
    runs: Mapping[str, Run], metric: MetricName, select_rows: Callable[[Run], Any] = lambda run: run.headline
) -> list[Method]:
    """List the methods of runs. Images with the same name are paired, also across runs.

    Args:
        runs: The runs by name.
        metric: The column of the results that the cells estimate.
        select_rows: Returns the rows of a run's results to read. Default: its headline.

    Returns:
        The methods, in the order of the results.

    Raises:
        InputError: A row of the results has no records.
    """
    images = _ImageIndex(runs.values())
    return [
        method
        for name, run in runs.items()
        for method in _read_run_methods(name, run, select_rows(run), metric, images)
    ]


def pool_sources(methods: Sequence[Method]) -> Method:
    """Average `methods`, which differ in their source alone, over the sources that hold each target out."""
    if len(methods) == 1:
        return methods[0]
    cells = {}
    for target in methods[0].cells:
        all_cells = [method.cells[target] for method in methods]
        pooled_cells = [cell for cell in all_cells if not cell.is_white_box] or all_cells
        cells[target] = MethodCell(
            average_over_cells([cell.estimate for cell in pooled_cells]),
            [row for cell in pooled_cells for row in cell.rows],
            pooled_cells[0].is_white_box,
        )
    return replace(methods[0], source=f"each of {len(methods)} sources", cells=cells)
