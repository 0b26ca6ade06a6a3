"""An audit's verdict, estimate and stage costs, on models with a known robust accuracy."""

import numpy as np
import pandas as pd
import pytest
import torch

import advhub
import toy_models
from advhub.testing import assert_robust
from audit_helpers import get_failed_checks, make_partly_masked_problem, run_audit

EPS = 0.02


@pytest.fixture(scope="module")
def small_gap_problem():
    """Of 100 images, the last 3 are breakable, but not along the gradient."""
    return make_partly_masked_problem(
        EPS * torch.cat([torch.linspace(1.5, 9, 97), torch.linspace(0.8, 0.95, 3)])
    )


def load_black_box(function):
    return advhub.load_model(
        lambda images: function(torch.tensor(images)).detach().numpy(), framework="numpy", input_range=(0, 1)
    )


def test_gap_of_three_points_is_detected_and_resolved(small_gap_problem):
    network, x, y = small_gap_problem
    run = run_audit(network, (x, y), eps=EPS, check_accuracy=False)
    headline = run.headline.iloc[0]
    assert headline.robust_accuracy == pytest.approx(0.97)
    assert get_failed_checks(run) == {"white-box beats black-box"}
    assert headline.verdict == "converged"
    assert "resolved" in headline.verdict_reason
    assert headline.breakable_estimate < 0.5
    stages = run.stages.set_index("stage")
    assert stages.broken.to_dict() == {"apgd": 0, "inward": 0, "apgd-t": 0, "fab": 0, "square": 3}
    assert stages.attacked["apgd"] == 100
    assert stages.gradients["square"] == 0 < stages.queries["square"]


def test_exhausted_queries_leave_the_audit_unconverged():
    network, x, y = make_partly_masked_problem(EPS * torch.linspace(0.75, 0.99, 40))
    run = run_audit(network, (x, y), eps=EPS, attacks="auto-whitebox(queries=100)")
    headline = run.headline.iloc[0]
    assert headline.robust_accuracy > 0.1  # the true value is 0
    assert headline.verdict != "converged"
    assert headline.breakable_estimate > 0.5
    assert "steps are enough" in get_failed_checks(run)


@pytest.mark.parametrize(("eps", "verdict"), [(0, "converged"), (0.002, "not-converged"), (0.3, "converged")])
def test_attack_without_evidence_converges_only_if_nothing_is_left_to_search(eps, verdict):
    network, x, y = toy_models.make_linear_problem()
    headline = run_audit(network, (x, y), eps=eps, attacks="fgsm").headline.iloc[0]
    assert headline.verdict == verdict
    assert np.isnan(headline.breakable_estimate) == (verdict == "not-converged")


def test_hard_label_model_is_unreliable_and_fails_the_assertion():
    network, x, y = toy_models.make_linear_problem(count=8)
    eps = float(toy_models.compute_linear_distances(network, x, "linf").max()) * 1.01
    model = load_black_box(lambda images: torch.eye(2)[network(images).argmax(1)])
    run = run_audit(model, (x, y), eps=eps, attacks="auto-whitebox(queries=100)")
    assert run.headline.robust_accuracy.item() > 0.1  # the true value is 0
    assert run.headline.verdict.item() == "unreliable"
    with pytest.raises(AssertionError, match="gradients exist"):
        assert_robust(run, 0.1)


def test_black_box_with_scores_is_broken_by_square():
    network, x, y = toy_models.make_linear_problem()
    eps = float(toy_models.compute_linear_distances(network, x, "linf").max()) * 1.3
    run = run_audit(load_black_box(lambda images: network(images).softmax(1)), (x, y), eps=eps)
    assert run.headline.robust_accuracy.item() == 0
    assert run.headline.verdict.item() == "converged"
    assert "square" in set(run.records.found_by)
    assert {"outputs are logits", "gradients exist", "white-box beats black-box"} <= get_failed_checks(run)


def test_shards_and_a_resume_give_the_verdict_of_one_run(tmp_path):
    network, x, y = toy_models.make_linear_problem(count=530)  # two chunks
    eps = float(toy_models.compute_linear_distances(network, x, "linf").quantile(0.97))
    settings = {"eps": eps, "attacks": "auto-whitebox(queries=10)"}
    expected = run_audit(network, (x, y), **settings)
    assert expected.headline.verdict.item() == "converged"
    run_audit(network, (x, y), out=tmp_path, shard="0/2", **settings)
    for shard in ("1/2", None):
        run = run_audit(network, (x, y), out=tmp_path, shard=shard, **settings)
        for table in ("headline", "stages"):
            pd.testing.assert_frame_equal(
                getattr(run, table).drop(columns="seconds"), getattr(expected, table).drop(columns="seconds")
            )


def test_model_without_a_correct_image_converges_at_zero():
    network, x, y = toy_models.make_linear_problem(count=8)
    run = run_audit(network, (x, 1 - y), check_accuracy=False)
    assert run.headline.robust_accuracy.item() == 0
    assert run.headline.verdict.item() == "converged"
    assert set(run.checks.status) == {"not applicable"}
