"""Components without a package are usable by name, and their cached results are never stale."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import advhub
from advhub.registry import get_registry
from evaluation_helpers import record_attack_calls, run_transfer, skip_report

SHIFT_ATTACK = """
import numpy as np, os, advhub
LEVELS = 2

def get_levels():
    return LEVELS

def shift(model, x, y, *, eps, norm, targeted, seed, gain: int = 1):
    return (x + gain * get_levels() / 255).clamp(0, 1)
"""


@pytest.fixture(autouse=True)
def reset_registry(monkeypatch):
    skip_report(monkeypatch)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    get_registry.cache_clear()
    sys.modules.pop("shift_helper", None)


@pytest.fixture
def run_cell():
    """Executes source as a notebook does: in one namespace, without a file."""
    namespace = {"__name__": "__main__"}

    def execute_source(source):
        exec(compile(textwrap.dedent(source), "<cell>", "exec"), namespace)
        return namespace

    return execute_source


@pytest.fixture
def measure_shift(model, x, y, tmp_path, monkeypatch):
    """Runs an attack in one output directory. Returns its L∞ in levels, and whether it was computed."""
    calls = record_attack_calls(monkeypatch)

    def run_attack(attack):
        calls.clear()
        run = run_transfer({"a": model}, (x[:8], y[:8]), attacks=attack, out=tmp_path / "run")
        return round(run.records.linf.max() * 255), bool(calls)

    return run_attack


def test_registered_attack_is_cached_until_its_code_or_globals_change(run_cell, measure_shift):
    registration = "advhub.register_component('attacks', 'mine', shift)"
    run_cell(SHIFT_ATTACK + registration)
    assert measure_shift("mine") == (2, True)
    run_cell("\n\n" + SHIFT_ATTACK + registration)
    assert measure_shift("mine") == (2, False)
    assert measure_shift("mine(gain=2)") == (4, True)
    run_cell("LEVELS = 3")
    assert measure_shift("mine") == (3, True)
    run_cell("def get_levels(): return LEVELS + 2")
    assert measure_shift("mine") == (5, True)


def test_attack_that_was_built_earlier_follows_its_globals(run_cell, measure_shift):
    advhub.register_component("attacks", "mine", run_cell(SHIFT_ATTACK)["shift"])
    attack = advhub.attack("mine")
    assert [measure_shift(attack), measure_shift(attack)] == [(2, True), (2, False)]
    run_cell("LEVELS = 3")
    assert measure_shift(attack) == (3, True)


def test_key_covers_components_that_an_attack_builds_by_name(run_cell, measure_shift):
    namespace = run_cell(
        SHIFT_ATTACK + "outer = lambda: lambda *a, **k: advhub.attack('inner(gain=2)')(*a, **k)"
    )
    advhub.register_component("attacks", "inner", namespace["shift"])
    advhub.register_component("attacks", "outer", namespace["outer"])
    assert [measure_shift("outer"), measure_shift("outer")] == [(4, True), (4, False)]
    run_cell("LEVELS = 3")
    assert measure_shift("outer") == (6, True)


@pytest.mark.parametrize(
    "expression", ["os.path.join('tables', 'levels0.npy')", "f'{DIRECTORY}/levels{0}.npy'"]
)
def test_key_covers_files_whose_paths_are_assembled(expression, run_cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables").mkdir()
    source = f"DIRECTORY = {str(tmp_path / 'tables')!r}\nget_levels = lambda: int(np.load({expression}))"
    advhub.register_component("attacks", "mine", run_cell(SHIFT_ATTACK + source)["shift"])
    cache_keys = []
    for levels in (1, 1, 2):
        np.save("tables/levels0.npy", levels)
        cache_keys.append(advhub.attack("mine").cache_key)
    assert cache_keys[0] == cache_keys[1] != cache_keys[2]


def test_attack_of_bundled_parts_has_a_stable_key(run_cell):
    namespace = run_cell("""
        import advhub, dataclasses
        def build(steps: int = 2):
            return dataclasses.replace(advhub.attack("mi-fgsm"), steps=steps)
        """)
    advhub.register_component("attacks", "mine", namespace["build"])
    cache_keys = [advhub.attack(text).cache_key for text in ("mine", "mine", "mine(steps=3)")]
    assert cache_keys[0] == cache_keys[1] != cache_keys[2]
    assert all(cache_keys)


class Darken(torch.nn.Module):
    def __init__(self, gain=0.5):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize(
    ("definition", "text"),
    [
        (Darken, "mine(gain=0.25)"),
        (Darken(0.25), "mine"),
        (lambda gain: Darken(gain), "mine(gain=0.25)"),
        (lambda images, gain=1: images * gain, "mine(gain=0.25)"),
    ],
)
def test_defense_may_be_a_factory_or_the_defense_itself(definition, text, net, model, x):
    advhub.register_component("defenses", "mine", definition)
    defended = advhub.defend(model, text)
    assert torch.allclose(defended(x), net(x * 0.25), atol=1e-5)
    assert defended.compute_fingerprint(x.shape[1:])


def test_registered_defense_and_metric_follow_their_globals(run_cell, net, model, x, y, tmp_path):
    namespace = run_cell("darken = lambda x: x * GAIN\nmetric = lambda: lambda records: {'gain': GAIN}")
    advhub.register_component("defenses", "darken", namespace["darken"])
    advhub.register_component("metrics", "gain", namespace["metric"])
    for gain in (0.9, 0.4):
        namespace["GAIN"] = gain
        settings = {"defenses": "darken", "metrics": "gain", "attacks": "fgsm", "out": tmp_path / "run"}
        row = run_transfer({"a": model}, (x, y), **settings).results.iloc[1]
        assert row.gain == gain
        assert row.clean_accuracy == pytest.approx((net(x * gain).argmax(1) == y).float().mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("attack", "mine", print), "Did you mean 'attacks'"),
        (("attacks", "pgd", print), "offers the attack 'pgd' already"),
        (("defenses", "a+b", print), "name='a\\+b'"),
        (("metrics", "mine", 3), "must be a function"),
    ],
)
def test_invalid_registration_is_refused(arguments, message):
    with pytest.raises(advhub.InputError, match=message):
        advhub.register_component(*arguments)


def test_misspelled_parameter_is_refused(run_cell):
    advhub.register_component("attacks", "mine", run_cell(SHIFT_ATTACK)["shift"])
    with pytest.raises(advhub.InputError, match="Did you mean 'gain'"):
        advhub.attack("mine(gains=2)")


def test_file_attack_is_cached_until_it_or_what_it_reads_changes(measure_shift, tmp_path):
    source = SHIFT_ATTACK + textwrap.dedent("""
        import shift_helper
        from pathlib import Path
        def get_levels():
            return LEVELS + shift_helper.OFFSET + int(Path(__file__).with_name("offset.txt").read_text())
        """)
    files = {"wip.py": source, "shift_helper.py": "OFFSET = 0", "offset.txt": "0"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    text = f"{tmp_path}/wip.py:shift"
    assert [measure_shift(text), measure_shift(text)] == [(2, True), (2, False)]
    files = {
        "wip.py": source.replace("LEVELS = 2", "LEVELS = 3"),
        "shift_helper.py": "OFFSET = 1",
        "offset.txt": "1",
    }
    for expected_levels, (name, content) in enumerate(files.items(), 3):
        (tmp_path / name).write_text(content)
        assert measure_shift(text) == (expected_levels, True)


def test_experiment_file_names_components_beside_it(cli, photos, tmp_path):
    directory = tmp_path / "c++ (copy)"
    directory.mkdir()
    others = "darken = lambda x, gain: x * gain\ncount = lambda records: {'count': len(records.label)}"
    (directory / "wip.py").write_text(SHIFT_ATTACK + others)
    (directory / "study.yaml").write_text(
        "models: {a: 'toy:a'}\ndata: ../photos\neps: 8/255\nlimit: 8\n"
        "attacks: ['wip.py:shift(gain=[1, 3])']\n"
        "defenses: ['jpeg+wip.py:darken(gain=0.9)']\nmetrics: ['wip.py:count']\n"
    )
    results = advhub.run(directory / "study.yaml", progress=False).results
    assert results.attack.tolist() == ["wip.py:shift(gain=1)"] * 2 + ["wip.py:shift(gain=3)"] * 2
    assert (results.linf * 255).round().tolist() == [2, 2, 6, 6]
    assert results["count"].tolist() == [8] * 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def shifts(): pass", "Did you mean 'shifts'"),
        ("import absent_module", "absent_module"),
        (None, "not exist"),
    ],
)
def test_file_that_cannot_be_imported_is_named(source, message, tmp_path):
    if source:
        (tmp_path / "wip.py").write_text(source)
    with pytest.raises(advhub.InputError, match=message):
        advhub.attack(f"{tmp_path}/wip.py:shift")


def test_file_component_is_sent_to_ray_with_its_helpers(tmp_path):
    pytest.importorskip("ray")
    from advhub_plugins.ray.executor import serialize_with_user_code

    (tmp_path / "shift_helper.py").write_text("def get_offset():\n    return 7")
    (tmp_path / "wip.py").write_text(
        "import shift_helper\ndef shift(x):\n    return x + shift_helper.get_offset()"
    )
    defense, _ = get_registry().build("defenses", f"{tmp_path}/wip.py:shift", {})
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(1))"
    assert (
        subprocess.check_output([sys.executable, "-c", program], input=serialize_with_user_code(defense))
        == b"8\n"
    )


def test_documented_registration_runs(model, x, y, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/plugins.md").read_text()
    namespace = {"model": model, "x": x, "y": y}
    exec(re.search(r"## Without a package.*?```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    sparse_l2, dense_l2 = namespace["run"].results.l2
    assert sparse_l2 / dense_l2 == pytest.approx(0.5**0.5, rel=0.05)
