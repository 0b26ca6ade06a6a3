"""Attacks and runs on a GPU, against the same work on the CPU or without CUDA graphs."""

import threading
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import advhub
import toy_models
from advhub.attacks import AttackProblem
from advhub.runtime import (
    ExecutionContext,
    capture_graph,
    compute_input_gradient,
    expecting,
    run_and_detect_synchronization,
    use_precision,
)
from advhub.threats import create_threat_model
from attack_helpers import TRANSFER_ATTACKS, is_misclassified, make_fast_attack, make_photo_network
from toy_models import compute_gradient, compute_relative_error, make_images

pytestmark = pytest.mark.cuda

NETWORKS = ["resnet26", "mobilenetv2_050", "test_efficientnet", "test_vit", "torchvision resnet18"]


def get_weight_dtypes(model):
    copy = model.network.runner.optimized_module
    return {module.weight.dtype for module in copy.modules() if isinstance(module, nn.Conv2d)}


@pytest.mark.parametrize("name", TRANSFER_ATTACKS)
def test_attack_runs_on_gpu_and_returns_on_input_device(net, x, y, name):
    model = advhub.load_model(net)
    x_adv = make_fast_attack(name)(model, x, y, eps=0.05)
    assert (model.device.type, x_adv.device.type) == ("cuda", "cpu")
    assert 0 < (x_adv - x).abs().max() <= 0.05 + 1e-6


def test_transfer_run_agrees_with_cpu(net, x, y):
    cpu_run, gpu_run = (
        advhub.transfer({"a": net}, (x, y), attacks="bim", eps=0.05, device=device)
        for device in ("cpu", "cuda")
    )
    assert abs(cpu_run.results.successes[0] - gpu_run.results.successes[0]) <= 1


def test_tensorflow_ensemble_gradient_agrees_with_cpu(net, x):
    pytest.importorskip("tensorflow")
    ensemble = advhub.ensemble(
        [net, advhub.load_model(toy_models.make_keras_equivalent(net), input_range=(0, 255))]
    )
    assert (
        compute_relative_error(compute_gradient(ensemble, x[1:].cuda()).cpu(), compute_gradient(net, x[1:]))
        < 1e-2
    )


def test_jax_scores_in_float32(net, x):
    pytest.importorskip("jax")
    model = advhub.load_model(
        toy_models.make_jax_equivalent(net), framework="jax", input_range=(0, 1), device="cuda"
    )
    assert compute_relative_error(model(x), net(x)) < 2e-5


@pytest.mark.parametrize("precision", ["fp16", "float32", "bf16"])
def test_audit_agrees_with_cpu(net, x, y, precision):
    settings = {"eps": [0.02, 0.04], "defenses": ["jpeg", "vote-detector"], "limit": 16}
    settings["attacks"] = "auto-whitebox(queries=50)"
    cpu_run = advhub.audit({"a": net}, (x, y), device="cpu", **settings)
    gpu_run = advhub.audit({"a": net}, (x, y), device="cuda", precision=precision, **settings)
    assert (cpu_run.headline.successes - gpu_run.headline.successes).abs().max() <= 2


def test_offloaded_model_returns_to_gpu_on_forward(net, x):
    model = advhub.load_model(net)
    expected = model(x)
    model.network.offload_to_cpu()
    assert not any(parameter.is_cuda for parameter in model.parameters())
    assert compute_relative_error(model(x), expected) < 1e-5


@pytest.mark.parametrize("name", NETWORKS)
def test_predictions_are_float32_and_copy_agrees_in_each_precision(name):
    network = make_photo_network(name)
    model = advhub.load_model(network)
    x = make_images(5, (64, 64))
    expected_gradient = compute_gradient(network, x).flatten()
    assert compute_relative_error(model(x), network(x)) < 2e-5
    for precision, min_cosine in (("exact", 0.999), ("float32", 0.9), ("fp16", 0.9), ("bf16", 0.3)):
        with use_precision(precision), expecting(allows_reduced_precision=True):
            gradients = [compute_input_gradient(x.cuda(), model) for _ in range(5)]
            assert model.is_capturable == (precision == "fp16")
        assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)  # eager, then replayed
        assert F.cosine_similarity(gradients[0].flatten().cpu(), expected_gradient, 0) > min_cosine
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cudnn.deterministic


def test_interleaved_and_repeated_backward_passes_recompute_activations(net, x):
    model = advhub.load_model(net)
    with use_precision("fp16"), expecting(allows_reduced_precision=True):
        for _ in range(4):
            leaves = [batch.cuda().requires_grad_() for batch in (x[:4], x[4:8], x[8:24])]
            totals = [model(leaf).sin().sum() for leaf in leaves]
            for total, leaf in 2 * list(zip(totals, leaves, strict=True)):
                (gradient,) = torch.autograd.grad(total, leaf, retain_graph=True)
                expected = compute_gradient(lambda images: net(images).sin(), leaf.cpu())
                assert compute_relative_error(gradient.cpu(), expected) < 5e-2
        assert model.is_capturable


