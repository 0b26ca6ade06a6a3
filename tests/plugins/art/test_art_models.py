"""ART's estimators as models, against their own `predict`, and models as estimators."""

import numpy as np
import pytest
import torch
from torch import nn

import advhub
import toy_models
from library_helpers import assert_same_function, make_art_estimator

art = pytest.importorskip("advhub_plugins.art._import", exc_type=ImportError).art
pytestmark = pytest.mark.filterwarnings("ignore")
MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)


def test_mixed_ensemble_exports_to_art(net, keras_classifier, x, y):
    exported = advhub.export_model(advhub.ensemble([keras_classifier, net]), "art", input_shape=x.shape[1:])
    assert toy_models.compute_relative_error(torch.tensor(exported.predict(x.numpy())), net(x)) < 1e-4
    actual, expected = (
        torch.tensor(estimator.loss_gradient(x.numpy(), np.eye(5)[y]))
        for estimator in (exported, make_art_estimator(net, x.shape[1:]))
    )
    assert toy_models.compute_relative_error(actual, expected) < 1e-3


def test_pytorch_estimator_loads_with_its_preprocessing(net, x):
    module = toy_models.PrePostProcessed(net, before=lambda x: x * 2 + 0.5)
    estimator = make_art_estimator(module, x.shape[1:], clip_values=(0, 255), preprocessing=(127.5, 510.0))
    assert_same_function(advhub.load_model(estimator), net, x)


def test_tensorflow_estimator_loads_channels_last(net, x):
    pytest.importorskip("tensorflow")
    keras_model = toy_models.make_keras_equivalent(net, size=x.shape[2:])
    classifier_class = art.estimators.classification.TensorFlowV2Classifier
    estimator = classifier_class(keras_model, 5, (*x.shape[2:], 3), clip_values=(0, 255))
    assert_same_function(advhub.load_model(estimator), net, x)


@pytest.mark.parametrize("bound_shape", ["vector", "column", "image", "mean image"])
def test_clip_values_are_black_and_white_in_each_channel(net, x, bound_shape):
    mean = x.mean(0).numpy() if bound_shape == "mean image" else MEAN
    bounds = [(value - mean) / STD for value in (0, 1)]
    if bound_shape == "vector":
        bounds = [bound.ravel() for bound in bounds]
    elif bound_shape == "image":
        bounds = [np.broadcast_to(bound, x.shape[1:]).copy() for bound in bounds]
    estimator = make_art_estimator(net, x.shape[1:], clip_values=tuple(bounds))
    expected = estimator.predict((x.numpy() - mean) / STD)
    np.testing.assert_allclose(advhub.load_model(estimator)(x), expected, atol=1e-3)


def test_clip_values_of_a_dataset_need_input_range(net, x):
    estimator = make_art_estimator(net, x.shape[1:], clip_values=(x.amin(0).numpy(), x.amax(0).numpy()))
    with pytest.raises(advhub.InputError, match="input_range"):
        advhub.load_model(estimator)
    assert_same_function(advhub.load_model(estimator, input_range=(0, 1)), net, x)


def test_estimator_subclass_answers_with_its_own_predict(net, x):
    class ReversedClassifier(art.estimators.classification.PyTorchClassifier):
        def predict(self, x, **arguments):
            return super().predict(x, **arguments)[:, ::-1]

    estimator = ReversedClassifier(
        net, nn.CrossEntropyLoss(), x.shape[1:], 5, clip_values=(0, 1), device_type="cpu"
    )
    np.testing.assert_allclose(advhub.load_model(estimator)(x), estimator.predict(x.numpy()), atol=1e-5)


def test_estimator_with_flat_input_has_a_gradient():
    module, x, _ = toy_models.make_linear_problem(toy_models.CLASSES)
    assert_same_function(advhub.load_model(make_art_estimator(module[1], (48,))), module, x)


def test_hugging_face_estimator_applies_its_processor():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    module = transformers.ResNetForImageClassification(config).eval()
    estimator = art.estimators.classification.HuggingFaceClassifierPyTorch(
        module,
        nn.CrossEntropyLoss(),
        (3, 20, 28),
        3,
        clip_values=(0, 1),
        processor=lambda x: x * 4 - 2,
        device_type="cpu",
    )
    assert_same_function(advhub.load_model(estimator), lambda x: module(x * 4 - 2), toy_models.make_images(3))


@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_regression_has_the_gradient_of_its_predict(class_count):
    linear_model = pytest.importorskip("sklearn.linear_model")
    _, x, y = toy_models.make_linear_problem(class_count)
    fitted = linear_model.LogisticRegression(C=100).fit(x.flatten(1).numpy(), np.array(["a", "b", "c"])[y])
    estimator = art.estimators.classification.SklearnClassifier(fitted, clip_values=(0, 1))
    model = advhub.load_model(estimator)
    np.testing.assert_allclose(model(x).softmax(1), estimator.predict(x.flatten(1).numpy()), atol=1e-5)
    assert model.classes == ("a", "b", "c")[:class_count]

    def compute_log_probabilities(x):
        scores = x.flatten(1) @ torch.tensor(fitted.coef_.T).float() + torch.tensor(fitted.intercept_).float()
        return nn.functional.pad(scores, (class_count - scores.shape[1], 0)).log_softmax(1)

    assert_same_function(model, compute_log_probabilities, x)


def test_decision_tree_is_a_target_without_gradient():
    tree = pytest.importorskip("sklearn.tree")
    _, x, y = toy_models.make_linear_problem(3)
    fitted = tree.DecisionTreeClassifier(random_state=0).fit(x.flatten(1).numpy(), y)
    model = advhub.load_model(art.estimators.classification.SklearnClassifier(fitted, clip_values=(0, 1)))
    assert torch.equal(model(x).argmax(1), y)
    assert not model.has_gradient(x)


def test_randomized_smoothing_votes_abstains_and_guides_attacks():
    module, x, _ = toy_models.make_linear_problem(3, 12)
    smoothing = art.estimators.certification.randomized_smoothing.PyTorchRandomizedSmoothing
    estimator = smoothing(
        module, nn.CrossEntropyLoss(), (3, 4, 4), 3, clip_values=(0, 1), scale=0.01, device_type="cpu"
    )
    model = advhub.load_model(estimator)
    assert model.is_random(x)
    with advhub.seeding.fork_seeded_rng("vote"):
        expected = estimator.predict(x.numpy())
    with advhub.seeding.fork_seeded_rng("vote"):
        logits, alarm = model.screen(x)
    has_answer = expected.any(1)
    assert 0 < has_answer.sum() < len(x)
    assert (alarm <= 0).tolist() == has_answer.tolist()
    np.testing.assert_allclose(logits.softmax(1)[has_answer], expected[has_answer], atol=1e-6)
    y = toy_models.predict_labels(module, x)
    run = advhub.transfer(
        {"smoothed": model}, (x, y), attacks="bim", eps=0.1, progress=False, check_accuracy=False
    )
    assert run.results.robust_accuracy.item() == 0 < run.results.clean_accuracy.item()
