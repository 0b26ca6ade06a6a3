"""The interface of a framework's weight update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from advhub.models import Network, NetworkOutput

# From a network's output in training mode to a scalar. It is torch code, and may be called on any thread.
LossFunction = Callable[[NetworkOutput], Tensor]
OptimizerName = Literal["adam", "sgd"]


@dataclass(frozen=True)
class OptimizerSettings:
    """What all frameworks' optimizers share. The learning rate is an argument of each update.

    Attributes:
        name: `adam`, or `sgd` with momentum.
        weight_decay: The coefficient of the weight decay. It is decoupled for Adam (AdamW), and part of the
            gradient for SGD.
        is_distributed: Whether gradients are averaged over torch's default process group.
        momentum: SGD's momentum.
    """

    name: OptimizerName
    weight_decay: float
    is_distributed: bool = False
    momentum: float = 0.9


class Trainer(ABC):
    """Holds the weights that are trained. Tensors are in the input format of `network`, on its device.

    Attributes:
        network: Calls the model with its current weights, in evaluation mode within `use_evaluation_mode`.
        file_name: The name of the file for `encode_model`.
    """

    network: Network
    file_name: ClassVar[str]

    def use_evaluation_mode(self) -> AbstractContextManager[None]:
        """Return a block in which `network` changes neither batch statistics nor weight gradients."""
        return nullcontext()

    def import_array(self, array: Any) -> Tensor:
        """Return `array`, a tensor of the framework or a NumPy array, as a torch tensor."""
        return torch.as_tensor(array)

    @abstractmethod
    def compute_loss(self, inputs: Tensor, loss_function: LossFunction) -> Any:
        """Run the model in training mode, for a caller that updates the weights itself.

        Args:
            inputs: The batch.
            loss_function: Computes the loss.

        Returns:
            The loss as the framework's scalar, differentiable in the weights.
        """

    @abstractmethod
    def create_optimizer(self, settings: OptimizerSettings, example: Tensor) -> None:
        """Prepare for `update_weights`, without changing the weights.

        Args:
            settings: The optimizer.
            example: At least two real images.

        Raises:
            InputError: The trainer does not support `settings`.
        """

    @abstractmethod
    def update_weights(self, inputs: Tensor, loss_function: LossFunction, learning_rate: float) -> float:
        """Run the model in training mode, and take one step of the optimizer.

        Args:
            inputs: The batch.
            loss_function: Computes the loss.
            learning_rate: The learning rate of this step.

        Returns:
            The value of `loss_function`.
        """

    @abstractmethod
    def count_parameters(self) -> int:
        """Return the number of trainable values."""

    @abstractmethod
    def get_weights(self) -> dict[str, Tensor]:
        """Return contiguous CPU copies of all of the model's state, including batch statistics, by name."""

    @abstractmethod
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Restore `weights`, a result of `get_weights`."""

    @abstractmethod
    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return contiguous CPU copies of the optimizer's state, by name."""

    @abstractmethod
    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state`, a result of `get_optimizer_state`."""

    @abstractmethod
    def export_model(self) -> Any:
        """Return the framework's model with the current weights. No update may follow."""

    @abstractmethod
    def encode_model(self) -> bytes:
        """Return the content of a file with the current weights, in the framework's format."""
