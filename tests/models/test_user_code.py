"""The helper modules and data files of a `FILE.py:FUNCTION` model."""

import os
import sys
from pathlib import Path

import pytest
import torch

import advhub

MODEL_SOURCE = """
import json, torch
from user_package import user_helper

def build():
    layer = torch.nn.Linear(1, 2)
    torch.nn.init.zeros_(layer.weight)
    layer.bias.data = torch.tensor([user_helper.get_value(), json.load(open("offset.json"))])
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""
FILES = {
    "model.py": MODEL_SOURCE,
    "offset.json": "1.0",
    "scale.txt": "1.0",
    "user_constants.py": "VALUE = 1.0 * float(open('scale.txt').read())\n",
    "user_package/__init__.py": "",
    "user_package/user_helper.py": "from user_constants import VALUE\nget_value = lambda: VALUE * 1.0 + 1\n",
}


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in ("user_constants", "user_package", "user_package.user_helper"):
        sys.modules.pop(name, None)


def write_project(directory=Path()):
    (directory / "user_package").mkdir(parents=True)
    for name, text in FILES.items():
        (directory / name).write_text(text)


def double_value(path):
    """Edit a file without changing its size or modification time, as cached bytecode would miss."""
    status = path.stat()
    path.write_text(path.read_text().replace("1.0", "2.0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def load_logits_and_origin(source="model.py:build"):
    model = advhub.load_model(f"pytorch:{source}", input_range=(0, 1))
    return model(torch.zeros(1, 1, 1, 1))[0].tolist(), model.origin


@pytest.mark.parametrize(
    ("filename", "expected"),
    [
        ("offset.json", [2, 2]),
        ("scale.txt", [3, 1]),
        ("user_constants.py", [3, 1]),
        ("user_package/user_helper.py", [3, 1]),
    ],
)
def test_changed_dependency_changes_the_model_and_its_key(filename, expected):
    write_project()
    logits, origin = load_logits_and_origin()
    helper = sys.modules["user_constants"]
    assert load_logits_and_origin() == (logits, origin)
    assert logits == [2, 1]
    assert sys.modules["user_constants"] is helper
    double_value(Path(filename))
    logits, changed_origin = load_logits_and_origin()
    assert logits == expected
    assert changed_origin not in (origin, None)


def test_helpers_of_the_same_name_belong_to_their_own_file():
    for directory in (Path(), Path("other")):
        write_project(directory)
    double_value(Path("other/user_constants.py"))
    outputs = [
        load_logits_and_origin(f"{name}:build")[0] for name in ("model.py", "other/model.py", "model.py")
    ]
    assert outputs == [[2, 1], [3, 1], [2, 1]]


def test_helper_is_reloaded_after_another_model_reloaded_its_import():
    write_project()
    Path("small.py").write_text("import torch, user_constants\nbuild = lambda: torch.nn.Conv2d(1, 2, 1)\n")
    load_logits_and_origin()
    double_value(Path("user_constants.py"))
    load_logits_and_origin("small.py:build")
    assert load_logits_and_origin()[0] == [3, 1]


def test_key_does_not_depend_on_the_directory(tmp_path, monkeypatch):
    origins = []
    for name in ("first", "second"):
        write_project(tmp_path / name)
        monkeypatch.chdir(tmp_path / name)
        origins.append(load_logits_and_origin()[1])
    assert origins[0] == origins[1]


def test_weights_file_that_is_read_after_loading_is_part_of_the_key():
    Path("lazy.py").write_text("import numpy\npredict = lambda x: numpy.load('scores.npy')\n")
    origins = set()
    for content in (b"old", b"new"):
        Path("scores.npy").write_bytes(content)
        origins.add(advhub.load_model("numpy:lazy.py:predict", input_range=(0, 1)).origin)
    assert len(origins) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pytorch:model.py:biuld", "Did you mean 'build'"),
        ("pytorch:model.py", "model.py:FUNCTION"),
        ("model.py", "pytorch:model.py:FUNCTION"),
        ("model.py:build", "pytorch:model.py:build"),
        ("scale.txt", "does not tell its format"),
        ("user_package", "is a directory"),
        ("link.pt", "symbolic link"),
        ("pytorch:failing.py:build", "division by zero$"),
    ],
)
def test_error_for_an_existing_path_names_the_cause(source, message):
    write_project()
    Path("link.pt").symlink_to("target.pt")
    Path("failing.py").write_text("1 / 0")
    with pytest.raises(advhub.InputError, match=message):
        advhub.load_model(source)
