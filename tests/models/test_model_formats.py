"""One network in every format, and what each refuses."""

import json
import pickle
from importlib.util import find_spec
from zipfile import ZipFile

import pytest
import torch
from safetensors.torch import save_file

import advhub
import toy_models

keras = pytest.importorskip("advhub_plugins.tensorflow.runtime", exc_type=ImportError).keras
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
UNIT_RANGE = "input_range=(0, 1)"
BYTE_RANGE = "input_range=(0, 255)"
FACTORIES = """
import toy_models
pytorch = lambda: toy_models.make_cnn(seed=9)
tensorflow = lambda: toy_models.make_keras_equivalent(toy_models.make_cnn(seed=9))
numpy = lambda x: toy_models.make_cnn()(toy_models.torch.tensor(x)).softmax(1).detach().numpy()

def jax(x):
    return toy_models.make_jax_equivalent(toy_models.make_cnn())(x)
"""
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # gone from torch 2.16
FORMATS = [
    f"pytorch:nets.py:pytorch(weights='flat.pt', {UNIT_RANGE})",
    f"pytorch:nets.py:pytorch(weights='nested.ckpt', {UNIT_RANGE})",
    f"pytorch:nets.py:pytorch(weights='net.safetensors', {UNIT_RANGE})",
    f"whole (1).pt(trusted=true, {UNIT_RANGE})",
    pytest.param(
        f"torchscript:script.pt(trusted=true, {UNIT_RANGE})",
        marks=pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="no TorchScript"),
    ),
    f"fixed.pt2(trusted=true, {UNIT_RANGE})",
    f"pt2:free.pt2(trusted=true, {UNIT_RANGE})",
    f"net.keras({BYTE_RANGE})",
    f"keras:net.h5({BYTE_RANGE})",
    f"saved(trusted=true, {BYTE_RANGE})",
    f"tensorflow:nets.py:tensorflow(weights='net.weights.h5', {BYTE_RANGE})",
    f"jax:nets.py:jax({UNIT_RANGE})",
    f"net.onnx({UNIT_RANGE})",
    f"numpy:nets.py:numpy({UNIT_RANGE})",
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, net, x):
    directory = tmp_path_factory.mktemp("models")
    state = net.state_dict()
    (directory / "nets.py").write_text(FACTORIES)
    torch.save(state, directory / "flat.pt")
    torch.save(
        {
            "epoch": 3,
            "optimizer": {"lr": 1},
            "state_dict": {f"module.{name}": value for name, value in state.items()},
        },
        directory / "nested.ckpt",
    )
    save_file(state, directory / "net.safetensors")
    torch.save(net, directory / "whole (1).pt")
    if HAS_TORCHSCRIPT:
        torch.jit.trace(net, x).save(directory / "script.pt")
    else:
        with ZipFile(directory / "script.pt", "w") as archive:
            archive.writestr("script/constants.pkl", "")
    torch.export.save(torch.export.export(net, (x[:3].clone(),)), directory / "fixed.pt2")
    torch.export.save(
        torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), directory / "free.pt2"
    )
    torch.export.save(torch.export.export(toy_models.make_cnn().train(), (x,)), directory / "training.pt2")
    if find_spec("onnxscript"):
        torch.onnx.export(net, (x[:3].clone(),), directory / "net.onnx", verbose=False)
    keras_model = toy_models.make_keras_equivalent(net, "softmax", x.shape[2:])
    keras_model.save(directory / "net.keras")
    keras_model.save(directory / "net.h5")
    keras_model.save_weights(directory / "net.weights.h5")
    keras_model.export(directory / "saved", verbose=False)
    lambda_model = keras.Sequential(
        [keras.Input((20, 28, 3)), keras.layers.Lambda(lambda x: x * 1, (20, 28, 3)), keras_model]
    )
    lambda_model.save(directory / "lambda.keras")
    lambda_model.save(directory / "lambda.h5")
    return directory


@pytest.fixture(autouse=True)
def working_directory(model_directory, monkeypatch):
    monkeypatch.chdir(model_directory)


@pytest.mark.parametrize("source", FORMATS)
def test_every_format_gives_the_same_results(net, x, y, source):
    if "jax:" in source or "onnx" in source:
        pytest.importorskip("jax" if "jax:" in source else "onnxruntime")
    model = advhub.load_model(source, device="cpu")
    torch.testing.assert_close(model(x[:7]).softmax(1), net(x[:7]).softmax(1), atol=1e-4, rtol=0)
    sources = ["a"] if model.framework in ("onnx", "numpy") else ["a", "b"]
    run = advhub.transfer(
        {"a": net, "b": model}, (x, y), sources=sources, attacks="bim", eps=0.03, progress=False
    )
    assert run.records.groupby("image").prediction.nunique().max() == 1
    if len(sources) == 1:
        with pytest.raises(advhub.InputError, match="no gradient"):
            advhub.attack("fgsm")(advhub.ensemble([net, model]), x, y, eps=0.1)
    if "nets.py" not in source:  # as a worker on another machine gets it
        assert torch.equal(pickle.loads(pickle.dumps(model))(x[:7]), model(x[:7]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *(
            (f"{name}({UNIT_RANGE})", "trusted=True")
            for name in ("whole (1).pt", "script.pt", "fixed.pt2", "saved", "lambda.keras", "lambda.h5")
        ),
        *(
            (name, "input_range")
            for name in (
                "net.keras",
                "net.onnx",
                "fixed.pt2(trusted=true)",
                "pytorch:nets.py:pytorch(weights='flat.pt')",
            )
        ),
        ("flat.pt", "no architecture"),
        ("net.weights.h5", "no architecture"),
        ("gone.keras", "does not exist"),
        ("training.pt2(trusted=true)", "training mode"),
        ("torchvision:resnet18(weights='flat.pt')", "does not fit"),
        ("keras-applications:ResNet5", "Did you mean 'ResNet50'"),
    ],
)
def test_load_model_refusal_names_the_cause(source, message):
    with pytest.raises(advhub.InputError, match=message):
        advhub.load_model(source)


def test_torch_without_torchscript_is_named_as_the_cause(monkeypatch):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    with pytest.raises(advhub.InputError, match="no longer reads"):
        advhub.load_model(f"script.pt(trusted=true, {UNIT_RANGE})")


def test_model_paths_are_relative_to_the_experiment_file(model_directory, photos):
    models = {
        "a": f"pytorch:nets.py:pytorch(weights='nested.ckpt', {UNIT_RANGE})",
        "b": {"source": "saved", "trusted": True, "input_range": [0, 255]},
        "c": f"net.keras({BYTE_RANGE})",
    }
    (model_directory / "experiment.yaml").write_text(
        json.dumps({"models": models, "data": str(photos), "eps": 0.1, "attacks": "fgsm", "sources": "a"})
    )
    assert (
        advhub.run(model_directory / "experiment.yaml", progress=False).results.clean_accuracy.tolist()
        == [1] * 3
    )
