"""A function of NumPy arrays, or an ONNX file, as a `Network`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import InputError, keys
from advhub.errors import NoGradientError
from advhub.file_digests import compute_file_digest
from advhub.models import (
    ModelConfig,
    Network,
    VjpCallback,
    call_foreign,
    import_object,
    infer_config_from_shape,
    require_existing_path,
)
from advhub.runtime import call_with_fixed_batch_size
from advhub.state_digest import compute_state_digest

_ONNX_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
}
# A serialized `external_data` entry: the key "location", then the value's length as a varint.
_EXTERNAL_DATA_PATTERN = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")


@dataclass(frozen=True)
class _NumpyPredictor:
    function: Callable[[Any], Any]

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        scores = np.asarray(self.function(inputs[0].numpy().copy()))
        if scores.dtype.kind != "f":
            raise InputError(
                f"The model returned {scores.dtype}, not scores. Return probabilities or logits for each "
                "class, as predict_proba does."
            )
        return [torch.from_numpy(scores.astype(np.float32))]

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        def refuse_gradient(_gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            raise NoGradientError  # an ensemble would hide a silent zero

        return self.forward(inputs), refuse_gradient


class NumpyAdapter(Network):
    """A function from an array of images to class scores. It has no gradient.

    Args:
        framework: The name shown in reports.
        function: The function.
        config: The input format that its source states.
        file_digest: A digest of the files that define it. Default: the function's state is digested.
        batch_size: The only batch size that it accepts. Default: any.
    """

    def __init__(
        self,
        framework: str,
        function: Callable[[Any], Any],
        config: ModelConfig,
        file_digest: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.framework = framework
        self.config = config
        self._predictor = _NumpyPredictor(function)
        self._file_digest = file_digest
        self._batch_size = batch_size

    def forward(self, x: Tensor) -> Tensor:
        """Return the function's class scores for `x`; see `Network`."""
        return call_with_fixed_batch_size(
            self._batch_size, lambda batch: call_foreign(self._predictor, batch)[0], x
        )

    def compute_fingerprint(self) -> str | None:
        """Digest the model's files, or the function's current code and state; see `Network`."""
        return self._file_digest or compute_state_digest(self._predictor.function)


def from_function(source: Any, device: torch.device) -> NumpyAdapter:
    """Load a function from a float32 array of images to class scores.

    Args:
        source: The function, or its name as `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
        device: Ignored; the function runs on the CPU.

    Returns:
        The network.

    Raises:
        InputError: `source` names no function.
    """
    return NumpyAdapter("numpy", import_object(source) if isinstance(source, str) else source, ModelConfig())


def _list_external_data_files(path: Path) -> list[Path]:
    """List the weight files that an ONNX file names. Parsing it fully would need the `onnx` package."""
    contents = path.read_bytes()
    names = set()
    for match in _EXTERNAL_DATA_PATTERN.finditer(contents):
        length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(match[1]))
        names.add(contents[match.end() : match.end() + length].decode(errors="replace"))
    return [path.parent / name for name in sorted(names)]


def from_onnx(source: str, device: torch.device, output_name: str | None = None) -> NumpyAdapter:
    """Load an ONNX file.

    Args:
        source: The file's path.
        device: Ignored; the model runs on the CPU.
        output_name: The output that holds the class scores. Default: the only output of floats.

    Returns:
        The network.

    Raises:
        InputError: The file is missing, does not take one batch of images, or has no unique output of scores.
    """
    import onnxruntime

    path = require_existing_path(source)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # other frameworks need the cores
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = session.get_inputs()
    if len(inputs) != 1 or inputs[0].type not in _ONNX_DTYPES:
        signature = ", ".join(f"{node.name}: {node.type}" for node in inputs)
        raise InputError(f"{source} must take one batch of images, as floats or uint8, not ({signature}).")
    output_names = [node.name for node in session.get_outputs()]
    float_output_names = [
        node.name for node in session.get_outputs() if re.match(r"tensor\((float|double)", node.type)
    ]
    if output_name is None and len(float_output_names) == 1:
        output_name = float_output_names[0]
    if output_name not in output_names:
        raise InputError(
            f"{source} has the outputs {', '.join(output_names)}. Choose the scores with output_name=, which "
            f"is {output_name!r}."
        )
    dtype = _ONNX_DTYPES[inputs[0].type]

    def predict_scores(x: Any) -> Any:
        pixels = (x.round() if dtype is np.uint8 else x).astype(dtype)
        return session.run([output_name], {inputs[0].name: pixels})[0]

    shape = inputs[0].shape
    file_digests = [
        compute_file_digest(file) for file in (path, *_list_external_data_files(path)) if file.is_file()
    ]
    return NumpyAdapter(
        "onnx",
        predict_scores,
        infer_config_from_shape(shape, "nchw"),
        keys.compute_digest(file_digests),
        shape[0] if shape and isinstance(shape[0], int) and shape[0] > 0 else None,
    )
