"""`advhub run`."""

from pathlib import Path
from typing import Annotated

import typer

from advhub.cli import options
from advhub.cli.execution import run_experiment
from advhub.cli.settings import merge_settings


def run_experiment_file(
    experiment: Annotated[
        Path, typer.Argument(metavar="FILE", help="An experiment file in YAML. Flags override its settings.")
    ],
    data: options.Data = None,
    labels: options.Labels = None,
    limit: options.Limit = None,
    resize: options.Resize = None,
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
    """Run an experiment file.

    Its setting `kind` is transfer (default), audit, blackbox, score or certify.
    """
    run_experiment(merge_settings("run", locals()))
