"""Checkpoints as training libraries write them."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

import advhub
import toy_models

RAW = toy_models.make_cnn(1)
AVERAGED = toy_models.make_cnn(2)
X = toy_models.make_images(2, (8, 8))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add_prefix(prefix, module):
    return {prefix + name: value for name, value in module.state_dict().items()}


def load_file(filename="last.pt", factory="toy_models:make_cnn", **options):
    return advhub.load_model(
        f"pytorch:{factory}", weights=filename, input_range=(0, 1), device="cpu", **options
    )


def load_checkpoint(checkpoint, **options):
    torch.save(checkpoint, "last.pt")
    return load_file(**options)


def get_weights_key(model):
    return {decision.setting: decision.value for decision in model.get_decisions()}.get("weights_key")


@pytest.mark.parametrize(
    "keys",
    [("state_dict", "state_dict_ema"), ("model", "model_ema"), ("state_dict", "model"), ("model", "best")],
)
def test_checkpoint_entry_is_the_one_that_timm_loads(keys):
    timm = pytest.importorskip("timm")
    metadata = {
        "epoch": 3,
        "args": argparse.Namespace(lr=0.1),
        "optimizer": torch.optim.Adam(RAW.parameters()).state_dict(),
    }
    model = load_checkpoint(metadata | {keys[0]: RAW.state_dict(), keys[1]: add_prefix("module.", AVERAGED)})
    expected = toy_models.make_cnn()
    timm.models.load_checkpoint(expected, "last.pt")
    torch.testing.assert_close(model(X), expected(X))
    assert get_weights_key(model) == (keys[1] if "ema" in keys[1] else keys[0])
    torch.testing.assert_close(load_file(weights_key=keys[0])(X), RAW(X))


LIGHTNING = {"pytorch-lightning_version": "2.5.0", "hyper_parameters": {"root": Path("data")}}
TRAINING_STATE = {"criterion.weight": torch.ones(5), "val_acc.total": torch.tensor(3)}


@pytest.mark.parametrize(
    ("checkpoint", "key"),
    [
        (
            {
                "model": RAW.state_dict(),
                "model_ema": torch.optim.swa_utils.AveragedModel(AVERAGED).state_dict(),
            },
            "model_ema",
        ),
        ({"model_state_dict": RAW.state_dict(), "ema_state_dict": AVERAGED.state_dict()}, "ema_state_dict"),
        (
            {"state_dict": AVERAGED.state_dict(), "state_dict_ema": None, "best": np.float64(0.9)},
            "state_dict",
        ),
        (
            {"state_dict": AVERAGED.state_dict(), "ema_state_dict": RAW.state_dict(), "message_hub": {}},
            "state_dict",
        ),
        (
            LIGHTNING | {"state_dict": add_prefix("backbone._orig_mod.", AVERAGED) | TRAINING_STATE},
            "state_dict.backbone",
        ),
        (
            LIGHTNING
            | {"state_dict": AVERAGED.state_dict() | TRAINING_STATE, "current_model_state": RAW.state_dict()},
            "state_dict",
        ),
        ({"a": AVERAGED.state_dict(), "b": AVERAGED.state_dict(), "history": np.ones(3)}, "a"),
        (AVERAGED.state_dict() | {"epoch": 3, "best_acc": torch.tensor(0.9)}, None),
        ({name.replace("0.", "0.module."): value for name, value in AVERAGED.state_dict().items()}, None),
    ],
)
def test_checkpoint_layout_gives_the_evaluated_weights(checkpoint, key):
    model = load_checkpoint(checkpoint)
    torch.testing.assert_close(model(X), AVERAGED(X))
    assert get_weights_key(model) == key


NAMES = st.lists(
    st.sampled_from(["module", "_orig_mod", "model", "net", "encoder", "state_dict"]), max_size=3
)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(nesting=NAMES, prefixes=NAMES)
def test_weights_are_found_under_any_keys_and_prefixes(nesting, prefixes):
    checkpoint = add_prefix("".join(f"{name}." for name in prefixes), AVERAGED)
    for key in nesting:
        checkpoint = {key: checkpoint, "step": torch.tensor(7)}
    model = load_checkpoint(checkpoint)
    torch.testing.assert_close(model(X), AVERAGED(X))
    torch.testing.assert_close(load_file(weights_key=get_weights_key(model))(X), AVERAGED(X))


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        (
            {"student": RAW.state_dict(), "teacher": AVERAGED.state_dict()},
            {},
            "'student', 'teacher'.*weights_key=",
        ),
        (
            LIGHTNING | {"state_dict": add_prefix("model.", RAW) | add_prefix("ema.", AVERAGED)},
            {},
            "'state_dict.ema'",
        ),
        (
            {"model": RAW.state_dict(), "ema": dict(AVERAGED.named_parameters())},
            {},
            "running_mean.*choose 'model'",
        ),
        ({"model": RAW.state_dict()}, {"weights_key": "ema"}, "weights_key='ema'.*'model'"),
        (RAW.state_dict() | {"9.weight": torch.ones(2)}, {}, "the module has no '9.weight'"),
        (add_prefix("body.", RAW) | {"head.weight": torch.ones(2)}, {}, "'head.weight'.*weights_key='body'"),
        (toy_models.make_cnn(classes=7).state_dict(), {}, "size mismatch for 8.weight"),
        ({f"layer{index}.weight": torch.ones(1) for index in range(500)}, {}, "and 497 more"),
    ],
)
def test_unfit_checkpoint_names_the_cause(checkpoint, options, message):
    with pytest.raises(advhub.InputError, match=message) as error:
        load_checkpoint(checkpoint, **options)
    assert len(str(error.value)) < 600


def test_report_names_the_checkpoint_entry():
    model = load_checkpoint({"state_dict": RAW.state_dict(), "state_dict_ema": AVERAGED.state_dict()})
    data = (X, toy_models.predict_labels(AVERAGED, X))
    advhub.transfer({"a": model}, data, attacks="fgsm", eps=0.1, out="run", progress=False)
    assert "state_dict_ema" in Path("run/report.html").read_text()


def test_pickled_module_gets_the_moving_average_beside_it():
    torch.save({"model": RAW, "ema": AVERAGED, "criterion": nn.CrossEntropyLoss()}, "whole.pt")
    for options, expected in (({}, AVERAGED), ({"weights_key": "model"}, RAW)):
        model = advhub.load_model("whole.pt", trusted=True, input_range=(0, 1), device="cpu", **options)
        torch.testing.assert_close(model(X), expected(X))


def test_safetensors_file_loads_tied_weights_whatever_its_suffix():
    Path("tied.py").write_text(
        "from torch import nn\ndef build():\n    layer = nn.Conv2d(3, 3, 1)\n"
        "    return nn.Sequential(layer, layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
    )
    module = advhub.models.import_object("tied.py:build")()
    save_model(module, "tied.bin")
    torch.testing.assert_close(load_file("tied.bin", "tied.py:build")(X), module(X))


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("created"),)


def test_untrusted_pickle_runs_no_code():
    with pytest.raises(advhub.InputError, match="trusted=True"):
        load_checkpoint({"state_dict": RAW.state_dict(), "hook": CreatesFileWhenUnpickled()})
    assert not Path("created").exists()


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:2000], "interrupted"),
        (gzip.compress, "decompress"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: b"<!DOCTYPE html><html>", "web page"),
        (lambda content: b"\x89HDF\r\n\x1a\n\0\0", "not written by torch.save"),
    ],
)
def test_unreadable_weights_file_names_the_cause(alter, message):
    torch.save(RAW.state_dict(), "last.pt")
    Path("last.pt").write_bytes(alter(Path("last.pt").read_bytes()))
    with pytest.raises(advhub.InputError, match=message) as error:
        load_file()
    assert not any(word in str(error.value) for word in ("trusted", "network", "not exist", "damaged"))


def test_truncated_safetensors_file_names_the_reader():
    save_file(RAW.state_dict(), "last.safetensors")
    Path("last.safetensors").write_bytes(Path("last.safetensors").read_bytes()[:-9])
    with pytest.raises(advhub.InputError, match="safetensors cannot read"):
        load_file("last.safetensors")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "dimension",
    [torch.export.Dim("n", max=6), torch.export.Dim("n", min=4, max=6), 2 * torch.export.Dim("n", max=4)],
)
def test_exported_program_takes_any_batch_size(dimension):
    module, x, _ = toy_models.make_linear_problem(3)
    program = torch.export.export(module.eval(), (x[:4].clone(),), dynamic_shapes=({0: dimension},))
    torch.export.save(program, "linear.pt2")
    model = advhub.load_model("linear.pt2", trusted=True, input_range=(0, 1))
    for count in (1, 3, 5, 13):
        torch.testing.assert_close(model(x[:count]), module(x[:count]))
    torch.testing.assert_close(toy_models.compute_gradient(model, x), toy_models.compute_gradient(module, x))
