"""A transfer run's figures, compared with an independent count."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import advhub
import toy_models
from advhub.attacks import AttackWarning
from advhub.metrics import compute_wilson_interval
from advhub.models import Model
from advhub.runtime import expecting, get_current_context
from evaluation_helpers import read_image, run_transfer, skip_report


@pytest.fixture(autouse=True)
def _without_report(monkeypatch):
    skip_report(monkeypatch)


@pytest.mark.parametrize(
    ("norm", "eps", "targeted"), [("linf", 0.031, False), ("l2", 1.5, True), ("l2", 0.05, False)]
)
def test_saved_images_reproduce_the_reported_counts(
    net, keras_classifier, photos, tmp_path, x, y, norm, eps, targeted
):
    modules = {"a": toy_models.make_cnn(drift=0.15), "b": net}
    settings = {"norm": norm, "eps": eps, "targeted": targeted, "sources": ["a", "a+b"], "save_images": True}
    run = run_transfer({"a": modules["a"], "b": keras_classifier}, photos, out=tmp_path / "run", **settings)
    assert len(run.results) == 4
    for row in run.results.itertuples():
        directory = tmp_path / "run/images" / row.case
        x_adv = torch.stack([read_image(directory / f"p{index:02}.png") for index in range(len(x))])
        distances = (x_adv.double() - x).flatten(1).norm(np.inf if norm == "linf" else 2, 1)
        assert 0.8 * eps < distances.min() <= distances.max() <= eps + 1e-6
        is_correct = toy_models.predict_labels(modules[row.target], x) == y
        predictions = toy_models.predict_labels(modules[row.target], x_adv)
        is_fooled = predictions == (y + 1) % toy_models.CLASSES if targeted else predictions != y
        assert (row.images, row.eligible) == (len(x), is_correct.sum())
        assert row.successes == (is_correct & is_fooled).sum()
        assert row.rate == row.successes / row.eligible
        assert row.robust_accuracy == pytest.approx(float((is_correct & (predictions == y)).float().mean()))
        expected_rmsd = ((x_adv - x) * 255).square().mean((1, 2, 3)).sqrt().mean()
        assert row.rmsd == pytest.approx(float(expected_rmsd), 1e-4)
        assert row.white_box == (row.target in row.source)
        assert row.gradients == 10 * len(row.source.split("+"))
    pd.testing.assert_frame_equal(advhub.open_run(tmp_path / "run").results, run.results, check_dtype=False)


def test_identity_attack_leaves_the_clean_accuracy(model, x, y):
    labels = torch.where(torch.arange(len(y)) < 12, (y + 1) % toy_models.CLASSES, y)
    row = run_transfer({"a": model}, (x, labels), attacks=lambda model, x, y, **_: x).results.iloc[0]
    assert (row.eligible, row.rate, row.clean_accuracy, row.robust_accuracy) == (28, 0, 0.7, 0.7)


def test_wilson_interval_matches_the_closed_form():
    z = 1.959964
    rate = 0.3
    count = 40
    half_width = z * np.sqrt(rate * (1 - rate) / count + z**2 / 4 / count**2)
    expected = [(rate + z**2 / 2 / count + sign * half_width) / (1 + z**2 / count) for sign in (-1, 1)]
    assert compute_wilson_interval(12, count) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("status", "perturb"),
    [
        ("over-budget", lambda x: x.flip(0)),
        ("non-finite", lambda x: x * torch.nan),
        ("out-of-range", lambda x: x + 1),
        ("failed", lambda x: 1 / 0),
        ("failed", lambda x: x[:1]),
    ],
)
def test_invalid_attack_output_is_excluded_from_the_rates(model, x, y, status, perturb):
    attacks = {"invalid": lambda model, x, y, **_: perturb(x), "valid": "fgsm"}
    with pytest.warns(AttackWarning, match="incomplete"):
        run = run_transfer({"a": model}, (x, y), attacks=attacks)
    invalid_row, valid_row = run.results.itertuples()
    assert (invalid_row.errors, invalid_row.successes, valid_row.errors) == (len(x), 0, 0)
    assert np.isnan([invalid_row.rate, invalid_row.robust_accuracy]).all()
    assert set(run.records.query("attack == 'invalid'").status) == {status}


def test_float_images_are_scored_and_saved_without_quantization(net, x, tmp_path):
    x = x * 0.999
    run = run_transfer(
        {"a": net}, (x, toy_models.predict_labels(net, x)), eps=0.003, out=tmp_path, save_images=True
    )
    x_adv = torch.stack([torch.from_numpy(np.load(tmp_path / path)) for path in run.records.file])
    assert (x_adv - x).abs().max() == pytest.approx(0.003, abs=1e-6)
    assert toy_models.predict_labels(net, x_adv).tolist() == run.records.prediction.tolist()


def test_batch_size_does_not_change_predictions(model, x, y):
    runs = [run_transfer({"a": model}, (x, y), attacks="pgd", batch_size=size) for size in (1, 7, None)]
    assert len({tuple(run.records.prediction) for run in runs}) == 1


def test_leave_one_out_uses_each_models_weight(model, x, y):
    run = run_transfer(
        dict.fromkeys("abc", model), (x, y), leave_one_out=True, weights=[1, 2, 3], attacks="fgsm"
    )
    held_out = run.results.query("not white_box")[["source", "target", "weights"]]
    assert held_out.to_numpy().tolist() == [["b+c", "a", "2,3"], ["a+c", "b", "1,3"], ["a+b", "c", "1,2"]]


def test_targets_setting_selects_the_goals(net, x, y):
    least_likely, random, fixed = (
        run_transfer({"a": net}, (x, y), targets=targets).records for targets in ("least-likely", "random", 2)
    )
    assert least_likely.goal.tolist() == net(x).argmin(1).tolist()
    assert (random.goal != random.label).all()
    assert random.goal.nunique() == toy_models.CLASSES
    assert fixed.eligible.tolist() == (y != 2).tolist()
    assert fixed.success.tolist() == (fixed.eligible & (fixed.prediction == 2)).tolist()
    assert (fixed.eligible & ~fixed.success & (fixed.prediction != fixed.label)).any()  # a third class fails


class _ProposalNegatingModel(Model):
    """Has the opposite logits whenever they are proposals, like a faulty optimized copy."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, original_size=None):
        return -self.module(x) if get_current_context().is_proposal else self.module(x)


