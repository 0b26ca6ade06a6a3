"""`advhub report`. It imports no framework."""

from dataclasses import replace
from typing import Annotated

import typer
from typer import Option

from advhub.cli import options, output_files
from advhub.errors import make_unknown_name_error
from advhub.redaction import redact_credentials


def export_run(
    run: options.RunDirectory,
    output_format: Annotated[
        str,
        Option(
            "--format",
            metavar="NAME",
            help="html; markdown, latex, json or csv (a row for each image), which are printed; "
            "pdf or svg for the figures.",
        ),
    ] = "html",
    images: Annotated[
        bool, Option("--images/--no-images", help="Include example images in the report.")
    ] = True,
    baseline: options.Baseline = None,
    out: options.ExportPath = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild a run's report, or export its tables or figures."""
    from advhub.report.figure_files import write_figures
    from advhub.report.html import write_report
    from advhub.results.run import open_run

    stored_run = open_run(run)
    output_files.validate_output_file(out)
    if baseline is not None:
        labels = set(stored_run.results[["attack", "defense", "source"]].to_numpy().flat)
        if baseline not in labels:
            raise make_unknown_name_error("baseline", baseline, labels)
        settings = stored_run.manifest.get("settings", {}) | {"baseline": baseline}
        stored_run = replace(stored_run, manifest=stored_run.manifest | {"settings": settings})
    output_format = "json" if as_json else output_format.lower()
    if output_format == "html":
        typer.echo(redact_credentials(f"Report: {write_report(stored_run, images, out)}"))
    elif output_format in output_files.FIGURE_FORMATS:
        directory = output_files.get_figure_directory(out)
        output_files.print_figure_paths(write_figures(stored_run, directory, output_format))
    else:
        output_files.emit_text(stored_run.export(output_format), out)
