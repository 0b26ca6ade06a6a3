"""`advhub certify`."""

from typing import Annotated

from typer import Option

from advhub.cli import options
from advhub.cli.execution import run_experiment
from advhub.cli.settings import merge_settings


def certify_models(
    experiment: options.ExperimentFile = None,
    models: options.Models = None,
    data: options.Data = None,
    labels: options.Labels = None,
    sigma: Annotated[
        options.Repeated,
        Option(metavar="NUMBER", help="The noise's standard deviation, for pixels in [0, 1]. Repeatable."),
    ] = None,
    radii: Annotated[
        options.Repeated,
        Option(
            "--radius",
            "--radii",
            metavar="0.5,1",
            help="The L2 radii to certify. Repeatable. Default: five, up to 2 sigma.",
        ),
    ] = None,
    alpha: Annotated[
        float | None,
        Option(
            metavar="NUMBER", help="The probability of a false certificate, for each image. Default: 0.001."
        ),
    ] = None,
    max_votes: Annotated[
        int | None, Option(metavar="N", help="Maximum noise samples for each image. Default: 100000.")
    ] = None,
    defenses: Annotated[
        options.Repeated,
        Option(
            "--defense",
            metavar="NAME",
            help="Also certify with this defense between the noise and the model. Repeatable.",
        ),
    ] = None,
    limit: options.Limit = None,
    size: options.Size = None,
    resize: options.Resize = None,
    seed: options.Seed = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    executor: options.Executor = None,
    ray_address: options.RayAddress = None,
    devices: options.Devices = None,
    shard: options.Shard = None,
    dry_run: options.DryRun = False,
    check_accuracy: options.CheckAccuracy = None,
    progress: options.Progress = None,
    as_json: options.Json = False,
    out: options.Out = None,
) -> None:
    """Certify accuracy within L2 radii, by randomized smoothing.

    Needs --model, --data and --sigma. The model should be trained with that noise: see `advhub train
    --method gaussian`.
    """
    arguments = locals() | {"sigma": sigma and ",".join(sigma), "radii": radii and ",".join(radii)}
    run_experiment(merge_settings("certify", arguments) | {"kind": "certify"})
