"""The flags that several commands share. A flag that is a setting defaults to `None`, which means unset."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Repeated = list[str] | None

ExperimentFile = Annotated[
    Path | None, Argument(metavar="FILE", help="An experiment file in YAML. Flags override its settings.")
]
Models = Annotated[
    Repeated,
    Option(
        "--model",
        metavar="NAME=SOURCE",
        help="Such as a=timm:resnet18.a1_in1k or 'b=net.keras(input_range=(0,255))'; "
        "see `advhub list models`. Repeatable.",
    ),
]
Data = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Labeled images: a directory with a subdirectory for each class or with a label table, "
        "or a dataset file such as .npz.",
    ),
]
Labels = Annotated[
    str | None,
    Option(metavar="FILE", help="The label table: CSV, TSV or xlsx with the columns file,label[,target]."),
]
Limit = Annotated[int | None, Option(metavar="N", help="Use the first N images.")]
Size = Annotated[
    str | None,
    Option(metavar="N|HxW", help="Resize the images to this size. Default: the first model's input size."),
]
Resize = Annotated[
    str | None,
    Option(
        metavar="crop|stretch",
        help="crop (default): resize and center-crop as the first model's publisher does. "
        "stretch: keep the whole image.",
    ),
]
OnlyCorrect = Annotated[
    bool | None, Option("--only-correct", help="Use only the images that every model classifies correctly.")
]
Attacks = Annotated[
    Repeated,
    Option(
        "--attack",
        metavar="NAME",
        help="Such as 'pgd(steps=20)'; see `advhub list attacks`. Replaces the default attack. Repeatable.",
    ),
]
Eps = Annotated[
    Repeated,
    Option(
        metavar="NUMBER", help="The perturbation budget, for pixels in [0, 1], such as 8/255. Repeatable."
    ),
]
Norm = Annotated[
    str | None,
    Option(metavar="NAME", help="The norm of --eps: linf (default), l2, l1, l0; see `advhub list norms`."),
]
Threats = Annotated[
    Repeated,
    Option("--threat", metavar="NORM=EPS", help="Such as l2=0.5, in place of --norm and --eps. Repeatable."),
]
Mask = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Perturb only where this mask is white: an image, a .npy file, or a directory of them.",
    ),
]
Targeted = Annotated[
    bool | None, Option("--targeted", help="Count a success only if the prediction is the target class.")
]
Defenses = Annotated[
    Repeated,
    Option(
        "--defense",
        metavar="NAME",
        help="Also evaluate each model with this defense; a+b applies both. See `advhub list defenses`. "
        "Repeatable.",
    ),
]
Calibration = Annotated[
    str | None,
    Option(
        metavar="PATH", help="Separate clean images, on which detectors and universal attacks are fitted."
    ),
]
Metrics = Annotated[
    Repeated,
    Option(
        "--metric", metavar="NAME", help="Add columns to results.csv; see `advhub list metrics`. Repeatable."
    ),
]
CheckAccuracy = Annotated[
    bool | None,
    Option(
        "--check-accuracy/--no-check-accuracy",
        help="Stop if a model's clean accuracy is near chance (default).",
    ),
]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed. Default: 0.")]
Device = Annotated[str | None, Option(metavar="NAME", help="auto (default), cpu, cuda or cuda:N.")]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="Maximum images in one model call. Lower it to save memory.")
]
Precision = Annotated[
    str | None,
    Option(help="For crafting: float32 (default), exact (no TF32 on a GPU), fp16 (GPU only) or bf16."),
]
Executor = Annotated[
    str | None, Option(metavar="NAME", help="local (default), or ray for several processes or machines.")
]
RayAddress = Annotated[str | None, Option(metavar="HOST:PORT", help="Run on this Ray cluster.")]
Devices = Annotated[str | None, Option(metavar="0,1", help="Run on these GPUs, through Ray.")]
Shard = Annotated[
    str | None,
    Option(
        metavar="I/N",
        help="Run shard I of N, counting from 0. Shards share one --out, and the last to finish writes "
        "the results.",
    ),
]
DryRun = Annotated[bool, Option("--dry-run", help="Only estimate the time and disk space, from four images.")]
SaveImages = Annotated[
    bool | None, Option("--save-images", help="Write every adversarial image to images/ in --out.")
]
KeepChanges = Annotated[
    bool | None,
    Option(
        "--keep-changes/--no-keep-changes",
        help="Cache the perturbations, so that adding a model or defense repeats no attack (default).",
    ),
]
ReportImages = Annotated[
    bool | None, Option("--images/--no-images", help="Include example images in the report (default).")
]
Progress = Annotated[bool | None, Option("--progress/--no-progress", help="Show progress bars (default).")]
Out = Annotated[
    str | None,
    Option(
        metavar="DIRECTORY",
        help="The output directory, or a URL. Repeating a command resumes it. "
        "Default: runs/ and the name of the experiment file or command.",
    ),
]
Seeds = Annotated[
    str | None,
    Option(metavar="0,1,2", help="Repeat each random attack with these seeds, for a mean and its deviation."),
]
Baseline = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The attack, defense or source that the other rows are compared with. Default: the first.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]
ExportPath = Annotated[
    Path | None,
    Option(metavar="PATH", help="The output file; for pdf and svg, a directory (default: figures)."),
]
RunDirectory = Annotated[str, Argument(metavar="RUN", help="A run's output directory, or its URL.")]
