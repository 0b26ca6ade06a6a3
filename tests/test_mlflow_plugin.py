"""The hook for finished runs, and examples/advhub-mlflow, installed by pip, on a real local store."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import advhub
from advhub.registry import get_registry
from evaluation_helpers import run_transfer, skip_report

PLUGIN_DIRECTORY = Path(__file__).parents[1] / "examples/advhub-mlflow"


def test_hook_receives_only_finished_runs_and_cannot_fail_them(install, model, x, y, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    install(
        "run_listener",
        """
        runs = []

        @hookimpl
        def advhub_run_finished(run):
            runs.append(run)
            raise OSError("cannot reach https://me:hunter2@tracker.invalid")
        """,
    )
    settings = {"attacks": "fgsm", "out": tmp_path / "run"}
    run_transfer({"a": model}, (x, y), shard="0/2", **settings)
    with pytest.warns(UserWarning, match=r"'run_listener' failed .*https://\*\*\*@tracker"):
        run = run_transfer({"a": model}, (x, y), shard="1/2", **settings)
    assert sys.modules["run_listener"].runs == [run]
    assert len(advhub.open_run(tmp_path / "run").results) == 1


@pytest.fixture(scope="module")
def plugin_site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    source = shutil.copytree(PLUGIN_DIRECTORY, directory / "source")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    return directory / "site"


@pytest.fixture
def mlflow(plugin_site, tmp_path, monkeypatch):
    """The module, with the plugin installed, and one SQLite store with an experiment for each test."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{plugin_site.parent}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("alembic")
    module = pytest.importorskip("mlflow")
    module.create_experiment(tmp_path.name, (tmp_path / "artifacts").as_uri())
    monkeypatch.syspath_prepend(plugin_site)
    get_registry.cache_clear()
    yield module
    get_registry.cache_clear()


def read_artifacts(directory):
    return {path.name: path.read_text() for path in (directory / "artifacts").rglob("*") if path.is_file()}


def test_run_is_logged_once_with_settings_metrics_and_artifacts(mlflow, model, x, y, tmp_path):
    settings = {"attacks": ["fgsm", "bim(steps=2)"], "out": "runs/first"}
    for _ in range(2):
        run = run_transfer({"a": model}, (x, y), **settings)
    (logged,) = mlflow.search_runs(output_format="list")
    assert (logged.info.run_name, logged.info.status) == ("first", "FINISHED")
    assert float(logged.data.params["eps"]) == 8 / 255
    assert logged.data.params["attacks"] == '["fgsm", "bim(steps=2)"]'
    for row in run.results.itertuples():
        assert logged.data.metrics[f"rate/{row.case}/a/none"] == row.rate
    artifacts = read_artifacts(tmp_path)
    assert artifacts["report.html"] == (tmp_path / "runs/first/report.html").read_text()
    assert artifacts["results.csv"] == (tmp_path / "runs/first/results.csv").read_text()
    assert any(name.endswith(".svg") for name in artifacts)


def test_no_credential_is_logged(mlflow, model, x, y, tmp_path):
    def create_remote_attack(url: str, api_key: str):
        return advhub.attack("fgsm")

    advhub.register_component("attacks", "remote", create_remote_attack)
    attack = "remote(url='https://me:hunter2@host.invalid/?sig=hunter3', api_key='hunter4')"
    with mlflow.start_run() as parent:
        run_transfer({"a": model}, (x[:8], y[:8]), attacks=attack)
        assert mlflow.active_run().info.run_id == parent.info.run_id
    (logged,) = mlflow.search_runs(
        filter_string=f"tags.mlflow.parentRunId = '{parent.info.run_id}'", output_format="list"
    )
    assert logged.info.status == "FINISHED"
    assert "host.invalid" in logged.data.params["attacks"]
    artifacts = read_artifacts(tmp_path)
    assert "report.html" in artifacts
    assert "hunter" not in str(logged.data.to_dictionary()) + str(artifacts)
