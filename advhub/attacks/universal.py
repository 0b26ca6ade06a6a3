"""Attacks that fit one artifact on some images, and then apply it to others."""

import copy
import warnings
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from advhub.attacks.artifact import Artifact, compute_image_digests
from advhub.attacks.base import Attack, create_problem, enter_attack_context
from advhub.attacks.problem import AttackProblem
from advhub.attacks.result import AttackResult, AttackWarning
from advhub.errors import InputError
from advhub.runtime import ExecutionContext, get_current_context
from advhub.threats import SupportThreatModel, ThreatModel

ZERO_LEVEL = 128  # a perturbation's artifact has this level where it changes nothing
MAX_OFFSET = 127 / 255


class FitCheckpoint:
    """Lets an interrupted fit continue. This base class stores nothing; a run passes one that does."""

    def load_state(self) -> dict[str, Tensor] | None:
        """Return the most recently stored state on the CPU, if there is one."""
        return None

    def save_state(self, state: dict[str, Tensor]) -> None:
        """Offer `state`, from which the fit can continue. It is stored only from time to time."""


class UniversalAttack(Attack):
    """Base class of universal attacks. Subclasses implement `fit_image` and `apply_image`.

    A run fits the attack once, on images that it does not evaluate.

    Attributes:
        file: The path of a saved artifact, which is then applied without a fit.
        artifact: The artifact, once the attack is fitted.
    """

    file: str | None = None
    artifact: Artifact | None = None

    def fit_image(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint
    ) -> Tensor:
        """Optimize the artifact. It is called as `perturb_inputs` is.

        Args:
            problem: The images to fit on. If it is targeted, they all have the same target.
            context: The seed and execution settings.
            checkpoint: Stores the progress.

        Returns:
            A CHW image in [0, 1], which is then rounded to 8 bits.
        """
        raise NotImplementedError

    def apply_image(self, image: Tensor, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        """Apply the artifact.

        Args:
            image: The artifact as CHW floats, on the device of the problem.
            problem: The images to change.
            context: Its seed decides any random placement.

        Returns:
            One permitted image for each sample.
        """
        raise NotImplementedError

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Refuse one mask for each image."""
        if threat_model.mask is not None and len(threat_model.mask) > 1:
            raise InputError(
                f"A universal attack needs one mask for all images, but mask has {len(threat_model.mask)}."
            )

    def load_artifact(self) -> Artifact | None:
        """Return `artifact`, or else the content of `file`; `None` if the attack needs a fit."""
        return self.artifact or (Artifact.from_file(self.file) if self.file else None)

    def with_artifact(self, artifact: Artifact) -> Self:
        """Return a copy that applies `artifact`. It has no cache key."""
        fitted = copy.copy(self)
        vars(fitted).update(artifact=artifact, cache_key=None)
        return fitted

    def fit_artifact(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint | None = None
    ) -> Artifact:
        """Fit an artifact.

        Args:
            problem: The model, the images to fit on, the criterion and the threat model.
            context: The seed and execution settings. Its counter receives the passes.
            checkpoint: Stores the progress. Default: nothing is stored.

        Returns:
            The artifact.

        Raises:
            InputError: There is no image, the targets differ, or the threat model is not supported.
            ValueError: The fit diverged.
        """
        criterion = problem.criterion
        self.validate_threat_model(problem.threat_model)
        self.validate_targeted(criterion.targeted)
        if not len(problem):
            raise InputError("A universal attack needs at least one image to fit on, but x is empty.")
        if criterion.targeted and len(criterion.labels.unique()) > 1:
            raise InputError(
                f"One artifact can aim at one class only, but y has {len(criterion.labels.unique())} targets."
            )
        with enter_attack_context(context):
            image = self.fit_image(problem, get_current_context(), checkpoint or FitCheckpoint())
        if not image.isfinite().all():
            raise ValueError("the fitted artifact has NaN or infinite values")
        pixels = (image.detach().clamp(0, 1) * 255).round().byte().cpu()
        return Artifact(pixels, tuple(compute_image_digests(problem.inputs)))

    def fit(self, model: Any, x: Any, y: Any, *, seed: int = 0, **settings: Any) -> Self:
        """Fit the attack: the short form of `fit_artifact`.

        Args:
            model: Anything that `advhub.load_model` accepts.
            x: NCHW float images in [0, 1], apart from those that will be scored.
            y: Their labels or, when `targeted`, the target class for each.
            seed: Seed of all random choices.
            **settings: `eps`, `norm`, `mask` and `targeted`, as when the attack is called.

        Returns:
            A copy of the attack that applies the fitted `artifact`.

        Raises:
            InputError: An argument is invalid, or not supported by this attack.
        """
        problem = create_problem(model, x, y, **settings)
        return self.with_artifact(self.fit_artifact(problem, replace(get_current_context(), seed=seed)))

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Apply the artifact. Without one, fit it on these very images, and warn."""
        artifact = self.load_artifact()
        if artifact is None:
            artifact = self.fit_artifact(problem, context)
            warnings.warn(
                "The attack was fitted on the images that it is applied to, which overstates its success on "
                "others. Call attack.fit(model, x, y, ...) on separate images first.",
                AttackWarning,
                stacklevel=1,
            )
        x = problem.inputs
        if len(artifact.pixels) != x.shape[1]:
            raise InputError(
                f"The artifact has {len(artifact.pixels)} channels, but the images have {x.shape[1]}."
            )
        return AttackResult.from_images(self.apply_image(artifact.pixels.to(x) / 255, problem, context))


def validate_additive_threat_model(threat_model: ThreatModel) -> None:
    """Check that an 8-bit universal perturbation can use the budget of `threat_model`.

    Raises:
        InputError: There is no eps, it is below one level, or the threat model limits the support.
    """
    if isinstance(threat_model.unmasked, SupportThreatModel):
        raise InputError(
            f"A universal perturbation is additive, which does not suit norm={threat_model.norm!r}. "
            "Use the attack patch, or a norm such as linf, l2 or l1."
        )
    threat_model.require_eps()
    threat_model.validate_quantization()


def encode_perturbation(delta: Tensor, threat_model: ThreatModel) -> Tensor:
    """Convert a universal perturbation to an image on the 8-bit grid.

    Args:
        delta: The CHW perturbation. Each value is limited to ±127/255.
        threat_model: The result stays within it.

    Returns:
        The CHW image, whose level 128 stands for no change.
    """
    clean = torch.full_like(delta[None], ZERO_LEVEL, dtype=torch.uint8)
    gray = clean / 255
    image = threat_model.make_projector(gray)(gray + delta.clamp(-MAX_OFFSET, MAX_OFFSET))
    return threat_model.quantize_images(clean, image)[0] / 255


def add_perturbation(image: Tensor, problem: AttackProblem) -> Tensor:
    """Add an encoded universal perturbation to each image of a problem.

    Args:
        image: The result of `encode_perturbation`.
        problem: The images and the threat model.

    Returns:
        The sums, clipped to [0, 1].

    Raises:
        InputError: The perturbation has another size than the images, or is outside the threat model.
    """
    x = problem.inputs
    threat_model = problem.threat_model
    if image.shape != x.shape[1:]:
        raise InputError(
            f"The perturbation has the shape {tuple(image.shape)}, but the images have {tuple(x.shape[1:])}. "
            f"Set size={image.shape[1]}x{image.shape[2]}."
        )
    gray = torch.full_like(x[:1], ZERO_LEVEL) / 255
    if not threat_model.is_within_mask(gray, image[None]):
        raise InputError("The perturbation changes pixels outside mask. Fit it with the same mask.")
    if not threat_model.is_within_budget(gray, image[None]):
        raise InputError(
            f"The perturbation has the {threat_model.norm} size "
            f"{float(threat_model.compute_distance(image - gray)):.6g}, above eps={threat_model.eps:.6g}."
        )
    return (x + (image - gray)).clamp_(0, 1)
