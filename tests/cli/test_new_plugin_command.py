"""Plugins that are installed with pip, into an environment of their own."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import advhub

PLUGIN_NAMES = {"defense": "blur", "attack": "my-attack", "metric": "flips", "model": "mine"}


@pytest.fixture
def run_module(tmp_path):
    """Runs a module in a new virtual environment, which can only read advhub and its dependencies."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "base.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")

    def run_in_environment(*arguments):
        process = subprocess.run(
            [tmp_path / "env/bin/python", "-m", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process

    return run_in_environment


def install_packages(run_module, *directories):
    run_module("pip", "install", "--no-build-isolation", "--no-index", *directories)


def test_scaffolded_defense_runs_and_an_edit_invalidates_its_results(run_module, net, photos, tmp_path):
    torch.save(net, tmp_path / "net.pt")
    audit_command = [
        "advhub",
        "audit",
        "--model",
        "a=net.pt(trusted=true, input_range=(0, 1))",
        "--data",
        "photos",
        "--eps",
        "8/255",
        "--limit",
        "8",
    ]
    run_module("advhub", "new-plugin", "defense", "blur")
    install_packages(run_module, "-e", "./advhub-blur")
    assert "a behind blur keeps" in run_module(*audit_command, "--defense", "blur").stdout

    source = tmp_path / "advhub-blur/advhub_blur/defense.py"
    source.write_text(source.read_text().replace("return F.avg", "return 1 - F.avg"))
    run_module(*audit_command, "--defense", "blur")
    current = advhub.open_run(tmp_path / "runs/audit").headline
    previous = advhub.open_run(tmp_path / "runs/audit/history/1").headline
    assert current.clean_accuracy.iloc[1] < previous.clean_accuracy.iloc[1]


def test_templates_and_example_pass_their_tests(run_module, cli, tmp_path):
    for component_type, name in PLUGIN_NAMES.items():
        assert cli("new-plugin", component_type, name).exit_code == 0
    shutil.copytree(Path(__file__).parents[2] / "examples/advhub-deflection", tmp_path / "advhub-deflection")
    directories = [f"./advhub-{name}" for name in (*PLUGIN_NAMES.values(), "deflection")]
    install_packages(run_module, *directories)
    assert all(name in run_module("advhub", "list").stdout for name in (*PLUGIN_NAMES.values(), "deflection"))
    assert (
        "29 passed, 1 skipped"
        in run_module("pytest", "-q", *(f"{directory}/tests" for directory in directories)).stdout
    )


@pytest.mark.parametrize(
    ("component_type", "name", "message"),
    [
        ("defense", "../up", "cannot be"),
        ("defense", "jpeg", "already offers"),
        ("defence", "x", "Did you mean 'defense'"),
    ],
)
def test_new_plugin_rejects_invalid_arguments(cli, component_type, name, message):
    outcome = cli("new-plugin", component_type, name)
    assert outcome.exit_code == 2
    assert message in outcome.stderr
