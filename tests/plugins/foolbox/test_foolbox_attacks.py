"""Foolbox's attacks through advhub."""

import copy

import pytest
import torch

import advhub
import library_helpers

foolbox = pytest.importorskip("advhub_plugins.foolbox._import", exc_type=ImportError).foolbox
pytestmark = library_helpers.IGNORE_LIBRARY_WARNINGS


def test_foolbox_catalog_lists_every_attack():
    entries = library_helpers.get_attack_entries("foolbox")
    variants = {name.removeprefix("foolbox:"): entry.variant for name, entry in entries.items()}
    class_names = library_helpers.list_concrete_subclasses(foolbox.attacks, foolbox.Attack)
    assert variants == {name: getattr(foolbox.attacks, name).__name__ for name in class_names}
    assert len(library_helpers.list_usable_attacks("foolbox")) >= 45


@pytest.mark.parametrize("name", library_helpers.list_usable_attacks("foolbox"))
def test_foolbox_attack_is_repeatable_and_within_budget(name, net, keras_classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library_helpers.assert_adapted_attack_contract(name, net, keras_classifier)


@pytest.mark.parametrize(
    ("name", "norm", "eps", "parameters"),
    [
        ("FGSM", "linf", 0.05, {}),
        ("LinfBasicIterativeAttack", "linf", 0.05, {}),
        ("L2AdamBasicIterativeAttack", "l2", 1.0, {}),
        ("LinfDeepFoolAttack", "linf", 0.05, {"steps": 5}),
        ("L2FMNAttack", "l2", 1.0, {"steps": 10}),
        ("DDNAttack", "l2", 1.0, {"steps": 10}),
        ("L2CarliniWagnerAttack", "l2", 1.0, {"steps": 10, "binary_search_steps": 3, "initial_const": 1}),
        ("L2ContrastReductionAttack", "l2", 1.0, {}),
    ],
)
def test_foolbox_attack_equals_direct_call(net, x, y, name, norm, eps, parameters):
    foolbox_model = foolbox.PyTorchModel(copy.deepcopy(net), (0, 1), "cpu")
    _, expected, _ = getattr(foolbox.attacks, name)(**parameters)(foolbox_model, x, y, epsilons=eps)
    actual = advhub.attack(f"foolbox:{name}", **parameters)(net, x, y, eps=eps, norm=norm)
    assert ((actual - expected).abs() < 1e-3).float().mean() > 0.99


@pytest.mark.parametrize("name", ["L2PGD(steps=2)", "InversionAttack", "L2DeepFoolAttack(steps=2)"])
def test_foolbox_attack_stays_within_a_third_party_norm(net, x, y, name):
    threat_model = library_helpers.L3ThreatModel(0.5)
    result = library_helpers.generate_under_threat_model(f"foolbox:{name}", net, x, y, threat_model)
    assert (result.x_adv.cpu() - x).flatten(1).norm(3, 1).max() == pytest.approx(0.5, rel=0.02)
    assert any("L2" in method for method in result.log) == name.startswith("L2")


def test_foolbox_attack_refuses_a_constraint_that_it_does_not_implement(net, x, y):
    threat_model = library_helpers.L3ThreatModel(0.5)
    with pytest.raises(advhub.InputError, match="does not implement norm='l3'"):
        library_helpers.generate_under_threat_model("foolbox:HopSkipJumpAttack", net, x, y, threat_model)


def test_rounding_keeps_the_successes_of_foolbox_fmn(net, x, y):
    library_helpers.assert_rounding_keeps_minimum_norm_successes(
        "foolbox:LInfFMNAttack(steps=30)", net, x[:8], y[:8]
    )


def test_minimum_norm_foolbox_attacks_are_marked():
    for name in ("L2DeepFoolAttack", "LInfFMNAttack", "BoundaryAttack", "DDNAttack"):
        assert advhub.attack(f"foolbox:{name}").is_minimum_norm
    assert not advhub.attack("foolbox:LinfPGD").is_minimum_norm


def test_few_foolbox_steps_reach_eps_on_defended_ensemble(keras_classifier, x, y):
    library_helpers.assert_reaches_eps_on_defended_ensemble(
        "foolbox:LinfPGD(steps=3)", keras_classifier, x, y
    )


def test_failed_minimization_returns_the_clean_image(net, x, y):
    attack = advhub.attack("foolbox:L2CarliniWagnerAttack(steps=1, binary_search_steps=1)")
    assert torch.equal(attack(net, x, y, norm="l2"), x)


def test_foolbox_attack_marks_samples_without_starting_point():
    library_helpers.assert_marks_samples_without_start("foolbox:BoundaryAttack(steps=3)")


def test_untargeted_foolbox_attack_refuses_targets(net, x, y):
    with pytest.raises(advhub.InputError, match="cannot be targeted"):
        advhub.attack("foolbox:FGSM")(net, x, y, eps=0.1, targeted=True)
