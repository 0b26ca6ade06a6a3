"""`advhub score`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from advhub.cli import options
from advhub.cli.execution import run_experiment
from advhub.cli.settings import merge_settings
from advhub.errors import InputError


def _parse_image_sets(texts: list[str]) -> list[str] | dict[str, str]:
    """Split each `LABEL=PATH`, unless the whole text is an existing path, such as `eps=8`."""
    has_labels = [("=" in text and not Path(text).expanduser().exists()) for text in texts]
    if not any(has_labels):
        return texts
    paths_by_label = {}
    for text, has_label in zip(texts, has_labels, strict=True):
        label, path = text.split("=", 1) if has_label else (Path(text).name, text)
        if label in paths_by_label:
            raise InputError(f"Two --adversarial have the label {label!r}. Write each as LABEL=PATH.")
        paths_by_label[label] = path
    return paths_by_label


def score_images(
    experiment: options.ExperimentFile = None,
    models: options.Models = None,
    data: options.Data = None,
    labels: options.Labels = None,
    adversarial: Annotated[
        options.Repeated,
        Option(
            metavar="[LABEL=]PATH", help="The adversarial images: a directory, .npy, .npz or .pt. Repeatable."
        ),
    ] = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    mask: options.Mask = None,
    sources: Annotated[
        options.Repeated,
        Option(
            "--source",
            metavar="NAMES",
            help="The model a, or the ensemble a+b, on which the images were crafted.",
        ),
    ] = None,
    targeted: options.Targeted = None,
    targets: Annotated[
        str | None,
        Option(
            metavar="CLASS",
            help="The target class, table (the label table's targets) or least-likely. Implies --targeted.",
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
    device: options.Device = None,
    batch_size: options.BatchSize = None,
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
    """Validate and score adversarial images from another tool.

    Needs --model, --data (the clean images), --adversarial and --eps.
    """
    arguments = locals() | {"adversarial": adversarial and _parse_image_sets(adversarial)}
    run_experiment(merge_settings("score", arguments) | {"kind": "score"})
