"""Reads PyTorch files without running their code, unless they are trusted."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from advhub import InputError
from advhub.models import reject_non_model_file, require_trust, summarize_error

# Training scripts store their arguments and metrics beside the weights.
_METADATA_GLOBALS = (
    "argparse.Namespace",
    "datetime.datetime",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
)
_ZIP_SIGNATURE = b"PK\x03\x04"
_PICKLE_SIGNATURE = b"\x80"
# The member that identifies another format's zip archive, and how to load that format.
_FOREIGN_ARCHIVES = {
    "archive_format": "a torch.export archive. Load it as pt2:{path}",
    "model.weights.h5": "a Keras model. Load it as keras:{path}",
}


class _IgnoredMetadata:
    """Replaces each of `_METADATA_GLOBALS` in an untrusted file, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _list_archive_members(path: Path) -> set[str]:
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}


def is_torchscript(path: Path) -> bool:
    """Return whether the file `path` is a TorchScript archive."""
    return "constants.pkl" in _list_archive_members(path)


def read_checkpoint(path: Path, trusted: bool) -> Any:
    """Read a file of `torch.save`, `torch.jit.save` or safetensors onto the CPU.

    Args:
        path: An existing file. Its content determines the format.
        trusted: Whether the file may run code.

    Returns:
        The stored object. Without trust, training arguments, paths and NumPy values are placeholders.

    Raises:
        InputError: The file has another format, or needs trust.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory. Name the weights file in it.")
    reject_non_model_file(path)
    with path.open("rb") as file:
        header = file.read(9)
    if header[8:] == b"{":  # the JSON header after its length
        try:
            return load_file(path)
        except Exception as error:
            raise InputError(f"safetensors cannot read {path}: {summarize_error(error)}") from error
    if is_torchscript(path):
        return _read_torchscript(path, trusted)
    _validate_pickle_container(path, header)
    try:
        with torch.serialization.safe_globals([(_IgnoredMetadata, name) for name in _METADATA_GLOBALS]):
            return torch.load(path, "cpu", weights_only=not trusted)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that cannot be imported ({summarize_error(error)}). Make that code "
            "importable, or save the state dict and load it with pytorch:FILE.py:FUNCTION(weights=...)."
        ) from error
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError):
            require_trust(trusted, f"{path} holds Python objects other than tensors. Such a pickle")
        raise InputError(f"torch.load cannot read {path}: {summarize_error(error)}") from error


def _read_torchscript(path: Path, trusted: bool) -> Any:
    require_trust(trusted, f"{path} is TorchScript, which")
    if not hasattr(torch.jit, "load"):
        raise InputError(
            f"{path} is TorchScript, which torch {torch.__version__} no longer reads. "
            "Save the model with torch.export, or run: pip install 'torch<2.15'"
        )
    return torch.jit.load(path, "cpu")


def _validate_pickle_container(path: Path, header: bytes) -> None:
    """Name the cause if `torch.save` did not write the file, since trusting it could not help."""
    if header.startswith(_PICKLE_SIGNATURE):
        return
    members = _list_archive_members(path)
    if header.startswith(_ZIP_SIGNATURE) and not members:
        raise InputError(
            f"{path} is a zip archive that lacks its end, as after an interrupted save or download. "
            f"It has {path.stat().st_size:,} bytes."
        )
    if "data.pkl" in members:
        return
    for member, description in _FOREIGN_ARCHIVES.items():
        if member in members:
            raise InputError(f"{path} is {description.format(path=path)}.")
    raise InputError(f"{path} was not written by torch.save or safetensors: it starts with {header[:8]!r}.")
