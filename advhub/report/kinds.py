"""The parts of a report that depend on the kind of run. A new protocol adds one `ReportKind` here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from advhub.report import blackbox, certification, findings, formatting, tables
from advhub.report.audit_tables import build_stage_tables
from advhub.report.charts import Chart
from advhub.report.comparison import Comparison
from advhub.report.table import Table
from advhub.results.run import Run


@dataclass(frozen=True, kw_only=True)
class ReportKind:
    """What the HTML report, the terminal, the exports and the figure files show. The defaults suit transfer.

    Attributes:
        title: The report's heading.
        legend: Explains the main tables.
        limitation: What this kind of run cannot show, as a sentence or two; or an empty string.
        describe_threat: Returns the attacker's knowledge, budget and goal.
        list_findings: Returns the opening sentences.
        build_main_tables: Returns the tables that every format shows first.
        draw_charts: Yields the charts that follow them.
    """

    title: str
    legend: str = formatting.TRANSFER_LEGEND
    limitation: str = (
        "A transfer test gives a lower bound on how often a model fails. An attacker who knows the target "
        "can do better; advhub audit measures that."
    )
    describe_threat: Callable[[Run], str] = formatting.describe_threat
    list_findings: Callable[[Run, Sequence[Comparison]], list[str]] = findings.list_opening_findings
    build_main_tables: Callable[[Run, Sequence[Comparison]], list[Table]] = tables.build_main_tables
    draw_charts: Callable[[Run], Iterable[Chart]] = lambda run: ()


_REPORT_KINDS = {
    "transfer": ReportKind(title="Transfer test"),
    "score": ReportKind(title="Scored images"),
    "audit": ReportKind(title="White-box audit", legend=formatting.AUDIT_LEGEND, limitation=""),
    "certify": ReportKind(
        title="Certification",
        legend=certification.LEGEND,
        limitation=certification.LIMITATION,
        describe_threat=certification.describe_threat,
        list_findings=certification.list_findings,
        build_main_tables=certification.build_main_tables,
    ),
    "blackbox": ReportKind(
        title="Black-box audit",
        legend=blackbox.LEGEND,
        limitation=blackbox.LIMITATION,
        describe_threat=blackbox.describe_threat,
        list_findings=blackbox.list_findings,
        build_main_tables=blackbox.build_main_tables,
        draw_charts=blackbox.draw_charts,
    ),
}


def get_report_kind(run: Run) -> ReportKind:
    """Return the parts of the report of `run`."""
    return _REPORT_KINDS[run.kind]


def build_summary_tables(run: Run, comparisons: Sequence[Comparison]) -> list[Table]:
    """Return the tables of `run` and its `comparisons` that the terminal and the exports show."""
    main_tables = get_report_kind(run).build_main_tables(run, comparisons)
    return main_tables + build_stage_tables(run) + tables.build_detector_tables(run)
