"""Clean feature mixup (Byun et al., CVPR 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advhub.attacks import AttackState, BatchContext, Iterative, losses, views
from advhub.models import AffineIntervention, Model, as_tensor_like
from advhub.runtime import get_max_batch_size
from advhub_plugins.transfer.feature_level import PerMemberLoss
from advhub_plugins.transfer.momentum_family import create_momentum_attack
from advhub_plugins.transfer.parameter_types import (
    NonNegativeFloat,
    PositiveCount,
    ResizeRate,
    StepSize,
    UnitInterval,
)

_MIN_DOWNSAMPLING = 4  # of a mixed feature map's side, relative to the input's


@dataclass(frozen=True)
class FeatureMixupLoss(PerMemberLoss):
    """The logit loss, with the clean features of random images of the call mixed into random layers.

    Attributes:
        probability: The probability that a layer is mixed in a forward pass.
        max_ratio: The maximum weight of the clean features.
        partner_count: The maximum number of images whose features are stored.
    """

    probability: float
    max_ratio: float
    partner_count: int

    def __call__(self, model: Model, images: Tensor, batch: BatchContext) -> Tensor:
        """Compute the loss; see `ModelLoss`."""
        state = batch.state
        key = f"cfm_{id(model)}"
        if key not in state.cache:
            state.cache[key] = self._compute_clean_features(model, state)
        variant_indices = self.get_variant_indices(batch)
        interventions = {}
        for name, features in state.cache[key].items():
            if state.rng.random() < self.probability:
                interventions[name] = self._sample_intervention(features, variant_indices, state)
            elif model.framework == "tensorflow":  # each set of edited layers would be traced separately
                shape = [1] * (features.ndim - 1)
                interventions[name] = (features.new_ones(shape), features.new_zeros(shape))
        logits, _ = model.tap(images, [], interventions)
        return losses.logit(logits, state.y[batch.sample_index], state.targeted)

    def make_variants(self, x: Tensor) -> Tensor:
        """Return the variants of the clean images `x` whose features are stored, along a new first axis."""
        return x[None]

    def get_variant_indices(self, batch: BatchContext) -> Tensor:
        """Return, for each image of `batch`, the index of the variant that is mixed into it."""
        return torch.zeros_like(batch.sample_index)

    @torch.no_grad()
    def _compute_clean_features(self, model: Model, state: AttackState) -> dict[str, Tensor]:
        """Return the outputs of dense layers and small convolutions, indexed by variant and partner."""
        max_side = (model.size or state.x.shape[2:])[0] // _MIN_DOWNSAMPLING
        partner_indices = as_tensor_like(state.y, state.rng.permutation(len(state.x))[: self.partner_count])
        variants = self.make_variants(state.x[partner_indices])
        images = variants.flatten(0, 1)
        features = {
            layer.name: images.new_empty(len(images), *layer.shape)
            for layer in model.layers(state.x)
            if layer.weighted and (len(layer.shape) < 3 or layer.shape[1] <= max_side)
        }
        batch_size = get_max_batch_size(images)
        for start in range(0, len(images), batch_size):
            rows = slice(start, start + batch_size)
            _, outputs = model.tap(images[rows], list(features))
            for stored, output in zip(features.values(), outputs, strict=True):
                stored[rows] = output
        return {name: stored.unflatten(0, variants.shape[:2]) for name, stored in features.items()}

    def _sample_intervention(
        self, features: Tensor, variant_indices: Tensor, state: AttackState
    ) -> AffineIntervention:
        count = len(variant_indices)
        partner_indices = as_tensor_like(variant_indices, state.rng.integers(features.shape[1], size=count))
        clean = features[variant_indices, partner_indices]
        if clean.ndim == 4:
            channel_shape = [clean.shape[1], 1, 1]
        else:
            channel_shape = [1] * (clean.ndim - 2) + [clean.shape[-1]]
        ratio = state.sample_uniform(0, self.max_ratio, count, *channel_shape)
        return 1 - ratio, clean.mul_(ratio)


def cfm(
    steps: PositiveCount = 300,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    kernel: PositiveCount = 5,
    probability: UnitInterval = 0.1,
    most: UnitInterval = 0.75,
    rate: ResizeRate = 340 / 299,
    partners: PositiveCount = 20,
) -> Iterative:
    """Clean feature mixup: many steps on the logit, with clean features of the same call mixed in.

    Args:
        steps: The number of steps. Default: 300.
        step_size: The length of a step in the threat model's norm. Default: eps / 8.
        decay: The decay of the momentum. Default: 1.
        kernel: The side of the Gaussian that smooths the gradient, in pixels. Default: 5.
        probability: The probability that a layer is mixed in a step. Default: 0.1.
        most: The maximum weight of the clean features. Default: 0.75.
        rate: The maximum enlargement of the resize-and-pad in every step. Default: 340/299.
        partners: The maximum number of images whose clean features are stored. Default: 20.

    Returns:
        The attack.
    """
    return create_momentum_attack(
        steps,
        step_size,
        decay,
        kernel,
        reach=steps / 8,
        loss=FeatureMixupLoss(probability, most, partners),
        views=[views.diverse(rate, 1, "nearest")],
    )
