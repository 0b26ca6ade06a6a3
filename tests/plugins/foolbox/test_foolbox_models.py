"""Foolbox's models in advhub, and advhub's in Foolbox."""

import copy

import pytest

import advhub
import toy_models
from library_helpers import IGNORE_LIBRARY_WARNINGS, assert_same_function

foolbox = pytest.importorskip("advhub_plugins.foolbox._import", exc_type=ImportError).foolbox
pytestmark = IGNORE_LIBRARY_WARNINGS


def test_mixed_ensemble_exports_to_foolbox(net, keras_classifier, x, y):
    exported = advhub.export_model(advhub.ensemble([keras_classifier, net]), "foolbox")
    assert foolbox.accuracy(exported, x.to(exported.device), y.to(exported.device)) == 1


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
@pytest.mark.parametrize("has_wrappers", [False, True])
def test_foolbox_model_loads_with_preprocessing_and_gradient(net, x, framework, has_wrappers):
    if framework == "pytorch":
        module = toy_models.PrePostProcessed(copy.deepcopy(net), before=lambda x: x * 2 + 0.5).eval()
        source = foolbox.PyTorchModel(module, (0, 255), "cpu", {"mean": 127.5, "std": 510})
    else:
        pytest.importorskip("tensorflow")
        source = foolbox.TensorFlowModel(toy_models.make_keras_equivalent(net, size=x.shape[2:]), (0, 255))
    if has_wrappers:
        source = foolbox.models.ExpectationOverTransformationWrapper(source, 2).transform_bounds((-1, 1))
    model = advhub.load_model(source)
    assert model.framework == framework
    assert_same_function(model, net, x)
