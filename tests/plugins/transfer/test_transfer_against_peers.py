"""The published methods, against independent implementations.

torchattack's NI, SI and TI differ from the papers in their momentum, so torchattacks checks those.
Neither has SIA, DEM, PGN or CFM; PGN and DEM are checked against their formulas.
"""

import random

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import torchattack
import torchattacks
from art.attacks.evasion import FastGradientMethod
from art.estimators.classification import PyTorchClassifier

import advhub
import toy_models
from advhub.attacks import losses

EPS = 8 / 255
STEP = {"eps": EPS, "alpha": EPS / 10}
DETERMINISTIC = {
    "fgsm": lambda net: torchattack.FGSM(net, eps=EPS, device="cpu"),
    "bim": lambda net: torchattack.PGD(net, **STEP, steps=10, random_start=False, device="cpu"),
    "mi-fgsm": lambda net: torchattack.MIFGSM(net, **STEP, device="cpu"),
    "ni-fgsm": lambda net: torchattacks.NIFGSM(net, **STEP),
    "ti-fgsm": lambda net: torchattacks.TIFGSM(net, **STEP, decay=1, diversity_prob=0),
    "dem(rates=[1], kernel=15)": lambda net: torchattacks.TIFGSM(net, EPS, EPS, decay=1, diversity_prob=0),
    "vmi-fgsm(radius=0, neighbours=2)": lambda net: torchattack.VMIFGSM(
        net, **STEP, beta=0, n=2, device="cpu"
    ),
    "si-fgsm(decay=0)": lambda net: torchattacks.SINIFGSM(net, **STEP, decay=0),
    "bfa(layer='3', probes=4, distance=265.4)": lambda net: torchattack.BFA(
        net, **STEP, num_ens=4, feature_layer_cfg="3", num_classes=5, device="cpu"
    ),
}
RANDOM = {
    "pgd": lambda net, eps: torchattack.PGD(net, eps=eps, steps=10, alpha=eps / 4, device="cpu"),
    "di-fgsm": lambda net, eps: torchattacks.DIFGSM(net, eps, eps / 10, decay=1),
    "vmi-fgsm(neighbours=5)": lambda net, eps: torchattack.VMIFGSM(net, eps=eps, device="cpu"),
    "si-fgsm": lambda net, eps: torchattacks.SINIFGSM(net, eps, eps / 10),
    "admix": lambda net, eps: torchattack.Admix(net, eps=eps, num_classes=5, device="cpu"),
    "bsr(copies=4)": lambda net, eps: torchattack.BSR(net, eps=eps, num_scale=4, device="cpu"),
}


@pytest.fixture(autouse=True)
def _seed_peers():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_attack_equals_peer(model, x, y, name):
    expected = DETERMINISTIC[name](toy_models.make_cnn())(x, y)
    assert toy_models.compute_pixel_agreement(advhub.attack(name)(model, x, y, eps=EPS), expected) > 0.99


def test_targeted_and_l2_attacks_equal_peers(model, x, y):
    labels = (y + 1) % toy_models.CLASSES
    expected = torchattack.MIFGSM(toy_models.make_cnn(), **STEP, targeted=True, device="cpu")(x, labels)
    assert (
        toy_models.compute_pixel_agreement(
            advhub.attack("mi-fgsm")(model, x, labels, eps=EPS, targeted=True), expected
        )
        > 0.99
    )
    expected = torchattacks.PGDL2(toy_models.make_cnn(), 0.5, 0.125, random_start=False)(x, y)
    assert (
        toy_models.compute_pixel_agreement(
            advhub.attack("pgd", random_start=False)(model, x, y, eps=0.5, norm="l2"), expected
        )
        > 0.99
    )


@pytest.mark.parametrize("name", ["cfm(probability=0, rate=1)", "logit(probability=0)"])
def test_logit_attacks_without_randomness_follow_their_formulas(net, model, x, y, name):
    labels = (y + 1) % toy_models.CLASSES
    kernel = torch.from_numpy(scipy.stats.norm.pdf(np.linspace(-3, 3, 5))).float()
    filters = kernel.outer(kernel).expand(3, 1, 5, 5)
    expected = x
    momentum = 0
    for _ in range(20):
        gradient = toy_models.compute_gradient(lambda x: net(x).gather(1, labels[:, None]), expected)
        gradient = F.conv2d(gradient, filters, padding=2, groups=3)
        if name.startswith("cfm"):
            gradient /= gradient.abs().sum((1, 2, 3), keepdim=True)
        momentum += gradient
        expected = (expected + 0.3 / 8 * momentum.sign()).clamp(x - 0.3, x + 0.3).clamp(0, 1)
    actual = advhub.attack(name, steps=20)(model, x, labels, eps=0.3, targeted=True)
    assert toy_models.compute_pixel_agreement(actual, expected) > 0.995


