"""Runs or estimates an experiment, and prints the outcome."""

import shlex
import sys
from datetime import timedelta
from typing import Any

import typer

from advhub.cli.error_handling import EXIT_INCOMPLETE, exit_with_error
from advhub.cli.json_printing import print_json, reserve_stdout
from advhub.redaction import redact_credentials
from advhub.report.table import Table, TableCell
from advhub.results.schema import REPORT_FILE, RESULTS_FILE


def run_experiment(settings: dict[str, Any]) -> None:
    """Run an experiment, and print its tables.

    Args:
        settings: The experiment's settings; optionally `dry_run` to print an estimate instead, and `as_json`.

    Raises:
        InputError: A setting is invalid.
        typer.Exit: The run is incomplete.
    """
    from advhub.api import run_and_write_report
    from advhub.evaluation.config.experiment_config import ExperimentConfig
    from advhub.report.terminal import print_run

    is_dry_run = settings.pop("dry_run", False)
    as_json = settings.pop("as_json", False)
    with reserve_stdout(as_json):  # a sweep imports its component
        experiment = ExperimentConfig.from_dict(settings)
    if is_dry_run:
        _print_estimate(experiment, as_json)
        return
    command = shlex.join(["advhub", *map(redact_credentials, sys.argv[1:])])
    with reserve_stdout(as_json):
        run = run_and_write_report(experiment, command)
    location = redact_credentials(str(experiment.out)).rstrip("/")
    pending_chunk_count = run.manifest.get("waiting")
    if as_json:
        typer.echo(run.export("json"), nl=False)
    elif pending_chunk_count:
        typer.echo(
            f"This shard has finished. {pending_chunk_count} chunks of other shards are missing; see: "
            f"advhub status {shlex.quote(location)}"
        )
    else:
        print_run(run)
        if run.output_directory:
            typer.echo(f"Results: {location}/{RESULTS_FILE}\nReport: {location}/{REPORT_FILE}")
    if run.errors:
        message = "The run is incomplete. These failures are excluded from all rates:"
        exit_with_error(message, EXIT_INCOMPLETE, run.errors)


def _print_estimate(experiment: Any, as_json: bool) -> None:
    from advhub.evaluation.cost_estimate import estimate_cost
    from advhub.report.terminal import print_table

    with reserve_stdout(as_json):
        estimate = estimate_cost(experiment)
    if as_json:
        print_json({"cases": estimate})
    elif "queries" in estimate:
        print_table(_build_query_estimate_table(estimate, experiment))
    else:
        print_table(_build_estimate_table(estimate))
    errors = list(filter(None, estimate.error))
    if errors:
        exit_with_error("The trial failed:", EXIT_INCOMPLETE, errors)


def _build_query_estimate_table(estimate: Any, experiment: Any) -> Table:
    rows = [*zip(estimate.case, estimate.queries, strict=True), ("total", estimate.queries.sum())]
    notes = ["No query was sent. A request whose response is lost is sent again, and comes on top."]
    if experiment.defenses or experiment.metrics:
        notes.append("So do the calls of a detector, or of a metric that measures the model.")
    return Table(
        f"The most queries for {estimate.images[0]} images",
        ["case", "queries"],
        [[TableCell(name), TableCell(f"{count:,}")] for name, count in rows],
        notes=notes,
    )


def _build_estimate_table(estimate: Any) -> Table:
    from rich import filesize

    table = Table(
        f"Estimates for {estimate.images[0]} images on one device like this",
        ["case", "cells", "gradients", "time", "disk"],
    )
    case_rows = [(row.case, row) for row in estimate.itertuples()]
    for name, row in [*case_rows, ("total", estimate.sum(numeric_only=True))]:
        duration = str(timedelta(seconds=round(row.seconds)))
        texts = [
            name,
            f"{row.cells:.0f}",
            f"{row.gradients:,.0f}",
            duration,
            filesize.decimal(int(row.bytes)),
        ]
        table.rows.append(list(map(TableCell, texts)))
    return table
