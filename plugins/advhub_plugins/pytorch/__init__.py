"""PyTorch models."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the loaders of PyTorch objects, files and hubs."""
    return [
        Entry(
            "pytorch",
            f"{__name__}.loaders:from_object",
            "A module from Python, or 'pytorch:FILE.py:FUNCTION(weights=\"FILE\")'",
            wraps=("torch",),
            suffixes=(".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors"),
        ),
        Entry("torchscript", f"{__name__}.saved_programs:load_torchscript", "A TorchScript file, if trusted"),
        Entry(
            "pt2",
            f"{__name__}.saved_programs:load_exported_program",
            "A file from torch.export, if trusted",
            suffixes=(".pt2",),
        ),
        Entry(
            "torchvision",
            f"{__name__}.hub_models:load_torchvision_model",
            "A pretrained torchvision model: torchvision:resnet18",
            requires=("torchvision",),
            extra="torchvision",
        ),
        Entry(
            "timm",
            f"{__name__}.hub_models:load_timm_model",
            "A pretrained timm model or a local directory: timm:resnet18.a1_in1k",
            requires=("timm",),
            extra="timm",
        ),
        Entry(
            "transformers",
            f"{__name__}.hub_models:load_transformers_model",
            "A pretrained transformers classifier or a local directory: "
            "transformers:google/vit-base-patch16-224",
            requires=("transformers",),
            extra="transformers",
        ),
    ]


@hookimpl
def advhub_trainers() -> list[Entry]:
    """Return the weight update of PyTorch modules."""
    return [
        Entry("pytorch", f"{__name__}.trainer:TorchTrainer", "Modules, also with DistributedDataParallel")
    ]
