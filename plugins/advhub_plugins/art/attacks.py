"""One adapter for all of ART's evasion attacks."""

import inspect
import io
import math
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import InputError
from advhub.attacks import (
    AttackProblem,
    FitCheckpoint,
    LibraryAttackAdapter,
    UniversalAttack,
    add_perturbation,
    copy_signature,
    encode_perturbation,
    validate_additive_threat_model,
)
from advhub.runtime import ExecutionContext, get_max_batch_size, predict_in_batches
from advhub.threats import PatchThreatModel, ThreatModel
from advhub_plugins.art._import import art
from advhub_plugins.art.models import export_estimator
from advhub_plugins.art.seeding import derive_library_seeds

_ADAPTER_PARAMETERS = (
    "estimator",
    "classifier",
    "eps",
    "norm",
    "targeted",
    "batch_size",
    "verbose",
    "summary_writer",
    "target",
)
_NEEDS_PROBABILITIES = ("NewtonFool", "PixelAttack", "SimBA", "ThresholdAttack", "VirtualAdversarialMethod")
_NEEDS_START = ("BoundaryAttack", "BrendelBethgeAttack", "HopSkipJump")
_SINGLE_IMAGE = ("ShadowAttack", "SimBA", "ZooAttack", "CarliniL0Method", "CompositeAdversarialAttackPyTorch")
# These minimize the perturbation, or stop as soon as they cross the decision boundary.
_MINIMUM_NORM = (
    *_NEEDS_START,
    "CarliniL0Method",
    "CarliniL2Method",
    "CarliniLInfMethod",
    "DeepFool",
    "ElasticNet",
    "NewtonFool",
    "SaliencyMapMethod",
    "SignOPTAttack",
    "SimBA",
    "ZooAttack",
)
_ONLY_TARGETED = {  # where the presence of a parameter `targeted` is misleading
    "AutoAttack": False,
    "SaliencyMapMethod": None,
    "SignOPTAttack": False,
    "TargetedUniversalPerturbation": True,
}
# The values of `norm` that an attack implements. SquareAttack accepts 1, and then changes nothing.
_DEFAULT_ORDERS = (1, 2, math.inf)
_SUPPORTED_ORDERS: dict[str, tuple[float, ...]] = {
    "AutoAttack": (2, math.inf),
    "BrendelBethgeAttack": (0, 1, 2, math.inf),
    "HopSkipJump": (2, math.inf),
    "SquareAttack": (2, math.inf),
}
# ART's defaults for these change nothing, or fit one image size only.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "SpatialTransformation": {
        "max_translation": 10.0,
        "num_translations": 3,
        "max_rotation": 30.0,
        "num_rotations": 5,
    },
    "ZooAttack": {"use_resize": False, "use_importance": False},
    "AdversarialPatchPyTorch": {"patch_shape": None},
}
_PATCH_SCALE = 0.4  # of the image's side
_SHADOW_COPY_COUNT = 16


