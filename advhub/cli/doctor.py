"""`advhub doctor`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from advhub.cli import options
from advhub.cli.check_output import print_outcomes
from advhub.cli.error_handling import EXIT_BAD_INPUT
from advhub.cli.settings import collect_flags


def run_doctor(
    experiment: options.ExperimentFile = None,
    models: options.Models = None,
    data: options.Data = None,
    labels: options.Labels = None,
    limit: Annotated[int | None, Option(metavar="N", help="Use the first N images. Default: 64.")] = None,
    size: options.Size = None,
    resize: options.Resize = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Check the installation, and any models and data.

    It shows each model's preprocessing and clean accuracy, and checks its gradient. Exits with 2 if a check
    fails.
    """
    flags = collect_flags(locals(), "experiment", "as_json")
    print_outcomes(_run_checks(experiment, flags), EXIT_BAD_INPUT, as_json)


def _run_checks(experiment_file: Path | None, flags: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from advhub.doctor import installation

    yield from installation.check_installation()
    if experiment_file or flags.keys() & {"models", "data"}:
        from advhub.doctor import model_checks
        from advhub.evaluation.config.yaml_loader import read_settings

        settings = read_settings(experiment_file) if experiment_file else {}
        yield from model_checks.check_models(settings | flags)
