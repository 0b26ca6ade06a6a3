"""`advhub status`. It imports no framework."""

import typer

from advhub.cli.error_handling import EXIT_INCOMPLETE, exit_with_error
from advhub.cli.json_printing import print_json
from advhub.cli.options import Json, RunDirectory
from advhub.redaction import redact_credentials
from advhub.report.table import Table, TableCell

_COLUMNS = ["done", "failed", "missing"]


def print_status(run: RunDirectory, as_json: Json = False) -> None:
    """Show the progress of a run or its shards.

    It counts the chunks of images that are done, failed and missing. Exits with 3 unless the run is complete.
    """
    from advhub.report.terminal import print_table
    from advhub.results.status import read_run_status

    status = read_run_status(run)
    totals = {column: sum(counts[column] for counts in status.cases.values()) for column in _COLUMNS}
    rows = [
        [TableCell(name), *(TableCell(str(counts[column])) for column in _COLUMNS)]
        for name, counts in [*status.cases.items(), ("total", totals)]
    ]
    is_complete = status.is_complete and not (totals["failed"] or totals["missing"])
    if as_json:
        errors = list(map(redact_credentials, status.errors))
        print_json({"complete": is_complete, "chunks": totals, "cases": status.cases, "errors": errors})
    elif status.cases:
        print_table(Table("Chunks", ["case", *_COLUMNS], rows))
    if not is_complete:
        exit_with_error("The run is incomplete. The same command resumes it.", EXIT_INCOMPLETE, status.errors)
    typer.echo("The run is complete.", err=as_json)
