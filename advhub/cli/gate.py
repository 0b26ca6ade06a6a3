"""`advhub gate`. It imports no framework."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from advhub.cli.error_handling import EXIT_CHECK_FAILED, EXIT_INCOMPLETE, exit_with_error
from advhub.cli.json_printing import print_json
from advhub.cli.options import Json, RunDirectory
from advhub.errors import InputError
from advhub.redaction import redact_credentials


def run_gate(
    run: RunDirectory,
    baseline: Annotated[str, Option(metavar="OLD_RUN", help="The run to compare with.")],
    max_drop: Annotated[
        float, Option(metavar="NUMBER", help="The largest drop in accuracy that passes; 0.02 is 2 points.")
    ] = 0.02,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write the outcome as JUnit XML.")] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a Markdown summary, for a pull request.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fail if accuracy has dropped since a baseline run, for CI.

    It compares clean and robust accuracy. Exits with 1 if either drops by more than --max-drop, or an audit
    is unreliable.
    """
    from advhub.report.gate_output import GateOutcome, encode_junit_xml, render_gate_markdown
    from advhub.report.regression_gate import compare_with_baseline
    from advhub.results.paths import write_atomic
    from advhub.results.run import open_run
    from advhub.results.status import read_run_status

    def write_outcome(outcome: GateOutcome) -> None:
        if junit:
            write_atomic(junit, encode_junit_xml(outcome.comparisons, outcome.error))
        if markdown:
            write_atomic(markdown, render_gate_markdown(outcome).encode(errors="backslashreplace"))
        if as_json:
            print_json(outcome.to_dict())

    try:
        for location in (run, baseline):
            if not read_run_status(location, verify=False).is_complete:
                message = f"The run in {location} is incomplete, so the gate cannot pass. Finish it first."
                write_outcome(GateOutcome(max_drop, error=redact_credentials(message)))
                exit_with_error(message, EXIT_INCOMPLETE)
        outcome = GateOutcome(max_drop, *compare_with_baseline(open_run(run), open_run(baseline), max_drop))
    except InputError as error:
        write_outcome(GateOutcome(max_drop, error=redact_credentials(str(error))))
        raise
    write_outcome(outcome)
    for comparison in outcome.comparisons:
        typer.echo(f"{'FAILED' if comparison.has_failed else 'passed'}  {comparison}", err=as_json)
    for name in outcome.skipped_names:
        typer.echo(f"not compared, as the baseline is at 0%: {name}", err=as_json)
    if outcome.failure_count:
        exit_with_error(outcome.summary, EXIT_CHECK_FAILED)
    typer.echo(outcome.summary, err=as_json)
