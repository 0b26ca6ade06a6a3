"""Loads PyTorch modules from Python, factories and pickles. A file's input range is never guessed."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advhub import InputError
from advhub.models import ModelConfig, import_object, require_existing_path, summarize_error
from advhub_plugins.pytorch.adapter import TorchAdapter
from advhub_plugins.pytorch.checkpoints import is_torchscript, read_checkpoint
from advhub_plugins.pytorch.saved_programs import load_torchscript
from advhub_plugins.pytorch.state_dicts import load_weights_file, record_weights_choice, select_module


class _CallableModule(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def from_object(
    model: Any,
    device: torch.device,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    trusted: bool = False,
    tune: bool = True,
) -> TorchAdapter:
    """Load a PyTorch module or function, a module's factory, or a file that holds a whole module.

    Args:
        model: A module, which is copied and so keeps its modes, buffers, device and gradients; a function;
            `FILE.py:FUNCTION` or `MODULE:FUNCTION`, which builds a module; or a path.
        device: Where the model runs.
        weights: A checkpoint or safetensors file for the module that a factory builds. Default: none.
        weights_key: The checkpoint's entry, such as `state_dict`. Default: the one that the library that
            wrote the file evaluates.
        trusted: Whether a file may run code. Default: false.
        tune: Whether attacks may use an optimized copy. Default: true.

    Returns:
        The network. An object from Python takes pixels in [0, 1]; for the rest no range is stated.

    Raises:
        InputError: `model` is none of those, a file cannot be read, or the weights do not fit.
    """
    if isinstance(model, str):
        return _load_named_module(model, device, weights, weights_key, trusted, tune)
    if weights or weights_key:
        raise InputError(
            "weights= and weights_key= go with a factory given as FILE.py:FUNCTION. Load the weights into "
            "the module first."
        )
    if not callable(model):
        raise InputError(f"The pytorch loader takes a module or a function, not a {type(model).__name__}.")
    config = ModelConfig(input_range=(0, 1))
    if isinstance(model, nn.Module):
        network = TorchAdapter(_copy_module(model), config, device, tune)
    else:
        network = TorchAdapter(_CallableModule(model), config, device, tune=False)
    network.record_decision("input_range", config.input_range, "that is the default for a PyTorch object")
    return network


@torch.no_grad()  # otherwise the copy of a TorchScript module has non-leaf parameters
def _copy_module(module: nn.Module) -> nn.Module:
    # deepcopy refuses non-leaf tensors, such as those that weight norm leaves on a module.
    memo = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise InputError(
            f"The module cannot be copied ({summarize_error(error)}). Put it in evaluation mode and pass a "
            "function: load_model(lambda x: module(x), framework='pytorch')."
        ) from error


def _load_named_module(
    source: str,
    device: torch.device,
    weights: str | Path | None,
    weights_key: str | None,
    trusted: bool,
    tune: bool,
) -> TorchAdapter:
    choice = None
    if Path(source).expanduser().exists() or ":" not in source:
        path = require_existing_path(source)
        if path.suffix.lower() == ".py":
            raise InputError(f"Name the function that builds the module too: pytorch:{source}:FUNCTION.")
        if is_torchscript(path):
            if weights or weights_key:
                raise InputError(f"{source} is TorchScript, which takes neither weights= nor weights_key=.")
            return load_torchscript(source, device, trusted)
        module, choice = select_module(
            read_checkpoint(path, trusted), source, None if weights else weights_key
        )
    elif weights_key and not weights:
        raise InputError(f"weights_key={weights_key!r} needs weights=FILE.")
    else:
        module = _call_factory(source)
    if weights:
        choice = load_weights_file(module, weights, weights_key, trusted)
    network = TorchAdapter(module, ModelConfig(), device, tune)
    record_weights_choice(network, choice)
    return network


def _call_factory(source: str) -> nn.Module:
    factory = import_object(source)
    # An instance in an imported module outlives this model, and the next load may give it other weights.
    module = _copy_module(factory) if isinstance(factory, nn.Module) else factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"{source} gave a {type(module).__name__}, not a torch.nn.Module.")
    return module
