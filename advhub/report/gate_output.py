"""The gate's outcome, and its formats: JSON, Markdown and JUnit XML."""

from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from advhub.errors import make_printable
from advhub.report.markdown import escape_markdown, render_markdown
from advhub.report.regression_gate import AccuracyComparison
from advhub.report.table import Table, TableCell

_MAX_MARKDOWN_ROWS = 100  # a comment on GitHub holds 65,536 characters


@dataclass(frozen=True)
class GateOutcome:
    """What the gate found.

    Attributes:
        max_drop: The largest loss of accuracy that passes, as a fraction.
        comparisons: The compared accuracies.
        skipped_names: The accuracies that were not compared, because the baseline is at 0%.
        error: If set, why the runs could not be compared.
    """

    max_drop: float
    comparisons: list[AccuracyComparison] = field(default_factory=list)
    skipped_names: list[str] = field(default_factory=list)
    error: str = ""

    @property
    def failure_count(self) -> int:
        """The number of comparisons that failed."""
        return sum(comparison.has_failed for comparison in self.comparisons)

    @property
    def summary(self) -> str:
        """The outcome in one sentence."""
        if self.error:
            return "The gate could not compare the runs."
        if not self.failure_count:
            return "The gate passed."
        return (
            f"The gate failed: {self.failure_count} of {len(self.comparisons)} figures are not shown to be "
            f"within {self.max_drop:.1%} of the baseline."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the outcome as JSON values."""
        return {
            "passed": not (self.error or self.failure_count),
            "max_drop": self.max_drop,
            "comparisons": [comparison.to_dict() for comparison in self.comparisons],
            "skipped": self.skipped_names,
            "error": self.error or None,
        }


def _build_markdown_row(comparison: AccuracyComparison) -> list[TableCell]:
    low, high = comparison.drop_interval
    return [
        TableCell("FAILED", style="strong") if comparison.has_failed else TableCell("passed"),
        TableCell(comparison.name),
        TableCell(f"{comparison.baseline_accuracy:.1%}"),
        TableCell(f"{comparison.accuracy:.1%}"),
        TableCell(f"{comparison.drop:+z.1%}", f"{low:+.1%} to {high:+.1%}"),
    ]


def render_gate_markdown(outcome: GateOutcome) -> str:
    """Return `outcome` as Markdown for a pull request, with the failures first."""
    heading = f"### advhub: {outcome.summary}\n\n"
    if outcome.error:
        return f"{heading}{escape_markdown(outcome.error)}\n"
    comparisons = sorted(outcome.comparisons, key=lambda item: not item.has_failed)[:_MAX_MARKDOWN_ROWS]
    notes = [
        str(item)
        for item in comparisons
        if any(verdict and not verdict.is_converged for verdict in (item.verdict, item.baseline_verdict))
    ]
    notes += [
        f"Not compared, as the baseline is at 0%: {name}."
        for name in outcome.skipped_names[:_MAX_MARKDOWN_ROWS]
    ]
    if len(comparisons) < len(outcome.comparisons):
        notes.append(f"{len(outcome.comparisons) - len(comparisons)} more figures are in the log.")
    columns = ["outcome", "figure", "baseline", "run", "drop (95% interval)"]
    title = f"The largest drop that passes is {outcome.max_drop:.1%}"
    return heading + render_markdown(
        [Table(title, columns, list(map(_build_markdown_row, comparisons)), 2, notes)]
    )


def encode_junit_xml(comparisons: list[AccuracyComparison], error: str = "") -> bytes:
    """Encode the gate's outcome as JUnit XML.

    Args:
        comparisons: One test case each.
        error: If set, why the runs could not be compared. It becomes a test case with an error.

    Returns:
        The UTF-8 document.
    """
    cases = [
        (comparison.name, "failure" if comparison.has_failed else "system-out", str(comparison))
        for comparison in comparisons
    ]
    if error:
        cases.append(("the runs can be compared", "error", error))
    tags = [tag for _, tag, _ in cases]
    counts = {"tests": len(tags), "failures": tags.count("failure"), "errors": tags.count("error")}
    attributes = {name: str(count) for name, count in counts.items()}
    suite = ElementTree.Element("testsuite", attributes, name="advhub gate")
    for name, tag, text in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="advhub.gate", name=make_printable(name))
        ElementTree.SubElement(case, tag).text = make_printable(text)
    return bytes(ElementTree.tostring(suite, "utf-8", xml_declaration=True))