@pytest.mark.parametrize(("weight_scale", "expected_dtype"), [(1, torch.float16), (1e7, torch.float32)])
def test_float16_falls_back_when_activations_overflow(x, y, weight_scale, expected_dtype):
    network = toy_models.make_cnn()
    network[0].weight.data *= weight_scale
    network[0].bias.data *= weight_scale
    network[1] = nn.GroupNorm(1, 8)
    model = advhub.load_model(network)
    with use_precision("fp16"):
        x_adv = advhub.attack("bim")(model, x, y, eps=0.05)
    assert get_weight_dtypes(model) == {expected_dtype}
    assert (x_adv != x).flatten(1).any(1).all()


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: x if x.mean() > 0 else -x,
        lambda x: x * torch.tensor([1.0], device=x.device),
        lambda x: x * torch.ones(1).to(x.device),
        lambda x: x * torch.ones(1).to(x.device, non_blocking=True),
    ],
)
def test_model_that_cannot_be_captured_runs_eagerly(net, x, y, preprocess):
    attack = advhub.attack("bim", steps=50)
    with use_precision("fp16"):
        actual = attack(toy_models.PrePostProcessed(net, preprocess), x, y, eps=0.05)
        expected = attack(net, x, y, eps=0.05)
    assert toy_models.compute_pixel_agreement(actual, expected) > 0.9
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.3)])
@pytest.mark.parametrize("name", ["pgd", "mi-fgsm", "apgd", "orthogonal-pgd"])
def test_captured_steps_equal_eager_steps(net, x, y, name, norm, eps):
    attack = advhub.attack(name, steps=80)
    problem = AttackProblem.from_inputs(net, x, y, create_threat_model(norm, eps))
    graphs = []

    def record_capture(*arguments):
        graphs.append(capture_graph(*arguments))
        return graphs[-1]

    with patch("advhub.attacks.step_executor.capture_graph", record_capture):
        captured = attack.generate(problem, ExecutionContext(precision="fp16"))
    with patch("advhub.attacks.step_executor._MIN_REMAINING_STEPS", 1000):
        eager = attack.generate(problem, ExecutionContext(precision="fp16"))
    assert graphs
    assert all(graphs)
    assert torch.equal(captured.x_adv, eager.x_adv)
    assert torch.equal(captured.gradient_count, eager.gradient_count)


@pytest.mark.parametrize("name", ["apgd", "square(queries=300)", "fmn", "auto-whitebox(queries=50)"])
def test_tracked_attack_is_as_strong_as_on_cpu(net, x, y, name):
    cpu_count, gpu_count = (
        is_misclassified(
            net, advhub.attack(name)(advhub.load_model(net, device=device), x, y, eps=0.03), y
        ).sum()
        for device in ("cpu", "cuda")
    )
    assert 0 < cpu_count <= gpu_count + 2


def test_synchronization_is_detected_in_calling_thread_only():
    tensor = torch.ones(2, device="cuda")

    def synchronize_in_other_thread():
        thread = threading.Thread(target=tensor.tolist)
        thread.start()
        thread.join()

    assert run_and_detect_synchronization(tensor.tolist)
    assert not run_and_detect_synchronization(tensor.sum)
    assert not run_and_detect_synchronization(synchronize_in_other_thread)


@pytest.mark.parametrize("name", TRANSFER_ATTACKS)
def test_attack_is_reproducible(name):
    model = advhub.load_model(make_photo_network("resnet10t"), size=48)
    x = make_images(3, (64, 64))
    assert torch.equal(*(make_fast_attack(name)(model, x, [0, 1, 2], eps=1.0, norm="l2") for _ in range(2)))


@pytest.mark.parametrize("name", ["resize-pad", "rotate", "stretch", "gaussian-blur", "median", "edges"])
def test_attack_through_defense_is_reproducible(net, x, y, name):
    model = advhub.defend(advhub.load_model(net), name)
    assert torch.equal(*(advhub.attack("pgd")(model, x, y, eps=1.0, norm="l2") for _ in range(2)))


def test_run_recovers_from_out_of_memory():
    networks = {name: make_photo_network(name) for name in ("resnet26", "resnet10t")}
    x = make_images(32, (448, 448))
    y = toy_models.predict_labels(networks["resnet26"], x)
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.get_device_properties().total_memory)
    try:
        with pytest.warns(UserWarning, match="Out of memory"):
            run = advhub.transfer(
                networks, (x, y), attacks="pgd", eps=0.03, check_accuracy=False, batch_size=32
            )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not run.errors
    assert (run.records.linf > 0).all()
