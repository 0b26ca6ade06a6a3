"""A run continues when memory runs out."""

import pytest
import torch

import advhub
import toy_models
from advhub.evaluation.prepare.oom_retry import OomRetryPolicy
from evaluation_helpers import run_transfer, skip_report


def test_batch_size_is_halved_until_it_fits(net, x, y, tmp_path, monkeypatch):
    def classify_small_batch(images):
        if len(images) > (3 if images.requires_grad else 5):
            raise torch.OutOfMemoryError
        return net(images)

    skip_report(monkeypatch)
    model = advhub.load_model(classify_small_batch, framework="pytorch", device="cpu")
    with pytest.warns(UserWarning, match="Out of memory"):
        run = run_transfer({"a": model}, (x, y), out=tmp_path)
    assert run.records.prediction.equals(run_transfer({"a": net}, (x, y), device="cpu").records.prediction)


def test_idle_models_are_offloaded_before_the_batch_size_is_reduced(monkeypatch):
    policy = OomRetryPolicy(None)
    policy.models = [advhub.load_model(toy_models.make_cnn(seed), device="cpu") for seed in range(3)]
    networks = [model.network for model in policy.models]
    for network in networks:
        network.device = torch.device("meta")
    offloaded_networks = set()
    monkeypatch.setattr(type(networks[0]), "offload_to_cpu", lambda network: offloaded_networks.add(network))

    def pop_offloaded_networks():
        if not offloaded_networks:
            raise RuntimeError("CUDA out of memory")
        result = set(offloaded_networks)
        offloaded_networks.clear()
        return result

    with pytest.warns(UserWarning, match="take turns"):
        policy.run_with_oom_retry(pop_offloaded_networks, policy.models[:1])
    assert policy.run_with_oom_retry(pop_offloaded_networks, policy.models[:1]) == set(networks[1:])
    assert policy.batch_size is None