@pytest.mark.parametrize("targeted", [False, True])
def test_fg_equals_art(model, x, y, targeted):
    labels = (y + targeted) % toy_models.CLASSES
    estimator = PyTorchClassifier(
        toy_models.make_cnn(),
        torch.nn.CrossEntropyLoss(),
        x.shape[1:],
        5,
        clip_values=(0, 1),
        device_type="cpu",
    )
    expected = FastGradientMethod(estimator, norm=2, eps=0.5, targeted=targeted).generate(
        x.numpy(), labels.numpy()
    )
    actual = advhub.attack("fg")(model, x, labels, eps=0.5, norm="l2", targeted=targeted)
    assert toy_models.compute_pixel_agreement(actual, torch.from_numpy(expected)) > 0.99


@pytest.mark.parametrize("name", RANDOM)
def test_random_attack_has_success_rate_of_peer(net, model, name):
    x = toy_models.make_images(150, (28, 28), seed=1)
    victim = toy_models.make_cnn(drift=0.15)
    y = toy_models.predict_labels(net, x)
    x_adv = advhub.attack(name)(model, x, y, eps=EPS), RANDOM[name](toy_models.make_cnn(), EPS)(x, y)
    clean_margin, actual, expected = (
        losses.margin(victim(images), y, False).detach() for images in (x, *x_adv)
    )
    assert float((actual > 0).float().mean()) == pytest.approx(float((expected > 0).float().mean()), abs=0.06)
    assert float((actual - clean_margin).mean()) == pytest.approx(
        float((expected - clean_margin).mean()), rel=0.15
    )


@pytest.mark.parametrize("per_member", [False, True])
def test_optimization_equals_torch_adam(net, x, y, per_member):
    nets = [net, toy_models.make_cnn(drift=0.15)]
    x_adv = x.clone()
    groups = [[member] for member in nets] if per_member else [nets]
    leaves = [x.clone().requires_grad_() for _ in groups]
    optimizers = [torch.optim.Adam([leaf], (8 if per_member else 4) / 255) for leaf in leaves]
    for _ in range(4):
        for group, leaf, optimizer in zip(groups, leaves, optimizers, strict=True):
            leaf.data.copy_(x_adv)
            probability = (
                torch.stack([member(leaf).softmax(1) for member in group]).mean(0).gather(1, y[:, None])
            )
            (leaf.grad,) = torch.autograd.grad(-(1 - probability).log().sum(), leaf)
            optimizer.step()
        x_adv = (x_adv + sum(leaf.detach() - x_adv for leaf in leaves)).clamp(0, 1)
    actual = advhub.attack("optimization", steps=4, per_member=per_member)(
        advhub.ensemble([advhub.load_model(member, device="cpu") for member in nets], "probabilities"), x, y
    )
    assert ((actual - x_adv).abs() < 1e-3).float().mean() > 0.99


def test_pgn_and_dem_follow_their_formulas(net, model, x, y):
    def compute_loss_gradient(x):
        return toy_models.compute_gradient(lambda x: F.cross_entropy(net(x), y, reduction="none"), x)

    gradient = compute_loss_gradient(x)
    descent_gradient = compute_loss_gradient(
        x - EPS * gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
    )
    actual = advhub.attack("pgn", steps=1, radius=0, neighbours=2)(model, x, y, eps=EPS)
    assert (
        toy_models.compute_pixel_agreement(
            actual, (x + EPS * (gradient + descent_gradient).sign()).clamp(0, 1)
        )
        > 0.99
    )
    expected = torchattack.MIFGSM(toy_models.make_cnn(), eps=EPS, alpha=EPS, device="cpu")(x, y)
    assert (
        toy_models.compute_pixel_agreement(advhub.attack("dem", rates=(1, 1))(model, x, y, eps=EPS), expected)
        > 0.99
    )
