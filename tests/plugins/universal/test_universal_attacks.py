"""The universal perturbation against its closed form, and the patch against its budget and baselines."""

import pytest
import torch
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

import advhub
import toy_models
from advhub.attacks import AttackWarning
from advhub.threats import create_threat_model
from advhub_plugins.universal.placement import PatchPlacement


@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.5)])
def test_perturbation_of_a_linear_model_is_its_steepest_direction(norm, eps):
    net, x, y = toy_models.make_linear_problem()
    fitted = advhub.attack("universal", steps=20).fit(net, x, 0 * y, eps=eps, norm=norm, targeted=True)
    normal = (net[1].weight[0] - net[1].weight[1]).detach().view(3, 4, 4)
    expected = eps * (normal.sign() if norm == "linf" else normal / normal.norm())
    torch.testing.assert_close((fitted.artifact.pixels - 128.0) / 255, expected, rtol=0, atol=1 / 255)


def test_untargeted_perturbation_is_as_good_as_the_best_targeted_one():
    net, x, y = toy_models.make_linear_problem(classes=3, count=48)

    def count_successes(labels, targeted):
        fitted = advhub.attack("universal(steps=30)").fit(net, x, labels, eps=2 / 255, targeted=targeted)
        return int((toy_models.predict_labels(net, fitted(net, x, y, eps=2 / 255)) != y).sum())

    best_count = max(count_successes(0 * y + target, True) for target in range(3))
    assert count_successes(y, False) >= best_count - 1 > 10


def test_call_without_a_fit_warns(net, x, y):
    with pytest.warns(AttackWarning, match="overstates"):
        advhub.attack("universal(steps=1)")(net, x, y, eps=0.1)


@given(st.floats(0.01, 0.3), st.integers(0, 180), st.integers(0, 99))
def test_pasted_patch_keeps_and_uses_its_area(area, rotation, seed):
    x = torch.zeros(8, 1, 40, 52)
    placement = PatchPlacement(min_scale=1, rotation=rotation)
    x_adv = placement.paste_patch(area, torch.ones(1, 1, 9, 9), x, torch.Generator().manual_seed(seed))
    covered_fractions = (x_adv > 0).float().mean((1, 2, 3))
    assert create_threat_model("patch", area).is_within_budget(x, x_adv).all()
    assert covered_fractions.mean() >= 0.85 * area
    assert covered_fractions.max() <= area + 1e-6
    assert len(x_adv.unique(dim=0)) == 8


def test_patch_from_a_cross_framework_ensemble_beats_its_baselines(net, keras_classifier, x, y, tmp_path):
    run = advhub.transfer(
        {"a": net, "b": keras_classifier, "held_out": toy_models.make_cnn(drift=0.1)},
        (x, y),
        attacks="patch(steps=20, rotation=10)",
        sources="a+b",
        threats={"patch": [0.1, 0.3]},
        calibration=(toy_models.make_images(seed=1), y),
        targets=2,
        out=tmp_path,
        progress=False,
    )
    rates = run.results.query("target == 'held_out' and eps == 0.3").set_index("attack").rate
    assert not run.errors
    assert list(rates.index[1:]) == ["random-patch(rotation=10)", "occlusion(rotation=10)"]
    assert rates.iloc[0] > rates.iloc[1:].max() + 0.2
    report = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert len(report.select(".artifacts img")) == 2
    assert "From a+b to held_out, held out, targeted (2): success by area" in report.text


def test_patch_has_default_areas_and_refuses_other_norms(net, x, y):
    run = advhub.transfer({"a": net}, (x, y), attacks="occlusion", progress=False)
    assert run.results.eps.tolist() == [0.02, 0.05, 0.1]
    with pytest.raises(advhub.InputError, match="needs norm='patch'"):
        advhub.transfer({"a": net}, (x, y), attacks="patch", eps=8 / 255)
