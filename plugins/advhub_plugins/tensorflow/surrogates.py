"""Variants and inner models of a TensorFlow model, for attacks on a model with masked gradients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advhub.models import (
    ModelConfig,
    Network,
    NetworkOutput,
    SurrogateKind,
    compute_projected_gradient,
    expecting,
    resize_images,
)
from advhub_plugins.tensorflow.graph_rewrite import SATURATING_OPERATIONS, OperationRewrite
from advhub_plugins.tensorflow.keras_layers import get_named_layers, intercept_layers, list_sublayers
from advhub_plugins.tensorflow.proposals import call_in_fixed_batches
from advhub_plugins.tensorflow.runtime import tf, to_torch

if TYPE_CHECKING:
    from advhub_plugins.tensorflow.adapter import TensorFlowAdapter

_ROUNDING_OPERATIONS = ("Round", "Rint", "Floor", "Ceil", "Sign")
_DETACHING_OPERATIONS = ("StopGradient", "PreventGradient")
# A candidate whose gradient is at least this similar to the model's adds nothing to an attack.
_MAX_GRADIENT_COSINE = 0.99
# The same for the relative distance between the logits.
_MAX_EQUAL_LOGIT_DISTANCE = 0.01
_MAX_INNER_MODEL_COUNT = 4
# An inner model must predict the model's class for this fraction of the images.
_MIN_PREDICTION_AGREEMENT = 0.5
# The input of an inner model counts as being in the model's own range below this relative distance.
_MAX_SAME_RANGE_DISTANCE = 0.5


def _get_quantized_tensor(operation: Any, inputs: Sequence[Any]) -> Any | None:
    """Return the float tensor that `operation` converts back from an integer type, if it does."""
    if (
        operation.type != "Cast"
        or not operation.outputs[0].dtype.is_floating
        or not inputs[0].dtype.is_integer
    ):
        return None
    producer = inputs[0].op if tf.is_symbolic_tensor(inputs[0]) else None
    while producer is not None and producer.type == "Identity":
        producer = producer.inputs[0].op
    if producer is None or producer.type != "Cast" or not producer.inputs[0].dtype.is_floating:
        return None
    return producer.inputs[0]


def _masks_gradient(operation: Any) -> bool:
    if operation.type in _ROUNDING_OPERATIONS + _DETACHING_OPERATIONS:
        return bool(operation.outputs[0].dtype.is_floating)
    return _get_quantized_tensor(operation, operation.inputs) is not None


def _pass_gradient_through(operation: Any, inputs: Sequence[Any]) -> Any | None:
    """Keep the value of a rounding or detaching operation, and give it the gradient of the identity."""
    if operation.type in _DETACHING_OPERATIONS:
        return tf.identity(inputs[0])
    source = _get_quantized_tensor(operation, inputs)
    if source is not None:
        value = tf.cast(inputs[0], operation.outputs[0].dtype)
        source = tf.cast(source, value.dtype)
    elif operation.type in _ROUNDING_OPERATIONS and inputs[0].dtype.is_floating:
        source = inputs[0]
        value = getattr(tf.raw_ops, operation.type)(x=source)
    else:
        return None
    return tf.stop_gradient(value) + (source - tf.stop_gradient(source))


def _saturates_class_scores(operation: Any, output_count: int) -> bool:
    if operation.type not in SATURATING_OPERATIONS or not operation.outputs[0].shape.rank:
        return False
    shape = operation.outputs[0].shape
    if operation.type.endswith("Softmax"):
        return bool(shape.rank == 2 or shape[-1] == output_count)
    return bool(shape.rank <= 2 and (shape.rank == 1 or shape[-1] in (1, output_count)))


def _temper_activation(output_count: int, operation: Any, inputs: Sequence[Any]) -> Any | None:
    """Compress an activation's input logarithmically, which keeps the order of the classes at any scale."""
    if not _saturates_class_scores(operation, output_count):
        return None
    logits = tf.cast(inputs[0], tf.float32)
    if operation.type.endswith("Softmax"):
        logits -= tf.reduce_max(logits, -1, keepdims=True)
        tempered = getattr(tf.raw_ops, operation.type)(logits=tf.asinh(logits))
    elif operation.type == "Tanh":
        tempered = tf.tanh(tf.asinh(logits) / 2)
    else:
        tempered = tf.sigmoid(tf.asinh(logits))
    return tf.cast(tempered, inputs[0].dtype)


