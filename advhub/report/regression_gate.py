"""Compares a run with a baseline, image by image."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advhub.errors import InputError
from advhub.report.estimates import Estimate
from advhub.report.formatting import format_attack, format_target, format_threat
from advhub.report.verdicts import RowVerdict, read_verdict
from advhub.results.run import Run

_ROUNDING_TOLERANCE = 1e-12
_RECORD_COLUMNS = ["image", "label", "goal", "correct", "robust"]


@dataclass(frozen=True)
class AccuracyComparison:
    """One accuracy in the baseline and in the run. Accuracies are fractions.

    Attributes:
        name: Which accuracy it is.
        baseline_accuracy: Its value in the baseline.
        accuracy: Its value in the run.
        drop_interval: The 95% confidence interval of their difference.
        max_drop: The largest difference that passes.
        verdict: The audit's verdict on `accuracy`, if it has one.
        baseline_verdict: The same for `baseline_accuracy`.
    """

    name: str
    baseline_accuracy: float
    accuracy: float
    drop_interval: tuple[float, float]
    max_drop: float
    verdict: RowVerdict | None = None
    baseline_verdict: RowVerdict | None = None

    @property
    def drop(self) -> float:
        """The measured loss of accuracy."""
        return self.baseline_accuracy - self.accuracy

    @property
    def has_failed(self) -> bool:
        """Whether an audit is unreliable, or the drop with the breakable survivors exceeds `max_drop`."""
        if any(verdict and verdict.is_unreliable for verdict in (self.verdict, self.baseline_verdict)):
            return True
        expected_loss = self.verdict.expected_loss if self.verdict else 0.0
        return not self.drop + expected_loss <= self.max_drop + _ROUNDING_TOLERANCE

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as JSON values."""
        return {
            "name": self.name,
            "passed": not self.has_failed,
            "baseline_accuracy": self.baseline_accuracy,
            "accuracy": self.accuracy,
            "drop": self.drop,
            "drop_low": self.drop_interval[0],
            "drop_high": self.drop_interval[1],
            "verdict": self.verdict and self.verdict.verdict,
            "baseline_verdict": self.baseline_verdict and self.baseline_verdict.verdict,
            "description": str(self),
        }

    def __str__(self) -> str:
        low, high = self.drop_interval
        text = (
            f"{self.name}: {self.baseline_accuracy:.1%} to {self.accuracy:.1%}, "
            f"drop {self.drop:+.1%} (95% interval {low:+.1%} to {high:+.1%})"
        )
        if self.verdict and self.verdict.expected_loss:
            text += f", or {self.drop + self.verdict.expected_loss:+.1%} with the breakable survivors"
        for role, verdict in (("run", self.verdict), ("baseline", self.baseline_verdict)):
            if verdict and not verdict.is_converged:
                text += f"\n  The {role}'s verdict is {verdict}"
        return text


class _RowWithRecords(NamedTuple):
    row: Any
    records: Any


def compute_paired_interval(baseline_outcomes: Any, outcomes: Any) -> tuple[float, float]:
    """Compute the confidence interval of a drop in accuracy on the same images (Agresti and Min, 2005).

    Args:
        baseline_outcomes: For each image, the fraction of draws that the baseline got right.
        outcomes: The same for the new run.

    Returns:
        The 95% interval of the mean of `baseline_outcomes - outcomes`.
    """
    differences = np.asarray(baseline_outcomes, float) - np.asarray(outcomes)
    estimate = Estimate.from_outcomes(differences.mean(), 0, differences, np.ones(len(differences), bool))
    return estimate.compute_difference_interval()


def _index_rows(run: Run, match_model_names: bool) -> dict[tuple[str, ...], Any]:
    rows = {}
    row: Any
    for row in run.headline.itertuples():
        names = (row.source, row.target) if match_model_names else ()
        seed = f"seed {row.seed}" if hasattr(row, "seed") else ""
        threat = (format_threat(row), f"{row.eps:.6g}")  # a spreadsheet keeps about nine decimals
        key = (row.attack, *threat, seed, row.fusion, row.weights, row.defense, *names)
        rows[key] = row
    return rows


def _get_run_properties(run: Run) -> dict[str, Any]:
    return {
        "kind of run": run.kind,
        "image size": run.manifest.get("shape"),
        "data": run.manifest.get("data_digest"),
        "mask": run.manifest.get("mask", {}).get("digest", "none"),
        "attacks": run.manifest.get("attacks"),
        "precision": run.manifest.get("precision"),
    }


