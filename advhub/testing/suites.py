"""The conformance checks of each component type. The check `a-b` is the method `check_a_b`."""

import subprocess
import sys
import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import cache, cached_property
from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from torch import Tensor

from advhub import component_spec
from advhub.attacks import AttackWarning, attack
from advhub.defenses import DefendedModel, PreprocessedModel, defend
from advhub.errors import InputError, NoGradientError
from advhub.metrics import Measured, Records
from advhub.models import Model, load_model
from advhub.models.gradient_check import TOLERANCE, compute_gradient_error
from advhub.registry import Component, get_registry
from advhub.seeding import fork_seeded_rng
from advhub.testing.toy_models import CLASS_COUNT, IMAGE_SIZE, load_toy_model, make_images, predict_labels
from advhub.threats import ThreatModel, create_threat_model

_FRAMEWORKS = {
    *["torch", "tensorflow", "keras", "jax", "onnxruntime"],
    *["art", "foolbox", "sklearn", "skimage", "ray"],
}
_EPS = 0.1
_TOLERANCE = 1e-4
_ATTACK_BUDGETS = {"linf": _EPS, "l2": _EPS, "l0": 8, "l1": 1, "patch": _EPS}
_INPUT_MODIFIED = "it modified its input images"
_FRAMEWORKS_DIFFER = "equivalent PyTorch and TensorFlow models gave different results"
_OUT_OF_RANGE = "it returned NaN, or values outside [0, 1]"


def _assert_true(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _is_mostly_close(actual: Tensor, expected: Tensor) -> bool:
    """A few values may differ, because a rounding error can flip a sign or a vote."""
    return bool(torch.isclose(actual, expected, 1e-3, 1e-3).float().mean() > 0.95)


def _assert_gradient_is_correct(function: Any, x: Tensor) -> None:
    error = compute_gradient_error(function, x)
    _assert_true(error <= TOLERANCE, f"its gradient differs by {error:.0%} from finite differences")


@cache
def _list_imported_modules(module_name: str) -> set[str]:
    program = "import importlib, sys; importlib.import_module(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", program, module_name]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


class ConformanceSuite:
    """The checks that most component types share. Each raises `AssertionError` or `unittest.SkipTest`.

    Args:
        component: The component.
        spec: Its text form, with parameters.

    Attributes:
        check_names: The checks that apply to this component type.
    """

    check_names: tuple[str, ...] = (
        "light-import",
        "shapes-and-range",
        "input-untouched",
        "seeding",
        "batch-mates",
    )

    def __init__(self, component: Component, spec: str) -> None:
        self.component = component
        self.spec = spec

    @cached_property
    def x(self) -> Tensor:
        """The test images."""
        return make_images()

    def compute_output(self, x: Tensor, framework: str = "pytorch") -> Tensor:
        """Return the component's seeded result for the images `x`, with the toy model of `framework`."""
        raise NotImplementedError

    def check_light_import(self) -> None:
        """Require that the module with the hooks imports no framework."""
        frameworks = sorted(_list_imported_modules(self.component.module) & _FRAMEWORKS)
        message = f"importing {self.component.module} loads {frameworks}; move that to the factory's module"
        _assert_true(not frameworks, message)

    def check_input_untouched(self) -> None:
        """Require that the input is not modified."""
        inputs = self.x.clone()
        self.compute_output(inputs)
        _assert_true(torch.equal(inputs, self.x), _INPUT_MODIFIED)

    def check_seeding(self) -> None:
        """Require that one seed gives one result."""
        _assert_true(
            torch.equal(self.compute_output(self.x), self.compute_output(self.x)),
            "one seed gave two results; draw from torch's or NumPy's global generator, or from the seed",
        )

    def check_batch_mates(self) -> None:
        """Require that an image's result does not depend on the rest of its batch."""
        other_batch = torch.cat([self.x[:1], 1 - self.x[1:] ** 3])
        _assert_true(
            _is_mostly_close(self.compute_output(self.x)[0], self.compute_output(other_batch)[0]),
            "an image's result depends on the others in its batch",
        )


