"""The white-box attacks, against closed forms and the reference implementations."""

import pyautoattack
import pytest
import torch

import advhub
import toy_models
from advhub.attacks import AttackProblem
from advhub.runtime import ExecutionContext, count_passes
from advhub.threats import create_threat_model
from advhub_plugins.foolbox._import import foolbox
from attack_helpers import is_misclassified


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["auto-whitebox", "apgd(rivals=9)", "fmn"])
def test_attack_succeeds_exactly_within_eps_of_a_linear_boundary(name, norm):
    net, x, y = toy_models.make_linear_problem(6)
    distances = toy_models.compute_linear_distances(net, x, norm)
    eps = float(distances.median()) * 1.01
    x_adv = advhub.attack(name)(net, x, y, eps=eps, norm=norm)
    is_unambiguous = (distances / eps - 1).abs() > (0.1 if name == "fmn" else 0.005)
    max_mismatches = 3 if name == "fmn" else 0  # FMN follows only the nearest class by logit
    assert (is_misclassified(net, x_adv, y) != (distances < eps))[is_unambiguous].sum() <= max_mismatches
    assert create_threat_model(norm, eps).compute_distance(x_adv - x).max() <= eps * 1.0001


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fmn_finds_the_distance_to_a_linear_boundary(norm):
    net, x, y = toy_models.make_linear_problem()
    x_adv = advhub.attack("fmn")(net, x, y, norm=norm)
    assert is_misclassified(net, x_adv, y).all()
    torch.testing.assert_close(
        create_threat_model(norm, None).compute_distance(x_adv - x).flatten(),
        toy_models.compute_linear_distances(net, x, norm),
        rtol=0.03,
        atol=1e-4,
    )


def test_fmn_distance_matches_foolbox(net, x, y):
    expected = foolbox.attacks.L2FMNAttack()(
        foolbox.PyTorchModel(toy_models.make_cnn(), (0, 1), "cpu"), x, y, epsilons=None
    )[1]
    actual = advhub.attack("fmn")(net, x, y, norm="l2")
    assert (actual - x).flatten(1).norm(dim=1).median() <= 1.03 * (expected - x).flatten(1).norm(
        dim=1
    ).median()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 1.2)])
@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("apgd(steps=20)", "apgd-ce"),
        ("apgd(steps=20, loss=dlr)", "apgd-dlr"),
        ("square(queries=300)", "square"),
    ],
)
def test_attack_is_as_strong_as_reference(net, norm, eps, name, reference_name):
    x = toy_models.make_images(80, (20, 20))
    y = toy_models.predict_labels(net, x)
    reference = pyautoattack.AutoAttack(
        toy_models.make_cnn(),
        attacks=[reference_name],
        eps=eps,
        norm=norm.capitalize(),
        seed=0,
        version="custom",
        device="cpu",
    )
    reference.apgd.n_restarts = 1
    reference.apgd.n_iter = 20
    reference.square.n_queries = 300
    expected = is_misclassified(net, reference.run_standard_evaluation(x, y)[0], y).sum()
    assert 0 < expected < len(x)
    assert is_misclassified(net, advhub.attack(name)(net, x, y, eps=eps, norm=norm), y).sum() >= expected - 3


def test_apgd_stops_early_on_successful_samples(model, x, y):
    with count_passes() as counter:
        assert is_misclassified(model, advhub.attack("apgd")(model, x, y, eps=0.5), y).all()
    assert counter.backward_count < 6 * len(x)


@pytest.mark.parametrize("name", ["auto-whitebox", "apgd(loss=dlr)", "square", "fmn", "orthogonal-pgd"])
def test_targeted_attack_reaches_every_target(name):
    net, x, y = toy_models.make_linear_problem(5)
    assert torch.equal(
        toy_models.predict_labels(net, advhub.attack(name)(net, x, (y + 1) % 5, eps=0.2, targeted=True)),
        (y + 1) % 5,
    )


@pytest.mark.parametrize(
    ("classes", "name"), [(2, "apgd(loss=dlr)"), (3, "apgd(rivals=9)"), (2, "autoattack")]
)
def test_dlr_is_replaced_and_logged_with_few_classes(classes, name):
    net, x, y = toy_models.make_linear_problem(classes)
    problem = AttackProblem.from_inputs(net, x, y, create_threat_model("linf", 0.2))
    result = advhub.attack(name).generate(problem, ExecutionContext())
    assert is_misclassified(net, result.x_adv.cpu(), y).all()
    assert any("in place of DLR" in text for text in result.log)
