"""No secret in a component's spec reaches a file of a run, a file name or the terminal."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import advhub
from results_helpers import read_files

REMOTE_PLUGIN = """
    import advhub
    import toy_models

    def create_attack(api_key: str = "", url: str = "", fails: bool = False):
        def fail(model, x, y, **settings):
            raise RuntimeError(f"The server refused {api_key} and {url.partition('?')[2]}")

        return fail if fails else advhub.attack("fgsm" if api_key.endswith("1") else "bim(steps=2)")

    def create_defense(token: str, headers: dict | None = None):
        return lambda x: x * 0.99

    def load_model(name, device, access_token: str = ""):
        return toy_models.load_toy_model("a", device)

    advhub_attacks = hookimpl(lambda: [Entry("remote", "remote_plugin:create_attack")])
    advhub_defenses = hookimpl(lambda: [Entry("filter", "remote_plugin:create_defense")])
    advhub_models = hookimpl(lambda: [Entry("store", "remote_plugin:load_model")])
"""
URL = "https://me:hunter-password@host.invalid/a?sig=hunter-signature"
ATTACKS = ["remote(api_key='hunter1')", "remote(api_key=hunter2)"]
FAILING_ATTACK = f"remote(api_key='hunter 3', url='{URL}', fails=true)"
DEFENSES = ["filter(token='hunter4')", "filter(token='hunter5', headers={'Authorization': 'Bearer hunter6'})"]
MODEL = f"store:{URL}(access_token='hunter7')"


@pytest.fixture
def run_command(cli, install, photos, monkeypatch):
    """Runs a command, checks that its output has no secret, and returns its result."""
    install("remote_plugin", REMOTE_PLUGIN)
    monkeypatch.setattr("advhub.redaction._registered_secrets", set())

    def run_and_check_output(*arguments):
        monkeypatch.setattr(sys, "argv", ["advhub", *arguments])
        result = cli(*arguments)
        assert "hunter" not in result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run_and_check_output


def assert_no_secret_in_files(directory):
    files = read_files(directory)
    assert "report.html" in files
    for name, content in files.items():
        assert "hunter" not in name
        for encoding in ("utf-8", "utf-32-le"):  # NumPy stores text as UTF-32
            assert "hunter".encode(encoding) not in content, name


@pytest.mark.parametrize("command", ["transfer", "audit"])
def test_secrets_on_the_command_line_reach_no_file_and_no_output(run_command, tmp_path, command):
    arguments = [command, f"--model={MODEL}", "--data=photos", "--eps=4/255", "--limit=4", "--out=run"]
    arguments += [f"--attack={spec}" for spec in (*ATTACKS, FAILING_ATTACK)]
    arguments += [f"--defense={spec}" for spec in DEFENSES]
    result = run_command(*arguments, "--save-images")
    assert result.exit_code == 3
    assert "The server refused *** and " in result.stderr
    assert run_command(*arguments, "--dry-run", "--json").exit_code == 3
    assert run_command("status", "run", "--json").exit_code == 3
    assert run_command("report", "run", "--format=json").exit_code == 0
    assert run_command("compare", "run").exit_code == 3
    assert_no_secret_in_files(tmp_path / "run")


def test_cases_that_differ_in_a_secret_keep_distinct_labels_and_keys(run_command, tmp_path):
    settings = {
        "models": {"secret": {"source": "store:a", "access_token": "hunter7"}},
        "data": "photos",
        "eps": "4/255",
        "defenses": "filter(token=['hunter4', 'hunter5'])",
        "trials": [{"attacks": spec} for spec in ATTACKS],
        "out": "run",
    }
    Path("study.yaml").write_text(yaml.safe_dump(settings))
    assert run_command("run", "study.yaml").exit_code == 0
    assert_no_secret_in_files(tmp_path / "run")
    run = advhub.open_run("run")
    gradient_counts = dict(zip(run.results.attack, run.results.gradients, strict=True))
    assert gradient_counts == {"remote(api_key=***)": 1, "remote(api_key=***) #2": 2}
    assert set(run.results.defense) == {"none", "filter(token=***)", "filter(token=***) #2"}
    assert run.manifest["models"]["secret"]["source"] == "store:a"
    assert len(set(json.loads(Path("run/chunks/plan.json").read_text())["cases"].values())) == 2

    settings["trials"].reverse()
    Path("study.yaml").write_text(yaml.safe_dump(settings))
    assert run_command("run", "study.yaml").exit_code == 0
    assert advhub.open_run("run").results.gradients.unique().tolist() == [2, 1]


@pytest.mark.parametrize(
    "option",
    [
        "--attack=remote(api_key='hunter1'",
        "--attack=remote(api_key=['hunter1', 'hunter2'], steps=[])",
        "--attack=remote(api_key=(b'hunter1', 2))",
        f"--attack=unknown(url='{URL}', token=hunter1)",
        "--baseline=remote(api_key='hunter1')",
    ],
)
def test_error_about_an_invalid_spec_has_no_secret(run_command, option):
    assert run_command("transfer", "--model=toy:a", "--data=photos", "--eps=0.1", option).exit_code == 2


def test_error_about_invalid_yaml_has_no_secret(run_command):
    Path("study.yaml").write_text("models:\n  a:\n    access_token: hunter7: b\n")
    assert "line 3" in run_command("run", "study.yaml").stderr


def test_an_estimate_masks_the_secret_in_an_error(run_command, net, x, y):
    estimate = advhub.estimate({"a": net}, (x, y), attacks=FAILING_ATTACK, eps=0.1)
    assert "The server refused *** and " in estimate.error.item()
    assert "hunter" not in estimate.to_csv()
