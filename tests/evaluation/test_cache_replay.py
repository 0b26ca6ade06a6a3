"""After any change to a finished run's inputs, a rerun equals a fresh run.

Environment variables stand for state that no cache key can see, such as that of a remote model.
"""

import os
import random
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import advhub
import toy_models
from advhub.evaluation.protocols import audit
from advhub.results.status import read_run_status
from evaluation_helpers import interrupt_attack_at, record_attack_calls, run_transfer, skip_report

DEFENSE_PLUGIN = """
    def build_defense(gain_file: str):
        import numpy, replay_plugin_helper
        gain = float(numpy.load(gain_file))
        return lambda x: replay_plugin_helper.adjust(x * gain)
    advhub_defenses = hookimpl(lambda: [Entry("dimmer", "replay_plugin:build_defense")])
"""


def get_hidden_value(name):
    return float(os.environ.get(f"REPLAY_TEST_{name}", 0))


class ConfigurableModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toy_models.make_cnn()
        self.contrast = 1.0
        self.backward_flip = 0.0

    def forward(self, x):
        flip = self.backward_flip + get_hidden_value("BACKWARD")  # changes the gradient, but no output
        x = x + flip * (x.flip(3) - x.flip(3).detach())
        if get_hidden_value("NOISE"):
            x = x + get_hidden_value("NOISE") * torch.randn_like(x)
        logits = self.net(x * self.contrast) * (1 + get_hidden_value("SCALE"))
        # Smooth clean images are far below this threshold, and adversarial ones above it.
        roughness = x.diff(n=2, dim=3).abs().mean((1, 2, 3))[:, None]
        shift = get_hidden_value("SHIFT") + get_hidden_value("ADVERSARIAL") * (roughness > 0.006)
        return logits + shift * torch.arange(logits.shape[1], device=x.device)


@pytest.fixture(autouse=True)
def _without_report(monkeypatch):
    skip_report(monkeypatch)


def assert_runs_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.records, expected.records, check_dtype=False)
    pd.testing.assert_frame_equal(actual.checks, expected.checks)
    stored_records = advhub.open_run(actual.output_directory).records
    assert stored_records.prediction.tolist() == expected.records.prediction.tolist()


def test_rerun_equals_fresh_run_after_each_mutation(install, tmp_path, monkeypatch, x, y):
    rng = random.Random(0)
    install("replay_plugin", DEFENSE_PLUGIN)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = ConfigurableModule()
    images = x[:24].clone()
    labels = y[:24].clone()
    gain_path = tmp_path / "gain.npy"

    def write_helper(offset):
        (tmp_path / "site/replay_plugin_helper.py").write_text(f"def adjust(x):\n    return x + {offset}\n")
        sys.modules.pop("replay_plugin_helper", None)  # as in a new process

    def run_experiment(directory):
        settings = {"attacks": "pgd(steps=3)", "defenses": f"dimmer(gain_file={str(gain_path)!r})"}
        return run_transfer({"a": module}, (images, labels), out=directory, check_accuracy=False, **settings)

    mutations = {
        "weights": lambda: module.net[-1].bias.data[rng.randrange(toy_models.CLASSES)].add_(2),
        "attribute": lambda: setattr(module, "contrast", rng.uniform(0.7, 0.8)),
        "backward attribute": lambda: setattr(module, "backward_flip", rng.uniform(-4, -3)),
        "hook": lambda: module.net.register_forward_hook(lambda module, inputs, logits: logits.roll(1, 1)),
        "file": lambda: np.save(gain_path, rng.uniform(0.3, 0.5)),
        "plugin code": lambda: write_helper(rng.uniform(0.3, 0.4)),
        "data": lambda: images[rng.randrange(len(images))].copy_(x[-1]),
        "labels": lambda: labels[rng.randrange(len(labels))].add_(1).remainder_(toy_models.CLASSES),
        "hidden output": lambda: monkeypatch.setenv("REPLAY_TEST_SHIFT", str(rng.uniform(0.5, 1))),
        "hidden gradient": lambda: monkeypatch.setenv("REPLAY_TEST_BACKWARD", str(rng.uniform(7, 8))),
    }
    np.save(gain_path, 0.9)
    write_helper(0)
    previous_run = run_experiment(tmp_path / "run")
    for name in rng.sample(list(mutations), len(mutations)):
        mutations[name]()
        fresh_run = run_experiment(None)
        assert not fresh_run.records.equals(previous_run.records), f"the mutation {name!r} has no effect"
        assert_runs_equal(run_experiment(tmp_path / "run"), fresh_run)
        previous_run = fresh_run
    attack_calls = record_attack_calls(monkeypatch)
    run_experiment(tmp_path / "run")
    assert not attack_calls


