"""The state from which a training resumes, and its file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from advhub.errors import InputError
from advhub.results.paths import write_atomic
from advhub.training.validation import EpochRecord

CHECKPOINT_FILE = "checkpoint.safetensors"

_TENSOR_FIELDS = ("weights", "optimizer_state", "best_weights")
_JSON_KEY = "json"


@dataclass
class TrainingState:
    """All that the next update depends on. Random numbers are derived from the seed and `step`.

    Attributes:
        identity: The settings and digests that must be the same for the training to resume.
        step: The number of finished updates.
        loss_sum: The sum of the first process's losses in the current epoch.
        records: One row of the learning curve for each finished epoch.
        best_epoch: The epoch of `best_weights`, from 1; 0 before any has finished.
        stop_reason: Why the training ended early, or an empty string.
        weights: `Trainer.get_weights` at the last checkpoint.
        optimizer_state: `Trainer.get_optimizer_state` at the last checkpoint.
        best_weights: The weights with the highest `selection_accuracy`.
    """

    identity: dict[str, Any]
    step: int = 0
    loss_sum: float = 0.0
    records: list[EpochRecord] = field(default_factory=list)
    best_epoch: int = 0
    stop_reason: str = ""
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def write_checkpoint(directory: Path, state: TrainingState) -> None:
    """Replace the checkpoint in the local or remote `directory` by `state`, atomically and without pickle."""
    values = {name: value for name, value in vars(state).items() if name not in _TENSOR_FIELDS}
    tensors = {
        f"{section}.{name}": tensor.clone()  # safetensors refuses a tensor that occurs twice
        for section in _TENSOR_FIELDS
        for name, tensor in getattr(state, section).items()
    }
    tensors[_JSON_KEY] = torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)
    write_atomic(directory / CHECKPOINT_FILE, safetensors.torch.save(tensors))


def read_checkpoint(directory: Path, identity: dict[str, Any]) -> TrainingState | None:
    """Read the checkpoint of the same training.

    Args:
        directory: The output directory.
        identity: See `TrainingState`.

    Returns:
        The state, or `None` if there is no checkpoint.

    Raises:
        InputError: The file is damaged, or belongs to another training.
    """
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        return None
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        state = TrainingState(**json.loads(tensors.pop(_JSON_KEY).numpy().tobytes()))
        for key, tensor in tensors.items():
            section, _, name = key.partition(".")
            getattr(state, section)[name] = tensor
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error!r}. Choose another out.") from None
    differences = [
        name.removesuffix(" digest")
        if name.endswith(" digest")
        else f"{name} ({state.identity.get(name)} against {value})"
        for name, value in identity.items()
        if state.identity.get(name) != value
    ]
    if differences:
        raise InputError(
            f"out={directory} holds another training, which differs in {', '.join(differences)}. To resume "
            "it, repeat its settings and its initial weights. Otherwise choose another directory."
        )
    return state
