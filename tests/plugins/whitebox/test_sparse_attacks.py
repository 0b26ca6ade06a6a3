"""Attacks under L1, L0, patches and masks, against the exact distances of a linear model."""

import pytest
import torch
import torch.nn.functional as F

import advhub
import library_helpers
import toy_models
from advhub.threats import create_threat_model


@pytest.fixture(scope="module")
def linear():
    """Return the model, images over the whole range, labels, and each value's slope, room and the margin."""
    net, x, _ = toy_models.make_linear_problem()
    x = ((x - 0.45) * 10 * 255).round() / 255
    net[1].bias.data[0] += 7
    y = toy_models.predict_labels(net, x)
    slopes = (net[1].weight[1 - y] - net[1].weight[y]).detach().view_as(x)
    margins = (net(x)[:, 0] - net(x)[:, 1]).abs().detach()
    return net, x, y, slopes.abs(), (1 - x).where(slopes > 0, x), margins


def compute_best_gain(slopes, room, norm, eps):
    """Return the largest change of each margin within the budget, by a greedy or an exhaustive choice."""
    gains = slopes * room
    if norm == "l1":
        slopes, order = slopes.flatten(1).sort(descending=True)
        room = room.flatten(1).gather(1, order)
        return (slopes * (eps - room.cumsum(1) + room).clamp(min=0).minimum(room)).sum(1)
    if norm == "patch":
        return 4 * F.avg_pool2d(gains.sum(1, keepdim=True), 2, 1).amax((1, 2, 3))
    return (gains if norm == "l0" else gains.sum(1)).flatten(1).topk(eps).values.sum(1)


@pytest.mark.parametrize(
    ("attack", "norm", "eps", "has_mask"),
    [
        ("apgd(steps=50)", "l1", 2.5, False),
        ("fmn", "l1", 2.5, True),
        ("apgd(steps=30)", "l0", 3, False),
        ("apgd(steps=30)", "l0-pixels", 2, True),
        ("sigma-zero(steps=100)", "l0", 3, True),
        ("sigma-zero(steps=100)", "l0-pixels", 2, False),
        ("sparse-rs(queries=400)", "l0", 3, True),
        ("sparse-rs(queries=400)", "l0-pixels", 2, False),
        ("auto-whitebox(queries=100)", "l1", 2.5, False),
        ("auto-whitebox(queries=100)", "l0", 3, True),
        ("auto-whitebox", "patch", 0.25, True),
    ],
)
def test_attack_breaks_the_breakable_images(linear, attack, norm, eps, has_mask):
    net, x, y, slopes, room, margins = linear
    mask = torch.rand(len(x), 1, 4, 4, generator=torch.Generator().manual_seed(1)) < (0.7 if has_mask else 1)
    x_adv = advhub.attack(attack)(net, x, y, eps=eps, norm=norm, mask=mask if has_mask else None)
    is_breakable = compute_best_gain(slopes, room * mask, norm, eps) > 1.01 * margins
    assert create_threat_model(norm, eps).is_within_budget(x, x_adv).all()
    assert torch.equal(x_adv * ~mask, x * ~mask)
    assert 3 <= is_breakable.sum() < len(x)
    assert (toy_models.predict_labels(net, x_adv) != y)[is_breakable].all()


def test_sigma_zero_finds_the_fewest_values(linear):
    net, x, y, slopes, room, margins = linear
    expected = sum(compute_best_gain(slopes, room, "l0", count) <= margins for count in range(48))
    run = advhub.audit({"a": net}, (x, y), attacks="sigma-zero(steps=200)", norm="l0", progress=False)
    assert run.records.query("attack == 'worst-case'").distance.tolist() == expected.tolist()
    assert run.headline.median_distance.item() == expected.double().quantile(0.5)


def test_fmn_is_tight_under_a_third_party_norm():
    net, x, y = toy_models.make_linear_problem()
    threat_model = library_helpers.L3ThreatModel()
    result = library_helpers.generate_under_threat_model("fmn(steps=50)", net, x, y, threat_model)
    expected = (net(x)[:, 0] - net(x)[:, 1]).abs() / (net[1].weight[0] - net[1].weight[1]).norm(1.5)
    ratios = threat_model.compute_distance(result.x_adv - x).flatten() / expected
    assert 1 <= ratios.min() <= ratios.median() < 1.02


@pytest.mark.parametrize(("norm", "eps"), [("l1", 40), ("l0", 100), ("l0-pixels", 60), ("patch", 0.2)])
def test_transfer_attack_works_under_each_norm_on_8_bit_images(net, keras_classifier, x, y, norm, eps):
    settings = {"attacks": "mi-fgsm", "sources": "a+b", "norm": norm, "eps": eps, "progress": False}
    run = advhub.transfer({"a": net, "b": keras_classifier}, (x[:16], y[:16]), **settings)
    assert run.manifest["eight_bit"]
    assert not run.errors
    assert run.records.distance.max() <= eps * (1 + 1e-6)
    assert run.results.rate.min() > 0.3


@pytest.mark.parametrize(
    ("attack", "norm", "eps"),
    [
        ("foolbox:SparseL1DescentAttack(steps=20)", "l1", 2.5),
        ("foolbox:L0FMNAttack(steps=50)", "l0", 4),
        ("art:AutoProjectedGradientDescent(max_iter=20, nb_random_init=1)", "l1", 4),
        ("art:SaliencyMapMethod", "l0", 8),
        ("foolbox:L2PGD(steps=10)", "l2", 2),
    ],
)
@pytest.mark.parametrize("mask", [None, torch.ones(4, 4).triu(-1)])
@library_helpers.IGNORE_LIBRARY_WARNINGS
def test_library_attack_works_under_sparse_norms_and_masks(linear, attack, norm, eps, mask):
    net, x, y, *_, margins = linear
    nearest = margins.argsort()[:3]
    x_adv = advhub.attack(attack)(net, x[nearest], y[nearest], eps=eps, norm=norm, mask=mask)
    assert create_threat_model(norm, eps).is_within_budget(x[nearest], x_adv).all()
    assert mask is None or not ((x_adv - x[nearest]) * (1 - mask)).any()
    assert (toy_models.predict_labels(net, x_adv) != y[nearest]).sum() >= 2


@pytest.mark.parametrize(("attack", "norm"), [("fmn", "l0"), ("sigma-zero", "l1"), ("sparse-rs", "l2")])
def test_attack_refuses_another_norm(attack, norm):
    with pytest.raises(advhub.InputError, match=f"not norm='{norm}'"):
        advhub.attack(attack).validate_threat_model(create_threat_model(norm, 1))
