"""What the tests of the ART and Foolbox adapters share."""

import copy
import inspect
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import advhub
import toy_models
from advhub.attacks import AttackProblem, AttackWarning, UniversalAttack
from advhub.registry import get_registry
from advhub.runtime import ExecutionContext
from advhub.threats import ThreatModel

IGNORE_LIBRARY_WARNINGS = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


class L3ThreatModel(ThreatModel):
    """A norm that neither library implements."""

    norm = "l3"
    order = 3

    def project_perturbation(self, delta, radius):
        return delta * (radius / self.compute_distance(delta).clamp_min(1e-12)).clamp(max=1)

    def sample_perturbation(self, x, generator):
        return self.eps * self.normalize_direction(torch.randn(x.shape, generator=generator).to(x))

    def get_ascent_direction(self, gradient, x_adv=None):
        return self.normalize_direction(gradient.sign() * gradient.abs().sqrt())


def generate_under_threat_model(name, model, x, y, threat_model):
    problem = AttackProblem.from_inputs(model, x, y, threat_model, targeted=False)
    return advhub.attack(name).generate(problem, ExecutionContext())


def get_attack_entries(plugin):
    components = get_registry().list_components("attacks")
    return {component.entry.name: component.entry for component in components if component.plugin == plugin}


def list_usable_attacks(plugin):
    """Return each attack class once, with its trial parameters."""
    return [
        pytest.param(f"{name}({entry.trial})", id=entry.variant)
        for name, entry in get_attack_entries(plugin).items()
        if not entry.unusable and name.endswith(f":{entry.variant}")
    ]


def list_concrete_subclasses(module, base_class):
    return {
        name
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base_class) and not inspect.isabstract(value)
    }


def make_art_estimator(module, input_shape, **arguments):
    from advhub_plugins.art._import import art

    return art.estimators.classification.PyTorchClassifier(
        copy.deepcopy(module),
        nn.CrossEntropyLoss(),
        tuple(input_shape),
        toy_models.CLASSES,
        device_type="cpu",
        **{"clip_values": (0, 1)} | arguments,
    )


def make_attack_samples(module):
    """Return three small images of two predicted classes. The last one is misclassified."""
    x = toy_models.make_images(60, (8, 8))
    predictions = toy_models.predict_labels(module, x)
    first, second = ((predictions == label).nonzero()[:, 0] for label in predictions.unique()[:2])
    indices = torch.stack([first[0], second[0], first[1]])
    y = predictions[indices[[0, 1, 1]]]
    return x[indices], y


def assert_adapted_attack_contract(name, module, keras_model, eps=0.1):
    """Check repeatability, the budget, and that neither the module nor the working directory changes."""
    attack = advhub.attack(name)
    training_module = copy.deepcopy(module).train()
    x, y = make_attack_samples(module)
    targeted = bool(attack.only_targeted)
    labels = toy_models.predict_labels(module, x).roll(1) if targeted else y
    if targeted and isinstance(attack, UniversalAttack):
        labels = labels[:1].expand(len(x))
    with warnings.catch_warnings(action="ignore", category=AttackWarning):
        first, repeated, from_keras = (
            attack(model, x, labels, eps=eps, targeted=targeted, seed=1)
            for model in (training_module, training_module, keras_model)
        )
    assert torch.equal(first, repeated)
    for x_adv in (first, from_keras):
        assert (x_adv - x).abs().max() <= eps + 1e-6
        assert 0 <= x_adv.min() <= x_adv.max() <= 1
    assert training_module.training
    assert all(weight.grad is None for weight in training_module.parameters())
    torch.testing.assert_close(training_module.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert not list(Path().iterdir())


def assert_reaches_eps_on_defended_ensemble(name, keras_model, x, y):
    defended = advhub.defend(advhub.ensemble([keras_model, toy_models.make_cnn()]), "jpeg(quality=90)")
    x_adv = advhub.attack(name)(defended, x, y, eps=0.1)
    assert (x_adv - x).abs().max() == pytest.approx(0.1, abs=1e-6)
    assert (toy_models.predict_labels(defended, x_adv) != y).float().mean() > 0.7


def assert_marks_samples_without_start(name):
    module, x, y = toy_models.make_linear_problem(3)
    never_class_2 = toy_models.PrePostProcessed(module, after=lambda z: z - z.new_tensor([0, 0, 1e3]))
    x = torch.stack([x[y == 0][0], x[y == 0][1], x[y == 1][0]])
    with pytest.warns(AttackWarning, match=r"no-start on images \[0\]"):
        x_adv = advhub.attack(name)(never_class_2, x, [2, 1, 0], targeted=True, norm="l2")
    assert torch.equal(x_adv[0], x[0])
    logits = never_class_2(x_adv[1:])
    assert (logits[[0, 1], [1, 0]] > logits.amax(1) - 1e-4).all()


def assert_same_function(model, module, x):
    """Check that the logits and the input gradient are those of `module`."""
    assert toy_models.compute_relative_error(model(x), module(x)) < 1e-4
    gradients = [toy_models.compute_gradient(function, x) for function in (model, module)]
    assert toy_models.compute_relative_error(*gradients) < 1e-3


def assert_rounding_keeps_minimum_norm_successes(name, module, x, y):
    """Check that a run's 8-bit images fool the source wherever the unrounded ones do."""
    x_adv = advhub.attack(name)(module, x, y, eps=32 / 255)
    success_count = int((toy_models.predict_labels(module, x_adv) != y).sum())
    run = advhub.transfer({"a": module}, (x, y), attacks=name, eps=32 / 255, progress=False)
    assert run.results.successes.item() >= success_count > len(x) / 2
