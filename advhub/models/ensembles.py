"""Ensembles. Members are ordinary models, so they may come from any framework."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from advhub import keys
from advhub.errors import InputError, make_unknown_name_error
from advhub.models.backward_sites import BackwardRule
from advhub.models.base import Model, ModelOutput
from advhub.models.class_names import validate_class_counts, validate_class_names
from advhub.models.image_ops import Size
from advhub.models.loading import load_model
from advhub.models.model_config import Decision
from advhub.models.wrapper import align_class_order

Fusion = Literal["logits", "probabilities", "losses"]


class Ensemble(Model):
    """Returns Σ α·logits, or log Σ α·probabilities. It rejects an image that any member rejects.

    Args:
        models: The members, with their classes in the same order.
        fusion: What is averaged. With `losses`, predictions average the probabilities.
        weights: The weights α, which are scaled to sum to 1. Members of weight 0 are never called.

    Raises:
        InputError: The members name different classes.
    """

    def __init__(self, models: Sequence[Model], fusion: Fusion, weights: Sequence[float]) -> None:
        super().__init__()
        self._members = [
            (weight / sum(weights), model) for weight, model in zip(weights, models, strict=True) if weight
        ]
        self.models = nn.ModuleList(models)
        self.fusion = fusion
        self.sums_losses = fusion == "losses"
        self.has_detector = any(model.has_detector for _, model in self._members)
        class_names = validate_class_names(
            {f"member {number}": model.classes for number, model in enumerate(models, 1)}
        )
        self.classes = tuple(class_names[0]) if class_names else None
        reference_model = next((model for model in models if model.size), models[0])
        self.size = reference_model.size
        self.crop = reference_model.crop
        self.channels = max(model.channels or 0 for model in models) or None
        self.device = next((model.device for model in models if model.device.type != "cpu"), self.device)
        self.framework = "+".join(dict.fromkeys(model.framework for model in models))

    @property
    def members(self) -> list[tuple[float, Model]]:
        """The members of nonzero weight, with their weights."""
        return self._members

    @property
    def is_capturable(self) -> bool:
        """Whether all members are capturable, on one device."""
        return all(model.is_capturable and model.device == self.device for _, model in self.members)

    def forward(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        """Fuse the members' logits; see `Model.forward`."""
        return self._fuse_logits([model(x, original_size) for _, model in self.members])

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Fuse the members' logits, and return the highest alarm of their detectors; see `Model.screen`."""
        if not self.has_detector:
            return super().screen(x, original_size)
        member_logits = []
        alarms = []
        for _, model in self.members:
            logits, alarm = model.screen(x, original_size)
            member_logits.append(logits)
            if model.has_detector:  # the constant alarm of other members would mask the gradient
                alarms.append(alarm)
        return ModelOutput(self._fuse_logits(member_logits), torch.stack(alarms).amax(0))

    def _fuse_logits(self, member_logits: Sequence[Tensor]) -> Tensor:
        validate_class_counts(
            {f"member {number}": logits.shape[1] for number, logits in enumerate(member_logits, 1)}
        )
        weighted_logits = zip((weight for weight, _ in self.members), member_logits, strict=True)
        if self.fusion == "logits":
            return torch.stack([weight * logits for weight, logits in weighted_logits]).sum(0)
        terms = [math.log(weight) + logits.log_softmax(1) for weight, logits in weighted_logits]
        return torch.stack(terms).logsumexp(0)

    def is_random(self, x: Tensor) -> bool:
        """Return whether any member is stochastic on the real images `x`."""
        return any(model.is_random(x) for _, model in self.members)

    def get_num_classes(self, x: Tensor) -> int:
        """Return the number of logits for images like `x`, which all members must share."""
        class_counts = [model.get_num_classes(x) for _, model in self.members]
        validate_class_counts({f"member {number}": count for number, count in enumerate(class_counts, 1)})
        return class_counts[0]

    def get_decisions(self) -> list[Decision]:
        """Return the members' decisions, each prefixed with the member's number."""
        return [
            decision._replace(setting=f"member {number}: {decision.setting}")
            for number, (_, model) in enumerate(self.members, 1)
            for decision in model.get_decisions()
        ]

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        """Return, for each name, the ensemble of the members' surrogates; see `Model.get_surrogates`."""
        weights = [weight for weight, _ in self.members]
        member_surrogates = [(model, model.get_surrogates(x)) for _, model in self.members]
        names = dict.fromkeys(name for _, surrogates in member_surrogates for name in surrogates)
        return {
            name: Ensemble(
                [surrogates.get(name, model) for model, surrogates in member_surrogates], self.fusion, weights
            )
            for name in names
        }

    def with_backward_rules(self, rules: Sequence[BackwardRule], x: Tensor) -> Model:
        """Apply the rules to each member; see `Model.with_backward_rules`."""
        weights, members = zip(*self.members, strict=True)
        models = tuple(member.with_backward_rules(rules, x) for member in members)
        return self if models == members else Ensemble(models, self.fusion, weights)

    def compute_fingerprint(self, shape: Sequence[int]) -> str | None:
        """Combine the fusion, the weights and the members' fingerprints; see `Model.compute_fingerprint`."""
        weights = [weight for weight, _ in self.members]
        return keys.combine_cache_keys(
            self.fusion, weights, *(model.compute_fingerprint(shape) for _, model in self.members)
        )


def ensemble(
    models: Sequence[Any], fusion: Fusion = "logits", weights: Sequence[float] | None = None
) -> Ensemble:
    """Fuse models of any frameworks into one.

    Args:
        models: Loaded models, or anything that `load_model` accepts without options.
        fusion: What is averaged: `logits` (default), `probabilities` or `losses`.
        weights: One non-negative weight for each model, scaled to sum to 1. Default: equal weights.

    Returns:
        The ensemble.

    Raises:
        InputError: `models` is empty, `fusion` is unknown, `weights` is invalid, or the classes differ.
    """
    if fusion not in get_args(Fusion):
        raise make_unknown_name_error("fusion", fusion, get_args(Fusion))
    if not models:
        raise InputError("An ensemble needs at least one model.")
    return Ensemble(
        align_class_order([load_model(model) for model in models]),
        fusion,
        validate_ensemble_weights(weights, len(models)),
    )


def validate_ensemble_weights(weights: Sequence[float] | None, model_count: int) -> list[float]:
    """Validate the weights of an ensemble.

    Args:
        weights: One weight for each model, or `None` for equal weights.
        model_count: The number of models.

    Returns:
        The weights as floats.

    Raises:
        InputError: Their number is wrong, one is negative or not finite, or all are zero.
    """
    values = [1.0] * model_count if weights is None else [float(weight) for weight in weights]
    if len(values) != model_count:
        raise InputError(f"Give one weight for each of the {model_count} models, not {len(values)}.")
    if not (all(0 <= value < math.inf for value in values) and any(values)):
        raise InputError(f"Weights must be finite, not negative and not all zero, unlike {values}.")
    return values
