"""The adversarial patch (Brown et al., 2017), and the baselines that are placed exactly as it is."""

import math
from dataclasses import dataclass, fields
from functools import partial
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from advhub import InputError
from advhub.attacks import Attack, AttackProblem, AttackResult, FitCheckpoint, UniversalAttack
from advhub.runtime import ExecutionContext
from advhub.threats import LinfThreatModel, PatchThreatModel, ThreatModel
from advhub_plugins.universal.fitting import SharedImageOptimizer
from advhub_plugins.universal.placement import PatchPlacement, compute_patch_side

_FINALIST_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class _PatchAttack(PatchPlacement, Attack):
    default_budgets: ClassVar[tuple[str, tuple[float, ...]]] = ("patch", (0.02, 0.05, 0.1))

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require the patch threat model, with an area and without a mask."""
        if not isinstance(threat_model.unmasked, PatchThreatModel) or threat_model.eps is None:
            raise InputError(
                f"A patch needs norm='patch' and its area as eps, such as eps=0.05 for 5% of the image; "
                f"not norm={threat_model.norm!r} and eps={threat_model.eps}."
            )
        if threat_model.mask is not None:
            raise InputError(
                "This patch is placed anywhere in the image, so it takes no mask. Use pgd or apgd."
            )

    def apply_image(self, image: Tensor, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        """Paste the CHW patch `image` into each image of `problem`, as the seed of `context` decides."""
        generator = context.create_generator(torch.device("cpu"))
        area = problem.threat_model.require_eps()
        return self.paste_patch(area, image[None], problem.inputs, generator).clamp_(0, 1)


def _create_gray_patch(problem: AttackProblem) -> Tensor:
    x = problem.inputs
    side = max(math.ceil(compute_patch_side(problem.threat_model.require_eps(), x)), 1)
    return x.new_full((x.shape[1], side, side), 0.5)


@dataclass(frozen=True, kw_only=True)
class AdversarialPatch(_PatchAttack, UniversalAttack):
    """One square patch for all images, fitted and scored under random placements.

    A run also scores `random-patch` and `occlusion` under the same placements.

    Args:
        min_scale: The smallest side, as a fraction of the side that eps permits. Default: 0.9.
        rotation: The largest rotation, in whole degrees. Default: 20.
        lighting: The largest change of brightness, and relative change of contrast. Default: 0.1.
        steps: The steps of the fit. Untargeted, the choice of its start adds 180%. Default: 300.
        batch: The images in each step. Default: 32.
        file: A saved patch to apply, without a fit. It is scaled to the area. Default: none.
    """

    steps: PositiveInt = 300
    batch: PositiveInt = 32
    file: str | None = None

    def list_baselines(self) -> list[str]:
        """Return the random patch and the occlusion, with this attack's placement parameters."""
        parameters = ", ".join(
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(PatchPlacement)
            if getattr(self, field.name) != field.default
        )
        return [f"{name}({parameters})" if parameters else name for name in ("random-patch", "occlusion")]

    def fit_image(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint
    ) -> Tensor:
        """Optimize the patch from mid-gray, at the resolution at which it is pasted."""
        render = partial(self.paste_patch, problem.threat_model.require_eps())
        center = _create_gray_patch(problem)[None]
        optimizer = SharedImageOptimizer(
            self.steps, self.batch, LinfThreatModel(0.5), center, render, _FINALIST_COUNT
        )
        return optimizer.optimize_image(problem, context, checkpoint)[0]


@dataclass(frozen=True, kw_only=True)
class RandomPatch(_PatchAttack):
    """A patch of uniform noise, placed as `patch` is.

    Args:
        min_scale: As for `patch`. Default: 0.9.
        rotation: As for `patch`. Default: 20.
        lighting: As for `patch`. Default: 0.1.
    """

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Draw a patch, and paste it."""
        patch = torch.rand_like(_create_gray_patch(problem))
        return AttackResult.from_images(self.apply_image(patch, problem, context))


@dataclass(frozen=True, kw_only=True)
class Occlusion(_PatchAttack):
    """A mid-gray patch, placed as `patch` is.

    Args:
        min_scale: As for `patch`. Default: 0.9.
        rotation: As for `patch`. Default: 20.
        lighting: As for `patch`. Default: 0.1.
    """

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Paste the gray patch."""
        return AttackResult.from_images(self.apply_image(_create_gray_patch(problem), problem, context))
