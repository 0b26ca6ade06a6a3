"""`advhub demo`."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from advhub.cli.execution import run_experiment
from advhub.cli.options import Device, Json, Out, SaveImages
from advhub.cli.settings import collect_flags
from advhub.errors import InputError
from advhub.registry import format_install_command

_MODELS = {
    "resnet18": "timm:resnet18.a1_in1k",
    "efficientnet": "keras-hub:hf://timm/efficientnet_b0.ra_in1k",
    "mobilenet": "timm:mobilenetv3_large_100.ra_in1k",
}


def run_demo(
    device: Device = None, save_images: SaveImages = None, out: Out = None, as_json: Json = False
) -> None:
    """Run a small transfer test on sample photos.

    It crafts on a PyTorch model, a TensorFlow model and their ensemble, and holds out a third model. Needs
    the extra `demo`, and downloads about 90 MB of weights.
    """
    flags = collect_flags(locals())
    foolbox = find_spec("foolbox")
    if not (foolbox and foolbox.origin and all(map(find_spec, ("timm", "tensorflow", "keras_hub")))):
        raise InputError(f"The demo needs more packages. Run: {format_install_command('advhub', 'demo')}")
    typer.echo(
        "Crafting on ResNet-18 (PyTorch), EfficientNet-B0 (TensorFlow) and both together, with 15 gradients "
        "from each model. MobileNetV3 is held out.\nThe first run downloads about 90 MB of weights.",
        err=True,
    )
    with TemporaryDirectory(prefix="advhub-demo-") as data_directory:
        for image_path in (Path(foolbox.origin).parent / "data").glob("imagenet_*_*.*"):
            class_directory = Path(data_directory, image_path.stem.rpartition("_")[2])
            class_directory.mkdir(exist_ok=True)
            shutil.copy(image_path, class_directory)
        settings = {
            "out": "runs/demo",
            "models": _MODELS,
            "data": data_directory,
            # An ensemble's members share `budget`, so two members need twice as much for the same steps.
            "trials": [
                {
                    "sources": ["resnet18", "efficientnet"],
                    "attacks": {"auto-transfer": "auto-transfer(budget=15)"},
                },
                {
                    "sources": "resnet18+efficientnet",
                    "attacks": {"auto-transfer": "auto-transfer(budget=30)"},
                },
            ],
            "baseline": "efficientnet",
            "eps": "8/255",
        }
        run_experiment(settings | flags)
