import random

import numpy as np
import pytest
import torch
from torch import nn

import advhub
import toy_models
from advhub.models import ModelConfig, Network, NetworkOutput, expecting, infer_config_from_shape
from advhub.models.classifier import Classifier
from advhub.runtime import count_passes


class MisreportingNetwork(Network):
    """Claims that its output is a softmax, but swaps two classes of every second image afterwards."""

    framework = "test"
    config = ModelConfig(input_range=(0, 1))

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.recover_logits(x).scores

    def recover_logits(self, x):
        logits = self.module(x)
        probabilities = logits.softmax(1).clone()
        probabilities[1::2] = probabilities[1::2].roll(1, 1)
        return NetworkOutput(probabilities, logits, "softmax")


def load_function(function, **options):
    return advhub.load_model(function, framework="pytorch", device="cpu", **options)


def test_classifier_uses_recovered_logits_only_in_rows_that_match(net, x):
    network = MisreportingNetwork(net)
    model = Classifier(network, network.config, None)
    with expecting():
        proposal = model(x)
    torch.testing.assert_close(proposal[::2], net(x)[::2])
    torch.testing.assert_close(proposal[1::2], network(x)[1::2].log())
    torch.testing.assert_close(model(x.clone().requires_grad_()), network(x).log())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("output_dtype", [None, torch.float32])
def test_classifier_reads_a_half_precision_softmax_as_probabilities(net, x, dtype, output_dtype):
    def compute_probabilities(x):
        return net(x).softmax(1).to(dtype).to(output_dtype)

    model = load_function(compute_probabilities)
    torch.testing.assert_close(model(x).exp(), compute_probabilities(x).float())
    assert ("output", "probabilities") in [decision[:2] for decision in model.get_decisions()]


def test_classifier_follows_a_change_of_output_kind(net, x):
    model = advhub.load_model(net, device="cpu")
    torch.testing.assert_close(model(x), net(x))
    with model.network.original_module.register_forward_hook(lambda _, _inputs, logits: logits.softmax(1)):
        torch.testing.assert_close(model(x), net(x).log_softmax(1))
    with expecting(1):
        torch.testing.assert_close(model(x), net(x))


def test_classifier_does_not_take_coincidental_logits_for_probabilities():
    x = torch.tensor([0.3, 0.7]).view(1, 1, 1, 2)
    torch.testing.assert_close(load_function(lambda x: x.flatten(1))(x), x.flatten(1))


def test_classifier_asks_for_the_kind_of_one_bounded_output(x):
    def compute_brightness(x):
        return x.mean((1, 2, 3))

    with pytest.raises(advhub.InputError, match="one output"):
        load_function(compute_brightness)(x)
    model = load_function(compute_brightness, output="probabilities")
    torch.testing.assert_close(model(x).softmax(1)[:, 1], compute_brightness(x))


@pytest.mark.parametrize(
    "draw_number",
    [random.random, np.random.rand, lambda: float(torch.rand(())), np.random.default_rng(0).random],
    ids=["python", "numpy", "torch", "private generator"],
)
def test_is_random_detects_randomness_on_some_images_only(net, x, draw_number):
    images = x.clone()
    images[25] /= 10

    def add_noise_to_dark_images(x):
        is_dark = x.amax((1, 2, 3)) < 0.2
        return net(x) + is_dark[:, None] * draw_number() if is_dark.any() else net(x)

    model = load_function(add_noise_to_dark_images)
    assert not model.is_random(x)
    assert model.is_random(images)


def test_is_random_is_cached_for_one_attack_only(net, x):
    calls = []
    model = advhub.load_model(nn.Sequential(net, nn.Dropout()), device="cpu")
    model.network.original_module.register_forward_hook(lambda *_: calls.append(1))
    with expecting(), count_passes() as counter:
        assert not model.is_random(x)
        call_count = len(calls)
        assert not model.is_random(x)
    assert len(calls) == call_count
    assert counter.forward_count == 0
    model.network.original_module[1].train()
    with expecting():
        assert model.is_random(x)


@pytest.mark.cuda
def test_is_random_detects_draws_from_the_cuda_generator(net, x):
    module = toy_models.PrePostProcessed(net, after=lambda logits: logits + 0 * torch.rand_like(logits))
    assert advhub.load_model(module, device="cuda").is_random(x)


def test_has_gradient_follows_the_model_and_uses_several_images(net, x):
    module = toy_models.PrePostProcessed(net, before=lambda x: x.clamp_min(0.1))
    model = advhub.load_model(module, device="cpu")
    assert model.has_gradient(torch.cat([torch.zeros_like(x[:1]), x]))
    model.network.original_module.before = torch.round
    assert not model.has_gradient(x)


@pytest.mark.parametrize(("shape", "channels"), [((None, 12), 1), ((None, 36), 3), ((None, 3, 4), 1)])
def test_classifier_reshapes_images_to_a_declared_input_shape(shape, channels):
    x = torch.rand(2, 1, 3, 4).expand(-1, 3, -1, -1)
    options = infer_config_from_shape(shape, "nhwc").model_dump(exclude_unset=True)
    shapes = []
    model = load_function(lambda x: shapes.append(x.shape[1:]) or x.flatten(1) - 2, **options)
    torch.testing.assert_close(model(x), x[:, :channels].permute(0, 2, 3, 1).flatten(1) - 2)
    assert set(shapes) == {shape[1:]}


def test_classifier_advises_input_options_only_for_shape_errors(x):
    with pytest.raises(advhub.InputError, match="size=, channels= or layout="):
        advhub.load_model(nn.Conv2d(1, 5, 3))(x)
    with pytest.raises(advhub.InputError, match="KeyError") as error:
        load_function(lambda x: {}["weights " * 1000])(x)
    assert "size=" not in str(error.value)
    assert len(str(error.value)) < 700
    with pytest.raises(advhub.InputError, match=r"one row for each image.*\(2, 3, 20, 28\)"):
        advhub.load_model(nn.ReLU())(x)
