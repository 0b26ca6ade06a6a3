"""A Keras model or a TensorFlow callable as a `Network`."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import InputError, keys
from advhub.errors import make_unknown_name_error
from advhub.models import (
    INPUT_OF,
    AffineIntervention,
    LayerInfo,
    ModelConfig,
    Network,
    NetworkOutput,
    call_foreign,
)
from advhub.runtime import call_with_fixed_batch_size, get_current_context
from advhub_plugins.tensorflow.backward_sites import visit_layer_sites
from advhub_plugins.tensorflow.keras_layers import (
    get_named_layers,
    intercept_layers,
    is_keras_layer,
    is_weighted_layer,
    uses_channels_first,
)
from advhub_plugins.tensorflow.model_state import compute_model_digest
from advhub_plugins.tensorflow.proposals import Proposal, ProposalRunner, call_in_fixed_batches
from advhub_plugins.tensorflow.runtime import tf
from advhub_plugins.tensorflow.surrogates import SurrogateFactory
from advhub_plugins.tensorflow.vjp import EagerVjp, TensorFunction


def convert_pixels(x: Any, dtype: Any) -> Any:
    """Convert the tensor `x` to `dtype`. An integer type is rounded to, since a cast would truncate."""
    return tf.cast(tf.round(x) if tf.as_dtype(dtype).is_integer else x, dtype)


def _select_scores(output: Any, output_key: str | None) -> Any:
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, list | tuple) else [output]))
    tensors = {
        str(key): tf.convert_to_tensor(value)
        for key, value in output.items()
        if tf.is_tensor(value) or isinstance(value, np.ndarray)
    }
    # An exported model often adds the predicted index or class name.
    float_keys = [key for key, tensor in tensors.items() if tensor.dtype.is_floating]
    default_keys = float_keys or list(tensors)
    key = output_key or (default_keys[0] if len(default_keys) == 1 else "logits")
    if key not in tensors:
        shapes = ", ".join(f"{name!r} with shape {tensor.shape}" for name, tensor in tensors.items())
        raise InputError(
            f"The model returns {shapes or 'no tensor'}. Choose the class scores with output_key=, which is "
            f"{output_key!r}."
        )
    return tf.cast(tensors[key], tf.float32)


class TensorFlowAdapter(Network):
    """Calls the user's model eagerly for predictions, and traced graphs of it for proposals.

    Args:
        model: A Keras model, which is called with `training=False`, or a callable. It is not copied, so
            later changes to it take effect.
        config: The input format that its source states.
        device: A result of `resolve_device`.
        is_pretrained: Whether it is a published architecture that a hub loader built.
        batch_size: The only batch size that it accepts, or `None` if it accepts any.

    Attributes:
        model: The user's model.
        proposal_runner: Holds its traced graphs.
    """

    framework = "tensorflow"
    has_backward_sites = True

    def __init__(
        self,
        model: Any,
        config: ModelConfig,
        device: torch.device,
        is_pretrained: bool = False,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.device = device
        self.is_deterministic_pretrained = is_pretrained
        self.batch_size = batch_size
        self.proposal_runner = ProposalRunner(model, device, bool(config.fixed_size), is_pretrained)
        self._surrogate_factory = SurrogateFactory()
        self._output_key: str | None = None

    def select_output(self, key: str) -> None:
        """Use the output with the index or name `key` as the class scores."""
        if key != self._output_key:
            self._output_key = key
            self.proposal_runner.clear_traces()

    def compute_scores(self, inputs: Sequence[Any], training: bool = False) -> list[Any]:
        """Call the unmodified model.

        Args:
            inputs: TensorFlow tensors, of which the first is the images.
            training: The mode of a Keras model. Default: false.

        Returns:
            A list with the model's real output, in float32.

        Raises:
            InputError: The model has several outputs, and `output_key` names none of them.
        """
        x = inputs[0]
        if not is_keras_layer(self.model):
            return [_select_scores(self.model(x), self._output_key)]
        declared_inputs = getattr(self.model, "inputs", None)
        if (
            isinstance(declared_inputs, list)
            and declared_inputs
            and tf.as_dtype(declared_inputs[0].dtype).is_integer
        ):
            x = convert_pixels(x, declared_inputs[0].dtype)
        return [_select_scores(self.model(x, training=training), self._output_key)]

    def _select_batch_size(self, x: Tensor) -> int | None:
        """Pad a single image for an eager call of a hub model, whose rows are independent.

        On some CPUs, oneDNN's convolution takes hundreds of times longer for one image than for two.
        """
        is_eager_hub_call = self.is_deterministic_pretrained and not get_current_context().is_proposal
        return 2 if is_eager_hub_call and x.is_cpu and len(x) == 1 else self.batch_size

    def forward(self, x: Tensor) -> Tensor:
        """Return the output of the unmodified model, called eagerly, for the images `x`."""
        backend = EagerVjp(self.compute_scores, self.device)
        return call_with_fixed_batch_size(
            self._select_batch_size(x), lambda batch: call_foreign(backend, batch)[0], x
        )

    def recover_logits(self, x: Tensor) -> NetworkOutput:
        """Return the output for the images `x` with its logits; in a proposal, from a verified graph."""
        return call_in_fixed_batches(
            self._select_batch_size(x),
            lambda batch: self._run_function("scores", self.compute_scores, [batch]).output,
            x,
        )

    def _run_function(self, key: Hashable, function: TensorFunction, inputs: Sequence[Tensor]) -> Proposal:
        visitor = self.site_visitor
        if visitor is None:
            return self.proposal_runner.run_function(key, function, inputs)

        def run_with_visitor(inputs: Sequence[Any]) -> Sequence[Any]:
            with visit_layer_sites(get_named_layers(self.model), visitor, self.device):
                return function(inputs)

        return self.proposal_runner.run_eagerly(run_with_visitor, inputs)

    def make_surrogates(self, x: Tensor) -> dict[str, Network]:
        """Return the straight-through, tempered and inner models that differ from this one on images `x`."""
        return {} if self.is_deterministic_pretrained else self._surrogate_factory.find_surrogates(self, x)

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the Keras layers that are called once on the image `x` and return one float tensor.

        Args:
            x: One image.

        Returns:
            The layers, in the order in which they finish.

        Raises:
            InputError: The model is not a Keras model.
        """
        if not is_keras_layer(self.model):
            return super().layers(x)
        named_layers = get_named_layers(self.model)
        is_channels_first = uses_channels_first(named_layers)
        batch_size = self._select_batch_size(x) or len(x)
        layer_infos = []

        def record_layer(name: str, _inputs: Any, output: Any) -> Any:
            if tf.is_tensor(output) and output.dtype.is_floating and output.shape[:1] == [batch_size]:
                shape = tuple(_to_torch_layout(output, is_channels_first).shape[1:])
                layer_infos.append(LayerInfo(name, shape, is_weighted_layer(named_layers[name])))
            return output

        with intercept_layers(named_layers, record_layer):
            self(x)
        call_counts = Counter(layer.name for layer in layer_infos)
        return [layer for layer in layer_infos if call_counts[layer.name] == 1]

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention]
    ) -> tuple[NetworkOutput, list[Tensor]]:
        """Run the model while reading and editing the outputs of Keras layers.

        Args:
            x: The images.
            read: The names of the layers to read.
            edits: The scale and shift to apply to a layer's output, by layer name.

        Returns:
            The model's output, and the float32, channels-first outputs of the layers in `read`.

        Raises:
            InputError: The model is not a Keras model, or has no layer with one of the names.
        """
        if not is_keras_layer(self.model):
            raise InputError(
                "A TensorFlow callable or SavedModel gives no access to its layers. Use a Keras model."
            )
        read_names = tuple(read)
        edited_names = tuple(edits)

        def compute_scores_and_features(inputs: Sequence[Any]) -> list[Any]:
            named_layers = get_named_layers(self.model)
            is_channels_first = uses_channels_first(named_layers)
            interventions = dict(zip(edited_names, zip(inputs[1::2], inputs[2::2], strict=True), strict=True))
            activations: dict[str, Any] = {}

            def visit_layer(name: str, layer_inputs: Sequence[Any], output: Any) -> Any:
                if name in interventions:
                    scale, shift = (
                        _from_torch_layout(item, is_channels_first) for item in interventions[name]
                    )
                    output = tf.cast(tf.cast(output, tf.float32) * scale + shift, output.dtype)
                activations[INPUT_OF + name] = layer_inputs[0] if layer_inputs else None
                activations[name] = output
                return output

            names = {name.removeprefix(INPUT_OF) for name in (*read_names, *edited_names)}
            for name in names - named_layers.keys():
                raise make_unknown_name_error("layer", name, named_layers)
            with intercept_layers({name: named_layers[name] for name in names}, visit_layer):
                (scores,) = self.compute_scores(inputs)
            features = [tf.cast(activations[name], tf.float32) for name in read_names]
            return [scores, *(_to_torch_layout(feature, is_channels_first) for feature in features)]

        inputs = [x, *(tensor for edit in edits.values() for tensor in edit)]
        return self._run_function((read_names, edited_names), compute_scores_and_features, inputs)

    def compute_weights_digest(self) -> str | None:
        """Digest the current values of a Keras model's weights, or else the whole state of the callable."""
        if not is_keras_layer(self.model):
            return self.compute_fingerprint()
        return keys.compute_digest(
            [keys.compute_array_digest(weight.numpy()) for weight in self.model.weights]
        )

    def compute_fingerprint(self) -> str | None:
        """Digest the model's current weights, attributes, code and files; `None` if one cannot be read."""
        return compute_model_digest(self.model)


def _to_torch_layout(tensor: Any, is_channels_first: bool) -> Any:
    return tensor if is_channels_first or tensor.shape.rank != 4 else tf.transpose(tensor, (0, 3, 1, 2))


def _from_torch_layout(tensor: Any, is_channels_first: bool) -> Any:
    return tensor if is_channels_first or tensor.shape.rank != 4 else tf.transpose(tensor, (0, 2, 3, 1))
