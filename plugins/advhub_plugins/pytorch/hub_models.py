"""Loads the models of timm, torchvision and transformers, with their publishers' preprocessing."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from advhub import InputError
from advhub.errors import make_unknown_name_error
from advhub.garbage_collection import suspend_gc_for_import
from advhub.models import EvaluationCrop, ModelConfig
from advhub_plugins.pytorch.adapter import TorchAdapter
from advhub_plugins.pytorch.image_processors import infer_config_from_processor
from advhub_plugins.pytorch.initialization import SkipRandomInitialization
from advhub_plugins.pytorch.state_dicts import load_weights_file, record_weights_choice

# The torchvision architectures whose published weights turn on `transform_input`, with their auxiliary heads.
_AUXILIARY_HEADS = {"inception_v3": ("AuxLogits.",), "googlenet": ("aux1.", "aux2.")}


@contextmanager
def _silence_loggers(*names: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _find_local_directory(name: str, library: str) -> Path | None:
    """Return the directory of the saved model that `name` denotes, or `None` for a name on a hub."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return path
    if path.is_file():
        raise InputError(f"{name} is a file, but {library}: takes a name or a directory with a config.json.")
    if path.is_absolute() or name.startswith("."):
        raise InputError(f"{name} has no config.json." if path.exists() else f"{name} does not exist.")
    return None


def _record_source(network: TorchAdapter, reason: str) -> None:
    for setting in ("size", "crop", "input_range", "mean", "std"):
        value = getattr(network.config, setting)
        if value is not None:
            network.record_decision(setting, value, reason)


@cache
def _read_imagenet_class_names(subset: str) -> tuple[str, ...]:
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo(subset)
    return tuple(
        f"{imagenet.label_name_to_description(synset)}, {synset}" for synset in imagenet.label_names()
    )


def _get_timm_class_names(module: Any) -> tuple[str, ...] | None:
    from timm.data import infer_imagenet_subset

    names = module.pretrained_cfg.get("label_names")
    if isinstance(names, list) and len(names) == module.num_classes:
        return tuple(names)
    subset = infer_imagenet_subset(module)
    return _read_imagenet_class_names(subset) if subset else None


def _convert_timm_crop(data_config: Mapping[str, Any]) -> EvaluationCrop:
    return EvaluationCrop(
        fraction=data_config["crop_pct"],
        interpolation=data_config["interpolation"],
        mode=data_config["crop_mode"] if data_config["crop_mode"] in ("squash", "border") else "center",
    )


def load_timm_model(
    name: str,
    device: torch.device,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    num_classes: PositiveInt | None = None,
    trusted: bool = False,
    tune: bool = True,
) -> TorchAdapter:
    """Load a timm model, with the preprocessing of its pretrained config.

    Args:
        name: A name such as `resnet18.a1_in1k`, or a directory with a `config.json`.
        device: Where the model runs.
        weights: A checkpoint to load instead of the published weights. Default: none.
        weights_key: The checkpoint's entry. Default: the moving average if there is one, as in timm.
        num_classes: The number of classes in `weights`. Default: that of the published weights.
        trusted: Whether the checkpoint may run code. Default: false.
        tune: Whether attacks may use an optimized copy. Default: true.

    Returns:
        The network.

    Raises:
        InputError: The model has no classifier head, or the weights do not fit.
    """
    with suspend_gc_for_import("timm"):
        import timm

    if not weights and (weights_key or num_classes):
        raise InputError(f"weights_key={weights_key!r} and num_classes={num_classes} need weights=FILE.")
    directory = _find_local_directory(name.removeprefix("local-dir:"), "timm")
    with _silence_loggers("huggingface_hub"), nullcontext() if weights else SkipRandomInitialization():
        module = timm.create_model(
            f"local-dir:{directory}" if directory else name, pretrained=not weights, num_classes=num_classes
        )
    if not module.num_classes:
        raise InputError(f"timm:{name} has no classifier head. Choose weights that were trained to classify.")
    choice = load_weights_file(module, weights, weights_key, trusted) if weights else None
    data_config = timm.data.resolve_model_data_config(module)
    channels, height, width = data_config["input_size"]
    config = ModelConfig(
        input_range=(0, 1),
        mean=data_config["mean"],
        std=data_config["std"],
        size=(height, width),
        fixed_size=module.pretrained_cfg.get("fixed_input_size") or None,
        crop=_convert_timm_crop(data_config),
        channels=channels,
        classes=_get_timm_class_names(module),
        output="logits",
    )
    network = TorchAdapter(module, config, device, tune, library=f"timm {timm.__version__}")
    _record_source(network, "timm's pretrained config states it")
    record_weights_choice(network, choice)
    return network


