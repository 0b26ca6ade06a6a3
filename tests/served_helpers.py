"""Inference servers on the loopback: a real MLServer, and a scripted one for faults."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np

MLSERVER = os.environ.get("ADVHUB_MLSERVER") or shutil.which("mlserver")

_RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Linear(MLModel):
    async def predict(self, payload):
        images = NumpyCodec.decode_input(payload.inputs[0])
        with open("counts.txt", "a") as file:
            print(len(images), file=file)
        parameters = np.load("parameters.npz")
        logits = images.reshape(len(images), -1) @ parameters["weight"].T + parameters["bias"]
        arrays = {"label": logits.argmax(1), "logits": logits}
        outputs = [NumpyCodec.encode_output(name, array) for name, array in arrays.items()]
        return InferenceResponse(model_name=self.name, id=payload.id, outputs=outputs)
"""


def _find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


class MLServer:
    """Serves the linear layer `layer` for 3×4×4 images, and logs the size of each batch."""

    def __init__(self, directory, layer):
        self._directory = directory
        http_port, grpc_port = _find_free_ports(2)
        self.url = f"http://127.0.0.1:{http_port}/v2/models/linear"
        settings = {"host": "127.0.0.1", "http_port": http_port, "grpc_port": grpc_port}
        settings |= {"parallel_workers": 0, "metrics_endpoint": None, "debug": False}
        inputs = [{"name": "image", "datatype": "FP32", "shape": [-1, 3, 4, 4]}]
        model_settings = {"name": "linear", "implementation": "runtime.Linear", "inputs": inputs}
        (directory / "settings.json").write_text(json.dumps(settings))
        (directory / "model-settings.json").write_text(json.dumps(model_settings))
        (directory / "runtime.py").write_text(_RUNTIME)
        (directory / "counts.txt").touch()
        np.savez(
            directory / "parameters.npz",
            **{name: value.numpy() for name, value in layer.state_dict().items()},
        )

    @property
    def image_count(self):
        return sum(map(int, (self._directory / "counts.txt").read_text().split()))

    def start_process(self):
        with (self._directory / "log.txt").open("a") as log:
            self._process = subprocess.Popen(
                [MLSERVER, "start", "."], cwd=self._directory, stdout=log, stderr=log
            )

    def wait_until_ready(self):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            try:
                if httpx.get(f"{self.url}/ready", trust_env=False).status_code == 200:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.2)
        raise RuntimeError((self._directory / "log.txt").read_text())

    def kill_process(self):
        self._process.kill()
        self._process.wait()


class _ScriptedHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _send_response(self, status, content, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self._send_response(200, self.server.metadata)

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(
            {"body": request, "path": self.path, "headers": self.headers, "time": time.monotonic()}
            | {"port": self.client_address[1]}
        )
        if not server.faults:
            (tensor,) = request["inputs"]
            scores = server.predict(np.array(tensor["data"], np.float32))
            output = {"name": "scores", "datatype": "FP32", "shape": scores.shape, "data": scores.tolist()}
            self._send_response(
                200, {"model_name": "m", "model_version": server.version, "outputs": [output]}
            )
        elif server.faults[0] is None:
            server.faults.pop(0)
            self.close_connection = True
        else:
            self._send_response(*server.faults.pop(0))


class ScriptedServer(ThreadingHTTPServer):
    """Answers with `predict` of the flat input: by default, each image's first three values minus 7.

    Each item of `faults` replaces one answer: (status, content[, headers]), or `None` to drop the connection.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ScriptedHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v2/models/m"
        self.metadata = {"name": "m", "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3, 4, 4]}]}
        self.predict = lambda values: values.reshape(-1, 48)[:, :3] - 7
        self.version = "1"
        self.faults = []
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
