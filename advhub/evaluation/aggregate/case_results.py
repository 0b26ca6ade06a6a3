"""Joins chunk results into the per-image results of each case on each target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from advhub.evaluation.aggregate.chunk_result_store import ChunkResultStore
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.prepare.chunks import concatenate_arrays
from advhub.evaluation.validator import NO_ANSWER, OK, compute_success_mask
from advhub.evaluation.worker.chunk_result import EVIDENCE_PREFIX, FAILED, MEASURED_PREFIX, ChunkResult
from advhub.metrics import Array, Measured, Records
from advhub.results.chunk_cache import Arrays
from advhub.results.spill_store import SpilledArrays

_STATUS_DESCRIPTIONS = {
    "zero-gradient": "got no gradient from the source",
    "nan-gradient": "got a NaN gradient from the source",
    "non-finite": "came back with NaN or infinite pixels",
    "out-of-range": "came back outside [0, 1]",
    "over-budget": "came back further than eps away",
    "outside-mask": "came back changed outside the mask",
    "no-answer": "got no finite answer from a target",
    "no-start": "had no adversarial image to start from",
}


@dataclass(frozen=True, eq=False)
class CaseTargetResult:
    """One row of the results table, image by image. Its arrays are loaded on each access.

    Attributes:
        case: The case.
        target_index: The index of the target in the plan.
        arrays: With one row for each of `plan.sample_indices`: `ChunkResult.samples` without the evidence,
            the target's `ChunkResult.scores`, and `case_name`, the case that made each image.
        label: The row's `attack` column.
        is_adaptive: Whether the attack ran on this very target, including its defense.
        is_white_box: Whether the source contains the target's network.
        evidence: The attack's `AttackResult.evidence`. It is NaN for images that were skipped or failed,
            and in chunks for which the attack reported no such name.
        log: The methods that the attack applied.
        extra_columns: Further columns of the results table.
        extra_record_columns: The names of the `arrays` that are further columns of the records.
    """

    case: EvaluationCase
    target_index: int
    arrays: SpilledArrays
    label: str
    is_adaptive: bool
    is_white_box: bool
    evidence: Mapping[str, Array] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)
    extra_columns: dict[str, Any] = field(default_factory=dict)
    extra_record_columns: tuple[str, ...] = ()

    @property
    def success_rates(self) -> Array:
        """For each image, the fraction of draws on which the attack succeeded; 0 unless its status is ok."""
        scores = {name: self.arrays[name] for name in ("top", "alarm")}
        is_success = compute_success_mask(scores, self.arrays["goal"], self.case.targeted)
        return np.asarray(is_success.mean(1) * (self.arrays["status"] == OK))

    def create_records(self, plan: EvaluationPlan) -> list[Records]:
        """Return what metrics read, once for each draw of the target in `plan`."""
        arrays = {
            name: self.arrays[name] for name in ("goal", "status", "top", "alarm", "rmsd", "linf", "l2")
        }
        target = plan.targets[self.target_index]
        has_detector = target.model.has_detector
        sample_indices = np.array(plan.sample_indices)
        clean = {name: array[sample_indices] for name, array in plan.clean_scores[self.target_index].items()}
        return [
            Records(
                label=plan.labels[sample_indices],
                goal=arrays["goal"] if self.case.targeted else None,
                valid=arrays["status"] == OK,
                clean_top=clean["top"][:, draw_index],
                top=arrays["top"][:, draw_index],
                rmsd=arrays["rmsd"],
                linf=arrays["linf"],
                l2=arrays["l2"],
                clean_alarm=clean["alarm"][:, draw_index] if has_detector else None,
                alarm=arrays["alarm"][:, draw_index] if has_detector else None,
            )
            for draw_index in range(target.draw_count)
        ]


def _join_scores(plan: EvaluationPlan, target_index: int, chunk_results: Sequence[ChunkResult]) -> Arrays:
    """Concatenate one target's scores, with placeholders where the target or a metric failed."""
    clean = plan.clean_scores[target_index]
    placeholders = {"top": np.full_like(clean["top"][0], NO_ANSWER), "alarm": clean["alarm"][0] * np.nan}
    for label, (metric, _) in plan.metrics.items():
        if isinstance(metric, Measured):
            placeholders[MEASURED_PREFIX + label] = np.array(np.nan)
    return concatenate_arrays(
        [
            {name: np.broadcast_to(row, (len(result), *row.shape)) for name, row in placeholders.items()}
            | result.scores[target_index]
            for result in chunk_results
        ]
    )


def _join_case(
    plan: EvaluationPlan, case: EvaluationCase, store: ChunkResultStore
) -> Iterator[CaseTargetResult]:
    chunk_results = store.load_case_results(case.name)
    no_arrays = SpilledArrays(store.spill_store)
    samples = concatenate_arrays([result.samples for result in chunk_results])
    evidence = no_arrays | {
        name.removeprefix(EVIDENCE_PREFIX): samples.pop(name)
        for name in list(samples)
        if name.startswith(EVIDENCE_PREFIX)
    }
    samples["case_name"] = np.full(len(plan.sample_indices), case.name, object)
    log = list(dict.fromkeys(method for result in chunk_results for method in result.log))
    member_weights = dict(zip(case.source.members, case.source.weights or [1], strict=True))
    shared_arrays = no_arrays | samples
    sample_indices = np.array(plan.sample_indices)
    for target_index in plan.target_indices[case.name]:
        target = plan.targets[target_index]
        arrays = _join_scores(plan, target_index, chunk_results)
        clean_top = plan.clean_scores[target_index]["top"][sample_indices]
        has_no_answer = ((arrays["top"] == NO_ANSWER) | (clean_top == NO_ANSWER)).any((1, 2))
        if has_no_answer.any():
            arrays["status"] = np.where(
                has_no_answer & (samples["status"] == OK), "no-answer", samples["status"]
            )
        yield CaseTargetResult(
            case,
            target_index,
            shared_arrays | arrays,
            case.label,
            is_adaptive=case.source == target.spec,
            is_white_box=target.name == case.source.name or bool(member_weights.get(target.name)),
            evidence=evidence,
            log=log,
        )


def join_chunk_results(
    plan: EvaluationPlan, cases: Iterable[EvaluationCase], store: ChunkResultStore
) -> list[CaseTargetResult]:
    """Join the chunks of each case. One case is in memory at a time.

    Args:
        plan: The plan.
        cases: Cases of the plan.
        store: Has a result for each of them on each chunk.

    Returns:
        One result for each case and each of its targets, in order.
    """
    return [result for case in cases for result in _join_case(plan, case, store)]


def describe_sample_failures(
    results: Iterable[CaseTargetResult],
    get_ignored_statuses: Callable[[EvaluationCase], Collection[str]] = lambda case: (),
) -> list[str]:
    """Describe the images that are excluded from the rates.

    Args:
        results: The results of the cases.
        get_ignored_statuses: Returns the statuses that do not make the run incomplete for a case.

    Returns:
        One message for each attack, source and status. Exceptions have their own messages.
    """
    status_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for result in results:
        status = result.arrays["status"]
        is_ignored = np.isin(status, (OK, FAILED, *get_ignored_statuses(result.case)))
        status_counts[result.case.label, result.case.source.name] |= Counter(status[~is_ignored].tolist())
    return [
        f"Attack {label} on {source}: {count} images "
        f"{_STATUS_DESCRIPTIONS.get(name, f'were flagged {name!r}')}."
        for (label, source), counts in status_counts.items()
        for name, count in counts.items()
    ]
