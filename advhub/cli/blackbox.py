"""`advhub blackbox`."""

from typing import Annotated

from typer import Option

from advhub.cli import options
from advhub.cli.execution import run_experiment
from advhub.cli.settings import merge_settings


def audit_blackbox(
    experiment: options.ExperimentFile = None,
    models: options.Models = None,
    surrogates: Annotated[
        options.Repeated,
        Option(
            "--surrogate",
            metavar="NAME=SOURCE",
            help="A model whose gradients the attacker may use. Repeatable.",
        ),
    ] = None,
    data: options.Data = None,
    labels: options.Labels = None,
    access: Annotated[
        str | None,
        Option(
            metavar="LEVEL", help="What a query returns: scores (default), labels, or top-K, such as top-5."
        ),
    ] = None,
    max_queries: Annotated[
        int | None, Option(metavar="N", help="The query budget for each image. Default: 1000.")
    ] = None,
    attacks: options.Attacks = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    targeted: options.Targeted = None,
    targets: Annotated[
        str | None,
        Option(
            metavar="CLASS",
            help="The target class, table (the label table's targets) or random. Implies --targeted.",
        ),
    ] = None,
    limit: options.Limit = None,
    size: options.Size = None,
    resize: options.Resize = None,
    only_correct: options.OnlyCorrect = None,
    defenses: options.Defenses = None,
    calibration: options.Calibration = None,
    metrics: options.Metrics = None,
    seed: options.Seed = None,
    baseline: options.Baseline = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    precision: options.Precision = None,
    shard: options.Shard = None,
    executor: options.Executor = None,
    ray_address: options.RayAddress = None,
    devices: options.Devices = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the maximum number of queries, and send none.")
    ] = False,
    check_accuracy: options.CheckAccuracy = None,
    save_images: options.SaveImages = None,
    keep_changes: options.KeepChanges = None,
    report_images: options.ReportImages = None,
    progress: options.Progress = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Count the queries that an attacker needs to fool each model.

    The attacker can only call the model, which may be a served one (oip:URL). Needs --model, --data and
    --eps. The default attack is auto-blackbox.
    """
    run_experiment(merge_settings("blackbox", locals()) | {"kind": "blackbox"})