@dataclass(frozen=True)
class _ArtAttack(LibraryAttackAdapter):
    attack_class: Any
    parameters: dict[str, Any]

    def __post_init__(self) -> None:
        name = self._class_name
        requirements = {getattr(mixin, "__name__", "") for mixin in self.attack_class._estimator_requirements}
        vars(self).update(
            title=f"ART's {name}",
            only_targeted=_ONLY_TARGETED.get(name, None if "targeted" in self._signature else False),
            needs_start=name in _NEEDS_START,
            needs_gradient=bool(requirements & {"LossGradientsMixin", "ClassGradientsMixin"}),
            is_universal=name == "SpatialTransformation",
            is_minimum_norm=name in _MINIMUM_NORM or bool(self.parameters.get("minimal")),
        )

    @property
    def _class_name(self) -> str:
        return str(self.attack_class.__name__)

    @property
    def _signature(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.attack_class).parameters

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        if self._class_name == "Wasserstein":  # its `eps` and `norm` describe a transport cost
            return
        if "eps" in self._signature:
            threat_model.require_eps()
        orders = _SUPPORTED_ORDERS.get(self._class_name, _DEFAULT_ORDERS)
        if "norm" in self._signature and threat_model.order not in orders:
            raise InputError(
                f"{self.title} does not implement norm={threat_model.norm!r}, whose order is "
                f"{threat_model.order:g}. It implements the orders {', '.join(map(str, orders))}."
            )

    def _get_budget_arguments(self, problem: AttackProblem, log: list[str]) -> dict[str, Any]:
        threat_model = problem.threat_model
        if self._class_name == "Wasserstein":
            return {}
        order = threat_model.order
        if "norm" not in self._signature:
            order = 2 if self._class_name == "VirtualAdversarialMethod" else math.inf
        arguments: dict[str, Any] = {"norm": order if math.isinf(order) else int(order)}
        if "eps" in self._signature:
            eps = self.convert_eps(threat_model, problem.inputs, order, log)
            default_steps = self._signature["max_iter"].default if "max_iter" in self._signature else 1
            step_count = self.parameters.get("max_iter", default_steps)
            halves_steps = self._class_name.startswith(("Auto", "Rescaling"))
            arguments |= {"eps": eps, "eps_step": eps * (2 if halves_steps else min(1, 2.5 / step_count))}
        if self._class_name == "SimBA" and threat_model.eps and math.isinf(threat_model.order):
            arguments |= {"attack": "px", "epsilon": threat_model.eps}
        return arguments

    def _get_arguments(self, problem: AttackProblem, log: list[str]) -> dict[str, Any]:
        name = self._class_name
        targeted = problem.criterion.targeted
        channels, *size = problem.inputs.shape[1:]
        arguments = self._get_budget_arguments(problem, log)
        arguments |= {"targeted": targeted, "batch_size": len(problem), "verbose": False}
        if name == "SquareAttack":  # ART sizes its squares by area, and they must fit the shorter side
            arguments["p_init"] = self._signature["p_init"].default * min(size) / max(size)
        if name == "ShadowAttack":  # the number of noisy copies of its one image
            arguments["batch_size"] = _SHADOW_COPY_COUNT
        if "Patch" in name:  # it is fitted on many images at once
            arguments["batch_size"] = min(len(problem), self._signature["batch_size"].default)
        if name.endswith("UniversalPerturbation"):
            arguments["batch_size"] = min(len(problem), get_max_batch_size(problem.inputs))
            arguments["attacker_params"] = {"eps": arguments["eps"], "targeted": True} if targeted else None
        arguments = {key: value for key, value in arguments.items() if key in self._signature}
        arguments |= _DEFAULTS.get(name, {}) | self.parameters
        if "Patch" in name and not arguments.get("patch_shape"):
            arguments["patch_shape"] = (channels, min(size), min(size))
        return arguments

    def call_library(self, problem: AttackProblem, starting_points: Tensor | None, log: list[str]) -> Tensor:
        if self._class_name in _SINGLE_IMAGE:
            samples = [problem.select_samples(slice(index, index + 1)) for index in range(len(problem))]
            return torch.cat([self._run_attack(sample, None, log) for sample in samples])
        if starting_points is None:
            return self._run_attack(problem, None, log)
        # ART moves an image away from its prediction, not from its label, which can correct an error.
        predictions = predict_in_batches(problem.model, problem.inputs).argmax(1)
        indices = (~problem.criterion.is_satisfied(predictions)).nonzero()[:, 0]
        x_adv = problem.inputs.clone()
        if len(indices):
            x_adv[indices] = self._run_attack(problem.select_samples(indices), starting_points[indices], log)
        return x_adv

    def _create_attack(self, problem: AttackProblem, log: list[str]) -> Any:
        shape = problem.inputs.shape[1:]
        estimator = export_estimator(problem.model, shape, self._class_name in _NEEDS_PROBABILITIES)
        return self.attack_class(estimator, **self._get_arguments(problem, log))

    def _run_attack(self, problem: AttackProblem, starting_points: Tensor | None, log: list[str]) -> Tensor:
        x_adv = self._call_generate(self._create_attack(problem, log), problem, starting_points)
        return _convert_array(x_adv, problem.inputs)

    def _call_generate(self, attack: Any, problem: AttackProblem, starting_points: Tensor | None) -> Any:
        images = problem.inputs.cpu().numpy().copy()
        labels = None  # without targets, SaliencyMapMethod draws its own
        if problem.criterion.targeted or self._class_name != "SaliencyMapMethod":
            one_hot = torch.nn.functional.one_hot(problem.criterion.labels, attack.estimator.nb_classes)
            labels = one_hot.float().cpu().numpy()
        starts = {}
        if starting_points is not None:
            starts = dict.fromkeys(("x_adv_init", "starting_points"), starting_points.cpu().numpy())
        # Some attacks print their progress whatever `verbose` says.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), derive_library_seeds(attack):
            return attack.generate(images, labels, **starts)


