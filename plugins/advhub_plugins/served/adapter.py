"""A model behind the REST API of the Open Inference Protocol, as a `Network`."""

import uuid
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError
from torch import Tensor

from advhub import InputError, keys
from advhub.errors import NoGradientError
from advhub.models import Network, VjpCallback, call_foreign, infer_config_from_shape
from advhub.runtime import call_with_fixed_batch_size
from advhub_plugins.served.client import ModelClient

_INPUT_DTYPES = {"FP32": np.float32, "FP64": np.float64, "UINT8": np.uint8}
_DEFAULT_INPUT_NAME = "input-0"
_HIDDEN_LABEL_LOGIT = -10.0


class _TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int] = []


class _ModelMetadata(BaseModel):
    name: str
    versions: list[str] | None = None
    inputs: list[_TensorMetadata] | None = None
    outputs: list[_TensorMetadata] | None = None


class _OutputTensor(_TensorMetadata):
    data: list[Any]


class _InferenceResponse(BaseModel):
    id: str | None = None
    model_version: str | None = None
    outputs: list[_OutputTensor]


MessageT = TypeVar("MessageT", bound=BaseModel)
TensorT = TypeVar("TensorT", bound=_TensorMetadata)


def _parse_message(message_class: type[MessageT], content: dict[str, Any], client: ModelClient) -> MessageT:
    try:
        return message_class.model_validate(content)
    except ValidationError as error:
        details = error.errors()[0]
        field = ".".join(map(str, details["loc"]))
        raise InputError(
            f"{client.url} does not follow the Open Inference Protocol. In its response, {field}: "
            f"{details['msg']}."
        ) from None


def _select_output(outputs: Sequence[TensorT], output_name: str | None, client: ModelClient) -> TensorT:
    """Return the named output, the only one of floats, or the only one."""
    if output_name is None:
        matches = [output for output in outputs if output.datatype.startswith("FP")] or outputs
    else:
        matches = [output for output in outputs if output.name == output_name]
    if len(matches) != 1:
        names = client.quote_text(", ".join(output.name for output in outputs))
        raise InputError(
            f"{client.url} has the outputs [{names}]. Choose the class scores with output_name=, which is "
            f"{output_name!r}."
        )
    return matches[0]


class _ServedPredictor:
    """Converts between tensors and the protocol's messages."""

    def __init__(
        self,
        client: ModelClient,
        image_input: _TensorMetadata,
        output_name: str | None,
        class_count: int | None,
    ) -> None:
        self.client = client
        self.has_scores = True
        self._input = image_input
        self._output_name = output_name
        self._class_count = class_count
        self._model_version: str | None = None

    @property
    def has_batch_axis(self) -> bool:
        shape = self._input.shape
        return not (len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3)))

    def _encode_request(self, images: Tensor) -> dict[str, Any]:
        dtype = _INPUT_DTYPES[self._input.datatype]
        if dtype is np.uint8:
            images = images.round().clamp(0, 255)
        shape = images.shape if self.has_batch_axis else images.shape[1:]
        values = images.numpy().astype(dtype).ravel().tolist()
        tensor = {
            "name": self._input.name,
            "shape": list(shape),
            "datatype": self._input.datatype,
            "data": values,
        }
        request: dict[str, Any] = {"id": uuid.uuid4().hex, "inputs": [tensor]}
        if self._output_name is not None:
            request["outputs"] = [{"name": self._output_name}]
        return request

    def _decode_labels(self, labels: np.ndarray) -> Tensor:
        if not self._class_count or not np.isin(labels, range(self._class_count)).all():
            raise InputError(
                f"{self.client.url} returns class indices, such as {labels.max():g}, so it needs the "
                f"number of classes, but class_count={self._class_count}."
            )
        self.has_scores = False
        logits = torch.full((len(labels), self._class_count), _HIDDEN_LABEL_LOGIT)
        return logits.scatter(1, torch.from_numpy(labels).long(), 0)

    def _decode_output(self, output: _OutputTensor, image_count: int) -> Tensor:
        description = self.client.quote_text(f"{output.name!r} ({output.datatype}, shape {output.shape})")
        if not output.datatype.startswith(("FP", "INT", "UINT")):
            raise InputError(f"The output {description} must hold class scores or class indices.")
        mismatch = InputError(
            f"The output {description} does not hold one row for each of {image_count} images."
        )
        try:
            values = np.array(output.data, np.float32).reshape(output.shape)
            rows = values.reshape(image_count, -1)
        except (TypeError, ValueError):
            raise mismatch from None
        if image_count > 1 and len(values) != image_count:
            raise mismatch
        if output.datatype.startswith("FP"):
            return torch.from_numpy(rows)
        if rows.shape[1] > 1:
            raise InputError(f"The output {description} has several integers for each image, not one class.")
        return self._decode_labels(rows)

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        request = self._encode_request(inputs[0])
        response = _parse_message(
            _InferenceResponse, self.client.request_json("/infer", request), self.client
        )
        if response.id not in (None, request["id"]):
            raise InputError(f"{self.client.url} answered another request than that with id={request['id']}.")
        self._model_version = self._model_version or response.model_version
        if response.model_version and response.model_version != self._model_version:
            versions = self.client.quote_text(f"{self._model_version} to {response.model_version}")
            raise InputError(
                f"{self.client.url} changed its version from {versions}. Add /versions/VERSION to the URL."
            )
        output = _select_output(response.outputs, self._output_name, self.client)
        return [self._decode_output(output, len(inputs[0]))]

    def vjp(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], VjpCallback]:
        raise NoGradientError  # before the query is paid for