def test_all_reported_predictions_come_from_the_original_model(net, x, y):
    def return_inputs(model, x, y, **_):
        return x

    with expecting():
        run = run_transfer(
            {"a": _ProposalNegatingModel(net)}, (x, y), attacks=return_inputs, targets="least-likely"
        )
    assert run.records.goal.tolist() == net(x).argmin(1).tolist()
    assert run.records.clean_prediction.tolist() == run.records.prediction.tolist() == y.tolist()


def test_only_correct_keeps_the_images_that_all_models_classify_correctly(net, x, y):
    other_net = toy_models.make_cnn(drift=0.15)
    run = run_transfer({"a": net, "b": other_net}, (x, y), only_correct=True, attacks="fgsm")
    correct_count = int((toy_models.predict_labels(other_net, x) == y).sum())
    assert set(run.results.images) == {correct_count} != {len(x)}
    assert set(run.results.clean_accuracy) == {1}


def test_each_defense_is_scored_after_the_undefended_model(net, x, y):
    defenses = ["bit-depth(bits=1)", "bit-depth(bits=2)+bit-depth(bits=1)"]
    run = run_transfer({"a": net}, (x, y), defenses=defenses)
    assert run.results.defense.tolist() == ["none", *defenses]
    expected_accuracy = (toy_models.predict_labels(net, x.round()) == y).float().mean()
    assert run.results.clean_accuracy[1] == pytest.approx(float(expected_accuracy))
    gradient = toy_models.compute_gradient(advhub.defend(net, "bit-depth", bits=1), x)
    assert toy_models.compute_relative_error(gradient, toy_models.compute_gradient(net, x.round())) < 1e-3


