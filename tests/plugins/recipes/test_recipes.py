import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import advhub
from advhub import InputError
from advhub.attacks import AttackProblem
from advhub.recipes import create_recipe
from advhub.runtime import ExecutionContext
from advhub.threats import create_threat_model
from training_helpers import EPS, make_convolutional_network, make_linear_network, make_task

X, Y = make_task(64)


def create_inputs(method, norm="linf", seed=0, **parameters):
    threat_model = create_threat_model(norm, EPS)
    problem = AttackProblem.from_inputs(make_linear_network(), X, Y, threat_model)
    recipe = create_recipe(method, parameters, threat_model)
    return recipe.create_inputs(problem, ExecutionContext(seed=seed), 1).cpu()


def compute_worst_images(linear_network):
    direction = linear_network[1].weight.detach().diff(dim=0).sign().view(1, 1, 4, 4)
    return X - EPS * direction * (2 * Y - 1).view(-1, 1, 1, 1)


def test_pgd_loss_and_gradient_equal_the_closed_form():
    network = make_linear_network()
    reference = copy.deepcopy(network)
    expected = F.cross_entropy(reference(compute_worst_images(network)), Y)
    expected.backward()
    loss = advhub.AdversarialLoss(network, eps=EPS)(X, Y)
    loss.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(network[1].weight.grad, reference[1].weight.grad)


def test_trades_loss_equals_its_definition_at_a_corner():
    network = make_linear_network()
    clean, adversarial = create_inputs("trades").chunk(2)
    shift = (network(adversarial) - network(clean)).diff().abs()
    torch.testing.assert_close(shift, EPS * network[1].weight.diff(dim=0).abs().sum().expand_as(shift))
    p = network(clean).softmax(1)
    divergence = (p * (p / network(adversarial).softmax(1)).log()).sum(1).mean()
    recipe = create_recipe("trades(beta=3)", {}, create_threat_model("linf", EPS))
    loss = recipe.compute_loss(network(torch.cat([clean, adversarial])), Y)
    torch.testing.assert_close(loss, F.cross_entropy(network(X), Y) + 3 * divergence)


def test_fast_at_takes_one_step_of_five_quarters_from_a_uniform_start():
    steps = (create_inputs("fast-at") - X) / (compute_worst_images(make_linear_network()) - X)
    assert steps.min() == pytest.approx(0.25, abs=0.02)
    assert (steps > 1 - 1e-5).float().mean() == pytest.approx(0.625, abs=0.05)


def test_gaussian_noise_is_not_clipped():
    images = create_inputs("gaussian", sigma=0.5)
    assert (images - X).std() == pytest.approx(0.5, rel=0.08)
    assert images.min() < -0.5


def test_ensemble_at_draws_from_the_model_and_each_source():
    networks = [make_linear_network(seed) for seed in range(3)]
    origins = set()
    for seed in range(12):
        clean, adversarial = create_inputs("ensemble-at", seed=seed, sources=networks[1:]).chunk(2)
        assert torch.equal(clean, X)
        matches = [torch.allclose(adversarial, compute_worst_images(network)) for network in networks]
        origins.add(matches.index(True))
    assert origins == {0, 1, 2}
    with pytest.raises(InputError, match="classes"):
        create_inputs("ensemble-at", sources=nn.Sequential(nn.Flatten(), nn.Linear(16, 3)))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_an_attack_that_exceeds_eps_is_projected(norm):
    images = create_inputs("pgd-at", norm, attack=lambda model, x, y, **_: (1 - x).where(x > 0.2, torch.nan))
    assert create_threat_model(norm, EPS).is_within_budget(X, images).all()
    assert not torch.equal(images, X)


def test_the_one_call_loss_follows_the_weights_and_keeps_modes_and_gradients():
    network = make_convolutional_network(nn.BatchNorm2d(4), nn.Dropout().eval())
    compute_loss = advhub.AdversarialLoss(network, "trades(steps=2)", eps=EPS, mean=0.5, std=0.1)
    optimizer = torch.optim.Adam(network.parameters(), 0.05)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(compute_loss(X, Y))
        assert all(weight.grad is None and weight.requires_grad for weight in network.parameters())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    assert network[1].num_batches_tracked == 20
    assert [network.training, network[1].training, network[2].training] == [True, True, False]
    with pytest.raises(InputError, match=r"floats in \[0, 1\]"):
        compute_loss((X - 0.5) / 0.1, Y)
