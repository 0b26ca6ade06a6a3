"""Stored runs, synthetic runs and an S3 server, for the tests of storage and reports."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import advhub
from advhub.results.manifest import create_manifest_header
from advhub.results.output_directory import OutputDirectory

STORED_RUNS = Path(__file__).parent / "stored"


def publish_run(location, run, files=()):
    """Publish a copy of `run` in `location`, with `files`, each of which contains the run's key."""
    directory = OutputDirectory(str(location), None)
    manifest = run.manifest | create_manifest_header("finished")
    directory.initialize({"key": manifest["key"], "cases": {}, "chunks": []})
    with directory.create_staging_directory() as staging_directory:
        for name in files:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).write_text(manifest["key"])
        directory.publish(advhub.Run(run.results, run.records, manifest), staging_directory)


def read_files(directory):
    """Return the content of each file under `directory`, by its relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@contextmanager
def serve_s3(directory, monkeypatch):
    """Serve the subdirectories of `directory` as S3 buckets on the loopback, for `key` and `secret`."""
    s3fs = pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone, which serves S3, is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # a cached client has an earlier server's address
    command = ["rclone", "serve", "s3", directory, "--addr", address, "--auth-key", "key,secret"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if "Starting s3 server" in line)
            yield
        finally:
            server.kill()
            s3fs.S3FileSystem.clear_instance_cache()
