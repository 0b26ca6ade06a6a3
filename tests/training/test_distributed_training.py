import os
import subprocess
import sys

import pytest
import torch

import advhub
import training_helpers
from training_helpers import EPS, QUIET, flatten_weights, make_convolutional_network, make_task


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_processes_compute_what_one_does(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, training_helpers.__file__]
    processes = [
        subprocess.Popen([*command, str(rank), tmp_path / "rendezvous", tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (tmp_path / "run/model.pt").exists()

    x, y = make_task(101)
    method = "pgd-at(attack=fgsm)"
    settings = QUIET | {"epochs": 2, "batch_size": 32, "audit_count": 0, "device": "cpu"}
    expected = advhub.train_model(make_convolutional_network(), (x, y), method=method, **settings)
    torch.testing.assert_close(first["plain"], flatten_weights(expected), atol=1e-5, rtol=0)
    network = make_convolutional_network()
    advhub.AdversarialLoss(network, method, eps=EPS)(x[:100], y[:100]).backward()
    torch.testing.assert_close(first["gradient"], network[0].weight.grad)
