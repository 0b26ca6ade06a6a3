"""Loads TensorFlow models from files. A file's input range is never guessed."""

from pathlib import Path
from typing import Any

import torch

from advhub import InputError
from advhub.models import compute_file_digest, infer_config_from_shape, require_existing_path, require_trust
from advhub_plugins.tensorflow.adapter import TensorFlowAdapter, convert_pixels
from advhub_plugins.tensorflow.keras_files import load_keras_file
from advhub_plugins.tensorflow.loaders import from_object, require_tensorflow_backend
from advhub_plugins.tensorflow.runtime import device_scope, resolve_device, tf

_SAVED_MODEL_FILE = "saved_model.pb"


def from_keras(
    source: str, device: torch.device, trusted: bool = False, custom_objects: Any = None
) -> TensorFlowAdapter:
    """Load a `.keras` or `.h5` file. Files of Keras 2 are read by tf-keras if that is installed.

    Args:
        source: The path of the file. A SavedModel directory is accepted too.
        device: The requested device.
        trusted: Whether code in the file, such as a Lambda layer, may run. Default: false.
        custom_objects: The custom layers and functions that the file names: a dictionary by name, a list or
            a single one. Each may be written as FILE.py:NAME or MODULE:NAME. Default: none.

    Returns:
        The model, with the size, channels and layout of its declared input.

    Raises:
        InputError: The file is missing, holds no model, or needs `trusted`, `custom_objects` or tf-keras.
    """
    require_tensorflow_backend()
    path = require_existing_path(source)
    if path.name == _SAVED_MODEL_FILE or (path / _SAVED_MODEL_FILE).is_file():
        return from_saved_model(source, device, trusted)
    with device_scope(resolve_device(device)):
        return from_object(load_keras_file(path, trusted, custom_objects), device)


class _ServingFunction:
    """The serving signature of a SavedModel, as a function of one float32 batch."""

    def __init__(self, directory: Path) -> None:
        self._file_digest = compute_file_digest(directory)
        self._saved_model = tf.saved_model.load(str(directory))  # the signature does not own its variables
        signatures = dict(self._saved_model.signatures)
        names = [name for name in ("serving_default", "serve") if name in signatures] or list(signatures)
        if not names or (len(names) > 1 and names[0] not in ("serving_default", "serve")):
            raise InputError(
                f"{directory} has no signature called serving_default or serve. Its signatures: {names}."
            )
        self._signature = signatures[names[0]]
        input_specs = self._signature.structured_input_signature[1]
        if len(input_specs) != 1:
            raise InputError(f"{directory} takes the inputs {sorted(input_specs)}, not one batch of images.")
        ((self._input_name, self.input_spec),) = input_specs.items()
        if self.input_spec.dtype == tf.string:
            raise InputError(
                f"The input {self._input_name!r} of {directory} has dtype string. Export the model with a "
                "signature that takes pixels, not encoded files."
            )

    def __call__(self, x: Any) -> Any:
        return self._signature(**{self._input_name: convert_pixels(x, self.input_spec.dtype)})

    def get_digest_state(self) -> str:
        """Return the digest of the files as they were loaded; nothing else refers to the loaded graph."""
        return self._file_digest


def from_saved_model(source: str, device: torch.device, trusted: bool = False) -> TensorFlowAdapter:
    """Load a SavedModel, and call its signature `serving_default`, `serve` or its only one.

    Args:
        source: The directory, or the `saved_model.pb` in it.
        device: The requested device.
        trusted: Must be true, because a graph can read and write files. Default: false.

    Returns:
        The model, with the size, channels and layout of the signature's input.

    Raises:
        InputError: `trusted` is false, or the path holds no SavedModel with a signature for one image batch.
    """
    path = require_existing_path(source)
    directory = path.parent if path.name == _SAVED_MODEL_FILE else path
    if not any((directory / name).is_file() for name in (_SAVED_MODEL_FILE, "saved_model.pbtxt")):
        raise InputError(
            f"{source} is not a directory with a {_SAVED_MODEL_FILE}. "
            "For a .keras or .h5 file, write keras:FILE."
        )
    require_trust(trusted, f"{source} is a SavedModel, which")
    device = resolve_device(device)
    with device_scope(device):
        function = _ServingFunction(directory)
    shape = function.input_spec.shape
    lengths = shape.as_list() if shape.rank else [None]
    return TensorFlowAdapter(
        function, infer_config_from_shape(lengths, "nhwc"), device, batch_size=lengths[0]
    )
