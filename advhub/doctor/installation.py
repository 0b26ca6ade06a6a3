"""Checks versions, plugins and devices."""

import platform
from collections.abc import Iterator
from importlib.metadata import distributions

from advhub.doctor import FAILED, OK, Finding
from advhub.doctor.gpu_sharing import check_gpu_sharing
from advhub.registry import COMPONENT_TYPES, get_registry

_REPORTED_DISTRIBUTIONS = (
    *("advhub", "torch", "tensorflow", "keras", "keras-hub", "jax", "onnxruntime", "timm", "transformers"),
    *("adversarial-robustness-toolbox", "foolbox", "ray"),
)


def _check_plugins() -> Iterator[Finding]:
    registry = get_registry()
    for plugin, reason in registry.failed_plugins:
        yield Finding(FAILED, f"Plugin {plugin!r} failed to load: {reason}")
    conflicts = dict.fromkeys(
        registry.describe_name_conflict(component_type, component.entry.name)
        for component_type in COMPONENT_TYPES
        for component in registry.list_components(component_type)
    )
    for conflict in filter(None, conflicts):
        yield Finding(FAILED, conflict)


def check_installation() -> Iterator[Finding]:
    """Check the installed packages and the devices.

    Yields:
        Each finding, as soon as it is known.
    """
    import torch

    installed = {(package.name or "").lower().replace("_", "-"): package for package in distributions()}
    versions = [f"{name} {installed[name].version}" for name in _REPORTED_DISTRIBUTIONS if name in installed]
    yield Finding(OK, f"Python {platform.python_version()}; {', '.join(versions)}")
    yield from _check_plugins()
    gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    gpus = f"CUDA {torch.version.cuda} on {', '.join(gpu_names)}" if gpu_names else "no GPU"
    yield Finding(OK, f"{torch.get_num_threads()} CPU threads; {gpus}")
    yield from check_gpu_sharing(installed, torch.version.cuda, len(gpu_names))
