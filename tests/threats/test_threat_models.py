"""Threat models and the criterion, against their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from advhub.criteria import NO_ANSWER, Criterion
from advhub.threats import create_threat_model
from toy_models import make_images

NORMS = st.sampled_from(["linf", "l2"])
ORDERS = {"linf": np.inf, "l2": 2}


def compute_distances(delta, norm):
    return np.linalg.norm(delta.flatten(1).double().numpy(), ORDERS[norm], axis=1)


def sample_noise(x, seed):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))


@given(NORMS, st.floats(0.001, 1), st.integers(0, 99))
def test_projection_is_feasible_and_idempotent(norm, eps, seed):
    x = make_images(3, seed=seed)
    threat_model = create_threat_model(norm, eps)
    project = threat_model.make_projector(x)
    x_adv = project(x + sample_noise(x, seed))
    assert compute_distances(x_adv - x, norm).max() <= eps + 1e-5
    assert threat_model.is_within_budget(x, x_adv).all()
    assert not threat_model.is_within_budget(x, x + 1.05 * eps * threat_model.normalize_direction(x)).any()
    torch.testing.assert_close(project(x_adv.clone()), x_adv)


@given(NORMS, st.integers(0, 99))
def test_ascent_direction_attains_the_dual_norm(norm, seed):
    gradient = sample_noise(torch.empty(3, 1, 4, 5), seed)
    direction = create_threat_model(norm).get_ascent_direction(gradient)
    dual_norms = np.linalg.norm(gradient.flatten(1), 1 if norm == "linf" else 2, axis=1)
    assert compute_distances(direction, norm) == pytest.approx(1)
    assert (direction * gradient).sum((1, 2, 3)).numpy() == pytest.approx(dual_norms, rel=1e-5)


@pytest.mark.parametrize("norm", ORDERS)
def test_samples_are_uniform_in_the_ball(norm):
    delta = create_threat_model(norm, 0.5).sample_perturbation(
        torch.empty(4000, 1, 1, 3), torch.Generator().manual_seed(0)
    )
    volume_fractions = (compute_distances(delta, norm) / 0.5) ** 3
    assert np.quantile(volume_fractions, [0.25, 0.5, 0.75, 1]) == pytest.approx(
        [0.25, 0.5, 0.75, 1], abs=0.03
    )


@given(NORMS, st.floats(1 / 255, 0.9), st.integers(0, 99))
def test_quantization_keeps_the_budget_and_the_perturbation(norm, eps, seed):
    x = make_images(2, seed=seed)
    clean = (x * 255).round().byte()
    threat_model = create_threat_model(norm, eps)
    quantized = threat_model.quantize_images(clean, threat_model.make_projector(x)(x + sample_noise(x, seed)))
    distances = compute_distances(quantized.double() - clean, norm) / 255
    assert (distances <= eps + 1e-6).all()
    assert (distances >= eps / 2).all()


@given(st.booleans(), st.integers(0, 99))
def test_criterion_margin_agrees_with_predictions(targeted, seed):
    logits, alarm = sample_noise(torch.empty(30, 4), seed).split([3, 1], 1)
    labels = torch.arange(30) % 3
    criterion = Criterion(labels, targeted)
    is_expected_class = logits.argmax(1) == labels if targeted else logits.argmax(1) != labels
    expected = is_expected_class & (alarm[:, 0] <= 0)
    margin, is_adversarial = criterion.evaluate_outputs(logits, alarm[:, 0])
    assert torch.equal(criterion.is_satisfied(logits.argmax(1), alarm[:, 0]), expected)
    assert torch.equal(margin > 0, expected)
    assert not (is_adversarial & ~expected).any()
    assert not Criterion(labels.numpy(), targeted).is_satisfied(np.full(30, NO_ANSWER)).any()