def _convert_array(array: Any, x: Tensor) -> Tensor:
    return torch.tensor(np.array(array, np.float32), device=x.device)


class _ArtPerturbationAttack(UniversalAttack, _ArtAttack):
    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        UniversalAttack.validate_threat_model(self, threat_model)
        _ArtAttack.validate_threat_model(self, threat_model)
        validate_additive_threat_model(threat_model)

    @torch.enable_grad()
    def fit_image(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint
    ) -> Tensor:
        x = problem.inputs
        attack = self._create_attack(problem, [])
        self._call_generate(attack, problem, None)
        # The noise stays the number 0 if no step succeeded.
        return encode_perturbation(_convert_array(attack.noise, x).expand_as(x[:1])[0], problem.threat_model)

    def apply_image(self, image: Tensor, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        return add_perturbation(image, problem)


class _ArtPatchAttack(UniversalAttack, _ArtAttack):
    @torch.enable_grad()
    def fit_image(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint
    ) -> Tensor:
        patch, _ = self._call_generate(self._create_attack(problem, []), problem, None)
        return _convert_array(patch, problem.inputs)

    def apply_image(self, image: Tensor, problem: AttackProblem, context: ExecutionContext) -> Tensor:
        x = problem.inputs
        threat_model = problem.threat_model
        scale = _PATCH_SCALE
        if isinstance(threat_model.unmasked, PatchThreatModel) and threat_model.eps:
            scale = min(math.sqrt(threat_model.eps * x[0, 0].numel()) / min(x.shape[2:]), 1)
        attack = replace(
            self, parameters=self.parameters | {"patch_shape": tuple(image.shape)}
        )._create_attack(problem, [])
        with derive_library_seeds(attack):
            x_adv = attack.apply_patch(x.cpu().numpy().copy(), scale, image.cpu().numpy())
        return threat_model.make_projector(x)(_convert_array(x_adv, x))


def _select_adapter_class(name: str) -> type[_ArtAttack]:
    if "Patch" in name:
        return _ArtPatchAttack
    return _ArtPerturbationAttack if name.endswith("UniversalPerturbation") else _ArtAttack


def create_attack_factory(name: str) -> Callable[..., Any]:
    """Create the component factory of an ART attack.

    Args:
        name: A class in `art.attacks.evasion`.

    Returns:
        A factory with the parameters of that class, except those that the adapter sets.
    """
    attack_class = getattr(art.attacks.evasion, name)
    excluded = set(_ADAPTER_PARAMETERS)
    if name == "Wasserstein":
        excluded -= {"eps", "norm"}
    return copy_signature(
        partial(_select_adapter_class(name), attack_class), attack_class, excluded, **_DEFAULTS.get(name, {})
    )
