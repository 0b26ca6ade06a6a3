"""Validation and 8-bit rounding of adversarial images."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advhub
import toy_models
from advhub.evaluation.validator import validate_perturbations
from advhub.threats import create_threat_model
from evaluation_helpers import read_image, run_transfer, skip_report


@given(st.sampled_from(["linf", "l2"]), st.floats(1 / 255, 1), st.integers(0, 99))
def test_quantization_stays_within_the_budget(norm, eps, seed):
    x = toy_models.make_images(2, seed=seed)
    threat_model = create_threat_model(norm, eps)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).sign()
    clean = (x * 255).round().byte()
    pixels, status = validate_perturbations(clean, threat_model.make_projector(x)(x + noise), threat_model)
    distances = threat_model.compute_distance(pixels.double() - clean.double()) / 255
    assert status.tolist() == ["ok", "ok"]
    assert distances.max() <= eps + 1e-6
    assert distances.min() > 0 or eps < 1.1 / 255  # clipping can leave less than one level


@pytest.fixture(scope="module")
def linear_problem():
    module, x, _ = toy_models.make_linear_problem(classes=4, count=48)
    x = (x * 255).round() / 255
    return module, x, toy_models.predict_labels(module, x)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_rounding_keeps_minimum_norm_images_adversarial_and_near(linear_problem, norm, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    module, x, y = linear_problem
    run = run_transfer(
        {"a": module}, (x, y), attacks="fmn", eps=None, norm=norm, out=tmp_path, save_images=True
    )
    x_adv = torch.stack([read_image(tmp_path / path) for path in run.records.file])
    assert (toy_models.predict_labels(module, x_adv) != y).all()
    assert run.results.rate.item() == 1
    one_level = (1 if norm == "linf" else math.sqrt(x[0].numel())) / 255
    exact_distances = toy_models.compute_linear_distances(module, x, norm).numpy()
    assert (run.records.distance <= 1.15 * exact_distances + one_level).all()


def test_rounding_breaks_every_image_that_is_breakable_within_eps(linear_problem):
    module, x, y = linear_problem
    run = run_transfer({"a": module}, (x, y), attacks="fmn", eps=1 / 255)
    exact_distances = toy_models.compute_linear_distances(module, x, "linf").numpy()
    assert run.records.linf.max() <= 1 / 255 + 1e-6
    assert run.records.success[exact_distances < 0.95 / 255].all()
    assert 0 < run.results.rate.item() < 1


def test_rounding_keeps_a_function_attack_adversarial_without_gradients(linear_problem):
    module, x, y = linear_problem

    def cross_nearest_boundary(model, x, y, **_):
        return advhub.attack("fmn")(module, x, y, norm="l2")

    black_box = advhub.load_model(lambda x: module(x.detach()).detach(), framework="pytorch", device="cpu")
    run = run_transfer({"a": black_box}, (x, y), attacks=cross_nearest_boundary, eps=None, norm="l2")
    assert run.results.rate.item() == 1


def test_rounding_does_not_strengthen_a_fixed_budget_attack(linear_problem, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    module, x, y = linear_problem
    run = run_transfer({"a": module}, (x, y), attacks="fgsm", eps=1.9 / 255, out=tmp_path, save_images=True)
    x_adv = torch.stack([read_image(tmp_path / path) for path in run.records.file])
    torch.testing.assert_close(x_adv, advhub.attack("fgsm")(module, x, y, eps=1 / 255))
