"""Diagnostics across frameworks, against closed forms, and against retraining."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import advhub
import toy_models
from advhub.diagnostics import LabeledImages, Subject
from advhub.models import Model
from advhub.registry import get_registry
from advhub.runtime import expecting, get_current_context
from advhub.threats import create_threat_model
from defense_helpers import import_keras

OPTIONS = {"decision-plane": {"points": 21}, "minimal-rmsd": {"step": 2}}
DIAGNOSTIC_NAMES = [component.entry.name for component in get_registry().list_components("diagnostics")]


def flatten_numbers(value):
    """Return all numbers in order. Keys are dropped, as layers have other names in each framework."""
    if isinstance(value, dict):
        return [number for element in value.values() for number in flatten_numbers(element)]
    array = np.ravel(np.nan if value is None else value)
    return [] if array.dtype.kind == "U" else array.astype(float).tolist()


@pytest.mark.parametrize("name", DIAGNOSTIC_NAMES)
def test_diagnostic_agrees_between_frameworks(request, model, x, y, name):
    import_keras()
    related_model = toy_models.make_cnn(drift=0.2)
    torch_result, keras_result = (
        advhub.diagnose(
            name, {"a": source, "b": related_model}, (x, y), eps=0.05, limit=8, **OPTIONS.get(name, {})
        )
        for source in (model, request.getfixturevalue("keras_classifier"))
    )
    is_close = np.isclose(
        flatten_numbers(torch_result.numbers),
        flatten_numbers(keras_result.numbers),
        0.02,
        1e-4,
        equal_nan=True,
    )
    assert is_close.mean() > 0.98
    assert torch_result._repr_png_().startswith(b"\x89PNG")


class ProposalRejectingModel(Model):
    """Fails wherever an optimized copy would be permitted."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.layers = model.layers

    def forward(self, x, original_size=None):
        return self.tap(x, [])[0]

    def tap(self, x, read, edits=None):
        assert not get_current_context().is_proposal
        return self.model.tap(x, read, edits)


@pytest.mark.parametrize("name", sorted(set(DIAGNOSTIC_NAMES) - {"minimal-rmsd"}))
def test_diagnostic_queries_only_the_unmodified_model(model, x, y, name):
    def add_constant(_model, images, _labels, **_):
        return (images + 0.01).clamp(0, 1)

    options = {"against": add_constant} if name.startswith("member") else OPTIONS.get(name, {})
    diagnostic, _ = get_registry().build("diagnostics", name, options)
    models = dict.fromkeys("ab", ProposalRejectingModel(model))
    images = LabeledImages(lambda indices: x[list(indices)], y[:4], list("abcd"))
    with torch.no_grad(), expecting():
        assert diagnostic(
            Subject(models, images, create_threat_model("linf", 0.1), add_constant, 0, None)
        ).numbers


class LinearProblem:
    def __init__(self):
        self.net, self.x, self.y = toy_models.make_linear_problem()
        self.other_net = toy_models.make_linear_problem(seed=1)[0]
        self.logits = self.net(self.x).detach()
        self.margins = self.logits[:, 1] - self.logits[:, 0]
        self.normal = self.net[1].weight.detach().diff(dim=0).view(3, 4, 4)
        self.boundary_rmsds = self.margins.abs() / self.normal.norm() * 255 / 48**0.5
        x_adv = self.x + 0.01 * self.normal.sign() * (1 - 2 * self.y).view(-1, 1, 1, 1)
        self.adversarial_logits = self.net(x_adv).detach()

    def compute_numbers(self, name, **options):
        models = {"a": self.net, "b": self.other_net}
        return advhub.diagnose(
            name, models, (self.x, self.y), eps=0.01, attacks="fgsm", check_accuracy=False, **options
        ).numbers


@pytest.fixture(scope="module")
def linear():
    return LinearProblem()


def test_activation_histograms_match_numpy(linear):
    histograms = linear.compute_numbers("activation-histograms", bins=8)["a"]["1"]
    expected, _ = np.histogram(linear.adversarial_logits, histograms["edges"])
    assert histograms["adversarial"].sum() == linear.adversarial_logits.numel()
    assert abs(histograms["adversarial"] - expected).sum() <= 2  # the two extremes lie on edges


def test_layer_perturbation_matches_the_closed_form(linear):
    expected = ((linear.adversarial_logits - linear.logits).norm(dim=1) / linear.logits.norm(dim=1)).mean()
    actual = linear.compute_numbers("layer-perturbation")["a"]["adversarial"][-1]
    assert actual == pytest.approx(float(expected), 1e-3)


def test_decision_plane_crosses_the_boundary_at_the_closed_form_distance(linear):
    plane = linear.compute_numbers("decision-plane", direction="gradient", points=40)
    expected_row = (plane["axis"] > float(linear.boundary_rmsds[0])).tolist()
    assert (plane["classes"]["a"] != int(linear.y[0])).tolist() == [expected_row] * 40
    assert plane["classes_seen"]["a"] == 2