@pytest.mark.parametrize(
    ("name", "old_value", "new_value", "settings"),
    [
        ("NOISE", 0.01, 0.5, {}),
        ("ADVERSARIAL", 0, 5, {}),
        ("ADVERSARIAL", 0, 5, {"keep_changes": False}),
        ("SHIFT", 0, 1, {"save_images": True}),
    ],
)
def test_replay_detects_a_change_that_no_key_covers(
    tmp_path, monkeypatch, x, y, name, old_value, new_value, settings
):
    def run_experiment(directory):
        return run_transfer(
            {"a": ConfigurableModule()}, (x, y), out=directory, check_accuracy=False, **settings
        )

    attack_calls = record_attack_calls(monkeypatch)
    monkeypatch.setenv(f"REPLAY_TEST_{name}", str(old_value))
    old_run = run_experiment(tmp_path / "run")
    attack_calls.clear()
    run_experiment(tmp_path / "run")
    assert not attack_calls
    monkeypatch.setenv(f"REPLAY_TEST_{name}", str(new_value))
    fresh_run = run_experiment(tmp_path / "fresh")
    assert fresh_run.manifest["key"] == old_run.manifest["key"]
    assert not fresh_run.records.equals(old_run.records)
    assert_runs_equal(run_experiment(tmp_path / "run"), fresh_run)
    archived_run = advhub.open_run(tmp_path / "run/history/1")
    assert archived_run.records.prediction.tolist() == old_run.records.prediction.tolist()


@pytest.mark.parametrize("name", ["SHIFT", "BACKWARD"])
def test_replay_detects_a_change_in_a_member_of_an_audited_ensemble(net, tmp_path, monkeypatch, x, y, name):
    def run_audit(directory):
        settings = {"sources": "a+b", "attacks": "fgsm", "eps": 0.01, "limit": 8, "check_accuracy": False}
        models = {"a": net, "b": ConfigurableModule()}
        return advhub.audit(models, (x, y), out=directory, progress=False, report_images=False, **settings)

    run_sanity_checks = Mock(wraps=audit.run_sanity_checks)
    monkeypatch.setattr(audit, "run_sanity_checks", run_sanity_checks)
    attack_calls = record_attack_calls(monkeypatch)
    for value, is_recomputed in [("0", True), ("0", False), ("0.5", True)]:
        attack_calls.clear()
        run_sanity_checks.reset_mock()
        monkeypatch.setenv(f"REPLAY_TEST_{name}", value)
        run_audit(tmp_path)
        assert bool(attack_calls) == run_sanity_checks.called == is_recomputed


def test_replay_detects_a_change_in_a_label_only_model(net, tmp_path, monkeypatch):
    class LabelOnlyModule(nn.Module):
        def forward(self, x):
            logits = net(x.cpu()).to(x.device)
            logits[:, 0] += get_hidden_value("SHIFT")
            return 10.0 * nn.functional.one_hot(logits.argmax(1), toy_models.CLASSES)

    def run_experiment(directory):
        models = {"a": net, "b": LabelOnlyModule()}
        return run_transfer(models, (x, y), sources="a", attacks="fgsm", out=directory)

    monkeypatch.setattr("advhub.evaluation.cache.replay._OUTPUT_PIXELS", 1)  # as few images as for photos
    x = toy_models.make_images(64)
    y = toy_models.predict_labels(net, x)
    run_experiment(tmp_path)
    margins = net(x).amax(1) - net(x)[:, 0]
    monkeypatch.setenv(
        "REPLAY_TEST_SHIFT", str(margins[margins > 0].min().item() * 1.01)
    )  # one image changes
    assert run_experiment(tmp_path).results.clean_accuracy.tolist() == [1, 63 / 64]


def test_replay_tolerates_the_rounding_of_another_machine(tmp_path, monkeypatch, x, y):
    def run_shard(shard):
        return run_transfer({"a": ConfigurableModule()}, (x, y), out=tmp_path, shard=shard, device="cpu")

    attack_calls = record_attack_calls(monkeypatch)
    assert run_shard("0/3").manifest["waiting"] == 2
    # As if both had started at once, the second shard does not find the first one's replay records.
    (tmp_path / "chunks/replay").rename(tmp_path / "first-records")
    monkeypatch.setenv("REPLAY_TEST_SCALE", "2e-5")
    assert run_shard("1/3").manifest["waiting"] == 1
    shutil.copytree(tmp_path / "first-records", tmp_path / "chunks/replay", dirs_exist_ok=True)
    monkeypatch.setenv("REPLAY_TEST_SCALE", "-2e-5")
    assert run_shard("2/3").results.images.item() == len(x)
    assert attack_calls == [0, 16, 32]


def test_entries_without_their_replay_records_are_recomputed(model, tmp_path, monkeypatch, x, y):
    attack_calls = record_attack_calls(monkeypatch)
    for _ in range(2):
        run_transfer({"a": model}, (x, y), out=tmp_path)
        shutil.rmtree(tmp_path / "chunks/replay")
    assert attack_calls == [0, 16, 32] * 2
    assert not (tmp_path / "history").exists()


def test_interrupted_rerun_does_not_leave_the_old_results_current(tmp_path, monkeypatch, x, y):
    def run_experiment(directory):
        return run_transfer({"a": ConfigurableModule()}, (x, y), out=directory, check_accuracy=False)

    run_experiment(tmp_path)
    assert read_run_status(tmp_path).is_complete
    monkeypatch.setenv("REPLAY_TEST_SHIFT", "1")
    with monkeypatch.context() as patch:
        interrupt_attack_at(patch, 0)
        with pytest.raises(KeyboardInterrupt):
            run_experiment(tmp_path)
    assert not read_run_status(tmp_path).is_complete
    with monkeypatch.context() as patch:  # all entries are new now, but the published tables are not
        patch.setattr("advhub.evaluation.runner.create_manifest", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            run_experiment(tmp_path)
    assert_runs_equal(run_experiment(tmp_path), run_experiment(None))
    assert read_run_status(tmp_path).is_complete