class _Surrogate(Network):
    """A network with the input format of `adapter`, defined by a function that returns its output."""

    framework = "tensorflow"

    def __init__(
        self, adapter: "TensorFlowAdapter", compute_output: Callable[[Tensor], NetworkOutput]
    ) -> None:
        super().__init__()
        self.config = adapter.config.model_copy(update={"output": None, "output_key": None})
        self.device = adapter.device
        self._compute_output = compute_output

    def forward(self, x: Tensor) -> Tensor:
        return self._compute_output(x).scores

    def recover_logits(self, x: Tensor) -> NetworkOutput:
        return self._compute_output(x)


def _make_rewritten_surrogate(
    adapter: "TensorFlowAdapter", kind: SurrogateKind, rewrite: OperationRewrite
) -> Network:
    def run_rewritten_graph(batch: Tensor) -> NetworkOutput:
        trace = adapter.proposal_runner.get_trace(kind, adapter.compute_scores, [batch], rewrite)
        if trace is None:
            return adapter.recover_logits(batch)
        return trace([batch]).output

    return _Surrogate(adapter, partial(call_in_fixed_batches, adapter.batch_size, run_rewritten_graph))


def _compute_centered_logits(network: Network, x: Tensor) -> Tensor:
    output = network.recover_logits(x)
    logits = (output.scores if output.logits is None else output.logits).reshape(len(x), -1)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    return logits - logits.mean(1, keepdim=True)


def _compute_gradient(network: Network, x: Tensor) -> Tensor:
    return (
        compute_projected_gradient(partial(_compute_centered_logits, network), x)
        .nan_to_num(0, 0, 0)
        .flatten(1)
    )


def _has_new_gradient(candidate: Network, model_gradient: Tensor, x: Tensor) -> bool:
    gradient = _compute_gradient(candidate, x).double()
    cosines = torch.cosine_similarity(gradient, model_gradient.double(), eps=1e-100)
    return bool((gradient.any(1) & (cosines < _MAX_GRADIENT_COSINE)).any())


@torch.no_grad()
def _has_new_logits(candidate: Network, model: Network, x: Tensor) -> bool:
    model_logits = _compute_centered_logits(model, x)
    distance = (_compute_centered_logits(candidate, x) - model_logits).norm()
    return bool(distance > _MAX_EQUAL_LOGIT_DISTANCE * model_logits.norm())


def _fit_input_conversion(
    x: Tensor, inner_input: Tensor, is_channels_last: bool
) -> Callable[[Tensor], Tensor] | None:
    """Return the resizing and the per-channel affine map that best turn `x` into `inner_input`.

    That keeps a model's preprocessing, and leaves out whatever else precedes its inner model.
    """
    if x.ndim != 4 or inner_input.ndim != 4:
        return (lambda images: images) if x.shape == inner_input.shape else None
    spatial_axes = (1, 2) if is_channels_last else (2, 3)
    inner_size = (inner_input.shape[spatial_axes[0]], inner_input.shape[spatial_axes[1]])
    keeps_size = inner_size == (x.shape[spatial_axes[0]], x.shape[spatial_axes[1]])

    def resize_batch(images: Tensor) -> Tensor:
        if keeps_size:
            return images
        if is_channels_last:
            return resize_images(images.permute(0, 3, 1, 2), inner_size).permute(0, 2, 3, 1)
        return resize_images(images, inner_size)

    source = resize_batch(x)
    if source.shape != inner_input.shape:
        return None
    if (inner_input - source).norm() <= _MAX_SAME_RANGE_DISTANCE * (source - source.mean()).norm():
        return resize_batch
    axes = (0, *spatial_axes)
    source_mean = source.mean(axes, keepdim=True)
    covariance = ((source - source_mean) * inner_input).mean(axes, keepdim=True)
    scale = covariance / source.var(axes, correction=0, keepdim=True).clamp_min(1e-12)
    shift = inner_input.mean(axes, keepdim=True) - scale * source_mean
    return lambda images: resize_batch(images) * scale + shift


