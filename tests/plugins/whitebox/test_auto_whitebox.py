"""auto-whitebox and its parts, against closed forms and an optimizer."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import advhub
import audit_helpers
import library_helpers
import toy_models
from advhub.attacks import AdversarialTracker, AttackProblem, losses
from advhub.runtime import ExecutionContext
from advhub.threats import create_threat_model
from advhub_plugins.whitebox.fab import project_onto_hyperplane, run_fab
from advhub_plugins.whitebox.gain_model import GainModel


def generate_result(network, x, y, threat_model, **settings):
    problem = AttackProblem.from_inputs(network, x, y, threat_model)
    return advhub.attack("auto-whitebox").generate(problem, ExecutionContext(**settings))


def test_hyperplane_projection_matches_a_linear_program():
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(6, 1, 4, 4, generator=generator).mul(1.4).sub(0.2).clamp(0, 1)
    normal = torch.randn(x.shape, generator=generator)
    offset = torch.linspace(-2, 2, 6).view(-1, 1, 1, 1)
    steps = project_onto_hyperplane(x, normal, offset, create_threat_model("linf"))
    torch.testing.assert_close((steps * normal).sum((1, 2, 3)), offset.flatten(), rtol=0.01, atol=0)
    # The variables are the 16 changes and their bound.
    inequalities = np.hstack([np.vstack([np.eye(16), -np.eye(16)]), -np.ones((32, 1))])
    for pixels, weights, change, step in zip(x.flatten(1), normal.flatten(1), offset, steps, strict=True):
        bounds = [(-pixel, 1 - pixel) for pixel in pixels.tolist()] + [(0, None)]
        solution = linprog(
            np.eye(17)[16], inequalities, np.zeros(32), [[*weights.tolist(), 0]], [float(change)], bounds
        )
        assert float(step.abs().max()) == pytest.approx(solution.fun, rel=0.02)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fab_finds_the_distance_to_a_linear_boundary(norm):
    network, x, y = toy_models.make_linear_problem()
    threat_model = create_threat_model(norm, 1e-6)
    tracker = AdversarialTracker(AttackProblem.from_inputs(network, x, y, threat_model), ExecutionContext())
    indices = tracker.active_indices
    x_nearest = run_fab(tracker, indices, tracker.make_objective(losses.margin, indices), 20).cpu()
    assert (toy_models.predict_labels(network, x_nearest) != y).all()
    expected = toy_models.compute_linear_distances(network, x, norm)
    torch.testing.assert_close(
        threat_model.compute_distance(x_nearest - x).flatten(), expected, rtol=0.03, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_gain_model_predicts_the_number_of_successes(seed):
    rng = np.random.default_rng(seed)
    observed_gains, future_gains = rng.exponential(0.2, (2, 2000))
    gaps = rng.uniform(0, 2, 2000)
    model = GainModel(margin_scale=1)
    model.add_observations(0, np.full(2000, 9.0), observed_gains, np.zeros(2000, bool))
    probabilities = model.predict_success(gaps, np.zeros(2000, int))
    assert probabilities.sum() == pytest.approx((future_gains > gaps).sum(), rel=0.3)
    assert (np.diff(probabilities[gaps.argsort()]) <= 0).all()


def test_effort_goes_to_the_nearest_survivors_and_all_of_it_is_attributed():
    eps = 0.02
    distances = eps * torch.cat([torch.linspace(0.85, 0.95, 4), torch.linspace(1.5, 12, 396)])
    network, x, y = audit_helpers.make_partly_masked_problem(distances)
    result = generate_result(network, x, y, create_threat_model("linf", eps))
    assert result.stage == ["square"] * 4 + [""] * 396
    is_attacked = result.evidence["attacked/fab"].bool()
    assert is_attacked[:4].all()
    assert result.x_adv.is_cuda or not is_attacked.all()  # on a GPU, all fit in one batch
    stage_totals = sum(values for name, values in result.evidence.items() if name.startswith("gradients/"))
    assert float(stage_totals.sum()) == pytest.approx(float(result.gradient_count.sum()), rel=0.02)


def test_third_party_norm_reaches_the_linear_bound_without_square():
    network, x, y = toy_models.make_linear_problem()
    weights = network[1].weight.detach()
    distances = network(x).detach().diff().abs()[:, 0] / (weights[0] - weights[1]).norm(1.5)
    eps = float(distances.median()) * 1.01
    result = generate_result(network, x, y, library_helpers.L3ThreatModel(eps))
    assert torch.equal(toy_models.predict_labels(network, result.x_adv.cpu()) != y, distances < eps)
    assert "attacked/fab" in result.evidence
    assert "attacked/square" not in result.evidence


@pytest.mark.parametrize(("precision", "is_refined"), [("bf16", True), ("exact", False)])
def test_reduced_precision_is_followed_by_a_float32_refinement(precision, is_refined):
    network, x, y = toy_models.make_linear_problem(count=8)
    distances = toy_models.compute_linear_distances(network, x, "linf")
    eps = float(distances.median()) * 1.01
    result = generate_result(network, x, y, create_threat_model("linf", eps), precision=precision)
    assert any("in float32" in method for method in result.log) == is_refined
    assert torch.equal(toy_models.predict_labels(network, result.x_adv.cpu()) != y, distances < eps)
