"""The state of the step engine, and the signatures of the parts that read it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from advhub.attacks.problem import AttackProblem
from advhub.models import Model
from advhub.runtime import get_max_batch_size
from advhub.threats import ThreatModel


@dataclass(eq=False)
class AttackState:
    """One run of the step engine. Every tensor has one row for each image, and a fixed shape in a step.

    Attributes:
        model: The model being differentiated: the source, one of its members, or a surrogate.
        x: The clean images.
        y: Their labels or, when `targeted`, their targets.
        x_adv: The current iterates.
        run_indices: The index that each row had before any finished rows were removed.
        threat_model: The permitted perturbations.
        targeted: Whether `y` holds target classes.
        generator: Generates random tensors on the images' device.
        rng: Generates random values on the host, such as sizes.
        steps: The total number of steps.
        step: The index of the current step.
        step_size: The nominal step length, in the threat model's norm.
        member_index: Selects the `buffers` of an ensemble member that makes its own updates.
        member_buffers: The `buffers` for each `member_index`.
        cache: Values that persist between steps and do not have one row for each image.
    """

    model: Model
    x: Tensor
    y: Tensor
    x_adv: Tensor
    run_indices: Tensor
    threat_model: ThreatModel
    targeted: bool
    generator: torch.Generator
    rng: np.random.Generator
    steps: int = 1
    step: int = 0
    step_size: float = 0.0
    member_index: int = 0
    member_buffers: dict[int, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    cache: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def from_problem(
        cls, problem: AttackProblem, generator: torch.Generator, rng: np.random.Generator
    ) -> Self:
        """Create the state before the first step.

        Args:
            problem: One sample for each row.
            generator: See the attribute.
            rng: See the attribute.

        Returns:
            A state whose iterates are copies of the clean images.
        """
        x = problem.inputs
        return cls(
            model=problem.model,
            x=x,
            y=problem.criterion.labels,
            x_adv=x.clone(),
            run_indices=torch.arange(len(x), device=x.device),
            threat_model=problem.threat_model,
            targeted=problem.criterion.targeted,
            generator=generator,
            rng=rng,
        )

    @property
    def buffers(self) -> dict[str, Tensor]:
        """Per-row state that persists between steps, such as momentum. It is compacted with the rows."""
        return self.member_buffers[self.member_index]

    @cached_property
    def project(self) -> Callable[[Tensor], Tensor]:
        """The projection onto the permitted set around `x`. It may overwrite its argument."""
        return self.threat_model.make_projector(self.x)

    def select_rows(self, indices: Tensor) -> Self:
        """Return the state of the rows at `indices`."""
        member_buffers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for member_index, buffers in self.member_buffers.items():
            member_buffers[member_index] = {name: buffer[indices] for name, buffer in buffers.items()}
        return replace(
            self,
            x=self.x[indices],
            y=self.y[indices],
            x_adv=self.x_adv[indices],
            run_indices=self.run_indices[indices],
            threat_model=self.threat_model.select_samples(indices),
            member_buffers=member_buffers,
        )

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Return a tensor of `shape` on the images' device, drawn uniformly from [`low`, `high`)."""
        return self.x.new_empty(shape).uniform_(low, high, generator=self.generator)

    def list_batches(self) -> list[slice]:
        """Return slices that split the rows into batches of at most the maximum batch size."""
        batch_size = get_max_batch_size(self.x)
        return [slice(start, start + batch_size) for start in range(0, len(self.x), batch_size)]


class BatchContext(NamedTuple):
    """Identifies the images of a batch, which may hold several copies of one row of the state.

    Attributes:
        state: The engine's state.
        sample_index: For each image, its row in `state`.
        copy_index: For each image, which copy of that row it is.
    """

    state: AttackState
    sample_index: Tensor
    copy_index: Tensor

    def split_batches(self, images: Tensor, batch_size: int) -> Iterator[tuple[Tensor, "BatchContext"]]:
        """Yield `images` in batches of at most `batch_size`, each with its own context."""
        for start in range(0, len(images), batch_size):
            batch = slice(start, start + batch_size)
            yield images[batch], BatchContext(self.state, self.sample_index[batch], self.copy_index[batch])


class ModelLoss(ABC):
    """A loss that calls the model itself, to read its layers or to pool several forward passes."""

    @abstractmethod
    def __call__(self, model: Model, images: Tensor, batch: BatchContext) -> Tensor:
        """Compute the loss.

        Args:
            model: One of the models from `get_loss_terms`.
            images: The transformed iterates.
            batch: Identifies each image.

        Returns:
            One value for each image, which the attack maximizes.
        """

    @property
    def pass_count(self) -> int:
        """The number of forward passes held in memory at once. The batch size is divided by it."""
        return 1

    def get_loss_terms(self, model: Model) -> list[tuple[float, Model]]:
        """Return the weighted parts of `model` over which this loss is summed."""
        return model.get_loss_terms()


# (logits, y, targeted) -> one value for each image, to be maximized
Loss = Callable[[Tensor, Tensor, bool], Tensor]
# (logits, alarm, run_indices) -> one value for each image, to be maximized
Objective = Callable[[Tensor, Tensor, Tensor], Tensor]
# Differentiable; it may change the image size.
InputTransform = Callable[[Tensor, BatchContext], Tensor]
# Returns one gradient for each image.
Gradient = Callable[[Tensor, BatchContext], Tensor]
# Computes a gradient from calls of the inner gradient function.
Estimator = Callable[[Gradient, Tensor, BatchContext], Tensor]
# The output of the last update is the direction of the step.
Update = Callable[[Tensor, AttackState], Tensor]
