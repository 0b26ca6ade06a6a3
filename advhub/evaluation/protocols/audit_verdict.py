"""Decides how far an audit's worst case can be trusted, from the evidence that its attacks report.

An attack reports evidence through these per-sample values in `AttackResult.evidence`:

- `breakable_probability`: the estimated probability that more search would break the image.
- `has_gradient`: 1 if the model itself gave a nonzero gradient.
- `is_conclusive`: 0 if the search had too little to follow for its failure to indicate robustness.
- `attacked/STAGE`, `queries/STAGE`, `gradients/STAGE` and `seconds/STAGE`: the cost of each stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.protocols.gradient_masking import (
    ENOUGH_STEPS,
    FAILED,
    LOST_POINTS,
    NONZERO_GRADIENTS,
    NOT_RANDOM,
    RANDOM_SEARCH_TITLES,
    WHITE_BOX_BEATS_BLACK_BOX,
    SanityCheckResult,
)
from advhub.evaluation.validator import OK
from advhub.metrics import Array
from advhub.results.schema import Verdict

# A number of images is negligible up to the larger of these.
_NEGLIGIBLE_FRACTION = 0.003
_NEGLIGIBLE_COUNT = 0.5
_ESTIMATE_NAME = "breakable_probability"
_COST_NAMES = ("queries", "gradients", "seconds")


@dataclass(frozen=True)
class AuditEvidence:
    """The evidence on one worst-case row.

    Attributes:
        worst_case: The row.
        results: The adaptive attacks on its target, under its threat model, that reported evidence.
    """

    worst_case: CaseTargetResult
    results: Sequence[CaseTargetResult]

    @classmethod
    def from_results(
        cls, worst_case: CaseTargetResult, results: Sequence[CaseTargetResult]
    ) -> "AuditEvidence":
        """Select the evidence on `worst_case` from the `results` of all cases."""
        return cls(
            worst_case,
            [
                result
                for result in results
                if result.is_adaptive
                and result.target_index == worst_case.target_index
                and result.case.threat_model == worst_case.case.threat_model
                and result.case.targets == worst_case.case.targets
                and _ESTIMATE_NAME in result.evidence
            ],
        )

    @property
    def _survival_rates(self) -> Array:
        return np.asarray((1 - self.worst_case.success_rates) * (self.worst_case.arrays["status"] == OK))

    @property
    def negligible_count(self) -> float:
        """The number of images up to which a count is negligible."""
        return max(_NEGLIGIBLE_COUNT, _NEGLIGIBLE_FRACTION * len(self._survival_rates))

    @property
    def _has_no_search_space(self) -> bool:
        return self.worst_case.case.threat_model.eps == 0 or not self._survival_rates.any()

    def estimate_breakable(self) -> float:
        """Return the estimated number of survivors that more search would break; NaN without evidence."""
        if self._has_no_search_space:
            return 0.0
        if not self.results:
            return np.nan
        probabilities = np.fmin.reduce([result.evidence[_ESTIMATE_NAME] for result in self.results])
        return float(np.nansum(probabilities * self._survival_rates))

    def _count_survivors_without(self, flag_name: str) -> int:
        """Return the number of survivors for which the attacks reported that `flag_name` is 0."""
        flags = [result.evidence[flag_name] for result in self.results if flag_name in result.evidence]
        return int(((np.fmax.reduce(flags) == 0) & (self._survival_rates > 0.5)).sum()) if flags else 0

    def list_stage_costs(self) -> list[dict[str, Any]]:
        """Return each stage's name, its numbers of attacked and broken images, and its total costs."""
        rows = []
        for result in self.results:
            for name, is_attacked in result.evidence.items():
                prefix, _, stage = name.partition("/")
                if prefix != "attacked":
                    continue
                counts = {
                    "attacked": int((is_attacked > 0).sum()),
                    "broken": int(((is_attacked > 0) & (result.arrays["found_by"] == stage)).sum()),
                }
                costs = {cost: np.nansum(result.evidence.get(f"{cost}/{stage}", 0)) for cost in _COST_NAMES}
                totals = {cost: round(float(total), 3) for cost, total in costs.items()}
                rows.append({"stage": stage} | counts | totals)
        return rows

    def list_failed_checks(self) -> list[SanityCheckResult]:
        """Return the sanity checks that fail on the evidence from all images."""
        image_count = len(self._survival_rates)
        location = f"At eps={self.worst_case.case.threat_model.eps or 0:g}"
        details = {}
        no_gradient_count = self._count_survivors_without("has_gradient")
        if no_gradient_count > self.negligible_count:
            details[NONZERO_GRADIENTS] = (
                f"{location}, the model gave no gradient on {no_gradient_count} surviving images."
            )
        for row in self.list_stage_costs():
            if row["stage"] in RANDOM_SEARCH_TITLES and row["broken"] > max(1, self.negligible_count):
                details[WHITE_BOX_BEATS_BLACK_BOX] = (
                    f"{location}, {RANDOM_SEARCH_TITLES[row['stage']]} broke {row['broken']} of "
                    f"{image_count} images after they had resisted the gradient attacks."
                )
        if self.estimate_breakable() > self.negligible_count:
            details[ENOUGH_STEPS] = (
                f"{location}, more search would break an estimated {self.estimate_breakable():.1f} more of "
                f"{image_count} images."
            )
        return [SanityCheckResult(name, FAILED, detail) for name, detail in details.items()]

    def decide_verdict(self, checks: Sequence[SanityCheckResult]) -> tuple[Verdict, str]:
        """Judge the row's robust accuracy.

        Args:
            checks: The sanity checks of its target, before any revision by `list_failed_checks`.

        Returns:
            The verdict and its reason.
        """
        # Averaging over draws always resolves randomness, and the estimate is judged below.
        failures = [check for check in checks if check.status == FAILED and check.check != NOT_RANDOM]
        failures += [check for check in self.list_failed_checks() if check.check != ENOUGH_STEPS]
        failed_names = ", ".join(dict.fromkeys(repr(check.check) for check in failures))
        unresolved = f"The failure of {failed_names} is not resolved."
        for check in failures:
            if check.check == LOST_POINTS:
                return Verdict.UNRELIABLE, f"{check.detail} The model may keep state between calls."
        error_count = int((self.worst_case.arrays["status"] != OK).sum())
        if error_count:
            reason = f"{error_count} images have no valid result, and are left out of the robust accuracy."
        elif self._has_no_search_space:
            is_zero_eps = self.worst_case.case.threat_model.eps == 0
            return Verdict.CONVERGED, "eps=0 permits no change." if is_zero_eps else "No image survives."
        elif not self.results:
            reason = "No attack estimated how many survivors are breakable. Add auto-whitebox to the attacks."
        else:
            inconclusive_count = self._count_survivors_without("is_conclusive")
            if failures and inconclusive_count > self.negligible_count:
                return Verdict.UNRELIABLE, (
                    f"{unresolved} On {inconclusive_count} surviving images, neither the model nor a "
                    "surrogate gave a usable gradient, and random search cannot rule out an attack."
                )
            estimate = self.estimate_breakable()
            survivor_count = round(self._survival_rates.sum())
            reason = f"More search would break an estimated {estimate:.1f} of the {survivor_count} survivors."
            if estimate <= self.negligible_count:
                resolved = f" Further attacks resolved the failure of {failed_names}." if failures else ""
                return Verdict.CONVERGED, reason + resolved
        return (Verdict.UNRELIABLE, f"{unresolved} {reason}") if failures else (Verdict.NOT_CONVERGED, reason)