class SurrogateFactory:
    """Finds the surrogates of one adapter, and keeps its inner models' traces between attacks."""

    def __init__(self) -> None:
        self._inner_adapters: dict[str, TensorFlowAdapter] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_inner_adapters": {}}

    def find_surrogates(self, adapter: "TensorFlowAdapter", x: Tensor) -> dict[str, Network]:
        """Build the surrogates that differ from the model on real images.

        Args:
            adapter: The model.
            x: Real images in its input format.

        Returns:
            The surrogates, by a name that starts with a `SurrogateKind`.
        """
        with expecting():
            model_gradient = _compute_gradient(adapter, x)
            variants = {
                name: variant
                for name, variant in self._build_graph_variants(adapter, x).items()
                if _has_new_gradient(variant, model_gradient, x)
            }
            inner_models = (
                (name, inner_model)
                for name, inner_model in self._build_inner_models(adapter, x).items()
                if _has_new_logits(inner_model, adapter, x)
                or _has_new_gradient(inner_model, model_gradient, x)
            )
            return variants | dict(islice(inner_models, _MAX_INNER_MODEL_COUNT))

    def _build_graph_variants(self, adapter: "TensorFlowAdapter", x: Tensor) -> dict[str, Network]:
        with torch.no_grad():
            output = adapter.recover_logits(x)
        batch = x.new_zeros(adapter.batch_size or len(x), *x.shape[1:])  # only its shape is read
        runner = adapter.proposal_runner
        trace = None if runner.mutates_state else runner.get_trace("scores", adapter.compute_scores, [batch])
        if trace is None:
            return {}
        rewrites: dict[SurrogateKind, OperationRewrite] = {}
        if any(map(_masks_gradient, trace.operations)):
            rewrites[SurrogateKind.UNMASKED] = _pass_gradient_through
        output_count = output.scores.numel() // len(x)
        activation_count = sum(
            _saturates_class_scores(operation, output_count) for operation in trace.operations
        )
        # A single activation whose logits reproduce the output hides nothing.
        if activation_count > 1 or (activation_count == 1 and not _are_logits_exact(output)):
            rewrites[SurrogateKind.TEMPERED] = partial(_temper_activation, output_count)
        return {
            kind.value: _make_rewritten_surrogate(adapter, kind, rewrite)
            for kind, rewrite in rewrites.items()
        }

    def _build_inner_models(self, adapter: "TensorFlowAdapter", x: Tensor) -> dict[str, Network]:
        composite_layers = {
            name: layer for name, layer in get_named_layers(adapter.model).items() if list_sublayers(layer)
        }
        if not composite_layers:
            return {}
        first_inputs: dict[str, Any] = {}

        def record_first_input(name: str, inputs: Sequence[Any], output: Any) -> Any:
            if inputs and tf.is_tensor(inputs[0]) and not tf.is_symbolic_tensor(inputs[0]):
                is_image_batch = inputs[0].shape.rank == x.ndim and inputs[0].shape[0] >= len(x)
                has_class_scores = not tf.is_tensor(output) or output.shape.rank <= 2
                is_candidate = is_image_batch and has_class_scores
                first_inputs.setdefault(
                    name, tf.cast(inputs[0][: len(x)], tf.float32) if is_candidate else None
                )
            return output

        with intercept_layers(composite_layers, record_first_input), torch.no_grad():
            adapter(x)
        with torch.no_grad():
            model_logits = _compute_centered_logits(adapter, x)
        surrogates: dict[str, Network] = {}
        for name, layer in composite_layers.items():
            if name not in first_inputs and layer.built and hasattr(layer, "predict"):
                inner_input = x  # a model that is called inside a `tf.function`, where no hook runs
            elif first_inputs.get(name) is not None:
                (inner_input,) = to_torch([first_inputs[name]], adapter.device)
            else:
                continue
            surrogate = self._make_inner_surrogate(adapter, name, layer, x, inner_input)
            if surrogate is not None and _agrees_with_model(surrogate, model_logits, x):
                surrogates[f"{SurrogateKind.SUBMODULE} {name}"] = surrogate
        return surrogates

    def _make_inner_surrogate(
        self, adapter: "TensorFlowAdapter", name: str, layer: Any, x: Tensor, inner_input: Tensor
    ) -> Network | None:
        convert_input = _fit_input_conversion(x, inner_input, is_channels_last=x.shape[-1] in (1, 3))
        if convert_input is None:
            return None
        if name not in self._inner_adapters or self._inner_adapters[name].model is not layer:
            self._inner_adapters[name] = type(adapter)(layer, ModelConfig(), adapter.device)
        inner_adapter = self._inner_adapters[name]
        return _Surrogate(adapter, lambda images: inner_adapter.recover_logits(convert_input(images)))


def _are_logits_exact(output: NetworkOutput) -> bool:
    if output.logits is None:
        return False
    expected = output.logits.sigmoid() if output.activation == "sigmoid" else output.logits.softmax(-1)
    actual = output.scores.exp() if output.activation == "log_softmax" else output.scores
    return torch.allclose(actual, expected, rtol=0, atol=2e-2)


def _agrees_with_model(candidate: Network, model_logits: Tensor, x: Tensor) -> bool:
    # A layer that is no classifier rejects the images with an exception type of its own choice.
    with suppress(ValueError, TypeError, tf.errors.InvalidArgumentError), torch.no_grad():
        logits = _compute_centered_logits(candidate, x)
        if logits.shape == model_logits.shape:
            agreement = (logits.argmax(1) == model_logits.argmax(1)).float().mean()
            return bool(agreement >= _MIN_PREDICTION_AGREEMENT)
    return False
