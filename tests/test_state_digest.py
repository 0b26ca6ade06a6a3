import functools
import importlib
import os
import socket
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from torch import nn

import toy_models
from advhub.state_digest import compute_state_digest

MODEL_SOURCE = """
import dataclasses, enum, functools, logging, os, re, threading
from random import random
import numpy as np, torch

SCALE = 2.0
LOGGER = logging.getLogger("model")

class Mode(enum.Enum):
    FAST = 1
    EXACT = 2

@dataclasses.dataclass
class Settings:
    sigma: float = 0.1
    mode: Mode = Mode.FAST

class ScaledGradient(torch.autograd.Function):
    gamma = 0.5
    @staticmethod
    def forward(ctx, x):
        return x
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ScaledGradient.gamma

@functools.lru_cache
def get_offset():
    return 1

class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(4, 2).bfloat16()
        self.settings = Settings()
        self.names = {"cat", "dog", "bird"}
        self.pattern = re.compile("a+")
        self.lock = threading.Lock()
        self.activation = torch.nn.functional.gelu
        self.table = np.arange(6.0).reshape(2, 3).T
        self.handle = self.linear.register_forward_hook(lambda module, inputs, output: output * 3)

    @torch.no_grad()
    def forward(self, x):
        LOGGER.debug(random())
        return ScaledGradient.apply(self.linear(x)) * SCALE + get_offset() + float(os.getenv("MODEL_BIAS", 0))
"""


def build_model(source=MODEL_SOURCE):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Classifier"]()


@pytest.mark.parametrize(
    ("original_text", "changed_text"),
    [
        ("SCALE = 2.0", "SCALE = 2.5"),
        ("sigma: float = 0.1", "sigma: float = 0.2"),
        ("Mode = Mode.FAST", "Mode = Mode.EXACT"),
        ("gamma = 0.5", "gamma = 0.2"),
        ("return 1", "return 2"),
        ("manual_seed(0)", "manual_seed(1)"),
        ('"bird"', '"fish"'),
        ("functional.gelu", "functional.relu"),
        ("arange(6.0)", "ones(6)"),
        ("output * 3", "output * 4"),
        ("register_forward_hook", "register_full_backward_hook"),
        ("* SCALE +", "* SCALE -"),
    ],
)
def test_state_digest_changes_with_each_part_of_a_module(original_text, changed_text):
    original_digest = compute_state_digest(build_model())
    changed_digest = compute_state_digest(build_model(MODEL_SOURCE.replace(original_text, changed_text)))
    assert None not in (original_digest, changed_digest)
    assert changed_digest != original_digest
    assert compute_state_digest(build_model("\n\n" + MODEL_SOURCE)) == original_digest


def test_state_digest_covers_environment_variables_that_code_reads(monkeypatch):
    model = build_model()
    original_digest = compute_state_digest(model)
    monkeypatch.setenv("MODEL_BIAS", "1")
    assert compute_state_digest(model) != original_digest


def test_state_digest_is_equal_in_processes_with_other_hash_seeds():
    script = textwrap.dedent("""
        import dataclasses
        from advhub.state_digest import compute_state_digest
        @dataclasses.dataclass
        class Settings:
            names: set
        print(compute_state_digest(Settings({"a", "b", "c", ("d", 1)}), lambda name: name in {"x", "y", "z"}))
    """)
    digests = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert [len(digest.strip()) for digest in digests] == [32]


def test_state_digest_returns_to_its_value_when_a_hook_is_removed():
    module = toy_models.make_cnn()
    original_digest = compute_state_digest(module)
    with module[2].register_full_backward_hook(lambda _module, gradients, _outputs: (gradients[0] / 2,)):
        assert compute_state_digest(module) != original_digest
    assert compute_state_digest(module) == original_digest


@pytest.mark.parametrize("to_path", [str, lambda path: path], ids=["str", "Path"])
def test_state_digest_covers_the_contents_of_named_files(tmp_path, to_path):
    path = tmp_path / "weights.npy"
    load_weights = functools.partial(np.load, to_path(path))
    digests = []
    for value in (1, 2, 1):
        np.save(path, np.full(3, value))
        digests.append(compute_state_digest(load_weights))
    assert digests[0] == digests[2] != digests[1]


def test_state_digest_covers_helper_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "digest_helper.py").write_text("SIGMA = 1\n")
    (tmp_path / "digest_lazy_helper.py").write_text("SIGMA = 1\n")
    helper = importlib.import_module("digest_helper")
    del sys.modules["digest_helper"]

    def add_noise(x):
        import digest_lazy_helper

        return x + helper.SIGMA + digest_lazy_helper.SIGMA

    digests = [compute_state_digest(add_noise)]
    helper.SIGMA = 2
    digests.append(compute_state_digest(add_noise))
    (tmp_path / "digest_lazy_helper.py").write_text("SIGMA = 3\n")
    digests.append(compute_state_digest(add_noise))
    assert len(set(digests) - {None}) == 3


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("program_format", ["torchscript", "export"])
def test_state_digest_covers_saved_programs(tmp_path, program_format):
    def compute_digest(module):
        path = tmp_path / "program.pt2"
        if program_format == "torchscript":
            torch.jit.script(module).save(path)
            load_program = functools.partial(torch.jit.load, path)
        else:
            torch.export.save(torch.export.export(module, (torch.zeros(2, 3),)), path)
            load_program = lambda: torch.export.load(path).module()  # noqa: E731
        first_digest, second_digest = (compute_state_digest(load_program()) for _ in range(2))
        assert first_digest == second_digest is not None
        return first_digest

    assert compute_digest(nn.LeakyReLU(0.1)) != compute_digest(nn.LeakyReLU(0.2))


def test_state_digest_is_none_for_unreadable_state():
    with socket.socket() as connection:
        assert compute_state_digest(lambda x: connection.send(x)) is None
    assert compute_state_digest(threading.local()) is None


def test_state_digest_uses_the_callers_description_of_foreign_objects():
    def describe(value):
        return value.sigma if isinstance(value, threading.local) else NotImplemented

    state = threading.local()
    digests = set()
    for state.sigma in (1, 2):
        digests.add(compute_state_digest([state], describe=describe))
    assert len(digests - {None}) == 2
