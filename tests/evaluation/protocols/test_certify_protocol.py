import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import advhub
import toy_models
from advhub import InputError
from advhub.defenses.smoothing import VoteSampler

NET, X, Y = toy_models.make_linear_problem(count=64)
DISTANCES = toy_models.compute_linear_distances(NET, X, "l2").numpy()
SIGMA = 0.02
SETTINGS = {"sigma": SIGMA, "radii": [0.01, 0.02], "max_votes": 2000, "progress": False}


def certify(model=NET, data=(X, Y), **settings):
    return advhub.certify_models({"m": model}, data, **SETTINGS | settings)


def get_radii(run):
    return run.records.drop_duplicates("image").certified_radius.to_numpy()


def test_certificates_are_below_and_near_the_true_radii_of_a_linear_model():
    run = certify()
    assert list(run.results.radius) == [0.01, 0.02]
    assert (get_radii(run) <= DISTANCES).all()
    for row in run.results.itertuples():
        assert (row.radius + 0.25 * SIGMA < DISTANCES).mean() <= row.certified_accuracy
        assert row.certified_accuracy <= (row.radius < DISTANCES).mean()
    assert run.records.queries[np.tile(DISTANCES > 3 * SIGMA, 2)].max() < 250
    pd.testing.assert_frame_equal(certify(batch_size=700).records, run.records)


def test_false_certificates_stay_within_alpha_over_many_radii():
    """Each image lies just inside the smallest of twenty radii, so that every certificate is false."""
    weight = NET[1].weight.detach().diff(dim=0)
    offsets = SIGMA * (1 - 1e-3) - NET(X[:1]).detach().diff() / weight.norm()
    x = (X[:1] + (offsets * weight / weight.norm()).view(1, 3, 4, 4)).repeat(2000, 1, 1, 1)
    radii = SIGMA * np.linspace(1, 1.1, 20)
    run = certify(
        data=(x, torch.ones(2000).long()), radii=radii, alpha=0.2, max_votes=200, check_accuracy=False
    )
    assert 0.02 < run.results.certified_accuracy.max() <= 0.2


def test_wrong_answers_and_abstentions_are_told_apart():
    boundary_images = X - (
        NET(X).diff() * NET[1].weight.diff(dim=0) / NET[1].weight.diff(dim=0).square().sum()
    ).view_as(X)
    clear = DISTANCES > SIGMA
    run = certify(data=(boundary_images.detach()[:8], Y[:8]), radii=[0], check_accuracy=False)
    assert run.results.abstention_rate.item() == 1
    assert (run.records.prediction == -1).all()
    row = certify(data=(X[clear], 1 - Y[clear]), radii=[0], check_accuracy=False).results.iloc[0]
    assert (row.abstention_rate, row.certified_accuracy) == (0, 0)


def test_a_model_with_labels_only_gets_the_same_certificates():
    def predict_one_hot(x):
        return np.eye(2)[NET(torch.tensor(x)).argmax(1)]

    model = advhub.load_model(predict_one_hot, framework="numpy", input_range=(0, 1), layout="nchw")
    np.testing.assert_array_equal(
        get_radii(certify(model, limit=8)), get_radii(certify(limit=8, device="cpu"))
    )


@pytest.mark.parametrize("shift", [lambda x: SIGMA * torch.randn(x.shape[1:]), lambda x: x.mean(0) - 0.5])
def test_a_model_that_couples_its_batch_gets_one_vote_in_each_call(shift):
    model = advhub.load_model(lambda x: NET(x - shift(x)), framework="pytorch", device="cpu")
    assert not VoteSampler(model, X, SIGMA).is_batched
    assert VoteSampler(advhub.load_model(NET), X, SIGMA).is_batched


def test_votes_without_a_finite_output_count_against_the_class():
    def compute_logits(x):
        return NET(x).where((x[:, 0, 0, :1] - X[0, 0, 0, 0]).abs() < SIGMA, torch.nan)

    model = advhub.load_model(compute_logits, framework="pytorch", device="cpu")
    counts = VoteSampler(model, X, SIGMA, seeds=range(len(X))).count_votes([0], 4000)[0]
    assert counts[-1] / 4000 == pytest.approx(2 * stats.norm.sf(1), abs=0.03)


def test_the_smoothing_defense_answers_like_the_linear_model_or_abstains():
    torch.manual_seed(0)
    logits, alarm = advhub.defend(NET, "smoothing", sigma=SIGMA).screen(X)
    assert torch.equal(logits.argmax(1)[alarm <= 0], Y[alarm <= 0])
    assert (alarm[DISTANCES > 0.2 * SIGMA] < 0).all()
    assert (
        advhub.defend(NET, "smoothing", sigma=100 * SIGMA, max_votes=32).screen(X).alarm > 0
    ).float().mean() > 0.9


def test_an_audit_brackets_the_true_robust_accuracy(tmp_path):
    defense = f"smoothing(sigma={SIGMA}, max_votes=512)"
    run = advhub.audit(
        {"m": NET}, (X, Y), eps=0.02, norm="l2", defenses=defense, limit=8, out=tmp_path, progress=False
    )
    row = run.headline.set_index("defense").loc[defense]
    assert 0 < row.certified_accuracy <= (DISTANCES[:8] > 0.02).mean() <= row.robust_accuracy < 1
    assert list(run.checks[run.checks.check == "certificates hold"].status) == ["passed"]
    assert "certified lower bound" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sigma": None}, "needs sigma"),
        ({"sigma": 0}, "above 0"),
        ({"sigma": 64}, r"pixels in \[0, 1\]"),
        ({"radii": [-1]}, "from 0 up"),
        ({"alpha": 1}, "'alpha'"),
        ({"eps": 0.5}, "takes radii"),
        ({"norm": "linf"}, "certifies L2"),
        ({"mask": np.ones((4, 4), bool)}, "mask does not apply"),
        ({"threats": {"l2": 1}}, "threats does not apply"),
        ({"attacks": "pgd"}, "attacks does not apply"),
        ({"defenses": "smoothing", "limit": 2}, "smoothed already"),
    ],
)
def test_invalid_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        certify(**settings)


def test_a_radius_beyond_max_votes_causes_a_warning():
    with pytest.warns(UserWarning, match="no radius above 0.05"):
        assert certify(radii=[1], limit=4).results.queries_mean.item() < 2100


def test_the_command_writes_a_run_that_reopens_and_gates(cli, photos):
    arguments = ["--data", photos, "--limit", 8, "--sigma", 0.05, "--radius", "0,0.05", "--max-votes", 64]
    result = cli("certify", "--model", "toy:a", *arguments)
    assert result.exit_code == 0, result.output
    run = advhub.open_run("runs/certify")
    assert list(run.results.radius) == [0, 0.05]
    assert "Certified accuracy" in (run.output_directory / "report.html").read_text()
    assert "radius 0.05" in run.export("markdown")
    assert cli("gate", "runs/certify", "--baseline", "runs/certify").exit_code == 0
    assert cli("compare", "runs/certify").exit_code == 0
