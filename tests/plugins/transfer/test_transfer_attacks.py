"""Properties of every transfer attack."""

import pytest
import torch
from torch import nn

import advhub
import toy_models
from advhub.attacks import losses
from advhub.runtime import count_passes
from advhub.threats import compute_rmsd
from advhub_plugins.transfer.auto_transfer import _select_relu_sites
from attack_helpers import TRANSFER_ATTACKS, make_fast_attack


@pytest.mark.parametrize("name", TRANSFER_ATTACKS)
@pytest.mark.parametrize(("norm", "eps", "targeted"), [("linf", 0.03, False), ("l2", 0.5, True)])
def test_attack_is_within_budget_reproducible_and_effective(model, x, y, name, norm, eps, targeted):
    labels = (y + targeted) % toy_models.CLASSES
    original = x.clone()
    x_adv, repeated = (
        make_fast_attack(name)(model, x, labels, eps=eps, norm=norm, targeted=targeted, seed=3)
        for _ in range(2)
    )
    assert torch.equal(x_adv, repeated)
    assert torch.equal(x, original)
    assert 0 <= x_adv.min() <= x_adv.max() <= 1
    assert (x_adv - x).flatten(1).norm(float("inf") if norm == "linf" else 2, 1).max() <= eps * (1 + 1e-5)
    if name != "gaussian-noise":
        gain = losses.margin(model(x_adv), labels, targeted) - losses.margin(model(x), labels, targeted)
        assert gain.mean() > 0.1


@pytest.mark.parametrize("name", TRANSFER_ATTACKS)
def test_keras_equivalent_gives_the_same_images(model, keras_classifier, x, y, name):
    expected = make_fast_attack(name, layer="3")(model, x[:8], y[:8], eps=0.05)
    actual = make_fast_attack(name, layer="middle")(keras_classifier, x[:8], y[:8], eps=0.05)
    assert ((actual - expected).abs() < 1e-3).float().mean() > 0.99


@pytest.mark.parametrize("name", TRANSFER_ATTACKS)
def test_attack_accepts_mixed_ensemble_and_one_grayscale_image(keras_classifier, x, y, name):
    ensemble = advhub.ensemble(
        [keras_classifier, advhub.load_model(toy_models.make_cnn(1), channels=3)], "losses"
    )
    image = x[:1, :1, :9, :13]
    assert 0 < (make_fast_attack(name)(ensemble, image, y[:1], eps=0.05) - image).abs().max() <= 0.05 + 1e-6


