"""However a run is divided, distributed or killed, results.csv is that of one uninterrupted run."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch

import advhub
import toy_models
from advhub.evaluation.worker.task import GroupTask
from advhub.results import chunk_cache
from advhub.results.status import read_run_status
from evaluation_helpers import interrupt_attack_at, record_attack_calls, run_transfer
from results_helpers import serve_s3

TESTS_DIRECTORY = Path(__file__).parents[1]

# A fork server imports torch once, so that each of many processes starts quickly.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [
        "advhub.api",
        "advhub.report.html",
        "advhub_plugins.transfer.momentum_family",
        "advhub_plugins.pytorch.loaders",
        "pytest",
    ]
)
# On the CPU, these are four cases of six chunks, and each chunk is one job.
SETTINGS = {"attacks": ["di-fgsm(steps=8)", "pgd"], "eps": 0.03, "defenses": "noise", "device": "cpu"}


def run_experiment(directory, **overrides):
    models = {"a": toy_models.make_cnn(), "b": toy_models.make_cnn(drift=0.2)}
    x = toy_models.make_images(96)
    return run_transfer(
        models, (x, toy_models.predict_labels(models["a"], x)), out=directory, **SETTINGS | overrides
    )


def start_experiment(directory, **overrides):
    process = PROCESS_CONTEXT.Process(target=run_experiment, args=(directory,), kwargs=overrides)
    process.start()
    return process


def read_results_file(run):
    return (run.output_directory / "results.csv").read_bytes()


def count_entries(directory):
    return sum(len(list(directory.glob(f"chunks/{section}/*.npz"))) for section in ("craft", "score", "done"))


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    return read_results_file(run_experiment(tmp_path_factory.mktemp("uninterrupted")))


def test_run_resumes_after_kills_at_random_moments(expected_results, tmp_path):
    rng = random.Random(0)
    for _ in range(12):
        entry_count = count_entries(tmp_path) + rng.randrange(8)
        process = start_experiment(tmp_path)
        while process.is_alive() and count_entries(tmp_path) <= entry_count:
            time.sleep(0.002)
        time.sleep(rng.random() / 100)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert not read_run_status(tmp_path).is_complete
    assert read_results_file(run_experiment(tmp_path)) == expected_results


def test_concurrent_shards_publish_one_run(expected_results, tmp_path):
    for process in [start_experiment(tmp_path, shard=f"{index}/3") for index in range(3)]:
        process.join()
        assert process.exitcode == 0
    assert (tmp_path / "results.csv").read_bytes() == expected_results
    assert (tmp_path / "report.html").exists()
    assert not (tmp_path / "history").exists()
    assert read_run_status(tmp_path).is_complete


def test_status_counts_done_damaged_and_missing_chunks(cli, expected_results, tmp_path):
    directory = tmp_path / "run"
    assert run_experiment(directory, shard="0/2").manifest["waiting"] == 12
    entry_path = min(directory.glob("chunks/done/*"))
    entry_path.write_bytes(entry_path.read_bytes().replace(b"status", b"statue"))
    result = cli("status", directory)
    assert result.exit_code == 3
    assert ["total", "11", "0", "13"] in [line.split() for line in result.stdout.splitlines()]
    assert read_results_file(run_experiment(directory, shard="1/2")) == expected_results
    assert cli("status", directory).exit_code == 0


def test_full_disk_keeps_the_entries_that_were_written(expected_results, tmp_path, monkeypatch):
    written_paths = []
    write_atomic = chunk_cache.write_atomic

    def write_until_full(path, content):
        if len(written_paths) == 100:
            raise OSError(28, "No space left on device")
        write_atomic(path, content)
        written_paths.append(path)

    with monkeypatch.context() as patch:
        patch.setattr(chunk_cache, "write_atomic", write_until_full)
        with pytest.raises(OSError, match="No space"):
            run_experiment(tmp_path)
    modification_times = {
        path: path.stat().st_mtime_ns for path in written_paths if path.parent.name != "replay"
    }
    assert read_results_file(run_experiment(tmp_path)) == expected_results
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times


def test_run_without_stored_perturbations_still_resumes(expected_results, tmp_path, monkeypatch):
    run_experiment(tmp_path, keep_changes=False)
    assert not (tmp_path / "chunks/craft").exists()
    (tmp_path / "results.csv").unlink()
    monkeypatch.delattr(GroupTask, "run_attack")
    assert read_results_file(run_experiment(tmp_path, keep_changes=False)) == expected_results


def test_rerun_retries_only_the_failed_chunk(cli, photos, monkeypatch):
    arguments = "transfer --model a=toy:a --data photos --eps 8/255 --attack fgsm --device cpu --out run"
    with monkeypatch.context() as patch:
        interrupt_attack_at(patch, 32, RuntimeError)
        assert cli(*arguments.split()).exit_code == 3
    assert list(read_run_status("run").cases.values()) == [{"done": 2, "failed": 1, "missing": 0}]
    attack_calls = record_attack_calls(monkeypatch)
    assert cli(*arguments.split()).exit_code == 0
    assert attack_calls == [32]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_run_in_a_forked_child_ends_after_the_parent_used_threads(photos):
    script = f"""
        import multiprocessing, sys, torch, advhub, toy_models
        torch.set_num_threads(2)
        net = toy_models.make_cnn()
        def run():
            advhub.transfer([net], {str(photos)!r}, attacks="fgsm", eps=0.1, device="cpu", progress=False)
        run()
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join(60)
        exit_code = child.exitcode
        child.kill()
        sys.exit(exit_code != 0)
    """
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=TESTS_DIRECTORY, env=environment, check=True
    )


def test_ray_cluster_survives_a_killed_worker(expected_results, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    from advhub_plugins.ray.executor import restrict_ray_to_loopback

    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    node = {"num_cpus": torch.get_num_threads(), "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    put_entry = chunk_cache.ChunkCache.put
    killed_pids = []

    def kill_actor_and_put_entry(cache, section, key, arrays):
        if section == "done" and not killed_pids:
            actors = ray._private.state.actors().values()
            killed_pids.append(next(actor["Pid"] for actor in actors if actor["State"] == "ALIVE"))
            os.kill(killed_pids[0], signal.SIGKILL)
        put_entry(cache, section, key, arrays)

    with restrict_ray_to_loopback():
        cluster = Cluster(True, head_node_args=node)
        try:
            cluster.add_node(**node)
            monkeypatch.setattr(chunk_cache.ChunkCache, "put", kill_actor_and_put_entry)
            run = run_experiment(tmp_path, ray_address=cluster.address)
        finally:
            cluster.shutdown()
    assert killed_pids
    assert read_results_file(run) == expected_results
    monkeypatch.delattr(GroupTask, "run_attack")  # what the actors stored passes the replay here
    assert not run_experiment(tmp_path, save_images=True).errors


def test_local_ray_uses_the_loopback_and_has_no_api_server():
    ray = pytest.importorskip("ray")
    from advhub_plugins.ray.executor import RayExecutor

    for result in RayExecutor()(abs, [-1]):
        node = ray._private.worker._global_node
        assert (result, node.node_ip_address) == (1, "127.0.0.1")
        assert "raylet" in node.all_processes
        assert "dashboard" not in node.all_processes


def test_ray_executor_starts_ray_and_transfers_a_keras_model_with_a_detector(keras_classifier, photos):
    ray = pytest.importorskip("ray")
    settings = {"attacks": "pgd", "eps": 0.05, "defenses": "vote-detector(transforms='median')"}
    local_run, ray_run = (
        run_transfer({"a": keras_classifier}, photos, executor=name, **settings) for name in ("local", "ray")
    )
    assert ray_run.records.equals(local_run.records)
    assert not ray.is_initialized()


def test_shards_share_a_directory_on_s3(cli, expected_results, tmp_path, monkeypatch):
    url = "s3://runs/sharded"
    (tmp_path / "served/runs").mkdir(parents=True)
    with serve_s3(tmp_path / "served", monkeypatch):
        run_experiment(url, shard="0/2")
        assert cli("status", url).exit_code == 3
        run_experiment(url, shard="1/2")
        assert (tmp_path / "served/runs/sharded/results.csv").read_bytes() == expected_results
        assert [cli(command, url).exit_code for command in ("status", "report")] == [0, 0]
        run_experiment(url, limit=4, save_images=True, report_images=True)
        assert (tmp_path / "served/runs/sharded/history/1/results.csv").read_bytes() == expected_results
        assert (tmp_path / "served/runs/sharded" / advhub.open_run(url).records.file[0]).exists()
