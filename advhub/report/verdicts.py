"""Reads an audit's verdicts. Transfer tests, and audits stored before format 3, have none."""

import math
from dataclasses import dataclass
from typing import Any

from advhub.results.schema import Verdict


@dataclass(frozen=True)
class RowVerdict:
    """The verdict on one worst-case row.

    Attributes:
        verdict: A value of `Verdict`.
        reason: Its explanation.
        breakable_count: The estimated number of unbroken images that more search would break, or NaN.
        image_count: The number of images in the row's robust accuracy.
    """

    verdict: str
    reason: str
    breakable_count: float
    image_count: int

    @property
    def is_converged(self) -> bool:
        """Whether the robust accuracy needs no qualification."""
        return self.verdict == Verdict.CONVERGED

    @property
    def is_unreliable(self) -> bool:
        """Whether the robust accuracy must not pass any check."""
        return self.verdict == Verdict.UNRELIABLE

    @property
    def expected_loss(self) -> float:
        """The accuracy, as a fraction, that a check deducts: 0 if converged or without an estimate."""
        if self.is_converged or math.isnan(self.breakable_count):
            return 0.0
        return self.breakable_count / max(self.image_count, 1)

    def __str__(self) -> str:
        return f"{self.verdict}. {self.reason}".strip()


def read_verdict(row: Any) -> RowVerdict | None:
    """Return the verdict in `row`, a named tuple or Series from the results, or `None` if it has none."""
    verdict = getattr(row, "verdict", "")
    if not isinstance(verdict, str) or not verdict:
        return None
    reason = getattr(row, "verdict_reason", "")
    return RowVerdict(
        verdict,
        reason if isinstance(reason, str) else "",
        float(getattr(row, "breakable_estimate", math.nan)),
        int(row.images - row.errors),
    )