@pytest.mark.parametrize("name", ["fgsm", "bim", "mi-fgsm", "pgd"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_attack_reaches_the_optimum_of_a_linear_model(name, norm):
    torch.manual_seed(0)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x = torch.full((1, 3, 4, 4), 0.5)
    normal = (linear[1].weight[1] - linear[1].weight[0]).detach().view_as(x)
    optimum = 0.1 * (normal.sign() if norm == "linf" else normal / normal.norm())
    delta = advhub.attack(name)(linear, x, [0], eps=0.1, norm=norm) - x
    assert (delta * normal).sum() >= 0.97 * (optimum * normal).sum()


@pytest.mark.parametrize("name", ["fg", "fgsm", "gaussian-noise", "optimization"])
def test_rmsd_sets_the_magnitude_without_eps(model, x, y, name):
    delta = (make_fast_attack(name, rmsd=12)(model, x, y) - x) * 255
    assert delta.square().mean((1, 2, 3)).sqrt().tolist() == pytest.approx([12] * len(x), abs=0.01)


def test_optimization_penalty_shrinks_the_perturbation(model, x, y):
    unpenalized, penalized = (
        advhub.attack("optimization", steps=30, penalty=weight)(model, x, y) for weight in (0, 0.5)
    )
    assert compute_rmsd(penalized - x).mean() < 0.7 * compute_rmsd(unpenalized - x).mean()


@pytest.mark.parametrize(
    ("name", "gradient_count"),
    [
        ("mi-fgsm", 10),
        ("si-fgsm", 50),
        ("admix", 150),
        ("dem", 50),
        ("vmi-fgsm", 190),
        ("pgn", 400),
        ("bsr", 200),
        ("bfa", 70),
        ("ops(steps=2, neighbours=3, copies=4)", 26),
        ("everywhere(steps=2)", 10),
    ],
)
def test_gradients_are_counted_for_each_image_and_member(model, x, y, name, gradient_count):
    with count_passes() as counter:
        advhub.attack(name)(advhub.ensemble([model, toy_models.make_cnn(1)]), x[:2], y[:2], eps=0.05)
    assert counter.backward_count == 2 * 2 * gradient_count


@pytest.mark.parametrize(("fixed_size", "expected_size"), [(False, (171, 128)), (True, (224, 168))])
def test_auto_transfer_spends_its_budget_and_crops_only_for_flexible_models(net, fixed_size, expected_size):
    x = toy_models.make_images(2, (224, 168))
    sizes = set()

    def record_size(images):
        if images.requires_grad and len(images) == 2:  # backward sites are listed on one whole image
            sizes.add(tuple(images.shape[2:]))
        return net(images * 0.01)  # its logits barely change, so it gets windows of full strength

    member = advhub.load_model(record_size, framework="pytorch", device="cpu", fixed_size=fixed_size)
    with count_passes() as counter:
        advhub.attack("auto-transfer", budget=7)(advhub.ensemble([member, member]), x, [0, 1], eps=0.05)
    assert counter.backward_count == 2 * 7
    assert sizes == {expected_size}


def test_auto_transfer_matches_bim_on_a_model_without_spatial_invariance():
    torch.manual_seed(0)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(3 * 100 * 100, 4))
    x = torch.rand(16, 3, 100, 100)
    linear[1].bias.data -= linear(x).mean(0).detach()
    y = toy_models.predict_labels(linear, x)
    margin, bim_margin = (
        losses.margin(linear(advhub.attack(name)(linear, x, y, eps=0.01)), y, False).mean()
        for name in ("auto-transfer(budget=20)", "bim")
    )
    assert margin > 0.9 * bim_margin > 0


def test_auto_transfer_is_as_strong_as_pgd_on_the_source_at_a_small_eps(model, x, y):
    margin, pgd_margin = (
        losses.margin(model(advhub.attack(name)(model, x, y, eps=0.004)), y, False)
        for name in ("auto-transfer", "pgd")
    )
    pgd_gain = pgd_margin - losses.margin(model(x), y, False)
    is_unbroken = pgd_margin < 0
    assert is_unbroken.sum() >= 8
    assert (pgd_margin - margin)[is_unbroken].mean() < 0.02 * pgd_gain.mean()


def test_auto_transfer_differentiates_late_relus_as_softplus():
    x = torch.rand(2, 3, 8, 8)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten())
    changed = advhub.load_model(network, device="cpu").with_backward_rules([_select_relu_sites], x)

    def apply_softplus(images):
        features = network[0](images)
        deviations = features - features.mean((2, 3), keepdim=True)
        sharpness = 2 / deviations.detach().abs().mean((2, 3), keepdim=True)
        return nn.functional.softplus(sharpness * features) / sharpness

    actual, expected = (
        torch.autograd.functional.jacobian(lambda images, function=function: function(images).sum(), x)
        for function in (changed, apply_softplus)
    )
    assert torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("eps", "expected_fraction"), [(16 / 255, 0.3), (4 / 255, 0.075)])
def test_auto_transfer_filters_a_fraction_of_the_steps_that_grows_with_eps(eps, expected_fraction):
    x = torch.rand(1, 1, 96, 96, generator=torch.Generator().manual_seed(0))
    deviations = []

    def record_deviation(images):
        if images.requires_grad:
            deviations.append(images.detach().diff(dim=3).std())
        return images.mean((2, 3)) * torch.tensor([0.01, 0.0]) + torch.tensor([1.0, 0.0])

    model = advhub.load_model(record_deviation, framework="pytorch", device="cpu", channels=1)
    advhub.attack("auto-transfer", budget=400)(model, x, [0], eps=eps)
    is_filtered = torch.stack(deviations) < 0.15  # unfiltered windows of this noise exceed it
    assert is_filtered.float().mean() == pytest.approx(expected_fraction, abs=0.06)
