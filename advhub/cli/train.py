"""`advhub train`."""

import shlex
import sys
from typing import Annotated

import typer
from typer import Option

from advhub.cli import options
from advhub.cli.error_handling import EXIT_INCOMPLETE, exit_with_error
from advhub.cli.settings import merge_settings
from advhub.redaction import redact_credentials
from advhub.results.schema import REPORT_FILE


def train_model(
    experiment: options.ExperimentFile = None,
    models: Annotated[
        options.Repeated,
        Option(
            "--model",
            metavar="SOURCE",
            help="The model to train, such as 'net.keras(input_range=(0,255))'. "
            "With --method ensemble-at, further ones are its fixed sources.",
        ),
    ] = None,
    data: options.Data = None,
    labels: options.Labels = None,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME", help="pgd-at (default), or such as 'trades(beta=3)'; see `advhub list recipes`."
        ),
    ] = None,
    eps: Annotated[
        str | None,
        Option(metavar="NUMBER", help="The perturbation budget, for pixels in [0, 1], such as 8/255."),
    ] = None,
    norm: options.Norm = None,
    attack: Annotated[str | None, Option(metavar="NAME", help="Replaces the method's own attack.")] = None,
    sigma: Annotated[
        float | None, Option(metavar="NUMBER", help="The noise's standard deviation, for --method gaussian.")
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Default: 10.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Images in one update. Default: 128.")] = None,
    optimizer: Annotated[str | None, Option(metavar="NAME", help="adam (default) or sgd.")] = None,
    learning_rate: Annotated[
        float | None,
        Option(
            metavar="NUMBER", help="The peak of the schedule. Default: by the optimizer and the model's size."
        ),
    ] = None,
    weight_decay: Annotated[float | None, Option(metavar="NUMBER", help="Default: 0.")] = None,
    warmup: Annotated[
        float | None,
        Option(
            metavar="NUMBER", help="The fraction of the training in which eps rises from 0. Default: 0.2."
        ),
    ] = None,
    validation_count: Annotated[
        int | None,
        Option(metavar="N", help="Held-out images that select the best epoch. Default: 5%, at most 512."),
    ] = None,
    audit_count: Annotated[
        int | None,
        Option(
            metavar="N", help="Held-out images for the final audit; 0 skips it. Default: 5%, at most 256."
        ),
    ] = None,
    test_data: Annotated[
        str | None, Option(metavar="PATH", help="Audit on these images instead of held-out ones.")
    ] = None,
    limit: options.Limit = None,
    size: options.Size = None,
    resize: options.Resize = None,
    seed: options.Seed = None,
    device: options.Device = None,
    progress: options.Progress = None,
    out: options.Out = None,
) -> None:
    """Harden a copy of a model by adversarial training.

    The copy is saved in --out, and audited beside the original. Needs --model (PyTorch or Keras), --data and
    --eps.
    """
    arguments = dict(locals())
    from advhub.report.terminal import print_run
    from advhub.training.config import TrainingConfig
    from advhub.training.runner import execute_training

    config = TrainingConfig.from_dict(merge_settings("train", arguments, TrainingConfig))
    result = execute_training(config, shlex.join(["advhub", *map(redact_credentials, sys.argv[1:])]))
    if not (result.is_first_process and result.model_path):
        return
    location = redact_credentials(str(config.out)).rstrip("/")
    if result.run:
        print_run(result.run)
        typer.echo(f"Report: {location}/{REPORT_FILE}")
    model_options = ", ".join(f"{name}={value!r:.80}" for name, value in result.model_options.items())
    typer.echo(
        f"{result.summary}\nModel: {location}/{result.model_path.name}\nIts input format: {model_options}"
    )
    for message in result.warnings:
        typer.echo(f"Warning: {message}", err=True)
    if result.errors:
        exit_with_error("The model is saved, but its audit is incomplete:", EXIT_INCOMPLETE, result.errors)