class ServedAdapter(Network):
    """A served model. It has no gradient.

    Args:
        predictor: Sends the requests.
        metadata: What the server states about the model.
        image_input: The input that takes the images.
        max_batch_size: The maximum number of images in a request.
    """

    framework = "served"
    is_remote = True
    execution_options = ("token_env", "max_batch_size", "rate_limit", "timeout", "retry_timeout")

    def __init__(
        self,
        predictor: _ServedPredictor,
        metadata: _ModelMetadata,
        image_input: _TensorMetadata,
        max_batch_size: int,
    ) -> None:
        super().__init__()
        shape = image_input.shape if predictor.has_batch_axis else [1, *image_input.shape]
        self.config = infer_config_from_shape(shape, "nchw")
        if image_input.datatype == "UINT8":
            self.config = self.config.model_copy(update={"input_range": (0, 255)})
        self._predictor = predictor
        self._fixed_batch_size = shape[0] if shape and shape[0] > 0 else None
        self._batch_size = self._fixed_batch_size or max_batch_size
        self._fingerprint = keys.compute_digest(predictor.client.url, metadata.model_dump())

    def has_scores(self) -> bool:
        """Return false once the server has answered with class indices."""
        return self._predictor.has_scores

    def _request_scores(self, batch: Tensor) -> Tensor:
        client = self._predictor.client
        previous_count = client.lost_response_count
        try:
            return call_foreign(self._predictor, batch)[0]
        finally:
            self.query_count += (client.lost_response_count - previous_count) * len(batch)

    def forward(self, x: Tensor) -> Tensor:
        """Return the server's class scores for `x`; see `Network`."""
        if self._fixed_batch_size:
            self.query_count += -len(x) % self._fixed_batch_size  # the padding
            return call_with_fixed_batch_size(self._fixed_batch_size, self._request_scores, x)
        return torch.cat([self._request_scores(batch) for batch in x.split(self._batch_size)])

    def compute_fingerprint(self) -> str:
        """Digest the URL and the metadata. Only a replay of real images detects other weights."""
        return self._fingerprint


def from_url(
    source: str,
    device: torch.device,
    token_env: str | None = None,
    max_batch_size: PositiveInt = 32,
    rate_limit: PositiveFloat | None = None,
    timeout: PositiveFloat = 60,
    retry_timeout: NonNegativeFloat = 120,
    input_name: str | None = None,
    datatype: Literal["FP32", "FP64", "UINT8"] | None = None,
    output_name: str | None = None,
    class_count: PositiveInt | None = None,
) -> ServedAdapter:
    """Connect to a model on an inference server, such as Triton, MLServer or KServe. It sends no image.

    Args:
        source: The URL, as `https://HOST/v2/models/NAME`, optionally followed by `/versions/VERSION`.
        device: Ignored; the model runs on the server.
        token_env: The name of the environment variable that holds a bearer token. Default: no token.
        max_batch_size: The maximum number of images in a request. Default: 32.
        rate_limit: The maximum number of requests per second. Default: no limit.
        timeout: Seconds to wait for one response. Default: 60.
        retry_timeout: Seconds for which a request is repeated while the server is unavailable. Default: 120.
        input_name: The input's name. Default: from the metadata, or else `input-0`.
        datatype: The input's type. Default: from the metadata, or else `FP32`.
        output_name: The output with the class scores. Default: the only output of floats, or the only one.
        class_count: The number of classes, for a model that returns class indices.

    Returns:
        The network.

    Raises:
        InputError: The server cannot be reached, or the model does not take one tensor of images.
    """
    client = ModelClient(source, token_env, rate_limit, timeout, retry_timeout)
    metadata = _parse_message(_ModelMetadata, client.request_json(), client)
    inputs = metadata.inputs or [_TensorMetadata(name=_DEFAULT_INPUT_NAME, datatype="FP32")]
    matches = [tensor for tensor in inputs if tensor.name == input_name] or inputs
    image_input = matches[0].model_copy(
        update={"name": input_name or matches[0].name, "datatype": datatype or matches[0].datatype}
    )
    if len(matches) > 1 or image_input.datatype not in _INPUT_DTYPES:
        signature = client.quote_text(", ".join(f"{tensor.name}: {tensor.datatype}" for tensor in inputs))
        raise InputError(
            f"{client.url} must take one tensor of images, as {', '.join(_INPUT_DTYPES)}, but its inputs are "
            f"({signature}). If it accepts one, state input_name= and datatype=."
        )
    if metadata.outputs:
        _select_output(metadata.outputs, output_name, client)
    predictor = _ServedPredictor(client, image_input, output_name, class_count)
    return ServedAdapter(predictor, metadata, image_input, max_batch_size)
