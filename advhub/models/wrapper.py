"""Models that wrap another model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from advhub import keys
from advhub.models.backward_sites import BackwardRule
from advhub.models.base import AffineIntervention, LayerInfo, Model, ModelOutput
from advhub.models.class_names import find_class_permutation
from advhub.models.image_ops import Size
from advhub.models.model_config import Decision


class ModelWrapper(Model):
    """A model that takes its attributes from the model inside. Subclasses implement `screen`.

    Args:
        model: The inner model.

    Attributes:
        key: A digest of the wrapper's parameters and source, or `None` if results must not be reused.
    """

    key: str | None = None

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.size = model.size
        self.crop = model.crop
        self.channels = model.channels
        self.classes = model.classes
        self.device = model.device
        self.framework = model.framework
        self.has_detector = model.has_detector

    def forward(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        """Return the logits of `screen`; see `Model.forward`."""
        return self.screen(x, original_size)[0]

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Compute logits and detection scores, including the inner model's; see `Model.screen`."""
        raise NotImplementedError

    def with_inner_model(self, model: Model) -> Self:
        """Return a shallow copy of this wrapper around `model`."""
        wrapper = copy.copy(self)
        wrapper._modules = {**self._modules, "model": model}
        return wrapper

    def get_decisions(self) -> list[Decision]:
        """Return the inner model's decisions."""
        return self.model.get_decisions()

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        """Return this wrapper around each surrogate of the inner model; see `Model.get_surrogates`."""
        return {name: self.with_inner_model(model) for name, model in self.model.get_surrogates(x).items()}

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the inner model's layers; see `Model.layers`."""
        return self.model.layers(x)

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Read and edit the inner model's layers; see `Model.tap`."""
        return self.model.tap(x, read, edits)

    def with_backward_rules(self, rules: Sequence[BackwardRule], x: Tensor) -> Model:
        """Apply the rules to the inner model; see `Model.with_backward_rules`."""
        model = self.model.with_backward_rules(rules, x)
        return self if model is self.model else self.with_inner_model(model)

    def compute_fingerprint(self, shape: Sequence[int]) -> str | None:
        """Combine `key` with the inner model's fingerprint; see `Model.compute_fingerprint`."""
        return keys.combine_cache_keys(self.key, self.model.compute_fingerprint(shape))


class _ClassPermutedModel(ModelWrapper):
    def __init__(self, model: Model, class_indices: list[int], classes: tuple[str, ...]) -> None:
        super().__init__(model)
        self.class_indices = torch.tensor(class_indices)
        self.classes = classes
        self.key = keys.compute_digest(class_indices)

    @property
    def is_capturable(self) -> bool:
        return self.model.is_capturable

    def _permute_logits(self, logits: Tensor) -> Tensor:
        if self.class_indices.device != logits.device:
            with torch.inference_mode(False):
                self.class_indices = self.class_indices.to(logits.device)
        return logits[:, self.class_indices]

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        logits, alarm = self.model.screen(x, original_size)
        return ModelOutput(self._permute_logits(logits), alarm)

    def is_random(self, x: Tensor) -> bool:
        return self.model.is_random(x)

    def get_decisions(self) -> list[Decision]:
        reason = "its class names are in another order than the first model's"
        return [*super().get_decisions(), Decision("class_order", "permuted", reason)]

    def supports_input_size(self, x: Tensor, size: Size) -> bool:
        return self.model.supports_input_size(x, size)

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        logits, features = self.model.tap(x, read, edits)
        return self._permute_logits(logits), features


def align_class_order(models: Sequence[Model]) -> list[Model]:
    """Give models that name the same classes the order of the first model that names any.

    Args:
        models: The models.

    Returns:
        The models, with a permuting wrapper around those whose order differs.
    """
    reference_classes = next((model.classes for model in models if model.classes), ())
    permutations = [find_class_permutation(reference_classes, model.classes or ()) for model in models]
    return [
        _ClassPermutedModel(model, permutation, reference_classes) if permutation else model
        for model, permutation in zip(models, permutations, strict=True)
    ]
