"""The input of an attack."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from advhub.criteria import Criterion
from advhub.errors import InputError
from advhub.models import Model, load_model, validate_images
from advhub.runtime import exclude_from_counts
from advhub.threats import ThreatModel


@dataclass(frozen=True, eq=False)
class AttackProblem:
    """What to attack. All tensors are on the model's device, and have one row for each sample.

    Attributes:
        model: The model, from images to logits.
        inputs: The clean images: float32 NCHW in [0, 1].
        sample_ids: An integer that identifies each sample. It is preserved by `select_samples`.
        criterion: The labels or target classes, and the definition of success.
        threat_model: The permitted perturbations.
    """

    model: Model
    inputs: Tensor
    sample_ids: Tensor
    criterion: Criterion
    threat_model: ThreatModel

    @classmethod
    @torch.inference_mode(False)
    def from_inputs(
        cls,
        model: Any,
        x: Any,
        y: Any,
        threat_model: ThreatModel,
        *,
        targeted: bool = False,
        sample_ids: Any = None,
    ) -> Self:
        """Validate a user's inputs, and copy them to the model's device.

        Args:
            model: Anything that `advhub.load_model` accepts.
            x: NCHW float images in [0, 1], as a tensor or an array.
            y: One class index for each image: its label or, when `targeted`, its target.
            threat_model: The permitted perturbations.
            targeted: Whether `y` holds target classes.
            sample_ids: An integer for each image. Default: its index in `x`.

        Returns:
            The problem.

        Raises:
            InputError: `x`, `y` or the threat model's mask has the wrong shape, type or range.
        """
        images = validate_images(torch.as_tensor(x))
        labels = torch.as_tensor(y)
        if labels.shape != images.shape[:1] or (len(labels) and labels.is_floating_point()):
            raise InputError(
                f"y must hold one class index for each of the {len(images)} images, "
                f"not {labels.dtype} of shape {tuple(labels.shape)}."
            )
        model = load_model(model)
        if len(labels):
            with exclude_from_counts():
                class_count = model.get_num_classes(images)
            indices = labels.tolist()
            if not 0 <= min(indices) <= max(indices) < class_count:
                raise InputError(
                    f"y holds classes from {min(indices)} to {max(indices)}, "
                    f"but the model's classes are 0 to {class_count - 1}."
                )
        if sample_ids is None:
            sample_ids = torch.arange(len(images), device=model.device)
        criterion = Criterion(labels.to(model.device, torch.int64, copy=True), targeted)
        sample_ids = torch.as_tensor(sample_ids, device=model.device)
        images = images.to(model.device)
        return cls(model, images, sample_ids, criterion, threat_model.bind_images(images))

    def __len__(self) -> int:
        return len(self.inputs)

    def select_samples(self, indices: Tensor | slice) -> Self:
        """Return the problem restricted to the samples at `indices`, which may also be a boolean mask."""
        return replace(
            self,
            inputs=self.inputs[indices],
            sample_ids=self.sample_ids[indices],
            criterion=self.criterion.select_samples(indices),
            threat_model=self.threat_model.select_samples(indices),
        )
