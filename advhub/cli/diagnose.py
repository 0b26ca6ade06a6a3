"""`advhub diagnose`."""

from typing import Annotated

import typer
from typer import Argument, Option

from advhub.cli import options
from advhub.cli.json_printing import print_json, reserve_stdout
from advhub.cli.settings import collect_flags
from advhub.redaction import redact_credentials


def run_diagnostics(
    names: Annotated[
        list[str],
        Argument(metavar="NAME...", help="Such as 'decision-plane(image=3)'; see `advhub list diagnostics`."),
    ],
    models: options.Models = None,
    data: options.Data = None,
    labels: options.Labels = None,
    limit: Annotated[int | None, Option(metavar="N", help="Use the first N images. Default: 32.")] = None,
    size: options.Size = None,
    resize: options.Resize = None,
    attacks: Annotated[options.Repeated, Option("--attack", metavar="NAME", help="Default: pgd.")] = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    defenses: options.Defenses = None,
    calibration: options.Calibration = None,
    seed: options.Seed = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    check_accuracy: options.CheckAccuracy = None,
    out: Annotated[
        str,
        Option(
            metavar="DIRECTORY",
            help="The output directory. If it holds a run, the figures are added to its report.",
        ),
    ] = "runs/diagnose",
    as_json: options.Json = False,
) -> None:
    """Plot decision boundaries, activations and other diagnostics.

    Needs --model and --data, and --eps for a diagnostic that runs an attack.
    """
    flags = collect_flags(locals(), "names", "as_json")
    from advhub.run_diagnostics import diagnose_all

    with reserve_stdout(as_json):
        diagnoses = diagnose_all(names, flags)
    summaries = [
        {
            "name": name,
            "summary": diagnosis.summary,
            "numbers": diagnosis.numbers,
            "figure": redact_credentials(str(path)),
        }
        for name, (diagnosis, path) in zip(names, diagnoses, strict=True)
    ]
    if as_json:
        print_json({"diagnostics": summaries})
        return
    for summary in summaries:
        typer.echo(f"{summary['summary']}\nFigure: {summary['figure']}")
