"""The common part of the adapters for other attack libraries."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advhub.attacks.base import Attack
from advhub.attacks.problem import AttackProblem
from advhub.attacks.result import AttackResult
from advhub.errors import InputError, NoGradientError
from advhub.models import ModelOutput, ModelWrapper, Size
from advhub.runtime import ExecutionContext, get_max_batch_size, predict_in_batches
from advhub.threats import SupportThreatModel, ThreatModel

_MIN_START_MARGIN = 1e-3
_MAX_MASKED_POOL_SIZE = 16  # with a mask, each sample has its own pool


class _MaskedInputModel(ModelWrapper):
    """Ignores changes outside the mask of a one-image problem, so that a library spends nothing on them."""

    def __init__(self, problem: AttackProblem) -> None:
        super().__init__(problem.model)
        self._threat_model = problem.threat_model
        self._clean = problem.inputs

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        return self.model.screen(self._threat_model.apply_mask(x, self._clean), original_size)


class LibraryAttackAdapter(Attack):
    """Batches a library's attack, finds its starting points, and projects its result into the budget.

    Attributes:
        title: The attack's name in messages.
        only_targeted: `True` if it must be targeted, `False` if it cannot be, and `None` if both work.
        needs_start: Whether it starts from an image that is already adversarial.
        needs_gradient: Whether it differentiates the model.
        is_universal: Whether it must receive all images in one call.
    """

    title: str
    only_targeted: bool | None = None
    needs_start = False
    needs_gradient = False
    is_universal = False

    def call_library(self, problem: AttackProblem, starting_points: Tensor | None, log: list[str]) -> Tensor:
        """Run the library's attack on one batch.

        Args:
            problem: The batch.
            starting_points: An adversarial image for each sample if `needs_start`, else `None`.
            log: Receives descriptions of the methods that were applied.

        Returns:
            One image for each sample. It need not be within the budget.
        """
        raise NotImplementedError

    def validate_targeted(self, targeted: bool) -> None:
        """Enforce `only_targeted`."""
        if self.only_targeted not in (None, targeted):
            raise InputError(f"{self.title} {'cannot' if targeted else 'must'} be targeted.")

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Call the library in batches, and mark the samples on which it could not work."""
        x = problem.inputs
        x_adv = x.clone()
        log: list[str] = []
        starting_points = None
        has_start = x.new_ones(len(x), dtype=torch.bool)
        if self.needs_start:
            starting_points, has_start = _find_starting_points(problem)
        sample_indices = has_start.nonzero()[:, 0]
        batch_size = len(x) if self.is_universal else get_max_batch_size(x)
        has_mask = problem.threat_model.mask is not None
        if has_mask:  # libraries drop and repeat rows, so a batch's images could not be told apart
            batch_size = 1
        try:
            for batch in sample_indices.split(batch_size) if len(sample_indices) else ():
                starts = None if starting_points is None else starting_points[batch]
                batch_problem = problem.select_samples(batch)
                if has_mask:
                    batch_problem = replace(batch_problem, model=_MaskedInputModel(batch_problem))
                with torch.enable_grad():
                    x_adv[batch] = self.call_library(batch_problem, starts, log).detach().to(x)
        except RuntimeError:
            if self.needs_gradient and not problem.model.has_gradient(x):
                raise NoGradientError from None
            raise

        # The libraries do not report a zero or NaN gradient: the image stays clean, or becomes NaN.
        is_non_finite = ~x_adv.flatten(1).isfinite().all(1)
        x_adv[is_non_finite] = x[is_non_finite]
        result = AttackResult.from_images(problem.threat_model.make_projector(x)(x_adv), dict.fromkeys(log))
        result = result.with_status(~has_start, "no-start")
        result = result.with_status(is_non_finite, "nan-gradient" if self.needs_gradient else "non-finite")
        if self.needs_gradient and not problem.model.has_gradient(x):
            return result.with_status(~is_non_finite, "zero-gradient")
        return result

    @staticmethod
    def convert_eps(threat_model: ThreatModel, x: Tensor, order: float, log: list[str]) -> float:
        """Express the budget in the attack's own norm.

        Args:
            threat_model: The run's threat model.
            x: The images, for their size.
            order: The p of the attack's Lp norm.
            log: Receives a note if the norms differ.

        Returns:
            The Lp norm of the perturbation that spreads the budget evenly over all pixels or, where
            the budget limits the support, that changes all of the support by the whole range.
        """
        if order == threat_model.order:
            return threat_model.require_eps()
        log.append(f"an L{order:g} attack, projected into the {threat_model.norm} budget")
        if isinstance(threat_model.unmasked, SupportThreatModel):
            return float((threat_model.get_per_pixel_eps(x) * x[0].numel()) ** (1 / order))
        return float(threat_model.get_per_pixel_eps(x) * x[0].numel() ** (1 / order))


def _find_starting_points(problem: AttackProblem) -> tuple[Tensor, Tensor]:
    """Return each sample's nearest adversarial image among inputs, colors and noise, and whether any is."""
    if problem.threat_model.mask is not None:
        samples = [problem.select_samples(slice(index, index + 1)) for index in range(len(problem))]
        results = [_search_image_pool(sample, problem.inputs[:_MAX_MASKED_POOL_SIZE]) for sample in samples]
        return torch.cat([images for images, _ in results]), torch.cat([flags for _, flags in results])
    return _search_image_pool(problem, problem.inputs)


def _search_image_pool(problem: AttackProblem, images: Tensor) -> tuple[Tensor, Tensor]:
    x = problem.inputs
    colors = torch.rand(16, x.shape[1], 1, 1, device=x.device).expand(-1, *x.shape[1:])
    noise = torch.rand(16, *x.shape[1:], device=x.device)
    pool = problem.threat_model.apply_mask(
        torch.cat([images, colors, colors[:8].round(), noise, noise.round()]), x
    )
    margins = [
        problem.criterion.compute_margin(logits.expand(len(x), -1))
        for logits in predict_in_batches(problem.model, pool)
    ]
    is_adversarial = torch.stack(margins, 1) > _MIN_START_MARGIN
    nearest = torch.cdist(x.flatten(1), pool.flatten(1)).where(is_adversarial, torch.inf).argmin(1)
    return pool[nearest], is_adversarial.any(1)


def copy_signature(
    build: Callable[..., Any], source: type, excluded: Iterable[str], **defaults: Any
) -> Callable[..., Any]:
    """Create a component factory with the parameters of another library's class.

    Args:
        build: Creates the component from a dict of parameters.
        source: The class whose signature and summary are copied.
        excluded: Names of the parameters that the adapter sets itself.
        **defaults: Defaults that replace those of `source`.

    Returns:
        The factory.
    """

    def create_component(**parameters: Any) -> Any:
        return build(parameters)

    parameters = [
        parameter.replace(
            kind=parameter.KEYWORD_ONLY,
            annotation=parameter.empty,
            default=defaults.get(name, parameter.default),
        )
        for name, parameter in inspect.signature(source).parameters.items()
        if name not in excluded and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    create_component.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    create_component.__doc__ = inspect.cleandoc(source.__doc__ or "").partition("\n\n")[0]
    return create_component
