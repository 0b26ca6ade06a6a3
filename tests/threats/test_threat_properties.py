"""Properties of every bundled threat model, with and without a mask, against independent solvers."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, minimize

from advhub import InputError
from advhub.threats import convert_mask, create_threat_model, restrict_to_mask

BUDGETS = {"linf": 0.1, "l2": 0.7, "l1": 2.3, "l0": 5, "l0-pixels": 4, "patch": 0.3}
SEEDS = st.integers(0, 999)


def make_problem(norm, seed, has_mask, shape=(3, 3, 6, 7), eps=None):
    """Return a threat model, 8-bit images with many values at 0 and 1, and candidates outside the set."""
    generator = torch.Generator().manual_seed(seed)
    x = (torch.rand(shape, generator=generator) * 400 - 70).round().clamp(0, 255) / 255
    candidates = x + torch.randn(shape, generator=generator) * 10 ** (seed % 4 - 2)
    mask = torch.rand(shape[0], 1, *shape[2:], generator=generator) < 0.6 if has_mask else None
    return restrict_to_mask(create_threat_model(norm, eps or BUDGETS[norm]), mask), x, candidates


def measure_distance(delta, norm):
    """Measure one CHW perturbation with NumPy. A patch is measured by its upright bounding square."""
    is_changed = np.abs(delta).max(0) > 0
    if norm == "patch":
        side = max(np.ptp(indices) + 1 if len(indices) else 0 for indices in is_changed.nonzero())
        return side**2 / is_changed.size
    if norm == "l0-pixels":
        return is_changed.sum()
    return np.linalg.norm(delta.ravel(), float(norm[1:]))


def assert_permitted(threat_model, delta):
    for row in delta.numpy():
        assert measure_distance(row, threat_model.norm) <= threat_model.eps * (1 + 1e-5)
    assert threat_model.mask is None or not (delta * ~threat_model.mask).any()


@pytest.mark.parametrize("norm", BUDGETS)
@given(SEEDS, st.booleans())
def test_projection_is_idempotent_and_stays_in_the_set(norm, seed, has_mask):
    threat_model, x, candidates = make_problem(norm, seed, has_mask)
    project = threat_model.make_projector(x)
    x_adv = project(candidates)
    assert_permitted(threat_model, x_adv.double() - x)
    assert 0 <= x_adv.min() <= x_adv.max() <= 1
    assert threat_model.is_within_budget(x, x_adv).all()
    assert not threat_model.is_within_budget(x, (x < 0.5).float()).any()
    torch.testing.assert_close(project(x_adv.clone()), x_adv)
    assert_permitted(threat_model, threat_model.sample_perturbation(x, torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("norm", BUDGETS)
@given(SEEDS, st.booleans())
def test_quantization_keeps_every_budget(norm, seed, has_mask):
    threat_model, x, candidates = make_problem(norm, seed, has_mask)
    x_adv = threat_model.make_projector(x)(candidates)
    clean = (x * 255).round().byte()
    quantized = threat_model.quantize_images(clean, x_adv)
    assert_permitted(threat_model, (quantized.double() - clean) / 255)
    assert (quantized - x_adv * 255).abs().max() <= 2


def solve_convex_projection(delta, lower, upper, norm, eps):
    """Minimize the squared distance with SLSQP, over the positive and negative parts of the change."""
    size = len(delta)
    constraints = {
        "linf": [],
        "l1": LinearConstraint(np.ones(2 * size), ub=eps),
        "l2": {"type": "ineq", "fun": lambda parts: eps**2 - np.square(parts).sum()},
    }
    limits = np.minimum(np.concatenate([upper, -lower]), eps)
    parts = minimize(
        lambda parts: np.square(parts[:size] - parts[size:] - delta).sum(),
        np.zeros(2 * size),
        bounds=[(0, limit) for limit in limits],
        constraints=constraints[norm],
        method="SLSQP",
        tol=1e-13,
    ).x
    return parts[:size] - parts[size:]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.2), ("l1", 0.6), ("l2", 0.3)])
@pytest.mark.parametrize(("seed", "has_mask"), [(1, False), (2, False), (6, True), (10, True)])
def test_convex_projection_agrees_with_a_general_solver(norm, eps, seed, has_mask):
    threat_model, x, candidates = make_problem(norm, seed, has_mask, (1, 1, 2, 4), eps)
    if norm == "l2":  # it scales and then clips, which is nearest only where the pixel range is inactive
        x = 0.3 + 0.4 * x
    is_free = threat_model.apply_mask(torch.ones_like(x))
    arrays = [
        values.double().flatten().numpy() for values in (candidates - x, -x * is_free, (1 - x) * is_free)
    ]
    actual = threat_model.make_projector(x)(candidates) - x
    assert actual.flatten().numpy() == pytest.approx(solve_convex_projection(*arrays, norm, eps), abs=2e-5)


def list_supports(norm):
    """Yield every largest support in a 2×3×3 image: of two values, two pixels, or a 2×2 square."""
    if norm == "patch":
        for top, left in product(range(2), repeat=2):
            yield torch.nn.functional.pad(torch.ones(2, 2), (left, 1 - left, top, 1 - top)).bool()
        return
    unit_count = 18 if norm == "l0" else 9
    for indices in combinations(range(unit_count), 2):
        yield torch.isin(torch.arange(unit_count), torch.tensor(indices)).view(-1, 3, 3)


@pytest.mark.parametrize(("norm", "eps"), [("l0", 2), ("l0-pixels", 2), ("patch", 4 / 9)])
@pytest.mark.parametrize("seed", [1, 2, 3, 6])
def test_support_projection_agrees_with_exhaustive_search(norm, eps, seed):
    threat_model, x, candidates = make_problem(norm, seed, norm != "patch" and seed > 2, (1, 2, 3, 3), eps)
    clipped = threat_model.apply_mask(candidates.clamp(0, 1), x)
    expected = min((clipped.where(support, x) - candidates).norm() for support in list_supports(norm))
    actual = (threat_model.make_projector(x)(candidates.clone()) - candidates).norm()
    assert float(actual) == pytest.approx(float(expected), rel=1e-5)


def test_l1_projection_meets_the_budget_on_a_photo_sized_image():
    threat_model, x, candidates = make_problem("l1", 3, False, (2, 3, 224, 224), 60)
    x_adv = threat_model.make_projector(x)(candidates * 100)
    assert (x_adv.double() - x).abs().sum((1, 2, 3)).tolist() == pytest.approx([60, 60], abs=1e-3)
    assert threat_model.is_within_budget(x, x_adv).all()
    assert not threat_model.with_eps(59.99).is_within_budget(x, x_adv).any()


def test_l1_samples_are_uniform_in_the_ball():
    generator = torch.Generator().manual_seed(0)
    delta = create_threat_model("l1", 1).sample_perturbation(torch.empty(4000, 1, 1, 3), generator)
    volume_fractions = delta.abs().sum((1, 2, 3)) ** 3
    assert np.quantile(volume_fractions, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.03)


def test_patch_may_be_rotated_but_not_split():
    rows, columns = torch.meshgrid(torch.arange(40.0) - 20, torch.arange(40.0) - 20, indexing="ij")
    diamond = (rows.abs() + columns.abs() <= 10).float()[None, None]  # 221 pixels, in an upright box of 441
    two_dots = ((rows.abs() == 15) & (columns == 0)).float()[None, None]
    threat_model = create_threat_model("patch", 221 / 1600)
    x = torch.zeros_like(diamond)
    assert torch.equal(threat_model.make_projector(x)(diamond.clone()), diamond)
    assert not threat_model.with_eps(220 / 1600).is_within_budget(x, diamond)
    assert not threat_model.is_within_budget(x, two_dots)


@pytest.mark.parametrize(("norm", "eps", "message"), [("l0", 8 / 255, "whole number"), ("patch", 5, "area")])
def test_budget_in_the_wrong_unit_is_refused(norm, eps, message):
    with pytest.raises(InputError, match=message):
        create_threat_model(norm, eps)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.full((4, 4), 0.5), "holds 0.5"),
        (np.zeros((4, 4)), "0 everywhere"),
        (np.ones((3, 4, 4)), "3 images or 3 channels"),
        (np.ones((2, 1, 4, 4)), r"shape \(2, 1, 4, 4\)"),
        ({"top": 1}, "not dict"),
    ],
)
def test_invalid_mask_is_refused(mask, message):
    with pytest.raises(InputError, match=message):
        convert_mask(mask, 3, 3)
