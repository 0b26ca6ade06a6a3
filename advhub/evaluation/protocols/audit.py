"""The audit protocol."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from advhub import keys
from advhub.attacks import attack
from advhub.defenses import DefendedModel
from advhub.errors import InputError
from advhub.evaluation.aggregate.case_results import CaseTargetResult, describe_sample_failures
from advhub.evaluation.aggregate.result_tables import Aggregation
from advhub.evaluation.cache.result_cache import Dependencies
from advhub.evaluation.config.cases import NO_DEFENSE, EvaluationCase, ModelSpec
from advhub.evaluation.config.experiment_config import AttackConfig
from advhub.evaluation.plan import CaseSweep, EvaluationPlan, RunResources
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.prepare.masks import compute_mask_digest
from advhub.evaluation.prepare.model_pool import ModelPool
from advhub.evaluation.protocols.audit_verdict import AuditEvidence
from advhub.evaluation.protocols.base import EvaluationProtocol
from advhub.evaluation.protocols.gradient_masking import (
    FAILED,
    LOST_POINTS,
    NOT_APPLICABLE,
    PASSED,
    SanityCheckResult,
    make_check_result,
    run_sanity_checks,
)
from advhub.evaluation.protocols.threat_union import list_union_rows
from advhub.evaluation.protocols.worst_case import NO_GRADIENT_STATUSES, list_worst_cases
from advhub.progress import report_progress
from advhub.results.schema import IGNORING_DEFENSE_SUFFIX
from advhub.runtime import get_max_batch_size
from advhub.seeding import fork_seeded_rng
from advhub.threats import ThreatModel

DISTANCE_ATTACK = "fmn(steps=50)"
_DISTANCE_ATTACKS_BY_ORDER: dict[float, str] = {0: "sigma-zero", 1: "fmn(steps=200)"}

_MIN_CHECKED_IMAGES = 8
_MAX_CHECKED_IMAGES = 32


class AuditProtocol(EvaluationProtocol):
    """Attacks each model itself, bare and behind each defense, and reports each image's worst case."""

    name = "audit"
    default_attack = "auto-whitebox"
    quantizes_images = False
    uses_wide_chunks = True
    tolerates_missing_gradient = True

    def __init__(self) -> None:
        self._checks: dict[ModelSpec, list[SanityCheckResult]] = {}

    def validate_trial(self, trial: AttackConfig) -> None:
        """Reject `leave_one_out`."""
        if trial.leave_one_out:
            raise InputError("An audit attacks each model itself, so it has no leave-one-out. Use transfer.")

    def list_targets(
        self, requested_cases: Sequence[EvaluationCase], model_names: Sequence[str]
    ) -> list[ModelSpec]:
        """Return the requested sources."""
        sources = list(dict.fromkeys(case.source for case in requested_cases))
        if len({source.name for source in sources}) < len(sources):
            raise InputError("An audit takes each ensemble with one fusion and one set of weights.")
        return sources

    def list_cases(
        self, requested_cases: Sequence[EvaluationCase], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """Run the sanity checks, and return each requested case on each variant of its source.

        The default attack is added for sources that fail a check or have a detector, and a minimum-norm
        attack where there are several values of eps.
        """
        threat_models = sorted(
            (case.threat_model for case in requested_cases), key=lambda threat: threat.eps or 0
        )
        self._checks = _check_targets(plan, resources, {threat.norm: threat for threat in threat_models})
        suspect_sources = {
            target.spec
            for target in plan.targets
            if target.model.has_detector or any(check.status == FAILED for check in self._checks[target.spec])
        }
        cases = [
            replace(case, source=variant)
            for case in requested_cases
            for variant in _list_audit_variants(case.source, resources.model_pool)
        ]
        bounded_threat_models: dict[Any, list[ThreatModel]] = defaultdict(list)
        for case in cases:
            if case.source.defense is not None and case.threat_model.eps is not None:
                bounded_threat_models[case.source, case.threat_model.norm, case.targets].append(
                    case.threat_model
                )
        existing_cases = {(case.source, case.threat_model, case.targets, case.label) for case in cases}
        for (source, _, targets), threat_models in bounded_threat_models.items():
            additions = []
            if source in suspect_sources:
                additions += [(self.default_attack, threat) for threat in dict.fromkeys(threat_models)]
            if len(set(threat_models)) > 1:
                distance_attack = _DISTANCE_ATTACKS_BY_ORDER.get(threat_models[0].order, DISTANCE_ATTACK)
                additions.append((distance_attack, threat_models[0].with_eps(None)))
            cases += [
                EvaluationCase(source, label, attack(label), threat_model, targets, is_added=True)
                for label, threat_model in additions
                if (source, threat_model, targets, label) not in existing_cases
                and _supports_threat_model(label, threat_model)
            ]
        return cases

    def is_scored_on(self, case: EvaluationCase, target: ModelSpec) -> bool:
        """Score a case on its own source and, if that has no defense, behind each defense."""
        return target.name == case.source.name and case.source.defense in (None, NO_DEFENSE, target.defense)

    def group_into_sweeps(self, cases: Sequence[EvaluationCase]) -> list[CaseSweep]:
        """Group the cases that differ in eps alone, smallest first."""
        sweeps: dict[Any, list[EvaluationCase]] = defaultdict(list)
        for case in sorted(cases, key=lambda case: case.threat_model.eps or 0):
            attack_identity = (case.label, case.attack.cache_key or id(case.attack))
            threat_identity = (case.threat_model.norm, case.threat_model.eps is None)
            sweeps[case.source, attack_identity, threat_identity, case.targets].append(case)
        return [tuple(sweep) for sweep in sweeps.values()]

    def aggregate_results(self, results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> Aggregation:
        """Return the cases' rows followed by the worst cases, with `checks` and `stages` for the manifest."""
        rows = [
            result if result.is_adaptive else replace(result, label=result.label + IGNORING_DEFENSE_SUFFIX)
            for result in results
        ]
        manifest_entries: dict[str, list[dict[str, Any]]] = {"checks": [], "stages": []}
        evidence = [AuditEvidence.from_results(row, results) for row in list_worst_cases(results, plan)]
        for index, target in enumerate(plan.targets):
            names = {"target": target.name, "defense": target.defense}
            target_results = [result for result in results if result.target_index == index]
            checks = [*self._checks[target.spec], _check_lost_points(target_results)]
            target_evidence = [item for item in evidence if item.worst_case.target_index == index]
            for item in target_evidence:
                rows.append(_add_verdict(item, checks))
                manifest_entries["stages"] += [names | stage for stage in _describe_stages(item)]
            rows += list_union_rows(target_evidence, checks)
            manifest_entries["checks"] += [
                names | check._asdict() for check in _revise_checks(checks, target_evidence)
            ]
        # The default attack compensates for those that masked gradients stop.
        covered_sources = {case.source.name for case in plan.cases if case.label == self.default_attack}

        def get_ignored_statuses(case: EvaluationCase) -> Collection[str]:
            return NO_GRADIENT_STATUSES if case.source.name in covered_sources else ()

        errors = describe_sample_failures(results, get_ignored_statuses)
        return Aggregation(rows, errors, manifest_entries)


def _add_verdict(evidence: AuditEvidence, checks: Sequence[SanityCheckResult]) -> CaseTargetResult:
    verdict, reason = evidence.decide_verdict(checks)
    columns = {
        "verdict": verdict.value,
        "verdict_reason": reason,
        "breakable_estimate": round(evidence.estimate_breakable(), 3),
    }
    return replace(evidence.worst_case, extra_columns=evidence.worst_case.extra_columns | columns)


def _describe_stages(evidence: AuditEvidence) -> list[dict[str, Any]]:
    case = evidence.worst_case.case
    settings = {"norm": case.threat_model.norm, "eps": case.threat_model.eps, "targeted": case.targeted}
    return [settings | costs for costs in evidence.list_stage_costs()]


def _revise_checks(
    checks: Sequence[SanityCheckResult], evidence: Sequence[AuditEvidence]
) -> list[SanityCheckResult]:
    """Replace each check that passed on a few images, but fails on the evidence from all."""
    failures = {check.check: check for item in evidence for check in item.list_failed_checks()}
    return [failures.get(check.check, check) if check.status == PASSED else check for check in checks]


def _supports_threat_model(attack_name: str, threat_model: ThreatModel) -> bool:
    try:
        attack(attack_name).validate_threat_model(threat_model)
    except InputError:
        return False
    return True


def _list_audit_variants(source: ModelSpec, model_pool: ModelPool) -> list[ModelSpec]:
    """Return the source as loaded, behind each defense, and without any defense that it was loaded with."""
    variants = model_pool.list_defended_variants([source])
    if isinstance(model_pool.get_model(source), DefendedModel):
        variants.append(replace(source, defense=None))
    return variants


def _merge_checks(checks_by_norm: dict[str, list[SanityCheckResult]]) -> list[SanityCheckResult]:
    """Keep one result for each check: a failure under any norm, if there is one."""
    merged: dict[str, SanityCheckResult] = {}
    for norm, checks in checks_by_norm.items():
        for check in checks:
            previous = merged.setdefault(check.check, check)
            if (
                check.status == FAILED
                and len(checks_by_norm) > 1
                and (previous is check or previous.status != FAILED)
            ):
                merged[check.check] = check._replace(detail=f"Under {norm}: {check.detail}")
    return list(merged.values())


def _check_targets(
    plan: EvaluationPlan, resources: RunResources, threat_models: dict[str, ThreatModel]
) -> dict[ModelSpec, list[SanityCheckResult]]:
    batch_size = get_max_batch_size(torch.empty(0, *plan.images.shape))
    max_count = min(_MAX_CHECKED_IMAGES, len(plan.labels), max(_MIN_CHECKED_IMAGES, batch_size))
    checks = {}
    with report_progress(
        "Sanity checks", len(plan.targets) * max_count, plan.options.shows_progress
    ) as progress:
        for index, target in enumerate(plan.targets):
            checks[target.spec] = _merge_checks(
                {
                    norm: _check_target(plan, resources, index, threat_model, max_count)
                    for norm, threat_model in threat_models.items()
                }
            )
            progress.advance(max_count)
    return checks


def _check_target(
    plan: EvaluationPlan,
    resources: RunResources,
    target_index: int,
    threat_model: ThreatModel,
    max_count: int,
) -> list[SanityCheckResult]:
    """Run the sanity checks on the first images that a target classifies correctly, or load their result."""
    target = plan.targets[target_index]
    clean = plan.clean_scores[target_index]
    is_correct = (clean["top"][..., 0] == plan.labels[:, None]) & (clean["alarm"] <= 0)
    indices = np.flatnonzero(is_correct.all(1))[:max_count].tolist()
    threat_model = threat_model.select_samples(indices or [0])
    inputs = [
        [plan.images.digests[index] for index in indices],
        threat_model.eps,
        threat_model.norm,
        plan.options.seed,
    ]
    key = keys.combine_cache_keys(
        "checks",
        plan.options.source_digest,
        target.cache_key,
        inputs,
        attack("square").cache_key,
        compute_mask_digest(threat_model),
        keys.compute_source_digest(type(threat_model.unmasked).__module__),
    )
    dependencies = Dependencies(source=target)
    entry = resources.cache.load_result("score", key, dependencies)
    if entry is None:
        x = as_float(plan.images.read_pixels(indices or [0]))[: len(indices)].to(target.model.device)
        y = torch.tensor(plan.labels[indices], device=x.device)
        with fork_seeded_rng("checks", inputs) as seed:
            checks = resources.model_pool.oom_policy.run_with_oom_retry(
                lambda: run_sanity_checks(target.model, x, y, threat_model, seed), [target.model], x
            )
        entry = {"checks": np.array(checks)}
        resources.cache.store_result("score", key, dependencies, entry)
    return [SanityCheckResult(*row) for row in entry["checks"].tolist()]


def _check_lost_points(results: Sequence[CaseTargetResult]) -> SanityCheckResult:
    """Check that the images that an attack reported as broken are broken according to the validator."""
    reported_count = 0
    lost_count = 0
    for result in results:
        if result.is_adaptive:
            success_rates = result.success_rates[result.arrays["found_by"] != ""]
            reported_count += len(success_rates)
            # A random model may resist on some draws by chance, so only an image that resists on all is lost.
            lost_count += int((success_rates == 0).sum())
    if not reported_count:
        return SanityCheckResult(LOST_POINTS, NOT_APPLICABLE, "No attack reported a success along the way.")
    return make_check_result(
        LOST_POINTS,
        lost_count > 0,
        "Every image that an attack broke along the way is still broken.",
        f"{lost_count} images that an attack broke along the way did not stay broken.",
    )
