"""ART's attacks through advhub."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import advhub
import library_helpers
import toy_models

art = pytest.importorskip("advhub_plugins.art._import", exc_type=ImportError).art
pytestmark = library_helpers.IGNORE_LIBRARY_WARNINGS


def test_art_catalog_lists_every_attack():
    listed = {entry.variant for entry in library_helpers.get_attack_entries("art").values()}
    assert listed == library_helpers.list_concrete_subclasses(art.attacks.evasion, art.attacks.attack.Attack)
    assert len(library_helpers.list_usable_attacks("art")) >= 20


@pytest.mark.parametrize("name", library_helpers.list_usable_attacks("art"))
def test_art_attack_is_repeatable_and_within_budget(name, net, keras_classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    eps = 0.9 if name == "art:AutoAttack()" else 0.1  # it has no iteration limit, so it must succeed early
    library_helpers.assert_adapted_attack_contract(name, net, keras_classifier, eps)


@pytest.mark.filterwarnings("ignore:function_values")
def test_cma_search_follows_the_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, x, y = toy_models.make_linear_problem(3, 4)
    attack = advhub.attack("art:ThresholdAttack(th=30, es=0, max_iter=3)")
    first, repeated, other = (attack(module, x, y, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    "name", ["HopSkipJump(max_iter=1, max_eval=4, init_eval=4)", "BoundaryAttack(max_iter=2)"]
)
@pytest.mark.filterwarnings("ignore::advhub.attacks.AttackWarning")
def test_random_starting_points_follow_the_seed(name):
    """On a random model, ART rejects some of advhub's starting points and draws its own."""
    module, x, y = toy_models.make_linear_problem(3, 6)
    noisy = toy_models.PrePostProcessed(module, after=lambda z: z + 3 * torch.randn_like(z))
    attack = advhub.attack(f"art:{name}")
    assert torch.equal(attack(noisy, x, y, norm="l2", seed=1), attack(noisy, x, y, norm="l2", seed=1))


def test_decision_based_attack_leaves_misclassified_images_unchanged():
    module, x, y = toy_models.make_linear_problem(2, 6)
    y[:3] = 1 - y[:3]
    x_adv = advhub.attack("art:HopSkipJump(max_iter=1, max_eval=4, init_eval=4)")(module, x, y, norm="l2")
    assert (x_adv == x).flatten(1).all(1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("name", "parameters", "budget"),
    [
        ("FastGradientMethod", {}, {"eps": 0.05}),
        ("BasicIterativeMethod", {"max_iter": 5}, {"eps": 0.05, "eps_step": 0.025}),
        ("MomentumIterativeMethod", {"max_iter": 5, "eps_step": 0.01}, {"eps": 0.05}),
        ("DeepFool", {"max_iter": 5}, {"batch_size": 40}),
    ],
)
def test_art_attack_equals_direct_call(net, x, y, name, parameters, budget):
    estimator = library_helpers.make_art_estimator(net, x.shape[1:])
    direct = getattr(art.attacks.evasion, name)(estimator, **parameters, **budget)
    expected = torch.tensor(direct.generate(x.numpy(), np.eye(5)[y])).clamp(x - 0.05, x + 0.05)
    actual = advhub.attack(f"art:{name}", **parameters)(net, x, y, eps=0.05)
    assert ((actual - expected).abs() < 1e-3).float().mean() > 0.99


def test_art_attack_receives_the_order_of_a_third_party_norm(net, x, y):
    class L1ThreatModel(library_helpers.L3ThreatModel):
        norm = "l1"
        order = 1

    direct = art.attacks.evasion.FastGradientMethod(
        library_helpers.make_art_estimator(net, x.shape[1:]), 1, 0.5
    )
    result = library_helpers.generate_under_threat_model(
        "art:FastGradientMethod", net, x, y, L1ThreatModel(0.5)
    )
    np.testing.assert_allclose(result.x_adv.cpu(), direct.generate(x.numpy(), np.eye(5)[y]), atol=1e-5)


@pytest.mark.parametrize("name", ["FastGradientMethod", "HopSkipJump", "SquareAttack"])
def test_art_attack_refuses_a_norm_that_it_does_not_implement(net, x, y, name):
    with pytest.raises(advhub.InputError, match="does not implement norm='l3'"):
        library_helpers.generate_under_threat_model(
            f"art:{name}", net, x, y, library_helpers.L3ThreatModel(1)
        )


def test_rounding_keeps_the_successes_of_art_deepfool(net, x, y):
    library_helpers.assert_rounding_keeps_minimum_norm_successes(
        "art:DeepFool(max_iter=10)", net, x[:8], y[:8]
    )


def test_minimum_norm_art_attacks_are_marked():
    for name in ("DeepFool", "CarliniL2Method", "HopSkipJump", "FastGradientMethod(minimal=true)"):
        assert advhub.attack(f"art:{name}").is_minimum_norm
    assert not advhub.attack("art:FastGradientMethod").is_minimum_norm


@pytest.mark.parametrize(
    "name", ["art:ProjectedGradientDescent(max_iter=3)", "art:AutoProjectedGradientDescent(max_iter=5)"]
)
def test_few_art_steps_reach_eps_on_defended_ensemble(name, keras_classifier, x, y):
    library_helpers.assert_reaches_eps_on_defended_ensemble(name, keras_classifier, x, y)


def test_art_attack_marks_samples_without_starting_point():
    library_helpers.assert_marks_samples_without_start("art:HopSkipJump(max_iter=1, max_eval=4, init_eval=4)")


@pytest.mark.parametrize(
    ("name", "message"), [("art:DPatch", "object detectors"), ("art:DeepFool(steps=1)", "parameter")]
)
def test_unusable_art_attack_names_the_cause(net, x, y, name, message):
    with pytest.raises(advhub.InputError, match=message):
        advhub.attack(name)(net, x, y, eps=0.1, targeted=True)


@pytest.mark.parametrize("name", ["art:AdversarialPatch", "art:AdversarialPatchPyTorch", "art:SquareAttack"])
@pytest.mark.parametrize("size", [(12, 20), (20, 12)])
@pytest.mark.filterwarnings("ignore:The attack was fitted")
def test_patches_and_squares_fit_oblong_images(net, name, size):
    x = toy_models.make_images(3, size)
    x_adv = advhub.attack(name, max_iter=30)(net, x, toy_models.predict_labels(net, x), eps=0.1)
    assert 0 < (x_adv - x).abs().max() <= 0.1 + 1e-6


def test_importing_art_keeps_log_handlers(tmp_path):
    program = (
        "import logging, advhub; logging.basicConfig(filename='log', filemode='w'); "
        "advhub.attack('art:DeepFool'); logging.warning('kept')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert "kept" in (tmp_path / "log").read_text()