def load_torchvision_model(
    name: str,
    device: torch.device,
    weights: str | Path = "DEFAULT",
    weights_key: str | None = None,
    num_classes: PositiveInt = 1000,
    transform_input: bool | None = None,
    trusted: bool = False,
    tune: bool = True,
) -> TorchAdapter:
    """Load a torchvision classifier.

    Args:
        name: The architecture, such as `resnet18`.
        device: Where the model runs.
        weights: The name of published weights, such as `IMAGENET1K_V1`, or a file. Default: `DEFAULT`.
        weights_key: The file's entry. Default: the one that the library that wrote the file evaluates.
        num_classes: The number of classes in the file. Default: 1000.
        transform_input: For `inception_v3` and `googlenet`, whether the network renormalizes its input.
            Default: true, as for the published weights and all that are fine-tuned from them.
        trusted: Whether the file may run code. Default: false.
        tune: Whether attacks may use an optimized copy. Default: true.

    Returns:
        The network. Published weights state their preprocessing, and a file does not.

    Raises:
        InputError: The name or the weights are unknown, or the file does not fit.
    """
    with suspend_gc_for_import("torchvision"):
        import torchvision

    name = name.lower()
    architectures = torchvision.models.list_models(torchvision.models)
    if name not in architectures:
        nearest = ", ".join(get_close_matches(name, architectures, cutoff=0))
        raise InputError(f"torchvision has no classifier {name!r}. The nearest names are {nearest}.")
    arguments = {}
    if name in _AUXILIARY_HEADS:
        arguments = {
            "transform_input": transform_input is not False,
            "aux_logits": False,
            "init_weights": False,
        }
    elif transform_input is not None:
        raise InputError(
            f"transform_input={transform_input} applies to inception_v3 and googlenet, not {name}."
        )
    library = f"torchvision {torchvision.__version__}"
    published = torchvision.models.get_model_weights(name).__members__
    if weights in published:
        with SkipRandomInitialization():
            module = torchvision.models.get_model(name, weights=weights, progress=False, **arguments)
        network = TorchAdapter(
            module, _convert_torchvision_weights(published[weights]), device, tune, library
        )
        _record_source(network, f"torchvision's {published[weights]} states it")
    elif str(weights).upper().startswith("IMAGENET1K") and not Path(weights).exists():
        raise make_unknown_name_error(f"weights of {name}:", weights, published)
    else:
        module = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
        choice = load_weights_file(module, weights, weights_key, trusted, _AUXILIARY_HEADS.get(name, ()))
        network = TorchAdapter(module, ModelConfig(channels=3), device, tune, library)
        record_weights_choice(network, choice)
    if arguments:
        reason = "the option transform_input= states it"
        if transform_input is None:
            reason = "the published weights need it; set it to false for a network trained from scratch"
        network.record_decision("transform_input", module.transform_input, reason)
    return network


def _convert_torchvision_weights(weights: Any) -> ModelConfig:
    transform = weights.transforms()
    return ModelConfig(
        input_range=(0, 1),
        mean=transform.mean,
        std=transform.std,
        size=transform.crop_size,
        crop=EvaluationCrop(resize_size=transform.resize_size, interpolation=transform.interpolation.value),
        channels=3,
        classes=weights.meta["categories"],
        output="logits",
    )


def load_transformers_model(name: str, device: torch.device, tune: bool = True) -> TorchAdapter:
    """Load a transformers classifier, with preprocessing that is verified against its image processor.

    Args:
        name: A name such as `google/vit-base-patch16-224`, or a directory of `save_pretrained`.
        device: Where the model runs.
        tune: Whether attacks may use an optimized copy. Default: true.

    Returns:
        The network.

    Raises:
        InputError: The checkpoint has no trained classifier, or its processor cannot be reproduced.
    """
    import transformers

    directory = _find_local_directory(name, "transformers")
    location = str(directory or name)
    has_progress_bar = transformers.utils.logging.is_progress_bar_enabled()
    transformers.utils.logging.disable_progress_bar()
    try:
        with _silence_loggers("transformers", "huggingface_hub"):
            module, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
                location, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
            processor = _load_image_processor(location, directory)
    finally:
        if has_progress_bar:
            transformers.utils.logging.enable_progress_bar()
    missing_keys = [key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked")]
    if missing_keys:
        raise InputError(
            f"transformers:{name} lacks weights for {min(missing_keys)}, which would be random. "
            "Choose a checkpoint that was trained to classify."
        )
    class_names = tuple(module.config.id2label[index] for index in range(module.config.num_labels))
    config = infer_config_from_processor(processor, getattr(module.config, "num_channels", 3))
    if class_names[0] != "LABEL_0":
        config = config.model_copy(update={"classes": class_names})
    network = TorchAdapter(module, config, device, tune, library=f"transformers {transformers.__version__}")
    _record_source(network, f"it reproduces the output of {type(processor).__name__}")
    return network


def _load_image_processor(location: str, directory: Path | None) -> Any:
    import transformers

    try:
        return transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    except OSError:
        if directory and not any(directory.glob("*processor_config.json")):
            raise InputError(
                f"{directory} has no preprocessor_config.json, so its preprocessing is unknown. Call "
                "save_pretrained on the model's image processor with the same directory."
            ) from None
        raise