def test_minimal_rmsd_is_the_distance_to_a_linear_boundary():
    torch.manual_seed(0)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x = 0.5 + torch.rand(6, 3, 4, 4) / 10
    linear[1].bias.data -= linear(x).mean(0).detach()
    distance = linear(x).detach().diff().abs().mean() / linear[1].weight.detach().diff(dim=0).norm()
    run = run_transfer(
        {"a": linear}, (x, toy_models.predict_labels(linear, x)), metrics="minimal-rmsd(step=0.01)"
    )
    assert run.results.minimal_rmsd_fg[0] == pytest.approx(float(distance) * 255 / 48**0.5, abs=0.011)


def test_failing_metric_affects_no_other_column(model, x, y):
    metrics = {"broken": lambda records: 1 / 0, "count": lambda records: len(records.label)}
    with pytest.warns(AttackWarning, match="Metric broken failed"):
        run = run_transfer({"a": model}, (x, y), metrics=metrics)
    assert run.results["count"].tolist() == run.results.eligible.tolist() == [len(x)]


def test_model_names_stay_text_in_tables_and_paths(model, photos, tmp_path):
    names = ["=1*2", "../..", "NA", "007", "'quoted"]
    directory = tmp_path / "run"
    run = run_transfer(dict.fromkeys(names, model), photos, limit=4, out=directory, save_images=True)
    assert pd.read_csv(directory / "results.csv").source[0] == "'=1*2"
    assert list(dict.fromkeys(advhub.open_run(directory).results.source)) == names
    assert len(list((directory / "images").glob("*/*.png"))) == run.records.file.nunique() == 4 * len(names)


def test_eps_applies_at_the_data_size_and_each_model_preprocesses_afterwards(net, photos, tmp_path):
    Image.open(photos / "p00.png").save(photos / "p00.jpg")
    (photos / "labels.csv").write_text((photos / "labels.csv").read_text().replace("p00.png", "p00.jpg"))
    (photos / "p00.png").unlink()
    inputs = []

    def record_and_classify(x):
        inputs.append(x.detach())
        return net(x * 0.25 + 0.5)

    larger_model = advhub.load_model(
        record_and_classify, framework="pytorch", device="cpu", size=40, mean=0.5, std=0.25
    )
    run = run_transfer(
        {"a": net, "b": larger_model}, photos, sources="b", limit=4, out=tmp_path / "run", save_images=True
    )
    x_adv = read_image(run.output_directory / run.records.file[0])
    assert (x_adv - read_image(photos / "p00.jpg")).abs().max() == pytest.approx(8 / 255)  # saved losslessly
    expected = (nn.functional.interpolate(x_adv[None], 40, mode="bilinear") - 0.5) / 0.25
    assert any(torch.allclose(batch[:1], expected, atol=1e-4, rtol=0) for batch in inputs)


def test_wrong_preprocessing_stops_the_run(net):
    x = toy_models.make_images(200)
    model = advhub.load_model(net, input_range=(0, 1 / 255))
    with pytest.raises(advhub.InputError, match=r"no better than chance.*input_range"):
        run_transfer({"a": model}, (x, toy_models.predict_labels(net, x)))


def test_manifest_records_the_loading_decisions(net, x, y):
    model = advhub.load_model(net)
    model.network.record_decision("weights_key", "state_dict_ema", "the checkpoint has averaged weights")
    description = run_transfer({"a": model}, (x, y), attacks="fgsm").manifest["models"]["a"]
    assert description["weights_key"] == "state_dict_ema"
    assert "the checkpoint has averaged weights" in [
        decision["reason"] for decision in description["decisions"]
    ]


def test_dry_run_estimates_the_cost_and_writes_nothing(cli, photos, tmp_path):
    arguments = "transfer --model a=toy:a --model b=toy:b --data photos --eps 8/255 --attack pgd --dry-run"
    result = cli(*arguments.split())
    assert result.exit_code == 0
    total_row = next(line.split() for line in result.stdout.splitlines() if "total" in line)
    assert total_row[:3] == ["total", "4", "800"]
    assert not (tmp_path / "runs").exists()