def test_linear_combination_first_errs_at_the_closed_form_weight(linear):
    end_index = int((linear.y != linear.y[0]).nonzero()[0])
    expected_weight = float(linear.margins[0] / (linear.margins[0] - linear.margins[end_index]))
    line_rmsd = float((linear.x[0] - linear.x[end_index]).square().mean().sqrt()) * 255
    line = linear.compute_numbers("linear-combination", points=1001)["a"]
    assert line["first_error"] == pytest.approx(expected_weight, abs=0.0011)
    assert line["label_changes"] == 1
    assert line["distance"] == pytest.approx(expected_weight * line_rmsd, abs=0.02)


def test_gradient_cosines_match_the_cosine_of_the_normals(linear):
    expected = F.cosine_similarity(linear.normal.view(1, -1), linear.other_net[1].weight.detach().diff(dim=0))
    assert linear.compute_numbers("gradient-cosines")["cosines"][0, 1] == pytest.approx(
        float(expected), abs=1e-5
    )


def test_minimal_rmsd_matches_the_distance_to_the_boundary(linear):
    actual = linear.compute_numbers("minimal-rmsd", step=0.05)["a"]
    np.testing.assert_allclose(actual, linear.boundary_rmsds, atol=0.051)


def test_member_diagnostics_match_direct_calls_of_the_members(net, x, y):
    defense = "transform-ensemble(transforms=('flip', 'edges'))"
    (accuracies,), (distances,) = (
        advhub.diagnose(
            name, {"a": net}, (x, y), eps=0.1, against="fgsm", defenses=defense, limit=40
        ).numbers.values()
        for name in ("member-accuracy", "member-distances")
    )
    x_adv = advhub.attack("fgsm")(net, x, y, eps=0.1)
    expected_accuracy = (toy_models.predict_labels(net, x_adv.flip(3)) == y).float().mean()
    assert accuracies["means"]["fgsm"][1] == pytest.approx(float(expected_accuracy))
    expected_distance = (net(x).softmax(1) - net(x.flip(3)).softmax(1)).detach().norm(dim=1).mean()
    assert distances["means"]["benign"][0, 1] == pytest.approx(float(expected_distance), 1e-3)


@pytest.mark.parametrize("scope", ["last-layer", "all"])
def test_influence_predicts_leave_one_out_retraining(scope):
    linear_model = pytest.importorskip("sklearn.linear_model")
    pixels, labels = pytest.importorskip("sklearn.datasets").load_digits(n_class=3, return_X_y=True)
    images = pixels.reshape(-1, 1, 8, 8) / 16
    features = np.c_[pixels / 16, np.ones(len(pixels))]
    training_count = 90
    weight_decay = 0.05
    test_index = 200

    def train_classifier(indices):
        classifier = linear_model.LogisticRegression(
            C=1 / (weight_decay * training_count), fit_intercept=False, tol=1e-10, max_iter=999
        )
        return classifier.fit(features[indices], labels[indices])

    def compute_test_loss(classifier):
        return -classifier.predict_log_proba(features[[test_index]])[0, labels[test_index]]

    indices = np.arange(training_count)
    classifier = train_classifier(indices)
    loss_changes = np.array(
        [compute_test_loss(train_classifier(np.delete(indices, index))) for index in indices]
    )
    loss_changes -= compute_test_loss(classifier)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    net[1].weight.data = torch.tensor(classifier.coef_[:, :64]).float()
    net[1].bias.data = torch.tensor(classifier.coef_[:, 64]).float()
    numbers = advhub.diagnose(
        "influence",
        {"a": net},
        (images[[test_index]], labels[[test_index]]),
        train=(images[indices], labels[indices]),
        damping=weight_decay,
        scope=scope,
    ).numbers["a"]
    assert np.corrcoef(numbers["influence"], loss_changes)[0, 1] > 0.98
    assert np.polyfit(loss_changes, numbers["influence"], 1)[0] == pytest.approx(1, abs=0.2)
    assert np.argmax(loss_changes) in numbers["helpful"]


def test_diagnose_cli_adds_figures_to_the_report_of_a_run(cli, photos, tmp_path):
    arguments = ["--model", r"$\bad$=toy:a", "--data", "photos", "--eps", "8/255", "--out", "run"]
    assert cli("transfer", *arguments, "--attack", "fgsm").exit_code == 0
    assert cli("diagnose", "decision-plane(points=9)", "influence", *arguments).exit_code == 0
    assert len(list((tmp_path / "run/diagnostics").glob("*.png"))) == 2
    assert "helps most" in (tmp_path / "run/report.html").read_text()
    cli("report", "run", "--no-images")
    page = (tmp_path / "run/report.html").read_text()
    assert "Classes on the plane" in page
    assert "helps most" not in page
    assert "Unknown layer" in cli("diagnose", "layer-perturbation(layers=nope)", *arguments).stderr
