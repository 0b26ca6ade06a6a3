import re
import shlex
import threading
import time
from email.utils import formatdate
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
import torch

import advhub
import toy_models
from advhub import InputError
from advhub.errors import NoGradientError
from blackbox_helpers import run_blackbox

pytest.importorskip("httpx")
pytest.importorskip("tenacity")

from served_helpers import MLSERVER, MLServer, ScriptedServer

NET, FLOAT_IMAGES, _ = toy_models.make_linear_problem(classes=3, count=8)
X = (FLOAT_IMAGES * 255).round() / 255
Y = toy_models.predict_labels(NET, X)
TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def server():
    with ScriptedServer() as scripted_server:
        yield scripted_server
        scripted_server.shutdown()


@pytest.fixture(scope="module")
def mlserver(tmp_path_factory):
    if not MLSERVER:
        pytest.skip("MLServer is not installed; set ADVHUB_MLSERVER to its executable")
    real_server = MLServer(tmp_path_factory.mktemp("mlserver"), NET[1])
    real_server.start_process()
    try:
        real_server.wait_until_ready()
        yield real_server
    finally:
        real_server.kill_process()


def load_prepared_model(server, **options):
    model = advhub.load_model(f"oip:{server.url}", **{"input_range": (0, 1)} | options)
    model(X[:1])
    server.requests.clear()
    return model


def test_mlserver_returns_the_local_logits_or_labels(mlserver):
    assert torch.allclose(advhub.load_model(f"oip:{mlserver.url}", input_range=(0, 1))(X), NET(X), atol=1e-4)
    victim = {
        "source": f"oip:{mlserver.url}",
        "input_range": (0, 1),
        "output_name": "label",
        "class_count": 3,
    }
    with pytest.raises(InputError, match="returns only labels"):
        run_blackbox(victim, (X, Y))
    expected = run_blackbox(NET, (X, Y), access="labels").records
    pd.testing.assert_series_equal(
        run_blackbox(victim, (X, Y), access="labels").records.queries, expected.queries
    )


def test_mlserver_names_an_unknown_model(mlserver):
    with pytest.raises(InputError, match=r"HTTP 404.*not found"):
        advhub.load_model(f"oip:{mlserver.url}2", input_range=(0, 1))


def test_run_survives_a_restart_of_mlserver(mlserver):
    settings = {"max_queries": 150, "eps": "1/255"}
    expected = run_blackbox(NET, (X, Y), **settings).records
    initial_count = mlserver.image_count
    restart_counts = []

    def restart_in_mid_run():
        deadline = time.monotonic() + 60
        while mlserver.image_count < initial_count + 100 and time.monotonic() < deadline:
            time.sleep(0.002)
        mlserver.kill_process()
        restart_counts.append(mlserver.image_count - initial_count)
        mlserver.start_process()

    thread = threading.Thread(target=restart_in_mid_run)
    thread.start()
    try:
        run = run_blackbox(f"oip:{mlserver.url}(input_range=(0, 1))", (X, Y), **settings)
    finally:
        thread.join()
    received_count = mlserver.image_count - initial_count
    assert 100 <= restart_counts[0] < received_count
    assert run.records.queries.tolist() == expected.queries.tolist()
    assert 0 <= run.manifest["queries"]["victim"]["total"] - received_count <= len(X)  # a lost request


def test_requests_follow_the_protocol_on_one_connection(server):
    model = load_prepared_model(server, max_batch_size=3, rate_limit=20)
    assert torch.allclose(model(X), X.flatten(1)[:, :3] - 7)
    tensors = [request["body"]["inputs"][0] for request in server.requests]
    assert [tensor["shape"] for tensor in tensors] == [[3, 3, 4, 4], [3, 3, 4, 4], [2, 3, 4, 4]]
    assert tensors[0] == {
        "name": "x",
        "datatype": "FP32",
        "shape": [3, 3, 4, 4],
        "data": X[:3].flatten().tolist(),
    }
    assert {request["path"] for request in server.requests} == {"/v2/models/m/infer"}
    assert len({request["port"] for request in server.requests}) == 1
    with pytest.raises(NoGradientError):
        model(X.clone().requires_grad_())


def test_rate_limit_spaces_the_requests(server):
    model = load_prepared_model(server, max_batch_size=1, rate_limit=20)
    start_time = time.monotonic()
    model(X)
    assert time.monotonic() - start_time >= 7 / 20


@pytest.mark.parametrize(
    ("shape", "sent_shapes"), [([4, 4, 3], [[4, 4, 3]] * 3), ([2, 4, 4, 3], [[2, 4, 4, 3]] * 2)]
)
def test_metadata_selects_layout_type_and_batch_size(server, shape, sent_shapes):
    server.metadata["inputs"] = [{"name": "x", "datatype": "UINT8", "shape": shape}]
    model = load_prepared_model(server, input_range=None)
    initial_count = model.network.query_count
    assert torch.equal(model(X[:3]), (X[:3, :, 0, 0] * 255).round() - 7)
    tensors = [request["body"]["inputs"][0] for request in server.requests]
    assert [tensor["shape"] for tensor in tensors] == sent_shapes
    assert model.network.query_count - initial_count == sum(len(tensor["data"]) for tensor in tensors) / 48


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_is_honored(server, is_date):
    model = load_prepared_model(server)
    server.faults = [
        (429, {}, {"Retry-After": formatdate(time.time() + 2.5, usegmt=True) if is_date else "1"})
    ]
    model(X)
    assert server.requests[1]["time"] - server.requests[0]["time"] >= 0.95


