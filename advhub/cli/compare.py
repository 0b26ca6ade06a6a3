"""`advhub compare`. It imports no framework."""

from typing import Annotated

from typer import Argument, Option

from advhub.cli import options, output_files
from advhub.cli.error_handling import EXIT_INCOMPLETE, exit_with_error
from advhub.errors import InputError, make_unknown_name_error

_FORMATS = ("text", "markdown", "latex", "json", *output_files.FIGURE_FORMATS)


def print_comparison(
    locations: Annotated[list[str], Argument(metavar="RUN...", help="The runs' output directories or URLs.")],
    baseline: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The run, attack, defense or source to compare the others with. Default: the first run.",
        ),
    ] = None,
    output_format: Annotated[
        str,
        Option("--format", metavar="NAME", help="text, markdown, latex or json; pdf or svg for the figures."),
    ] = "text",
    out: options.ExportPath = None,
    as_json: options.Json = False,
) -> None:
    """Compare attacks or defenses across runs.

    A second table lists the settings in which the runs differ.
    """
    from advhub.report import figure_files, json_output, run_comparison
    from advhub.report.comparison_tables import build_comparison_table
    from advhub.report.latex import render_latex
    from advhub.report.markdown import render_markdown
    from advhub.report.terminal import print_table

    output_format = "json" if as_json else output_format.lower()
    if output_format not in _FORMATS:
        raise make_unknown_name_error("format", output_format, _FORMATS)
    if out and output_format == "text":
        raise InputError(f"--out {out} needs a --format other than text, such as markdown or latex.")
    output_files.validate_output_file(out)
    runs = run_comparison.open_runs(locations)
    comparisons = run_comparison.build_run_comparisons(runs, baseline)
    errors = [f"{name}: {error}" for name, run in runs.items() for error in run.errors]
    tables = [*map(build_comparison_table, comparisons), run_comparison.build_difference_table(runs)]
    if output_format == "text":
        for table in tables:
            print_table(table)
    elif output_format == "json":
        summary = {
            "comparisons": json_output.summarize_comparisons(comparisons),
            "differences": run_comparison.find_differences(runs),
            "errors": errors,
        }
        output_files.emit_text(json_output.encode_json(summary), out)
    elif output_format in output_files.FIGURE_FORMATS:
        figures = figure_files.draw_comparison_figures(comparisons)
        directory = output_files.get_figure_directory(out)
        output_files.print_figure_paths(figure_files.write_figure_files(figures, directory, output_format))
    else:
        render_tables = render_latex if output_format == "latex" else render_markdown
        output_files.emit_text(render_tables(tables), out)
    if errors:
        exit_with_error(
            "A run is incomplete. These failures are excluded from its rates:", EXIT_INCOMPLETE, errors
        )
