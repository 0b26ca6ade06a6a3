"""The weight update of a PyTorch module."""

import copy
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from advhub import InputError
from advhub.models import Network, isolate_inspection
from advhub.recipes import LossFunction, OptimizerSettings, Trainer
from advhub_plugins.pytorch.adapter import TorchAdapter


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _copy_network(network: Network) -> TorchAdapter:
    if not isinstance(network, TorchAdapter) or network.is_saved_program:
        raise InputError(
            "A TorchScript or torch.export file has no training mode. Load the module that it was made from."
        )
    dtypes = {weight.dtype for weight in network.original_module.parameters() if weight.is_floating_point()}
    if not dtypes:
        raise InputError("The model has no parameters to train. Pass a torch.nn.Module, not a function.")
    if dtypes != {torch.float32}:
        raise InputError(f"Training needs float32 weights, not {sorted(map(str, dtypes))}. Call .float().")
    module = copy.deepcopy(network.original_module)
    # An optimized copy would have to be rebuilt after every update.
    copied_network = TorchAdapter(module, network.config, network.device, tune=False, reusable=False)
    weights = {name: weight for name, weight in module.named_parameters() if weight.is_floating_point()}
    # A module that is frozen as a whole was prepared for inference.
    frozen_names = network.frozen_names if weights.keys() - network.frozen_names else set()
    for name, weight in weights.items():
        weight.requires_grad_(name not in frozen_names)
    return copied_network


def _enable_training_mode(module: nn.Module) -> None:
    """As in Keras, a batch norm with frozen parameters also keeps its statistics."""
    module.train()
    for submodule in module.modules():
        if isinstance(submodule, _BatchNorm) and submodule.affine and not submodule.weight.requires_grad:
            submodule.eval()


class TorchTrainer(Trainer):
    """Trains a module. Frozen parameters stay as they are, unless all of them are frozen.

    Args:
        network: The loaded model.
        shared_model: The user's module, which `network` calls, or `None` to train a copy of `network`.

    Raises:
        InputError: The model is a function or a saved program, or its weights are not float32.
    """

    file_name = "model.pt"
    network: TorchAdapter

    def __init__(self, network: Any, shared_model: Any) -> None:
        self.network = _copy_network(network) if shared_model is None else network
        self._module: nn.Module = self.network.original_module if shared_model is None else shared_model
        self._training_module = self._module
        if shared_model is None:
            _enable_training_mode(self._module)

    def _list_trainable_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self._module.parameters() if weight.requires_grad]

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Freeze the module and call `eval` in a `with` block, and then restore each submodule's mode."""
        modes = [(submodule, submodule.training) for submodule in self._module.modules()]
        weights = self._list_trainable_weights()
        try:
            self._module.eval()
            for weight in weights:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in weights:
                weight.requires_grad_(True)
            if self._module.training != modes[0][1]:
                self._module.train()  # a module may do more in this method than set its flag
            for submodule, is_training in modes:
                if submodule.training != is_training:
                    submodule.training = is_training

    def compute_loss(self, inputs: Tensor, loss_function: LossFunction) -> Tensor:
        """Run the module in its current modes; see `Trainer.compute_loss`."""
        return loss_function(self.network.recover_module_logits(self._training_module, inputs.clone()))

    def _backpropagate_example(self, example: Tensor) -> bool:
        """Run a training pass with no lasting effect, and return whether a weight gets no gradient."""
        weights = self.get_weights()
        try:
            with isolate_inspection("training"), torch.enable_grad():
                loss = self.compute_loss(example, lambda output: output.scores.sum())
                gradients = torch.autograd.grad(loss, self._list_trainable_weights(), allow_unused=True)
            return any(gradient is None for gradient in gradients)
        finally:
            self.load_weights(weights)

    def _set_memory_format(self, memory_format: torch.memory_format) -> None:
        for weight in self._module.parameters():
            if weight.ndim == 4:
                weight.data = torch.empty_like(weight, memory_format=memory_format).copy_(weight.data)

    def create_optimizer(self, settings: OptimizerSettings, example: Tensor) -> None:
        """Create the optimizer and, for several processes, the wrapper; see `Trainer.create_optimizer`."""
        self._set_memory_format(torch.channels_last)  # convolutions and pooling are faster in it
        try:
            has_unused_weights = self._backpropagate_example(example)
        except RuntimeError:  # `view` needs the default format; any other error occurs again
            self._set_memory_format(torch.contiguous_format)
            has_unused_weights = self._backpropagate_example(example)
        weights = self._list_trainable_weights()
        self._optimizer: torch.optim.Optimizer
        if settings.name == "adam":
            self._optimizer = torch.optim.AdamW(weights, weight_decay=settings.weight_decay)
        else:
            self._optimizer = torch.optim.SGD(
                weights, momentum=settings.momentum, weight_decay=settings.weight_decay
            )
        if settings.is_distributed:
            self._training_module = DistributedDataParallel(
                self._module, find_unused_parameters=has_unused_weights
            )

    @torch.enable_grad()
    def update_weights(self, inputs: Tensor, loss_function: LossFunction, learning_rate: float) -> float:
        """Take one step; see `Trainer.update_weights`."""
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.zero_grad()
        loss = self.compute_loss(inputs, loss_function)
        loss.backward()
        self._optimizer.step()
        return float(loss.detach())

    def count_parameters(self) -> int:
        """Return the number of trainable values."""
        return sum(weight.numel() for weight in self._list_trainable_weights())

    def get_weights(self) -> dict[str, Tensor]:
        """Return copies of the tensors in the module's state dict."""
        state = self._module.state_dict()
        return {name: _copy_to_cpu(value) for name, value in state.items() if isinstance(value, Tensor)}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Restore `weights`, a result of `get_weights`."""
        state = self._module.state_dict()
        state.update(weights)
        self._module.load_state_dict(state)

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return copies of the optimizer's tensors, by `PARAMETER_INDEX.NAME`."""
        return {
            f"{index}.{name}": _copy_to_cpu(value)
            for index, values in self._optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state`, a result of `get_optimizer_state`."""
        state_dict = self._optimizer.state_dict()
        for key, value in state.items():
            index, _, name = key.partition(".")
            state_dict["state"].setdefault(int(index), {})[name] = value.clone()
        self._optimizer.load_state_dict(state_dict)

    def export_model(self) -> nn.Module:
        """Return the module in evaluation mode, in the default memory format and without gradients."""
        self._training_module = self._module
        self._module.zero_grad()
        self._set_memory_format(torch.contiguous_format)
        return self._module.eval()

    def encode_model(self) -> bytes:
        """Return the module's state dict on the CPU, as `torch.save` writes it."""
        state = self._module.state_dict()
        state.update(self.get_weights())
        buffer = io.BytesIO()
        torch.save(state, buffer)
        return buffer.getvalue()
