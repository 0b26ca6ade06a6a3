"""Transform ensembles and detectors."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import entropy
from torch import nn

import advhub
import toy_models
from advhub.criteria import Criterion
from advhub.defenses import find_detectors
from advhub.report.tables import build_detector_tables
from advhub_plugins.detectors import train_members
from advhub_plugins.detectors.distance_detector import compute_distance_matrices
from advhub_plugins.detectors.transform_ensemble import combine_logits
from defense_helpers import import_keras

sklearn_metrics = pytest.importorskip("sklearn.metrics")

MEMBERS = [toy_models.make_cnn(drift=drift) for drift in (0.1, 0.3)]
RUN_OPTIONS = {"eps": 0.1, "attacks": "fgsm", "progress": False}


@pytest.mark.parametrize(
    ("strategy", "expected_class"),
    [("majority", 0), ("top-2", 1), ("mean-probability", 2), ("mean-logit", 1)],
)
def test_combine_logits_follows_each_strategy(strategy, expected_class):
    probabilities = torch.tensor([[0.4, 0.35, 0.25]] * 3 + [[1e-3, 0.01, 0.989]] * 2 + [[0.01, 0.99, 1e-6]])
    assert combine_logits(probabilities.log()[:, None], strategy).argmax() == expected_class


def test_combine_logits_breaks_ties_by_confidence_and_samples_members_uniformly():
    member_logits = torch.tensor([[[2.0, 0]], [[0, 3.0]]])
    assert combine_logits(member_logits, "majority").argmax() == 1
    torch.manual_seed(0)
    predictions = combine_logits(member_logits.expand(-1, 400, -1), "random").argmax(1)
    assert predictions.float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("distance", "metric"),
    [
        ("l2", "euclidean"),
        ("cosine", "cosine"),
        ("correlation", "correlation"),
        ("entropy", lambda p, q: abs(entropy(p) - entropy(q))),
        ("kl", lambda p, q: (entropy(p, q) + entropy(q, p)) / 2),
    ],
)
def test_distance_matrices_match_scipy(distance, metric):
    member_logits = torch.randn(4, 3, 6, generator=torch.Generator().manual_seed(0))
    probabilities = member_logits[:, 1].softmax(1).numpy()
    expected = cdist(probabilities, probabilities, metric)
    np.testing.assert_allclose(compute_distance_matrices(member_logits, distance)[1], expected, atol=1e-5)


@pytest.mark.parametrize(("share", "min_vote_count"), [(2 / 3, 2), (1, 3), (0.75, 3)])
def test_vote_detector_rejects_below_its_share_and_answers_by_majority(net, x, share, min_vote_count):
    votes = torch.stack([toy_models.predict_labels(member, x) for member in (net, *MEMBERS)])
    majority = votes.mode(0).values
    vote_counts = (votes == majority).sum(0)
    logits, alarm = advhub.defend(net, "vote-detector", members=MEMBERS, share=share).screen(x)
    assert (alarm > 0).tolist() == (vote_counts < min_vote_count).tolist()
    assert torch.equal(logits.argmax(1)[vote_counts > 1], majority[vote_counts > 1])
    assert 0 < (vote_counts < 3).sum() < len(x)


@pytest.mark.parametrize("name", ["vote-detector", "distance-detector", "stacked-detector"])
def test_calibrated_detector_meets_its_rate_and_survives_saving(net, name, tmp_path):
    options = {"members": MEMBERS, "false_alarms": 0.1}
    path = tmp_path / "fitted.npz"
    detector = advhub.defend(net, name, **options).fit(toy_models.make_images(600, seed=1), eps=0.1)
    new_images = toy_models.make_images(1000, seed=2)
    alarm = detector.screen(new_images).alarm
    assert (alarm > 0).float().mean() == pytest.approx(0.1, abs=0.04)
    detector.save(path)
    assert torch.equal(advhub.defend(net, name, fitted=path, **options).screen(new_images).alarm, alarm)
    with pytest.raises(advhub.InputError, match="another model"):
        advhub.defend(toy_models.make_cnn(1), name, fitted=path, **options)
    with pytest.raises(advhub.InputError, match="other settings"):
        advhub.defend(net, "vote-detector", fitted=path, members=MEMBERS)


def test_saved_detector_is_refused_for_a_model_that_differs_only_on_smooth_images(net, x, tmp_path):
    def invert_smooth_images(images):
        is_smooth = images.diff(dim=3).abs().mean((1, 2, 3), keepdim=True) < 0.2
        return torch.where(is_smooth, 1 - images, images)

    advhub.defend(net, "distance-detector", members=MEMBERS).fit(x).save(tmp_path / "fitted.npz")
    other_model = toy_models.PrePostProcessed(net, invert_smooth_images)
    with pytest.raises(advhub.InputError, match="another model"):
        advhub.defend(other_model, "distance-detector", members=MEMBERS, fitted=tmp_path / "fitted.npz")


def test_saved_detector_contains_no_image(net, x, tmp_path):
    advhub.defend(net, "distance-detector", members=MEMBERS).fit(x).save(tmp_path / "fitted.npz")
    with np.load(tmp_path / "fitted.npz") as arrays:
        assert sum(array.size for array in arrays.values()) < x[0].numel()


def test_detector_alarm_passes_through_every_wrapper(net, x):
    detector = advhub.defend(net, "distance-detector", members=MEMBERS, false_alarms=0.3).fit(x)
    alarm = detector.screen(x).alarm
    flipped_alarm = detector.screen(x.flip(3)).alarm
    voting_model = advhub.defend(net, "transform-ensemble", members=detector)
    for model, expected in (
        (advhub.defend(detector, "flip"), flipped_alarm),
        (advhub.defend(detector, "transform-ensemble", transforms="flip"), alarm.maximum(flipped_alarm)),
        (advhub.defend(detector, "transform-ensemble", members=MEMBERS, own=False), alarm),
        (voting_model, alarm),
        (next(iter(voting_model.get_surrogates(x).values())), alarm),
        (advhub.defend(advhub.ensemble([net, detector]), "png"), alarm),
    ):
        assert model.has_detector
        assert torch.equal(model.screen(x).alarm > 0, expected > 0)
    vote_detector = advhub.defend(net, "vote-detector", members=detector, share=0.1)  # it rejects nothing
    assert torch.equal(vote_detector.screen(x).alarm > 0, alarm > 0)
    assert 0 < (alarm > 0).sum() < len(x)


def test_fit_and_save_reach_a_detector_in_a_member(net, x, tmp_path):
    def create_ensemble(**options):
        return advhub.defend(net, "transform-ensemble", transforms="distance-detector", **options)

    ensemble = create_ensemble().fit(x)
    ensemble.save(tmp_path / "fitted.npz")
    expected = advhub.defend(net, "distance-detector").fit(x).screen(x).alarm
    assert [detector.fitted for detector in find_detectors(ensemble)] == [True]
    torch.testing.assert_close(create_ensemble(fitted=tmp_path / "fitted.npz").screen(x).alarm, expected)


@pytest.mark.parametrize("defense", ["distance-detector", "flip+distance-detector"])
def test_run_refuses_a_detector_fitted_on_the_evaluated_images(net, x, y, defense):
    with pytest.raises(advhub.InputError, match="fitted on 40 of the"):
        advhub.transfer(
            {"a": advhub.defend(net, defense).fit(x)}, (x, y), check_accuracy=False, **RUN_OPTIONS
        )


def test_run_calibrates_on_images_apart_from_the_evaluated_ones(net, x, y):
    with pytest.raises(advhub.InputError, match="evaluated"):
        advhub.transfer({"a": net}, (x, y), defenses="distance-detector", calibration=(x, y), **RUN_OPTIONS)
    with pytest.warns(UserWarning, match="first 20 images"):
        run = advhub.transfer({"a": net}, (x, y), defenses="distance-detector", **RUN_OPTIONS)
    assert set(run.results.images) == {20}


def test_detector_requires_fitting_on_enough_images(net, x):
    with pytest.raises(advhub.InputError, match="not fitted"):
        advhub.defend(net, "distance-detector")(x)
    with pytest.raises(advhub.InputError, match="at least 99"):
        advhub.defend(net, "distance-detector(false_alarms=0.01)").fit(x)


def test_run_reports_detection_metrics_that_match_its_records(net):
    x = toy_models.make_images(260)
    y = toy_models.predict_labels(net, x)
    defenses = [f"stacked-detector(attack={name})" for name in ("fgsm", "bim")]
    run = advhub.transfer(
        {"a": net}, (x, y), limit=60, eps=0.1, attacks=["fgsm", "bim"], defenses=defenses, progress=False
    )
    row = run.results.iloc[-1]
    records = run.records[(run.records.case == row.case) & (run.records.defense == row.defense)]
    is_rejected = records.alarm > 0
    is_wrong = records.prediction != records.label
    assert row.detection_rate == is_rejected.mean()
    assert row.false_alarms == (records.clean_alarm > 0).mean()
    assert row.detected_or_correct == (is_rejected | ~is_wrong).mean()
    expected_auc = sklearn_metrics.roc_auc_score([0] * 60 + [1] * 60, [*records.clean_alarm, *records.alarm])
    assert row.roc_auc == pytest.approx(expected_auc)
    assert row.roc_auc > 0.8
    assert row.successes == (is_wrong & ~is_rejected & (records.clean_alarm <= 0)).sum()
    cross_table = build_detector_tables(run)[-1]
    assert cross_table.columns[1:] == ["fgsm", "bim"]
    assert [len(cells) for cells in cross_table.rows] == [3, 3]
    assert cross_table.rows[1][2].text == f"{row.detection_rate:.0%}"


def test_adaptive_attacks_evade_a_bi_model_detector(net, x, y):
    import_keras()
    keras_model = toy_models.make_keras_equivalent(toy_models.make_cnn(drift=0.3))
    detector = advhub.defend(
        net, "stacked-detector", members=advhub.load_model(keras_model, input_range=(0, 255))
    )
    detector.fit(toy_models.make_images(300, seed=1), eps=0.2)
    for name, min_rate, max_rate in (("fgsm", 0, 0.5), ("orthogonal-pgd", 0.8, 1), ("auto-whitebox", 0.9, 1)):
        logits, alarm = detector.screen(
            advhub.attack(name)(net if name == "fgsm" else detector, x, y, eps=0.2)
        )
        assert min_rate <= Criterion(y).is_satisfied(logits.argmax(1), alarm).float().mean() <= max_rate, name


def create_torch_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 2))


def create_keras_classifier():
    keras = import_keras()
    layers = [
        keras.Input((4, 4, 3)),
        keras.layers.Flatten(),
        keras.layers.Dense(2, kernel_initializer="zeros"),
    ]
    return keras.Sequential(layers)


@pytest.mark.parametrize("create_classifier", [create_torch_classifier, create_keras_classifier])
def test_train_members_trains_on_the_transformed_images(create_classifier):
    x = torch.rand(600, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, :, 0].sum((1, 2)) > x[:, :, 3].sum((1, 2))).long()
    (member,) = train_members(
        create_classifier, ["flip(direction=vertical)"], x, y, epochs=12, learning_rate=0.05
    )
    assert (toy_models.predict_labels(member, x) == y).float().mean() > 0.9
    assert (toy_models.predict_labels(member.bare, x) == y).float().mean() < 0.2