def test_backoff_grows_and_lost_responses_are_counted(server):
    model = load_prepared_model(server)
    initial_count = model.network.query_count
    server.faults = [(503, {}), None, (504, b"<html>")]
    model(X)
    delays = [second["time"] - first["time"] for first, second in pairwise(server.requests)]
    assert all(delay >= minimum for delay, minimum in zip(delays, (0.25, 0.5, 1), strict=True))
    assert model.network.query_count - initial_count == 3 * len(X)


def make_response(**fields):
    return 200, {"outputs": [{"name": "a", "datatype": "FP32", "shape": [8, 3], "data": [0] * 24} | fields]}


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([(400, {"error": "wrong shape"})] * 2, "HTTP 400: wrong shape"),
        ([(401, {"error": f"unknown token {TOKEN}"})], r"unknown token \*\*\*.*token_env"),
        ([(429, {}, {"Retry-After": "3600"})], "retry_timeout=5"),
        ([(307, {}, {"Location": "/elsewhere"})], "HTTP 307"),
        ([(200, b"<html>")], "no JSON object"),
        ([(200, {"predictions": []})], "does not follow"),
        ([(200, make_response()[1] | {"id": "other"})], "another request"),
        ([(200, make_response()[1] | {"model_version": "2"})], "changed its version from 1 to 2"),
        ([make_response(shape=[3, 8])], "one row for each"),
        ([make_response(data=[0])], "one row for each"),
        ([make_response(datatype="BYTES")], "class scores or class indices"),
        ([make_response(datatype="INT64", shape=[8], data=[1] * 8)], "class_count=None"),
    ],
)
def test_bad_response_is_explained(server, monkeypatch, faults, message):
    monkeypatch.setenv("MODEL_TOKEN", TOKEN)
    model = load_prepared_model(server, token_env="MODEL_TOKEN", retry_timeout=5)
    server.faults = list(faults)
    with pytest.raises(InputError, match=message) as error:
        model(X)
    assert TOKEN not in str(error.value)


def test_credentials_outside_the_environment_are_refused_and_not_shown(server):
    for source, options in [
        (server.url.replace("//", f"//user:{TOKEN}@"), {}),
        (f"{server.url}?key={TOKEN}", {}),
        (server.url, {"token_env": TOKEN}),
    ]:
        with pytest.raises(InputError, match="token_env") as error:
            advhub.load_model(f"oip:{source}", **options)
        assert TOKEN not in str(error.value)


def test_resume_with_other_limits_repeats_only_the_request_in_flight(server, monkeypatch, tmp_path):
    class FailingRequests(list):
        def append(self, request):
            super().append(request)
            if len(self) == 25:
                server.faults = [(503, {})]

    monkeypatch.setenv("MODEL_TOKEN", TOKEN)
    victim = {"source": f"oip:{server.url}", "input_range": (0, 1), "token_env": "MODEL_TOKEN"}
    data = (X, X.flatten(1)[:, :3].argmax(1))
    settings = {"attacks": "rays", "max_queries": 40, "eps": "1/255", "out": tmp_path}
    server.requests = FailingRequests()
    with pytest.raises(InputError, match="resumes"):
        run_blackbox(victim | {"retry_timeout": 0}, data, **settings)
    assert server.requests[0]["headers"]["Authorization"] == f"Bearer {TOKEN}"
    first_request_count = len(server.requests)
    server.requests = []
    run = run_blackbox(victim | {"rate_limit": 1000}, data, **settings)
    resumed_request_count = len(server.requests)
    server.requests = []
    run_blackbox(victim, data, **settings | {"out": tmp_path / "whole"})

    # The second start repeats the request in flight, and the five that check the model.
    assert first_request_count + resumed_request_count - len(server.requests) <= 1 + 5
    assert run.records.queries.max() == 40
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_documented_walkthrough_reaches_the_curve(server, cli, photos, net, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/blackbox.md").read_text()
    experiment = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    experiment = re.sub(r"https://\S+", server.url, experiment).replace("timm:resnet18.a1_in1k", "toy:b")
    Path("api.yaml").write_text(f"{experiment}limit: 4\n")
    monkeypatch.setenv("MODEL_TOKEN", TOKEN)
    server.metadata["inputs"][0]["shape"] = [-1, 3, 20, 28]
    server.predict = lambda values: net(torch.tensor(values).view(-1, 3, 20, 28)).detach().numpy()
    image_counts = []
    for command in re.findall(r"^\$ advhub (.*)", page, re.MULTILINE):
        result = cli(*shlex.split(command))
        assert result.exit_code == 0, result.output
        assert TOKEN not in result.output
        image_counts.append(sum(request["body"]["inputs"][0]["shape"][0] for request in server.requests))
    total = advhub.open_run("runs/api").manifest["queries"]["api"]["total"]
    assert image_counts == [0, total, total]
    assert "queries for each image" in Path("figures/queries.svg").read_text()
