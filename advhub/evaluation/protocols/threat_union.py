"""The worst case of an audit over the union of several threat models."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.protocols.audit_verdict import AuditEvidence
from advhub.evaluation.protocols.gradient_masking import SanityCheckResult
from advhub.evaluation.protocols.worst_case import merge_results
from advhub.evaluation.validator import OK
from advhub.results.chunk_cache import Arrays
from advhub.results.schema import UNION_NORM, WORST_CASE, Verdict

_VERDICTS_BY_SEVERITY = [Verdict.CONVERGED, Verdict.NOT_CONVERGED, Verdict.UNRELIABLE]


def _select_worst_images(rows: Sequence[CaseTargetResult]) -> Arrays:
    """An image is broken if any row broke it, and robust only if it has a valid result in every row."""
    success_rates = np.stack([row.success_rates for row in rows])
    has_failed = np.stack([row.arrays["status"] != OK for row in rows])
    is_excluded = has_failed.any(0) & (success_rates.max(0) < 1)
    choices = np.where(is_excluded, has_failed.argmax(0), success_rates.argmax(0))
    arrays = merge_results(rows, choices)
    prefixes = np.array([f"{row.case.threat_model.norm}: " for row in rows])[choices]
    stages = arrays["found_by"].astype(str)
    return arrays | {"found_by": np.where(stages == "", "", np.char.add(prefixes, stages))}


def _create_union_row(
    parts: Sequence[AuditEvidence], checks: Sequence[SanityCheckResult]
) -> CaseTargetResult:
    rows = [part.worst_case for part in parts]
    arrays = rows[0].arrays | _select_worst_images(rows)
    # Each threat model's evidence is judged again, on the images that survive all of them.
    parts = [replace(part, worst_case=replace(part.worst_case, arrays=arrays)) for part in parts]
    verdicts = [(*part.decide_verdict(checks), part.worst_case.case.threat_model.norm) for part in parts]
    verdict, reason, norm = max(verdicts, key=lambda item: _VERDICTS_BY_SEVERITY.index(item[0]))
    estimate = sum(part.estimate_breakable() for part in parts)
    if verdict == Verdict.CONVERGED:
        reason = (
            f"More search under any of the threat models would break an estimated {estimate:.1f} survivors."
        )
        verdict = verdict if estimate <= parts[0].negligible_count else Verdict.NOT_CONVERGED
    else:
        reason = f"Under {norm}: {reason}"
    case = rows[0].case
    name = f"{WORST_CASE}_{UNION_NORM}" + ("" if case.targets is None else f"_targets-{case.targets}")
    columns = {
        "norm": UNION_NORM,
        "union_of": ", ".join(
            f"{row.case.threat_model.norm}={row.case.threat_model.eps:.6g}" for row in rows
        ),
        "verdict": verdict.value,
        "verdict_reason": reason,
        "breakable_estimate": round(estimate, 3),
    }
    union_case = replace(case, name=name, threat_model=case.threat_model.with_eps(None))
    return replace(rows[0], case=union_case, arrays=arrays, extra_columns=columns)


def list_union_rows(
    evidence: Sequence[AuditEvidence], checks: Sequence[SanityCheckResult]
) -> Iterator[CaseTargetResult]:
    """Take each image's worst case over all norms, each at its largest eps.

    Args:
        evidence: The worst cases of one target.
        checks: That target's sanity checks.

    Yields:
        A row with the norm `union` for each `targets` setting that has several norms with an eps.
    """
    groups: dict[int | str | None, dict[str, AuditEvidence]] = defaultdict(dict)
    for item in evidence:  # within a norm, eps ascends
        case = item.worst_case.case
        if case.threat_model.eps is not None:
            groups[case.targets][case.threat_model.norm] = item
    for parts in groups.values():
        if len(parts) > 1:
            yield _create_union_row(list(parts.values()), checks)
