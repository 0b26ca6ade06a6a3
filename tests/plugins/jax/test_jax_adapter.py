import json
import random
from contextlib import nullcontext

import pytest
import torch

import advhub
import toy_models
from advhub.models import SurrogateKind, expecting
from advhub.runtime import use_precision

jax = pytest.importorskip("jax")


@pytest.fixture(scope="module")
def linear_problem():
    """A linear torch module, the equivalent JAX function, and images."""
    module, x, _ = toy_models.make_linear_problem(classes=3, count=4)
    weight, bias = (parameter.detach().numpy() for parameter in module.parameters())
    return module, lambda x: x.reshape(len(x), -1) @ weight.T + bias, x


def load_function(function, **options):
    options = {"input_range": (0, 1), "layout": "nchw", "device": "cpu"} | options
    return advhub.load_model(function, framework="jax", **options)


def compute_margin_gradient(function, x):
    with expecting():
        return toy_models.compute_gradient(lambda x: function(x)[:, :2].diff(), x)


@pytest.mark.parametrize(
    "head",
    [jax.nn.softmax, lambda z: jax.numpy.log(jax.nn.softmax(z)), jax.nn.sigmoid],
    ids=["softmax", "log", "sigmoid"],
)
def test_jax_saturated_head_has_the_gradient_of_its_logits(linear_problem, head):
    module, function, x = linear_problem
    model = load_function(lambda x: head(function(x) * 1e4))
    expected = compute_margin_gradient(module, x) * 1e4
    assert toy_models.compute_relative_error(compute_margin_gradient(model, x), expected) < 1e-4


def test_jax_surrogates_temper_a_mean_of_softmaxes_and_pass_through_rounding(linear_problem):
    module, function, x = linear_problem

    def compute_probabilities(x):
        logits = function(jax.numpy.round(x * 1e5) / 1e5) * 1e4
        return (jax.nn.softmax(logits) + jax.nn.softmax(2 * logits)) / 2

    surrogates = load_function(compute_probabilities).get_surrogates(x)
    assert torch.equal(surrogates[SurrogateKind.TEMPERED](x).argsort(1), module(x).argsort(1))
    actual = compute_margin_gradient(surrogates[SurrogateKind.UNMASKED], x)
    expected = compute_margin_gradient(module, x)
    assert torch.cosine_similarity(actual.flatten(1), expected.flatten(1)).min() > 0.999


def test_jax_adapter_follows_changes_to_python_state(linear_problem):
    module, function, x = linear_problem
    state = {"scale": 1.0}
    model = load_function(lambda x: {"logits": function(x) * state["scale"], "features": x})
    fingerprints = set()
    for state["scale"] in (1.0, 1.01):
        torch.testing.assert_close(model(x[:3]), module(x[:3]) * state["scale"])
        expected = compute_margin_gradient(module, x) * state["scale"]
        torch.testing.assert_close(compute_margin_gradient(model, x), expected)
        fingerprints.add(model.compute_fingerprint(x.shape[1:]))
    assert len(fingerprints - {None}) == 2


def test_jax_adapter_freezes_no_random_choice_and_no_branch(linear_problem):
    module, function, x = linear_problem
    random_model = load_function(lambda x: function(x) + random.random() / 1000)
    assert random_model.is_random(x)
    with expecting():
        assert not torch.equal(random_model(x), random_model(x))
    branching_model = load_function(lambda x: function(x) if x.mean() > 0.3 else -function(x))
    for images, sign in ((x, 1), (x / 2, -1)):
        expected = sign * compute_margin_gradient(module, images)
        torch.testing.assert_close(compute_margin_gradient(branching_model, images), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("uses_side_stream", [False, True])
def test_torch_and_jax_ensemble_has_the_cpu_gradient_without_host_copies(net, x, tmp_path, uses_side_stream):
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU backend")
    torch_member = toy_models.make_cnn(1)
    jax_member = load_function(toy_models.make_jax_equivalent(net), layout="nhwc", device="cuda")
    ensemble = advhub.ensemble([advhub.load_model(torch_member, device="cuda"), jax_member])
    images = x[1:].cuda()  # 39 images need padding
    expected = toy_models.compute_gradient(lambda x: ((torch_member(x) + net(x)) / 2).sin(), x[1:])
    workload = torch.eye(4096, device="cuda")
    torch.cuda.synchronize()

    def compute_gradient():
        # The input is written behind slow work on this stream, so a missing wait would read stale memory.
        delayed_images = images * (workload @ workload)[0, 0]
        return toy_models.compute_gradient(lambda x: ensemble(x).sin(), delayed_images)

    stream = torch.cuda.stream(torch.cuda.Stream()) if uses_side_stream else nullcontext()
    with stream, use_precision("exact"), expecting():
        for _ in range(4):  # compilation and verification read values on the host
            compute_gradient()
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities) as profiler:
            gradient = compute_gradient()
            torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)
    copy_names = [event["name"] for event in events if event.get("cat") == "gpu_memcpy"]
    assert [name for name in copy_names if "DtoH" in name or "HtoD" in name] == []
    assert toy_models.compute_relative_error(gradient.cpu(), expected) < 1e-3