class _AttackSuite(ConformanceSuite):
    check_names = (*ConformanceSuite.check_names, "both-frameworks")

    @cached_property
    def threat_models(self) -> list[ThreatModel]:
        """The first two threat models that the attack supports: L∞ and L2 for most."""
        supported = []
        errors = []
        for norm, eps in _ATTACK_BUDGETS.items():
            threat_model = create_threat_model(norm, eps)
            try:
                attack(self.spec).validate_threat_model(threat_model)
                supported.append(threat_model)
            except InputError as error:
                errors.append(error)
        if not supported:
            raise errors[0]
        return supported[:2]

    def compute_output(
        self, x: Tensor, framework: str = "pytorch", threat_model: ThreatModel | None = None
    ) -> Tensor:
        threat_model = threat_model or self.threat_models[0]
        budget: dict[str, Any] = {"eps": threat_model.eps, "norm": threat_model.norm}
        instance = attack(self.spec)
        y = predict_labels(x)
        targeted = False
        try:
            instance.validate_targeted(targeted)
        except InputError:
            targeted = True
            y = (y + 1) % CLASS_COUNT
        # A function is called directly, because its adapter copies the inputs and would hide a modification.
        function = getattr(instance, "function", instance)
        with (
            warnings.catch_warnings(action="ignore", category=AttackWarning),
            torch.enable_grad(),
            fork_seeded_rng("check"),
        ):
            x_adv = function(load_toy_model(framework), x, y, **budget, targeted=targeted, seed=0)
        return torch.as_tensor(x_adv).detach()

    def check_shapes_and_range(self) -> None:
        for threat_model in self.threat_models:
            x_adv = self.compute_output(self.x.clone(), threat_model=threat_model)
            _assert_true(x_adv.shape == self.x.shape, f"it returned the shape {tuple(x_adv.shape)}")
            _assert_true(x_adv.min() >= 0 and x_adv.max() <= 1, _OUT_OF_RANGE)
            distance = threat_model.compute_distance(x_adv - self.x).max()
            message = f"its {threat_model.norm} distance {distance:.4g} exceeds eps={threat_model.eps:g}"
            _assert_true(distance <= threat_model.require_eps() + _TOLERANCE, message)

    def check_both_frameworks(self) -> None:
        is_close = _is_mostly_close(self.compute_output(self.x, "tensorflow"), self.compute_output(self.x))
        _assert_true(is_close, _FRAMEWORKS_DIFFER)


class _DefenseSuite(ConformanceSuite):
    check_names = (*ConformanceSuite.check_names, "gradients", "both-frameworks")

    @cache  # noqa: B019
    def _get_model(self, framework: str = "pytorch") -> DefendedModel:
        return defend(load_toy_model(framework), self.spec).fit(make_images(48, 1), _EPS)

    def _compute_probabilities(self, x: Tensor, framework: str) -> Tensor:
        model = self._get_model(framework)
        model.get_num_classes(x)  # the first call may probe the model, which draws random numbers
        with fork_seeded_rng("check"), torch.no_grad():
            return model.screen(x).logits.softmax(1)

    def compute_output(self, x: Tensor, framework: str = "pytorch") -> Tensor:
        model = self._get_model(framework)
        if not isinstance(model, PreprocessedModel):
            return self._compute_probabilities(x, framework)
        model.get_num_classes(x)
        with fork_seeded_rng("check"), torch.no_grad():
            return model.transform(x)

    def check_shapes_and_range(self) -> None:
        for x in (self.x, self.x[:1, :1], self.x.round()):
            output = self.compute_output(x)
            _assert_true(len(output) == len(x), f"it returned {len(output)} results for {len(x)} images")
            _assert_true(output.min() >= -_TOLERANCE and output.max() <= 1 + _TOLERANCE, _OUT_OF_RANGE)

    def check_input_untouched(self) -> None:
        model = self._get_model()
        if isinstance(model, PreprocessedModel):  # advhub passes it a copy, but other callers may not
            inputs = self.x.clone()
            model.function(self.x)(inputs)
            _assert_true(torch.equal(inputs, self.x), _INPUT_MODIFIED)
        super().check_input_untouched()

    def check_gradients(self) -> None:
        model = self._get_model()
        model.get_num_classes(self.x)
        approximations = model.describe_gradient_approximations()
        if approximations:
            _assert_true(model.has_gradient(self.x), "no gradient passes through it")
            raise SkipTest(f"it uses {' and '.join(approximations)}")
        _assert_gradient_is_correct(
            model.transform if isinstance(model, PreprocessedModel) else model, self.x
        )

    def check_both_frameworks(self) -> None:
        actual = self._compute_probabilities(self.x, "tensorflow")
        _assert_true(
            _is_mostly_close(actual, self._compute_probabilities(self.x, "pytorch")), _FRAMEWORKS_DIFFER
        )


