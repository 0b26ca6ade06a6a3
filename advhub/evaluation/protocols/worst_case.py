"""Combines an audit's attacks into each image's worst case."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.validator import OK
from advhub.evaluation.worker.crafting import COST_NAMES
from advhub.metrics import Array
from advhub.results.chunk_cache import Arrays
from advhub.results.schema import WORST_CASE

NO_GRADIENT_STATUSES = ("zero-gradient", "nan-gradient")


def list_worst_cases(results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> Iterator[CaseTargetResult]:
    """Take each image's most harmful version from any attack within eps.

    Args:
        results: The result of each case on each of its targets.
        plan: The plan.

    Yields:
        One row for each target, norm, `targets` setting and eps.
    """
    groups = defaultdict(list)
    for result in results:
        groups[result.target_index, result.case.threat_model.norm, result.case.targets].append(result)
    for (target_index, norm, targets), group in groups.items():
        eps_values = {result.case.threat_model.eps for result in group}
        extra_columns = (
            {"median_distance": _compute_median_distance(group, plan)} if None in eps_values else {}
        )
        for eps in sorted(eps for eps in eps_values if eps is not None) or [np.inf]:
            candidates = [result for result in group if (result.case.threat_model.eps or 0) <= eps]
            candidates.sort(key=lambda result: (result.case.threat_model.eps != eps, not result.is_adaptive))
            name = f"{WORST_CASE}_{norm}_eps{eps:.6g}"
            if targets is not None:
                name += f"_targets-{targets}"
            case = replace(
                candidates[0].case, name=name, label=WORST_CASE, source=plan.targets[target_index].spec
            )
            yield CaseTargetResult(
                case,
                target_index,
                candidates[0].arrays | _select_worst_images(candidates, eps),
                WORST_CASE,
                is_adaptive=True,
                is_white_box=True,
                extra_columns=extra_columns,
            )


def _compute_median_distance(results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> float:
    """Return the median, over the correctly classified images, of the nearest adversarial distance."""
    distances = reduce(
        np.minimum,
        (np.where(result.success_rates > 0.5, result.arrays["distance"], np.inf) for result in results),
    )
    is_correct = results[0].create_records(plan)[0].correct
    return float(np.median(distances[is_correct])) if is_correct.any() else np.nan


def _select_worst_images(results: Sequence[CaseTargetResult], eps: float) -> Arrays:
    stacked = {name: np.stack([result.arrays[name] for result in results]) for name in ("status", "distance")}
    eps_values = [result.case.threat_model.eps for result in results]
    is_bounded = np.array([value is not None or np.isinf(eps) for value in eps_values])[:, None]
    is_usable = (stacked["status"] == OK) & (is_bounded | (stacked["distance"] <= eps))
    success_rates = np.where(is_usable, np.stack([result.success_rates for result in results]), -1)
    # An image counts as robust only if an adaptive attack ran on it at this eps, and none failed.
    is_at_eps = np.array([value == eps or np.isinf(eps) for value in eps_values])
    is_required = (is_at_eps & [result.is_adaptive for result in results])[:, None]
    has_failed = is_required & (stacked["status"] != OK)
    is_inconclusive = (has_failed & ~np.isin(stacked["status"], NO_GRADIENT_STATUSES)).any(0)
    is_inconclusive |= ~(is_required & is_usable).any(0)
    is_excluded = is_inconclusive & (success_rates.max(0) < 1)
    choices = np.where(is_excluded, has_failed.argmax(0), success_rates.argmax(0))
    return merge_results(results, choices)


def merge_results(results: Sequence[CaseTargetResult], choices: Array) -> Arrays:
    """Take each image from the one of `results` at its index in `choices`, with the costs of all of them."""
    merged: Arrays = {}
    for index in np.unique(choices).tolist():
        for name, array in results[index].arrays.items():
            is_chosen = (choices == index).reshape(-1, *[1] * (array.ndim - 1))
            merged[name] = np.where(is_chosen, array, merged.get(name, array))
    return merged | {name: np.nansum([result.arrays[name] for result in results], 0) for name in COST_NAMES}
