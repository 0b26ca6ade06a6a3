"""The bundled text formats. `Run.export` finds them through the `advhub_exporters` hook."""

from advhub.redaction import redact_credentials
from advhub.report.comparison import build_comparisons
from advhub.report.findings import describe_verdict
from advhub.report.json_output import encode_json, summarize_comparisons
from advhub.report.kinds import build_summary_tables, get_report_kind
from advhub.report.latex import render_latex
from advhub.report.markdown import render_markdown
from advhub.results.csv_tables import encode_csv_batches
from advhub.results.run import Run


def export_markdown(run: Run) -> str:
    """Return the tables of `run` as Markdown."""
    return render_markdown(build_summary_tables(run, build_comparisons(run)))


def export_latex(run: Run) -> str:
    """Return the tables of `run` as booktabs LaTeX, which compiles alone and in a document."""
    return render_latex(build_summary_tables(run, build_comparisons(run)))


def export_json(run: Run) -> str:
    """Return the findings, comparisons, results and checks of `run` as one JSON object."""
    summary = {
        "kind": run.kind,
        "out": run.output_directory and redact_credentials(str(run.output_directory)),
        "complete": not (run.errors or run.results.empty),
        "errors": run.errors,
    }
    if run.results.empty:
        return encode_json(summary | {"waiting": run.manifest.get("waiting")})
    comparisons = build_comparisons(run)
    details = {
        "findings": get_report_kind(run).list_findings(run, comparisons),
        "verdict": describe_verdict(run, comparisons),
        "comparisons": summarize_comparisons(comparisons),
        "results": run.results,
        "checks": run.checks,
        "stages": run.stages,
    }
    return encode_json(summary | details)


def export_csv(run: Run) -> str:
    """Return the per-image records of `run`, as in records.csv."""
    return "".join(map(bytes.decode, encode_csv_batches(run.record_table.blocks.iterate_batches())))