class _ModelLoaderSuite(ConformanceSuite):
    check_names = (*ConformanceSuite.check_names, "gradients")

    @cached_property
    def model(self) -> Model:
        if ":" not in self.spec:
            raise SkipTest(f"it needs a model to load; check {self.spec}:NAME")
        return load_model(self.spec)

    @cached_property
    def x(self) -> Tensor:
        return make_images(shape=(self.model.channels or 3, *(self.model.size or IMAGE_SIZE)))

    def compute_output(self, x: Tensor, framework: str = "pytorch") -> Tensor:
        with fork_seeded_rng("check"), torch.no_grad():
            return self.model.screen(x).logits

    def check_shapes_and_range(self) -> None:
        logits = self.compute_output(self.x)
        is_valid = len(logits) == len(self.x) and logits.isfinite().all()
        _assert_true(is_valid, "it did not return finite logits for each image")

    def check_gradients(self) -> None:
        try:
            _assert_gradient_is_correct(self.model, self.x[:1])
        except NoGradientError:
            raise SkipTest("it has no gradient") from None


class _MetricSuite(ConformanceSuite):
    check_names = ("light-import", "shapes-and-range", "input-untouched", "seeding")

    def _make_records(self, is_valid: bool = True) -> Records:
        rng = np.random.default_rng(0)
        top = rng.random((20, CLASS_COUNT)).argsort(1)
        clean_top = rng.random((20, CLASS_COUNT)).argsort(1)
        return Records(
            clean_top[:, 0].copy(), None, np.full(20, is_valid), clean_top, top, *rng.random((4, 20))
        )

    def _compute_values(self, records: Records) -> list[float]:
        metric, _ = get_registry().build("metrics", *component_spec.parse_spec(self.spec))
        if isinstance(metric, Measured):
            measured = metric.measure(
                load_toy_model(), load_toy_model(), self.x, predict_labels(self.x), False
            )
            _assert_true(len(measured) == len(self.x), "it did not measure one number for each image")
        columns = metric(records)
        return [float(value) for value in (columns.values() if isinstance(columns, Mapping) else [columns])]

    def check_shapes_and_range(self) -> None:
        column_counts = {
            len(self._compute_values(self._make_records(is_valid))) for is_valid in (True, False)
        }
        _assert_true(len(column_counts) == 1, "its columns depend on whether any image is valid")

    def check_input_untouched(self) -> None:
        records = self._make_records()
        original = deepcopy(records)
        self._compute_values(records)
        is_unchanged = all(map(np.array_equal, vars(original).values(), vars(records).values()))
        _assert_true(is_unchanged, "it modified the records")

    def check_seeding(self) -> None:
        expected = self._compute_values(self._make_records())
        actual = self._compute_values(self._make_records())
        _assert_true(np.array_equal(actual, expected, equal_nan=True), "the same records gave two results")


SUITES: dict[str, type[ConformanceSuite]] = {
    "attacks": _AttackSuite,
    "defenses": _DefenseSuite,
    "metrics": _MetricSuite,
    "models": _ModelLoaderSuite,
}
