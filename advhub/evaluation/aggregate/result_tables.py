"""Builds the results table, with a row for each case and target, and the records, with one for each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from advhub.defenses import find_detectors
from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.validator import NO_ANSWER
from advhub.evaluation.worker.chunk_result import MEASURED_PREFIX
from advhub.metrics import Array, Metric, Records
from advhub.redaction import redact_spec
from advhub.results.arrow_tables import create_arrow_array, create_arrow_table
from advhub.results.record_table import RecordBlocks


@dataclass(frozen=True)
class Aggregation:
    """What a protocol concludes from the results of its cases.

    Attributes:
        rows: The rows of the results table, in order.
        errors: Messages about images that are in no rate. Any one makes the run incomplete.
        manifest_entries: Further entries of the manifest, as JSON values.
    """

    rows: list[CaseTargetResult]
    errors: list[str]
    manifest_entries: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ResultTables:
    """The tables of a run.

    Attributes:
        results: One row for each attack, eps, source, target and defense.
        records: The same rows, image by image.
        errors: The aggregation's errors, and those of metrics that failed.
        manifest_entries: The aggregation's entries of the manifest.
    """

    results: pd.DataFrame
    records: RecordBlocks
    errors: list[str]
    manifest_entries: dict[str, Any]


def _get_identifying_columns(plan: EvaluationPlan, row: CaseTargetResult) -> dict[str, Any]:
    eps = row.case.threat_model.eps
    target = plan.targets[row.target_index]
    columns = {
        "attack": row.label,
        "eps": np.nan if eps is None else eps,
        "source": row.case.source.name,
        "target": target.name,
        "defense": target.defense,
    }
    return columns if row.case.seed is None else columns | {"seed": row.case.seed}


def _get_descriptive_columns(plan: EvaluationPlan, row: CaseTargetResult, records: Records) -> dict[str, Any]:
    case = row.case
    target = plan.targets[row.target_index]
    weights = case.source.weights
    columns = {
        "errors": int((~records.valid).sum()),
        "white_box": row.is_white_box,
        "adaptive": row.is_adaptive,
        "draws": target.draw_count,
        "gradients": records.mean(row.arrays["gradients"]),
        "seconds": records.mean(row.arrays["seconds"]),
        "norm": case.threat_model.norm,
        "targeted": case.targeted,
        "targets": "" if case.targets is None else str(case.targets),
        "fusion": case.source.fusion if weights else "",
        "weights": ",".join(f"{weight:g}" for weight in weights) if len(set(weights)) > 1 else "",
        "case": case.name,
        **row.extra_columns,
    }
    if any(model.model.has_detector for model in plan.targets):
        descriptions = (detector.fitted_on for detector in find_detectors(target.model))
        columns["fitted_on"] = redact_spec(", ".join(filter(None, descriptions)))
    return columns


def _compute_metric_columns(label: str, metric: Metric, draws: Sequence[Records]) -> dict[str, float]:
    """Return a metric's columns as means over the draws. Counts stay integers."""
    outputs: list[Any] = [metric(records) for records in draws]
    outputs = [output if isinstance(output, Mapping) else {label: output} for output in outputs]
    columns = {}
    for name, first_value in outputs[0].items():
        mean = sum(float(output[name]) for output in outputs) / len(outputs)
        columns[str(name)] = round(mean) if isinstance(first_value, int) else mean
    return columns


def _create_result_row(
    plan: EvaluationPlan, row: CaseTargetResult, draws: Sequence[Records]
) -> tuple[dict[str, Any], list[str]]:
    """Return the row's columns, and the errors of metrics. A metric that fails affects no other column."""
    columns = _get_identifying_columns(plan, row) | {"images": len(plan.sample_indices)}
    descriptive_columns = _get_descriptive_columns(plan, row, draws[0])
    errors = []
    for label, (metric, _) in plan.metrics.items():
        measured = row.arrays.get(MEASURED_PREFIX + label)
        try:
            metric_draws = [replace(records, measured=measured) for records in draws]
            metric_columns = _compute_metric_columns(label, metric, metric_draws)
            repeated_names = metric_columns.keys() & (columns | descriptive_columns).keys()
            if repeated_names:
                raise ValueError(f"the column {min(repeated_names)!r} exists already")
            columns |= metric_columns
        except Exception as error:
            errors.append(f"Metric {label} failed: {type(error).__name__}: {error}")
    return columns | descriptive_columns, errors


def _create_record_columns(
    row: CaseTargetResult, draws: Sequence[Records], image_names: pa.Array, file_names: Array | None
) -> dict[str, Any]:
    """For a random target, each image shows the draw with the median outcome."""
    first_draw = draws[0]
    arrays = row.arrays
    outcomes = np.array([2 * records.success + records.eligible for records in draws])
    median_draws = outcomes.argsort(0, kind="stable")[len(draws) // 2]

    def select_median_draw(attribute: str) -> Array:
        values = np.stack([getattr(records, attribute) for records in draws])
        return np.asarray(values[median_draws, np.arange(len(image_names))])

    paths: Any = ""
    if file_names is not None:
        paths = np.where(first_draw.valid, "images/" + arrays["case_name"] + "/" + file_names, "")
    columns = {
        "case": row.case.name,
        "image": image_names,
        "label": first_draw.label,
        "goal": NO_ANSWER if first_draw.goal is None else first_draw.goal,
        "status": arrays["status"],
        "clean_prediction": select_median_draw("clean_top")[:, 0],
        "prediction": np.where(first_draw.valid, select_median_draw("top")[:, 0], NO_ANSWER),
        "eligible": select_median_draw("eligible"),
        "success": select_median_draw("success"),
        "file": paths,
        **{name: arrays[name] for name in ("rmsd", "linf", "l2", "distance")},
        "correct": np.mean([records.correct for records in draws], 0),
        "robust": np.where(first_draw.valid, np.mean([records.robust for records in draws], 0), np.nan),
        "found_by": arrays["found_by"],
    }
    if first_draw.alarm is not None:
        columns |= {name: select_median_draw(name) for name in ("clean_alarm", "alarm")}
    return columns | {name: arrays[name] for name in row.extra_record_columns}


def build_result_tables(
    plan: EvaluationPlan, aggregation: Aggregation, file_names: Sequence[str] | None
) -> ResultTables:
    """Apply the metrics, and build both tables.

    Args:
        plan: The plan.
        aggregation: The rows.
        file_names: `ImageWriter.file_names`, or `None` if no images were saved.

    Returns:
        The tables.
    """
    image_names = create_arrow_array(np.array(plan.image_names, object)[plan.sample_indices])
    saved_names = None if file_names is None else np.array(file_names, object)[plan.sample_indices]
    errors = list(aggregation.errors)
    result_rows = []
    records = RecordBlocks()
    for row in aggregation.rows:
        draws = row.create_records(plan)
        columns, metric_errors = _create_result_row(plan, row, draws)
        result_rows.append(columns)
        errors += metric_errors
        record_columns = _create_record_columns(row, draws, image_names, saved_names)
        records.append_block(create_arrow_table(_get_identifying_columns(plan, row) | record_columns))
    results = pd.DataFrame(result_rows)
    results["seconds"] = results.pop("seconds")  # the last column, as in a run that is opened again
    return ResultTables(results, records, errors, aggregation.manifest_entries)
