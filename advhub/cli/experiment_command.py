"""The flags that `advhub transfer` and `advhub audit` share."""

from collections.abc import Callable
from typing import Annotated

from typer import Option

from advhub.cli import options
from advhub.cli.execution import run_experiment
from advhub.cli.settings import merge_settings


def create_experiment_command(protocol: str, help_text: str) -> Callable[..., None]:
    """Create a command that takes an experiment's settings as flags, from a file, or both.

    Args:
        protocol: The setting `kind`, which also names the default output directory.
        help_text: The command's description.

    Returns:
        A function for `typer.Typer.command`.
    """

    def run_command(
        experiment: options.ExperimentFile = None,
        models: options.Models = None,
        data: options.Data = None,
        labels: options.Labels = None,
        limit: options.Limit = None,
        size: options.Size = None,
        resize: options.Resize = None,
        only_correct: options.OnlyCorrect = None,
        sources: Annotated[
            options.Repeated,
            Option(
                "--source",
                metavar="NAMES",
                help="Craft on the model a, or on the ensemble a+b. Repeatable. Default: each model.",
            ),
        ] = None,
        leave_one_out: Annotated[
            bool | None,
            Option("--leave-one-out", help="For each model, craft on the ensemble of the others."),
        ] = None,
        fusion: Annotated[
            str | None,
            Option(
                metavar="NAME", help="What an ensemble averages: logits (default), probabilities or losses."
            ),
        ] = None,
        weights: Annotated[
            str | None, Option(metavar="1,2", help="Ensemble weights, for each member or for each model.")
        ] = None,
        attacks: options.Attacks = None,
        eps: options.Eps = None,
        norm: options.Norm = None,
        threats: options.Threats = None,
        mask: options.Mask = None,
        targeted: options.Targeted = None,
        targets: Annotated[
            str | None,
            Option(
                metavar="CLASS",
                help="The target class, table (the label table's targets), random or least-likely. "
                "Implies --targeted.",
            ),
        ] = None,
        defenses: options.Defenses = None,
        calibration: options.Calibration = None,
        metrics: options.Metrics = None,
        seed: options.Seed = None,
        seeds: options.Seeds = None,
        baseline: options.Baseline = None,
        device: options.Device = None,
        batch_size: options.BatchSize = None,
        precision: options.Precision = None,
        executor: options.Executor = None,
        ray_address: options.RayAddress = None,
        devices: options.Devices = None,
        shard: options.Shard = None,
        dry_run: options.DryRun = False,
        check_accuracy: options.CheckAccuracy = None,
        save_images: options.SaveImages = None,
        keep_changes: options.KeepChanges = None,
        report_images: options.ReportImages = None,
        progress: options.Progress = None,
        out: options.Out = None,
        as_json: options.Json = False,
    ) -> None:
        arguments = dict(locals())
        del arguments["protocol"]
        run_experiment(merge_settings(protocol, arguments) | {"kind": protocol})

    run_command.__doc__ = help_text
    return run_command
