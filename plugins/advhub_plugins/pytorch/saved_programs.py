"""Loads TorchScript and `torch.export` files, which hold a graph instead of Python modules."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map

from advhub import InputError
from advhub.models import (
    ModelConfig,
    compute_file_digest,
    infer_config_from_shape,
    reject_non_model_file,
    require_existing_path,
    require_trust,
)
from advhub_plugins.pytorch.adapter import TorchAdapter
from advhub_plugins.pytorch.checkpoints import is_torchscript, read_checkpoint

_UNBOUNDED = 2**31


class _SerializedProgram(nn.Module):
    """A saved graph. It has no training mode, and may accept only a range of batch sizes."""

    def __init__(self, program: nn.Module, min_batch_size: int = 1, max_batch_size: int = _UNBOUNDED) -> None:
        super().__init__()
        self.program = program
        self.min_batch_size = min_batch_size
        self.max_batch_size = max_batch_size

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Any:
        if self.min_batch_size <= len(x) <= self.max_batch_size:
            return self.program(x)
        batches = list(x.split(self.max_batch_size))
        padding = x.new_zeros(max(0, self.min_batch_size - len(batches[-1])), *x.shape[1:])
        batches[-1] = torch.cat([batches[-1], padding])

        def concatenate_rows(*outputs: Any) -> Any:
            if not isinstance(outputs[0], Tensor):
                return outputs[0]
            # A program that was exported with one image may have squeezed the batch axis away.
            rows = [
                output if output.shape[:1] == batch.shape[:1] else output.expand(len(batch), *output.shape)
                for output, batch in zip(outputs, batches, strict=True)
            ]
            return torch.cat(rows)[: len(x)]

        return tree_map(concatenate_rows, *map(self.program, batches))


def _create_adapter(module: nn.Module, config: ModelConfig, device: torch.device, path: Path) -> TorchAdapter:
    return TorchAdapter(module, config, device, False, f"file {compute_file_digest(path)}", published=False)


def load_torchscript(source: str, device: torch.device, trusted: bool = False) -> TorchAdapter:
    """Load a TorchScript file.

    Args:
        source: The file's path.
        device: Where the model runs.
        trusted: Whether the file may run code. It must be true. Default: false.

    Returns:
        The network. Its input range is not stated.

    Raises:
        InputError: The file is missing, is no TorchScript, or is not trusted.
    """
    path = require_existing_path(source)
    if not is_torchscript(path):
        reject_non_model_file(path)
        raise InputError(
            f"{source} is not a TorchScript file. "
            "For a state dict, use pytorch:FILE.py:FUNCTION(weights=...)."
        )
    program = read_checkpoint(path, trusted).eval()
    return _create_adapter(_SerializedProgram(program), ModelConfig(), device, path)


def _has_training_operator(program: ExportedProgram) -> bool:
    for node in program.graph.nodes:
        if "batch_norm" in str(node.target) or "dropout" in str(node.target):
            parameters = getattr(getattr(node.target, "_schema", None), "arguments", ())
            arguments = {
                parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)
            }
            if arguments.get("training") is True or arguments.get("train") is True:
                return True
    return False


def _get_batch_size_range(program: ExportedProgram, batch_size: int | torch.SymInt) -> tuple[int, int]:
    if isinstance(batch_size, int):
        return batch_size, batch_size
    expression = batch_size.node.expr
    bounds = program.range_constraints[expression]
    min_size = max(1, int(bounds.lower))
    if not expression.is_Symbol:  # such as 2 * n, which skips sizes
        return min_size, min_size
    # torch states a minimum of 2 for an unconstrained axis, and accepts 1 there.
    return 1 if min_size == 2 else min_size, int(min(bounds.upper, _UNBOUNDED))


def load_exported_program(source: str, device: torch.device, trusted: bool = False) -> TorchAdapter:
    """Load a `.pt2` file of `torch.export.save`. Batches are split and padded to the sizes that it accepts.

    Args:
        source: The file's path.
        device: Where the model runs.
        trusted: Whether the file may run code. It must be true. Default: false.

    Returns:
        The network, with the size and layout of the program's input. Its input range is not stated.

    Raises:
        InputError: The file is missing, not trusted or in training mode, or takes several inputs.
    """
    path = require_existing_path(source)
    reject_non_model_file(path)
    require_trust(trusted, f"{source} is a .pt2 archive, which")
    program = move_to_device_pass(torch.export.load(path), device)
    if _has_training_operator(program):
        raise InputError(
            f"{source} was exported in training mode. Call .eval() on the module, and export it again."
        )
    input_names = program.graph_signature.user_inputs
    if len(input_names) != 1:
        raise InputError(f"{source} takes {len(input_names)} inputs, not one batch of images.")
    shape = next(node.meta["val"].shape for node in program.graph.nodes if node.name == input_names[0])
    module = _SerializedProgram(program.module(), *_get_batch_size_range(program, shape[0]))
    return _create_adapter(module, infer_config_from_shape(shape, "nchw"), device, path)
