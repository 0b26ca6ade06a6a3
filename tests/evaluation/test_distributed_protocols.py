"""Each protocol writes the same tables in one process, in shards and on Ray."""

import pytest
import torch

import advhub
import toy_models
from advhub.results.status import read_run_status
from blackbox_helpers import run_blackbox
from evaluation_helpers import skip_report
from results_helpers import read_files
from served_helpers import ScriptedServer

PROTOCOLS = ["transfer", "audit", "blackbox", "score", "certify", "universal"]
COMMON_SETTINGS = {"device": "cpu", "progress": False, "report_images": False}


@pytest.fixture(scope="module")
def ray_executor():
    """Starts Ray once, and returns a function from a number of workers to the `executor` setting."""
    ray = pytest.importorskip("ray")
    from advhub_plugins.ray.executor import restrict_ray_to_loopback

    thread_count = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, restrict_ray_to_loopback():
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray.init("local", num_cpus=2 * thread_count, object_store_memory=10**8, log_to_driver=False)
        try:
            yield lambda worker_count: f"ray(workers={worker_count}, threads={thread_count})"
        finally:
            ray.shutdown()


@pytest.fixture
def run_protocol(net, x, y, monkeypatch):
    """Runs a protocol on three chunks."""
    skip_report(monkeypatch)
    monkeypatch.setattr("advhub.evaluation.prepare.image_cache._MAX_WIDE_CHUNK_SIZE", 16)
    relative = toy_models.make_cnn(drift=0.15)
    calibration = toy_models.make_images(16, seed=1)
    adversarial = (x + 4 / 255 * toy_models.compute_gradient(net, x).sign()).clamp(0, 1)
    protocols = {
        "transfer": (advhub.transfer, {"attacks": "di-fgsm(steps=3)", "eps": "8/255", "seeds": [0, 1]}),
        "audit": (advhub.audit, {"attacks": "apgd(steps=5)", "threats": {"linf": [0.01, 0.02], "l2": 0.3}}),
        "blackbox": (
            advhub.audit_blackbox,
            {"eps": "8/255", "max_queries": 10, "surrogates": {"s": relative}},
        ),
        "score": (advhub.score_images, {"adversarial": adversarial, "eps": "4/255", "defenses": "noise"}),
        "certify": (advhub.certify_models, {"sigma": 0.1, "radii": [0, 0.05], "max_votes": 100}),
        "universal": (
            advhub.transfer,
            {
                "trials": [
                    {"attacks": "universal(steps=3)", "eps": 0.1},
                    {"attacks": "patch(steps=3)", "eps": 0.1, "norm": "patch"},
                ],
                "calibration": (calibration, toy_models.predict_labels(net, calibration)),
            },
        ),
    }

    def run(name, **overrides):
        function, settings = protocols[name]
        return function(overrides.pop("models", {"a": net}), (x, y), **COMMON_SETTINGS | settings | overrides)

    return run


def read_tables(run):
    names = ("results.csv", "records.csv", "checks.csv", "artifacts/")
    return {
        name: content for name, content in read_files(run.output_directory).items() if name.startswith(names)
    }


@pytest.mark.parametrize("name", PROTOCOLS)
def test_shards_write_the_tables_of_one_process(run_protocol, tmp_path, name):
    expected = run_protocol(name, out=tmp_path / "single")
    assert run_protocol(name, out=tmp_path / "sharded", shard="1/2").manifest["waiting"]
    run = run_protocol(name, out=tmp_path / "sharded", shard="0/2")
    assert read_tables(run) == read_tables(expected)
    assert read_run_status(run.output_directory).is_complete
    assert run.records.success.any()


@pytest.mark.parametrize("name", PROTOCOLS)
def test_ray_writes_the_tables_of_one_process(run_protocol, ray_executor, tmp_path, name):
    expected = run_protocol(name, out=tmp_path / "single")
    run = run_protocol(name, out=tmp_path / "ray", executor=ray_executor(1))
    assert read_tables(run) == read_tables(expected)
    assert not list(run.output_directory.glob("chunks/answers/*"))


@pytest.mark.parametrize("mode", ["shards", "ray"])
def test_query_total_of_a_divided_audit_is_what_the_server_received(request, tmp_path, monkeypatch, mode):
    pytest.importorskip("httpx")
    pytest.importorskip("tenacity")
    skip_report(monkeypatch)
    monkeypatch.setattr("advhub.evaluation.prepare.image_cache._MAX_WIDE_CHUNK_SIZE", 16)
    x = toy_models.make_images(32, size=(4, 4))
    data = (x, x.flatten(1)[:, :3].argmax(1))
    if mode == "ray":
        starts = [{"executor": request.getfixturevalue("ray_executor")(2)}]
    else:  # the first shard has no job
        starts = [{"out": tmp_path, "shard": f"{index}/3", "keep_changes": False} for index in (2, 1, 0)]
    with ScriptedServer() as server:
        try:
            for settings in starts:
                run = run_blackbox(f"oip:{server.url}(input_range=(0, 1))", data, max_queries=5, **settings)
        finally:
            server.shutdown()
    received_count = sum(request["body"]["inputs"][0]["shape"][0] for request in server.requests)
    assert run.manifest["queries"]["victim"] == {
        "attacks": run.records.queries.sum(),
        "total": received_count,
    }
    assert not list(tmp_path.glob("chunks/answers/*"))
