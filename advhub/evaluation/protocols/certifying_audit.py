"""The audit, with a certified lower bound beside the attacked upper bound of each smoothed model."""

import math
from collections.abc import Sequence
from dataclasses import replace

from advhub.defenses import SmoothedModel
from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.aggregate.result_tables import Aggregation
from advhub.evaluation.certification.certifier import Certifier, find_certified_images
from advhub.evaluation.certification.sequential_test import SequentialTest
from advhub.evaluation.config.cases import EvaluationCase, ModelSpec
from advhub.evaluation.plan import EvaluationPlan, RunResources
from advhub.evaluation.protocols.audit import AuditProtocol
from advhub.evaluation.protocols.gradient_masking import make_check_result
from advhub.evaluation.validator import OK
from advhub.results.schema import WORST_CASE
from advhub.threats import L1ThreatModel, L2ThreatModel, LinfThreatModel, create_threat_model

_LABEL = "certify"
_CHECK_NAME = "certificates hold"
_MAX_VOTES = 10_000


def _compute_l2_radius(case: EvaluationCase, plan: EvaluationPlan) -> float | None:
    """Return the radius of the L2 ball around the permitted set of `case`, if a certificate applies to it."""
    threat_model = case.threat_model.unmasked
    # A plugin's norm may permit more than an Lp ball. A mask only shrinks one.
    is_ball = type(threat_model) in (L1ThreatModel, L2ThreatModel, LinfThreatModel)
    if case.targeted or threat_model.eps is None or not is_ball:
        return None
    return float(threat_model.eps * math.prod(plan.images.shape) ** max(0, 0.5 - 1 / threat_model.order))


def _is_certification(case: EvaluationCase) -> bool:
    return isinstance(case.attack, Certifier)


class CertifyingAuditProtocol(AuditProtocol):
    """Also certifies each target whose outermost defense is `smoothing`. For others it changes nothing."""

    def list_cases(
        self, requested_cases: Sequence[EvaluationCase], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """Add one certification for each smoothed target, at all of the audit's budgets."""
        cases = super().list_cases(requested_cases, plan, resources)
        requested_radii = (_compute_l2_radius(case, plan) for case in requested_cases)
        radii = tuple(sorted({radius for radius in requested_radii if radius is not None}))
        for target in plan.targets:
            if radii and isinstance(target.model, SmoothedModel):
                test = SequentialTest(target.model.sigma, radii, target.model.alpha, _MAX_VOTES)
                certifier = Certifier(test, is_smoothed=True)
                cases.append(
                    EvaluationCase(
                        target.spec, _LABEL, certifier, create_threat_model("l2"), None, is_added=True
                    )
                )
        return cases

    def is_scored_on(self, case: EvaluationCase, target: ModelSpec) -> bool:
        """Score a certification on its own source only."""
        return case.source == target if _is_certification(case) else super().is_scored_on(case, target)

    def aggregate_results(self, results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> Aggregation:
        """Add `certified_accuracy` to the worst cases, and check that no attack broke a certified image."""
        certifications = {result.target_index: result for result in results if _is_certification(result.case)}
        attack_results = [result for result in results if not _is_certification(result.case)]
        aggregation = super().aggregate_results(attack_results, plan)
        rows = list(aggregation.rows)
        broken_images: dict[int, set[int]] = {index: set() for index in certifications}
        for row_index, row in enumerate(rows):
            radius = _compute_l2_radius(row.case, plan)
            if row.label != WORST_CASE or row.target_index not in certifications or radius is None:
                continue
            is_certified = find_certified_images(certifications[row.target_index], radius)
            is_valid = row.arrays["status"] == OK
            accuracy = float(is_certified[is_valid].mean()) if is_valid.any() else math.nan
            rows[row_index] = replace(row, extra_columns=row.extra_columns | {"certified_accuracy": accuracy})
            # A single draw may be wrong with the probability alpha.
            broken_images[row.target_index].update((is_certified & (row.success_rates > 0.5)).nonzero()[0])
        checks = list(aggregation.manifest_entries["checks"])
        for index, images in broken_images.items():
            check = make_check_result(
                _CHECK_NAME,
                bool(images),
                "No attack broke a certified image.",
                f"Attacks broke {len(images)} certified images. Each certificate is false with a probability "
                "of at most alpha, unless the model keeps state between calls.",
            )
            target = plan.targets[index]
            checks.append({"target": target.name, "defense": target.defense} | check._asdict())
        return replace(
            aggregation, rows=rows, manifest_entries=aggregation.manifest_entries | {"checks": checks}
        )
