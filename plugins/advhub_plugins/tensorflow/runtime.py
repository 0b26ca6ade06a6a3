"""Imports TensorFlow without its start-up log, selects its device, and exchanges tensors with torch."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_STDERR_DESCRIPTOR = 2


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Discard TensorFlow's start-up messages, which ignore its log level and bypass `sys.stderr`."""
    sys.stderr.flush()
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("w") as null_file:
            os.dup2(null_file.fileno(), _STDERR_DESCRIPTOR)
            yield
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)


def _import_tensorflow() -> Any:
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # faster, but off by default on some CPUs
        if find_spec("triton"):  # torch imports it lazily, and it can crash when imported after TensorFlow
            with suppress(ImportError):
                import_module("triton")
    with _suppress_native_stderr():
        tensorflow = import_module("tensorflow")
        for gpu in tensorflow.config.list_physical_devices("GPU"):
            # RuntimeError: TensorFlow is initialized already. ValueError: the GPU has virtual devices.
            with suppress(RuntimeError, ValueError):
                tensorflow.config.experimental.set_memory_growth(gpu, True)
        tensorflow.config.list_logical_devices()
    return tensorflow


tf = _import_tensorflow()
keras: Any = import_module("keras")


def resolve_device(device: torch.device) -> torch.device:
    """Select the device on which TensorFlow computes.

    DLPack carries only a device index, which TensorFlow reads as that of a logical GPU and torch as a CUDA
    ordinal. They denote the same GPU only if TensorFlow neither hides nor splits one.

    Args:
        device: The requested device.

    Returns:
        `device`, with an index, if both frameworks number the GPUs identically. Otherwise the CPU.
    """
    if device.type != "cuda":
        return torch.device("cpu")
    gpu_counts = {
        len(tf.config.list_physical_devices("GPU")),
        len(tf.config.get_visible_devices("GPU")),
        len(tf.config.list_logical_devices("GPU")),
    }
    if gpu_counts != {torch.cuda.device_count()}:
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def device_scope(device: torch.device) -> AbstractContextManager[Any]:
    """Place TensorFlow's operations on a device, in full float32.

    Args:
        device: A result of `resolve_device`.

    Returns:
        A context manager. For a GPU, TensorFlow's process-wide TF32 switch is turned off and stays off,
        since a suspended graph outlives the block.
    """
    if device.type == "cuda":
        tf.config.experimental.enable_tensor_float_32_execution(False)
    scope: AbstractContextManager[Any] = tf.device(
        f"/GPU:{device.index}" if device.type == "cuda" else "/CPU:0"
    )
    return scope


def from_torch(tensors: Sequence[Tensor]) -> list[Any]:
    """Share torch tensors with TensorFlow, without a copy.

    Args:
        tensors: Contiguous, 64-byte aligned tensors with no pending CUDA work, as `call_foreign` passes them.

    Returns:
        TensorFlow tensors on the same devices.
    """
    return [tf.experimental.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)) for tensor in tensors]


def to_torch(tensors: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Copy TensorFlow tensors to torch.

    A copy is needed because a result may alias a constant or an input, and torch may write to it in place.

    Args:
        tensors: Eager TensorFlow tensors.
        device: The device of the copies.

    Returns:
        Tensors that own their memory.
    """
    # `to_dlpack` returns only after the TensorFlow device has finished computing the tensor.
    views = [torch.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor)) for tensor in tensors]
    copies = [view.to(device, copy=True) for view in views]
    if device.type == "cuda":
        # The copies are asynchronous, and TensorFlow reuses a buffer as soon as its view is released.
        torch.cuda.current_stream(device).synchronize()
    return copies