def _validate_runs_match(run: Run, baseline: Run) -> None:
    baseline_properties = _get_run_properties(baseline)
    for name, value in _get_run_properties(run).items():
        baseline_value = baseline_properties[name]
        if None not in (value, baseline_value) and value != baseline_value:
            values = "" if name == "data" else f": {value} against {baseline_value}"
            raise InputError(f"The runs cannot be compared, as they differ in their {name}{values}.")


def _validate_rows_match(current: _RowWithRecords, baseline: _RowWithRecords, compare_cost: bool) -> None:
    if not all(baseline.records[name].equals(current.records[name]) for name in ("image", "label")):
        raise InputError("The runs cannot be compared, as they differ in their images or labels.")
    has_same_goals = np.array_equal(baseline.records.goal, current.records.goal)
    if not has_same_goals and current.row.targets != "least-likely":
        raise InputError("The runs cannot be compared, as they differ in their target classes.")
    if compare_cost and not math.isclose(current.row.gradients, baseline.row.gradients, rel_tol=1e-6):
        raise InputError(
            f"The runs differ in attack effort: {current.row.gradients:g} gradients against "
            f"{baseline.row.gradients:g}."
        )


def compare_with_baseline(
    run: Run, baseline: Run, max_drop: float
) -> tuple[list[AccuracyComparison], list[str]]:
    """Compare the clean and robust accuracy of each headline row.

    Args:
        run: The new run.
        baseline: The earlier run.
        max_drop: The largest loss of accuracy that passes, as a fraction.

    Returns:
        The comparisons, and the names of those that were skipped because the baseline is at 0%.

    Raises:
        InputError: `max_drop` is not in [0, 1), the runs differ in more than their models' weights, or the
            baseline's robust accuracy is 0% in every row.
    """
    if not 0 <= max_drop < 1:
        raise InputError(f"max-drop must be a fraction from 0 to 1, such as 0.02; not {max_drop:g}.")
    _validate_runs_match(run, baseline)
    match_model_names = len(run.manifest["models"]) > 1 or len(baseline.manifest["models"]) > 1
    current_rows = _index_rows(run, match_model_names)
    baseline_rows = _index_rows(baseline, match_model_names)
    for key in current_rows.keys() ^ baseline_rows.keys():
        row = (current_rows | baseline_rows)[key]
        raise InputError(
            f"The runs differ in threat, attack, seeds or models: only the "
            f"{'run' if key in current_rows else 'baseline'} has {format_attack(row)} against "
            f"{format_target(row)} at {format_threat(row)}."
        )
    has_unnamed_attack = "" in run.manifest.get("attacks", {}).values()  # only its cost identifies it
    comparisons: dict[object, AccuracyComparison] = {}
    skipped_names = []
    for key, row in current_rows.items():
        current = _RowWithRecords(row, run.record_table.select_records(row, _RECORD_COLUMNS))
        baseline_row = baseline_rows[key]
        previous = _RowWithRecords(
            baseline_row, baseline.record_table.select_records(baseline_row, _RECORD_COLUMNS)
        )
        if not current.records.image.equals(previous.records.image):  # a spreadsheet may have sorted them
            for records in (current.records, previous.records):
                records.sort_values("image", kind="stable", inplace=True, ignore_index=True)
        _validate_rows_match(current, previous, has_unnamed_attack)
        name = f"clean accuracy of {format_target(row)}"
        comparisons[name] = _compare_column(name, "correct", current, previous, max_drop)
        name = f"robust accuracy of {format_target(row)}, {format_attack(row)}, {format_threat(row)}"
        comparison = _compare_column(name, "robust", current, previous, max_drop)
        is_unreliable = comparison.verdict and comparison.verdict.is_unreliable
        if comparison.baseline_accuracy == 0 and not is_unreliable:
            skipped_names.append(name)
        else:
            comparisons[key] = comparison
    if len(skipped_names) == len(current_rows):
        raise InputError(
            "The baseline's robust accuracy is already 0%, so no regression could show. Use a smaller eps."
        )
    return list(comparisons.values()), skipped_names


def _compare_column(
    name: str, column: str, current: _RowWithRecords, baseline: _RowWithRecords, max_drop: float
) -> AccuracyComparison:
    outcomes = current.records[column].to_numpy()
    baseline_outcomes = baseline.records[column].to_numpy()
    interval = compute_paired_interval(baseline_outcomes, outcomes)
    verdicts = (read_verdict(current.row), read_verdict(baseline.row)) if column == "robust" else (None, None)
    return AccuracyComparison(name, baseline_outcomes.mean(), outcomes.mean(), interval, max_drop, *verdicts)
