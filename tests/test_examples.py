"""The examples run as their first lines say."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import advhub
from snippet_helpers import ROOT, StandIns


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out

    return run_example


def test_autoattack_example_breaks_keras_model(run_example):
    clean, robust = map(int, re.findall(r"(\d+)%", run_example("autoattack_on_keras.py")))
    assert clean > 80 > 10 > robust


def test_detectors_example_prints_its_table(run_example):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    assert len(re.findall(r"\d+% / \d+%", run_example("detectors.py", 8, 1000))) == 16


def test_cross_framework_example_passes(pytester):
    pytester.runpytest_subprocess(
        ROOT / "examples/test_cross_framework.py", "--advhub-out", "runs", "-p", "no:cacheprovider"
    ).assert_outcomes(passed=2)


def test_own_attack_example_prints_both_attacks(run_example, photos, monkeypatch):
    StandIns(gain=1).replace_hub_models(monkeypatch)
    rows = [line.split() for line in run_example("own_attack.py", photos).splitlines()[-4:]]
    assert {row[1]: float(row[-1]) for row in rows} == {"shuffled": 40, "mi-fgsm": 10}


def test_comparison_example_runs(cli, photos, monkeypatch):
    StandIns(gain=1).replace_hub_models(monkeypatch)
    result = cli("run", ROOT / "examples/compare-attacks.yaml", "--data", photos, "--limit", 4)
    assert result.exit_code == 0, result.output
    results = advhub.open_run("runs/compare-attacks").results
    assert (results.attack.nunique(), results.target.nunique()) == (5, 6)
