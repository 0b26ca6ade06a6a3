"""A model behind a defense."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from advhub import keys
from advhub.defenses.bpda import Defense, straight_through
from advhub.defenses.preprocessor import Preprocessor
from advhub.errors import InputError
from advhub.metrics import Array
from advhub.models import (
    AffineIntervention,
    LayerInfo,
    Model,
    ModelOutput,
    ModelWrapper,
    Size,
    SurrogateKind,
    cache_during_attack,
    validate_images,
)
from advhub.runtime import get_max_batch_size, predict_in_batches, use_original_model
from advhub.seeding import fork_seeded_rng
from advhub.state_digest import compute_state_digest
from advhub.threats import ThreatModel, create_threat_model

NESTED_STATE_PREFIXES = ("inner.", "member.")  # of the fitted arrays that belong to defenses inside another


@dataclass(frozen=True)
class Calibration:
    """What `DefendedModel.fit` passes to each defense of a stack.

    Attributes:
        images: The benign images, after the preprocessing in front of this defense.
        image_digests: A digest of each image before any preprocessing.
        original_size: Their height and width before any preprocessing.
        threat_model: For detectors that learn from adversarial images.
        seed: Seed of training and of its attacks.
        fitted_models: The defenses that are already fitted, as several members may share one.
    """

    images: Tensor
    image_digests: list[str]
    original_size: Size
    threat_model: ThreatModel
    seed: int
    fitted_models: set[Model] = field(default_factory=set)


def _find_outermost_defenses(module: nn.Module) -> Iterator["DefendedModel"]:
    for child in module.children():
        if isinstance(child, DefendedModel):
            yield child
        else:
            yield from _find_outermost_defenses(child)


class DefendedModel(ModelWrapper):
    """Base class of defended models. Subclasses implement `screen`; detectors must be fitted before use."""

    @property
    def bare(self) -> Model:
        """The model behind all defenses."""
        return self.model.bare if isinstance(self.model, DefendedModel) else self.model

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        """Add the undefended model to the inner model's surrogates; see `Model.get_surrogates`."""
        return super().get_surrogates(x) | {SurrogateKind.UNDEFENDED.value: self.bare}

    def compute_inner_alarm(self, x: Tensor, original_size: Size | None) -> Tensor | None:
        """Compute the alarm of the detectors behind this defense.

        Args:
            x: NCHW images in [0, 1].
            original_size: See `Model.forward`.

        Returns:
            One score for each image, or `None` if there is no such detector.
        """
        return self.model.screen(x, original_size)[1] if self.model.has_detector else None

    def describe_gradient_approximations(self) -> list[str]:
        """Return one phrase for each approximation that has replaced a gradient, for reports."""
        descriptions = (
            module.preprocessor.describe_approximation()
            for module in self.modules()
            if isinstance(module, PreprocessedModel)
        )
        return list(dict.fromkeys(filter(None, descriptions)))

    def compute_fingerprint(self, shape: Sequence[int]) -> str | None:
        """Digest the current state of this defense and of all models in it; see `Model.compute_fingerprint`.

        The state includes its weights, its fitted arrays, and the files and helper modules that it uses.
        """

        def describe_model(value: object) -> object:
            if not isinstance(value, Model) or (isinstance(value, DefendedModel) and value.key):
                return NotImplemented
            fingerprint = None if isinstance(value, DefendedModel) else value.compute_fingerprint(shape)
            if fingerprint is None:
                raise LookupError("The model has no fingerprint.")  # the digest becomes None
            return fingerprint

        return compute_state_digest(self, describe=describe_model)

    def fit(self, x: Any, eps: float | None = None, norm: Any = "linf", seed: int = 0) -> Self:
        """Train and calibrate all detectors in this model.

        Args:
            x: Benign NCHW images in [0, 1], other than those on which it will be evaluated.
            eps: The budget for pixels in [0, 1], for detectors that learn from adversarial images.
            norm: The name of their threat model.
            seed: Seed of training and of its attacks.

        Returns:
            This model.

        Raises:
            InputError: The images are invalid, or too few for a detector's `false_alarms`.
        """
        images = validate_images(torch.as_tensor(x))
        digests = [keys.compute_image_digest(image.cpu().numpy()) for image in images]
        size = (images.shape[2], images.shape[3])
        with torch.no_grad(), use_original_model(), fork_seeded_rng("fit", seed):
            self._fit(
                Calibration(images.to(self.device), digests, size, create_threat_model(norm, eps), seed)
            )
        return self

    def _list_nested_defenses(self) -> dict[str, "DefendedModel"]:
        """Return the defenses directly inside this one, by the prefix of their fitted arrays."""
        return {
            "inner." if defense is self.model else f"member.{index}.": defense
            for index, defense in enumerate(_find_outermost_defenses(self))
        }

    def _fit(self, calibration: Calibration) -> None:
        for defense in self._list_nested_defenses().values():
            if defense.has_detector and defense not in calibration.fitted_models:
                calibration.fitted_models.add(defense)
                defense._fit(calibration)

    def get_fitted_state(self) -> dict[str, Array]:
        """Return all arrays that `fit` has produced, by name."""
        return {
            prefix + name: array
            for prefix, defense in self._list_nested_defenses().items()
            for name, array in defense.get_fitted_state().items()
        }

    def load_fitted_state(self, state: Mapping[str, Array]) -> None:
        """Restore the result of `fit`.

        Args:
            state: Arrays from `get_fitted_state`.

        Raises:
            InputError: They were fitted with another model or other settings.
        """
        for prefix, defense in self._list_nested_defenses().items():
            defense.load_fitted_state(
                {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted state as a .npz file, which `defend(..., fitted=path)` reads.

        Args:
            path: The file. It includes eight of the calibration images.

        Raises:
            InputError: The defense has no fitted state.
        """
        state = self.get_fitted_state()
        if not state:
            raise InputError("This defense has no fitted state to save. Call .fit(benign_images) first.")
        with Path(path).expanduser().open("wb") as file:
            np.savez(file, allow_pickle=False, **state)


class PreprocessedModel(DefendedModel):
    """A function from images to images, in front of a model.

    Args:
        model: The model.
        defense: A function or a module on tensors, or a function on NumPy arrays.
        channels_last: Whether `defense` takes and returns NHWC images.
        backward: A differentiable function on NCHW tensors whose gradient replaces that of `defense`.
    """

    def __init__(
        self, model: Model, defense: Any, channels_last: bool = False, backward: Defense | None = None
    ) -> None:
        super().__init__(model)
        self.defense = defense
        self.preprocessor = Preprocessor(defense, channels_last, backward)
        self.sums_losses = model.sums_losses

    def function(self, x: Tensor) -> Defense:
        """Return the defense on NCHW tensors like `x`, with no protection against in-place edits."""
        self.preprocessor.inspect_once(x.to(self.device))
        return self.preprocessor.adapter

    def transform(self, x: Tensor) -> Tensor:
        """Apply the defense on the model's device.

        Args:
            x: NCHW images in [0, 1].

        Returns:
            The images that the model receives, on the device of `x`.
        """
        return self.preprocessor(x.to(self.device)).to(x.device)

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Apply the defense and then the model; see `Model.screen`."""
        return ModelOutput(*self.model.screen(self.transform(x), original_size or (x.shape[2], x.shape[3])))

    def _fit(self, calibration: Calibration) -> None:
        if self.has_detector:
            images = predict_in_batches(self.transform, calibration.images).clamp(0, 1)
            super()._fit(replace(calibration, images=images))

    @property
    def members(self) -> list[tuple[float, Model]]:
        """The inner model's weighted members, each behind this defense."""

        def defend_members() -> list[tuple[float, Model]]:
            return [
                (weight, self if member is self.model else self.with_inner_model(member))
                for weight, member in self.model.members
            ]

        return cache_during_attack((self, "members"), defend_members)

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        """Add the identity as the defense's gradient, if it has a native one; see `Model.get_surrogates`."""
        surrogates = super().get_surrogates(x)
        name = SurrogateKind.IDENTITY.value
        if self.preprocessor.has_native_gradient(x[: get_max_batch_size(x)].to(self.device)):
            inner_model = self.model.get_surrogates(x).get(name, self.model)
            surrogates[name] = PreprocessedModel(inner_model, straight_through(self.preprocessor))
        return surrogates

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the model's layers for the transformed images; see `Model.layers`."""
        return self.model.layers(self.transform(x[:1]))

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Read and edit the model's layers on the transformed images; see `Model.tap`."""
        return self.model.tap(self.transform(x), read, edits)
