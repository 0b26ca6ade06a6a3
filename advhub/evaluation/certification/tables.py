"""The results and records of a certification: one row for each model, defense, sigma and radius."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from advhub.criteria import NO_ANSWER
from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.certification.certifier import find_certified_images, read_evidence
from advhub.evaluation.certification.sequential_test import SequentialTest
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.validator import OK
from advhub.metrics import compute_wilson_interval
from advhub.results.arrow_tables import create_arrow_table
from advhub.results.record_table import RecordBlocks


def _create_records(result: CaseTargetResult, radius: float, plan: EvaluationPlan) -> pd.DataFrame:
    target = plan.targets[result.target_index]
    labels = plan.labels[plan.sample_indices]
    is_valid = result.arrays["status"] == OK
    classes = np.nan_to_num(read_evidence(result, "smoothed_class"), nan=NO_ANSWER).astype(int)
    is_certified = find_certified_images(result, radius)
    columns = {
        "attack": result.label,
        "eps": radius,
        "source": target.name,
        "target": target.name,
        "defense": target.defense,
        "case": f"{result.case.name}_radius{radius!r}",
        "image": np.array(plan.image_names, object)[plan.sample_indices],
        "label": labels,
        "goal": NO_ANSWER,
        "status": result.arrays["status"],
        "file": "",
        "radius": radius,
        "prediction": classes,
        "abstained": is_valid & (classes == NO_ANSWER),
        "certified": is_certified,
        "certified_radius": read_evidence(result, "radius"),
        "queries": read_evidence(result, "vote_count"),
        # The columns of every run, so that `advhub gate` and `advhub compare` read the certified accuracy.
        "clean_prediction": classes,
        "eligible": classes == labels,
        "success": (classes == labels) & ~is_certified,
        "correct": (classes == labels).astype(float),
        "robust": np.where(is_valid, is_certified, np.nan),
    }
    return pd.DataFrame(columns)


def _summarize_records(
    records: pd.DataFrame, result: CaseTargetResult, test: SequentialTest
) -> dict[str, Any]:
    first_record = records.iloc[0]
    valid_records = records[records.status == OK]
    low, high = compute_wilson_interval(int(valid_records.certified.sum()), len(valid_records))
    return {
        **{name: first_record[name] for name in ("attack", "eps", "source", "target", "defense")},
        "sigma": test.sigma,
        "radius": first_record["radius"],
        "images": len(records),
        "certified_accuracy": valid_records.certified.mean(),
        "certified_low": low,
        "certified_high": high,
        "clean_accuracy": valid_records.correct.mean(),
        "abstention_rate": valid_records.abstained.mean(),
        "queries_mean": valid_records.queries.mean(),
        "queries_median": valid_records.queries.median(),
        "alpha": test.alpha,
        "max_votes": test.max_votes,
        "max_radius": test.max_radius,
        "robust_accuracy": valid_records.certified.mean(),
        "errors": len(records) - len(valid_records),
        "white_box": True,
        "adaptive": True,
        "gradients": 0.0,
        "rmsd": np.nan,
        "norm": result.case.threat_model.norm,
        "targeted": False,
        "targets": "",
        "fusion": result.case.source.fusion if result.case.source.weights else "",
        "weights": ",".join(f"{weight:g}" for weight in result.case.source.weights),
        "case": first_record["case"],
        "seconds": pd.Series(result.arrays["seconds"]).mean(),
    }


def build_certification_tables(
    results: Sequence[tuple[CaseTargetResult, SequentialTest]], plan: EvaluationPlan
) -> tuple[pd.DataFrame, RecordBlocks]:
    """Build a certification's tables.

    Args:
        results: The result of each `Certifier`, with its test.
        plan: The plan.

    Returns:
        The results and the records. All radii share their votes, so their rows repeat the same cost.
    """
    rows = []
    blocks = RecordBlocks()
    for result, test in results:
        for radius in test.radii:
            records = _create_records(result, radius, plan)
            blocks.append_block(create_arrow_table(records))
            rows.append(_summarize_records(records, result, test))
    return pd.DataFrame(rows), blocks
