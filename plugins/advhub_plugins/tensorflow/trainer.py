"""The weight update of a Keras model. The recipe's loss is torch code, which the training graph calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import InputError
from advhub.models import Activation, NetworkOutput
from advhub.recipes import LossFunction, OptimizerSettings, Trainer
from advhub_plugins.tensorflow.adapter import TensorFlowAdapter
from advhub_plugins.tensorflow.keras_layers import get_named_layers
from advhub_plugins.tensorflow.logit_recovery import LogitRecovery
from advhub_plugins.tensorflow.model_copy import copy_keras_model
from advhub_plugins.tensorflow.runtime import device_scope, keras, tf

_ADAM_EPSILON = 1e-8  # as in torch


def _read_variables(variables: Sequence[Any]) -> dict[str, Tensor]:
    """Variables are identified by index, since their names depend on the models built earlier."""
    return {
        str(index): torch.from_numpy(np.array(variable.numpy())) for index, variable in enumerate(variables)
    }


def _assign_variables(variables: Sequence[Any], values: Mapping[str, Tensor]) -> None:
    for index, variable in enumerate(variables):
        variable.assign(values[str(index)].numpy())


class KerasTrainer(Trainer):
    """Trains a Keras model, with its regularizers, constraints and frozen layers.

    Args:
        network: The loaded model.
        shared_model: The user's model, which `network` calls, or `None` to train a copy of `network`.

    Raises:
        InputError: The model is not a Keras 3 model with trainable weights, or cannot be copied.
    """

    file_name = "model.keras"
    network: TensorFlowAdapter

    def __init__(self, network: Any, shared_model: Any) -> None:
        model = getattr(network, "model", network)
        if not isinstance(model, keras.Model):
            raise InputError(
                f"Training needs a Keras 3 model, not a {type(model).__module__}.{type(model).__name__}. "
                "A SavedModel, a function or a Keras 2 model cannot be trained."
            )
        if not model.trainable_weights:
            raise InputError(f"The Keras model {model.name!r} has no trainable weights. Set trainable=True.")
        if shared_model is None:
            with device_scope(network.device):
                network = TensorFlowAdapter(copy_keras_model(model), network.config, network.device)
        self.network = network
        self._model = network.model
        self._loss_function: LossFunction
        self._loss_error: Exception | None = None

    def import_array(self, array: Any) -> Tensor:
        """Convert an eager tensor or a NumPy array; see `Trainer.import_array`.

        Raises:
            InputError: It is called within a `tf.function`.
        """
        if not tf.executing_eagerly():
            raise InputError("The loss must be computed eagerly, but it was called within a tf.function.")
        return torch.as_tensor(np.array(array) if tf.is_tensor(array) else array)

    def _differentiate_loss(self, activation: Activation | None, *outputs: Any) -> list[Any]:
        """Return the loss and its gradient for each of the NumPy arrays `outputs`."""
        leaves = [torch.tensor(output, device=self.network.device, requires_grad=True) for output in outputs]
        try:
            with torch.enable_grad():
                loss = self._loss_function(
                    NetworkOutput(leaves[0], leaves[1] if activation else None, activation)
                )
                gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        except Exception as error:
            self._loss_error = error  # TensorFlow would keep only its text
            raise
        return [tensor.detach().cpu().numpy() for tensor in (loss, *gradients)]

    def _compute_graph_loss(self, x: Any) -> Any:
        recovery = LogitRecovery(partial(self.network.compute_scores, training=True))
        outputs = recovery([x])
        loss, *gradients = tf.numpy_function(
            partial(self._differentiate_loss, recovery.activation),
            [tf.stop_gradient(output) for output in outputs],
            [tf.float32] * (len(outputs) + 1),
        )

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def attach_gradients(*tensors: Any) -> tuple[Any, Any]:
            def backpropagate(upstream: Any) -> list[Any]:
                pairs = zip(gradients, tensors, strict=True)
                return [upstream * tf.reshape(gradient, tf.shape(tensor)) for gradient, tensor in pairs]

            return tf.reshape(loss, ()), backpropagate

        return attach_gradients(*outputs)

    @contextmanager
    def _use_loss_function(self, loss_function: LossFunction) -> Iterator[None]:
        self._loss_function = loss_function
        self._loss_error = None
        try:
            with device_scope(self.network.device):
                yield
        except tf.errors.OpError as error:
            raise (self._loss_error or error) from None

    def compute_loss(self, inputs: Tensor, loss_function: LossFunction) -> Any:
        """Call the model eagerly with `training=True`; see `Trainer.compute_loss`."""
        with self._use_loss_function(loss_function):
            return self._compute_graph_loss(tf.constant(inputs.cpu().numpy()))

    def create_optimizer(self, settings: OptimizerSettings, example: Tensor) -> None:
        """Create the optimizer, and trace the update; see `Trainer.create_optimizer`."""
        if settings.is_distributed:
            raise InputError("Only PyTorch models train in several processes. Start one process for Keras.")
        self._l2_coefficient = 0.0 if settings.name == "adam" else settings.weight_decay
        with device_scope(self.network.device):
            if settings.name == "adam":
                optimizer = keras.optimizers.Adam(
                    epsilon=_ADAM_EPSILON, weight_decay=settings.weight_decay or None
                )
            else:
                optimizer = keras.optimizers.SGD(momentum=settings.momentum)
            self._inner_optimizer = optimizer
            if any(layer.compute_dtype == "float16" for layer in get_named_layers(self._model).values()):
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            optimizer.build(self._model.trainable_variables)
            self._optimizer = optimizer
            signature = [tf.TensorSpec((None, *example.shape[1:])), tf.TensorSpec(())]
            try:
                self._update = tf.function(self._apply_update).get_concrete_function(*signature)
            except Exception:  # a model that needs eager tensors; any other error occurs again in the update
                self._update = self._apply_update

    def _apply_update(self, x: Any, learning_rate: Any) -> Any:
        variables = self._model.trainable_variables
        with tf.GradientTape() as tape:
            loss = self._compute_graph_loss(x)
            penalties = [tf.cast(tf.reduce_sum(penalty), tf.float32) for penalty in self._model.losses]
            if self._l2_coefficient:
                penalties += [self._l2_coefficient * tf.nn.l2_loss(variable) for variable in variables]
            scaled_loss = self._optimizer.scale_loss(tf.add_n([loss, *penalties]))
        # Unlike torch's, Keras's momentum includes the learning rates of earlier steps.
        for momentum in getattr(self._inner_optimizer, "momentums", ()):
            momentum.assign(momentum * learning_rate / self._inner_optimizer.learning_rate)
        self._inner_optimizer.learning_rate.assign(learning_rate)
        self._optimizer.apply(tape.gradient(scaled_loss, variables, unconnected_gradients="zero"), variables)
        return loss

    def update_weights(self, inputs: Tensor, loss_function: LossFunction, learning_rate: float) -> float:
        """Take one step; see `Trainer.update_weights`."""
        with self._use_loss_function(loss_function):
            return float(
                self._update(tf.constant(inputs.cpu().numpy()), tf.constant(learning_rate, tf.float32))
            )

    def count_parameters(self) -> int:
        """Return the number of trainable values."""
        return sum(int(np.prod(weight.shape)) for weight in self._model.trainable_weights)

    def get_weights(self) -> dict[str, Tensor]:
        """Return copies of the model's weights, and of the state of its random layers."""
        return _read_variables(self._model.variables)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Restore `weights`, a result of `get_weights`."""
        _assign_variables(self._model.variables, weights)

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return copies of the optimizer's variables."""
        return _read_variables(self._optimizer.variables)

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state`, a result of `get_optimizer_state`."""
        _assign_variables(self._optimizer.variables, state)

    def export_model(self) -> Any:
        """Return the Keras model, which is not compiled."""
        return self._model

    def encode_model(self) -> bytes:
        """Return the model as a `.keras` file."""
        with TemporaryDirectory() as directory:
            path = Path(directory, self.file_name)
            self._model.save(path)
            return path.read_bytes()
