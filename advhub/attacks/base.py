"""The interface of all attacks, and their construction by name."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from advhub import component_spec, keys
from advhub.attacks.problem import AttackProblem
from advhub.attacks.result import AttackResult
from advhub.errors import InputError
from advhub.registry import get_registry
from advhub.runtime import ExecutionContext, PassCounter, count_passes, expecting, get_current_context
from advhub.runtime.malloc_tuning import disable_malloc_trim
from advhub.seeding import fork_seeded_rng
from advhub.threats import ThreatModel, convert_mask, create_threat_model, restrict_to_mask


@contextmanager
def enter_attack_context(context: ExecutionContext) -> Iterator[PassCounter]:
    """Activate `context` for an attack in a `with` block, and yield the counter of its passes."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        disable_malloc_trim(),
        context.activate(),
        count_passes() as counter,
        fork_seeded_rng("attack", context.seed),  # for random models and third-party attacks
        expecting(),
    ):
        yield counter


def create_problem(
    model: Any,
    x: Any,
    y: Any,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    mask: Any = None,
    targeted: bool = False,
) -> AttackProblem:
    """Return the problem that the arguments of `Attack.__call__` describe."""
    threat_model = create_threat_model(norm, eps)
    x = torch.as_tensor(x)
    if mask is not None and x.ndim == 4:
        threat_model = restrict_to_mask(threat_model, convert_mask(mask, len(x), x.shape[1]))
    return AttackProblem.from_inputs(model, x, y, threat_model, targeted=targeted)


class Attack:
    """Base class of attacks. Callers use `generate` or the short form; subclasses implement `perturb_inputs`.

    Attributes:
        name: The attack's text form, if it was built by name.
        cache_key: A digest of its parameters and source code. With `None`, its results are never reused.
        is_minimum_norm: Whether it returns the nearest adversarial image that it finds. Such an image lies
            on the decision boundary, so a run rounds it to 8 bits in a way that keeps it adversarial.
        default_budgets: The norm and the values of eps of a run that sets neither, if it has its own.
    """

    name = ""
    cache_key: str | None = None
    is_minimum_norm = False
    default_budgets: ClassVar[tuple[str, tuple[float, ...]] | None] = None

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("cache_key", None)  # it does not describe the modified attack
        super().__setattr__(name, value)

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Raise `InputError` if the attack does not support `threat_model`. A run calls it beforehand."""

    def validate_targeted(self, targeted: bool) -> None:
        """Raise `InputError` if the attack does not support this value of `targeted`."""

    def list_baselines(self) -> list[str]:
        """Return the text forms of the attacks that a run adds beside this one, for comparison."""
        return []

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Run the algorithm. `generate` calls it with `context` active and gradients disabled.

        Args:
            problem: A valid problem with at least one sample.
            context: The seed and execution settings.

        Returns:
            One image for each sample.
        """
        raise NotImplementedError

    def generate(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Generate adversarial examples.

        Args:
            problem: The model, images, criterion and threat model.
            context: The seed and execution settings. Its counter receives the passes.

        Returns:
            The images on the model's device, with each sample's status and cost.

        Raises:
            InputError: The attack does not support the threat model or the criterion.
            NoGradientError: The attack needs a gradient, and the model has none.
        """
        self.validate_threat_model(problem.threat_model)
        self.validate_targeted(problem.criterion.targeted)
        if problem.threat_model.eps == 0 or not len(problem):
            return AttackResult.from_images(problem.inputs.clone())
        with enter_attack_context(context) as counter:
            result = self.perturb_inputs(problem, get_current_context())
        return replace(
            result,
            query_count=_distribute_remainder(result.query_count, counter.forward_count),
            gradient_count=_distribute_remainder(result.gradient_count, counter.backward_count),
        )

    def __call__(
        self,
        model: Any,
        x: Any,
        y: Any,
        *,
        eps: float | str | None = None,
        norm: str = "linf",
        mask: Any = None,
        targeted: bool = False,
        seed: int = 0,
    ) -> Tensor:
        """Generate adversarial examples: the short form of `generate`.

        Args:
            model: Anything that `advhub.load_model` accepts.
            x: NCHW float images in [0, 1].
            y: One class index for each image: its label or, when `targeted`, its target.
            eps: The budget for pixels in [0, 1], such as `8 / 255`. Some attacks accept `None`.
            norm: The name of the threat model.
            mask: 1 where images may change and 0 elsewhere: HW for all images, or NHW or NCHW for each.
            targeted: Whether `y` holds target classes.
            seed: Seed of all random choices.

        Returns:
            The adversarial images, on the device of `x`. Failed samples cause an `AttackWarning`.

        Raises:
            InputError: An argument is invalid, or not supported by this attack.
        """
        x = torch.as_tensor(x)
        problem = create_problem(model, x, y, eps=eps, norm=norm, mask=mask, targeted=targeted)
        result = self.generate(problem, replace(get_current_context(), seed=seed))
        result.warn_about_failures()
        return result.x_adv.to(x.device)


def _distribute_remainder(counts: Tensor, total: int) -> Tensor:
    """Spread the part of `total` that `counts` does not contain evenly over the samples."""
    return counts + (total - counts.sum()) / len(counts)


@dataclass(frozen=True)
class _CallableAttack(Attack):
    """Adapts a function with the signature of the short form."""

    function: Callable[..., Any]

    @torch.enable_grad()
    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        mask = problem.threat_model.mask
        takes_mask = mask is not None and "mask" in inspect.signature(self.function).parameters
        mask_argument = {"mask": mask.clone()} if mask is not None and takes_mask else {}
        x_adv = self.function(
            problem.model,
            problem.inputs.clone(),
            problem.criterion.labels.clone(),
            eps=problem.threat_model.eps,
            norm=problem.threat_model.norm,
            targeted=problem.criterion.targeted,
            seed=context.seed,
            **mask_argument,
        )
        return AttackResult.from_images(torch.as_tensor(x_adv, device=problem.inputs.device))


def attack(name: str | Callable[..., Any], /, **parameters: Any) -> Attack:
    """Build an attack.

    Args:
        name: A registered name with optional parameters, such as `pgd` or `pgd(steps=20)`; or a function
            `f(model, x, y, *, eps, norm, targeted, seed)` that returns images. If it has a
            parameter `mask`, it receives the threat model's mask.
        **parameters: Parameters of a named attack. They override those in `name`.

    Returns:
        The attack.

    Raises:
        InputError: The name or a parameter is unknown or invalid.
    """
    if callable(name) and not parameters:
        return name if isinstance(name, Attack) else _CallableAttack(name)
    if not isinstance(name, str):
        raise InputError(f"An attack is a name with parameters, or a callable without; not {name!r}.")
    name, parsed_parameters = component_spec.parse_spec(name)
    parameters = parsed_parameters | parameters
    component, fingerprint = get_registry().build("attacks", name, parameters)
    instance = copy.copy(attack(component))
    # Instance attributes rather than fields, so that `dataclasses.replace` discards both.
    vars(instance).update(
        name=component_spec.format_spec(name, parameters),
        cache_key=keys.combine_cache_keys(fingerprint, keys.compute_source_digest("advhub")),
    )
    return instance
