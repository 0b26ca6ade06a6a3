import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import advhub
import toy_models
from advhub.models import SurrogateKind, expecting

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore::FutureWarning")

LOGIT_SCALE = 3000
RECOVERABLE_HEADS = {
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "log of softmax": lambda logits: torch.log(F.softmax(logits, dim=-1)),
    "exp of log_softmax": lambda logits: logits.log_softmax(1).exp(),
}
SATURATED_HEADS = {
    "mean of softmaxes": lambda logits: (logits.softmax(1) + (2 * logits).softmax(1)) / 2,
    "stacked softmaxes": lambda logits: torch.stack([logits, 2 * logits]).softmax(-1).mean(0),
    "log with an offset": lambda logits: (logits.softmax(1) + 1e-12).log(),
    "softmax of a softmax": lambda logits: logits.softmax(1).softmax(1),
}


def load_in_format(module, model_format, directory, x):
    options = {"input_range": (0, 1), "device": "cpu"}
    if model_format == "live":
        return advhub.load_model(module, **options)
    if model_format == "pt2":
        path = directory / "model.pt2"
        torch.export.save(torch.export.export(module, (x[:3].clone(),)), path)  # batches need padding
    else:
        if not hasattr(torch.jit, "load"):
            pytest.skip("this torch reads no TorchScript")
        path = directory / "model.pt"
        torch.jit.trace(module, x[:3].clone()).save(path)
    return advhub.load_model(path, trusted=True, **options)


def make_saturated_module(net, head):
    return toy_models.PrePostProcessed(net, after=lambda logits: head(logits * LOGIT_SCALE)).eval()


def compute_margin_gradient(function, x):
    with expecting(1):
        return toy_models.compute_gradient(lambda x: function(x)[:, :2].diff(), x)


def assert_same_direction(actual, expected):
    assert F.cosine_similarity(actual.flatten(1), expected.flatten(1), eps=1e-30).min() > 0.99


@pytest.mark.parametrize("model_format", ["live", "pt2", "torchscript"])
@pytest.mark.parametrize("head", RECOVERABLE_HEADS)
def test_saturated_head_has_the_gradient_of_its_logits(net, x, y, tmp_path, head, model_format):
    x = x[:8]
    model = load_in_format(make_saturated_module(net, RECOVERABLE_HEADS[head]), model_format, tmp_path, x)
    expected = compute_margin_gradient(net, x) * LOGIT_SCALE
    direct_gradient = toy_models.compute_gradient(lambda x: model(x)[:, :2].diff(), x)
    assert toy_models.compute_relative_error(compute_margin_gradient(model, x), expected) < 1e-3
    assert toy_models.compute_relative_error(direct_gradient, expected) < 1e-3
    assert torch.equal(model(x).argmax(1), y[:8])
    assert model(x).isfinite().all()
    assert model.get_surrogates(x) == {}


@pytest.mark.parametrize("model_format", ["live", "pt2", "torchscript"])
@pytest.mark.parametrize("output_count", [1, 5])
def test_saturated_sigmoid_has_the_gradient_of_its_logits(x, tmp_path, output_count, model_format):
    x = x[:8]
    net = toy_models.make_cnn(classes=output_count)
    model = load_in_format(make_saturated_module(net, torch.sigmoid), model_format, tmp_path, x)
    expected = compute_margin_gradient(advhub.load_model(net, device="cpu", output="logits"), x) * LOGIT_SCALE
    assert toy_models.compute_relative_error(compute_margin_gradient(model, x), expected) < 1e-3


@pytest.mark.parametrize("model_format", ["live", "pt2", "torchscript"])
@pytest.mark.parametrize("head", SATURATED_HEADS)
def test_tempered_surrogate_breaks_what_the_logits_break(net, x, y, tmp_path, head, model_format):
    x = x[:12]
    y = y[:12]
    model = load_in_format(make_saturated_module(net, SATURATED_HEADS[head]), model_format, tmp_path, x)
    attack = advhub.attack("bim", steps=3)
    sources = (net, model.get_surrogates(x)[SurrogateKind.TEMPERED], model)
    expected_count, tempered_count, direct_count = (
        int((toy_models.predict_labels(net, attack(source, x, y, eps=0.06)) != y).sum()) for source in sources
    )
    assert tempered_count >= expected_count - 1 > direct_count


def add_anti_adversary_step(classifier, x):
    with torch.enable_grad():
        delta = torch.zeros_like(x, requires_grad=True)
        logits = classifier(x.detach() + delta)
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), delta)
    return x - 0.15 * gradient.sign()


class PurifiedModule(nn.Module):
    """Purifies images, normalizes them and classifies them."""

    def __init__(self, net, purify):
        super().__init__()
        self.net = net
        self.purify = purify

    def classify(self, x):
        return self.net((x - 0.1) / 0.5)

    def forward(self, x):
        return self.classify(self.purify(self.classify, x))


def test_surrogates_include_the_normalized_classifier_inside_an_anti_adversary_layer(net, x):
    module = PurifiedModule(net, add_anti_adversary_step)
    surrogates = advhub.load_model(module, device="cpu").get_surrogates(x)
    submodule = surrogates[f"{SurrogateKind.SUBMODULE} 'net'"]
    torch.testing.assert_close(submodule(x), module.classify(x), atol=1e-3, rtol=0)
    assert SurrogateKind.DETACHED_LOOP not in surrogates  # it would repeat the submodule


def test_surrogates_detach_the_inner_loop_of_a_function(net, x):
    model = advhub.load_model(
        lambda x: net(add_anti_adversary_step(net, x)), framework="pytorch", device="cpu"
    )
    torch.testing.assert_close(model.get_surrogates(x)[SurrogateKind.DETACHED_LOOP](x), net(x))


def test_surrogates_bypass_a_purifier_without_a_gradient(net, x):
    def quantize_in_numpy(_classifier, x):
        return torch.from_numpy(np.round(x.detach().numpy() * 255) / 255)

    module = PurifiedModule(net, quantize_in_numpy)
    model = advhub.load_model(module, device="cpu")
    surrogate = model.get_surrogates(x)[SurrogateKind.IDENTITY]
    torch.testing.assert_close(surrogate(x), model(x))
    assert_same_direction(compute_margin_gradient(surrogate, x), compute_margin_gradient(module.classify, x))


@pytest.mark.parametrize(
    "mask_gradient",
    [lambda x: (x * 255).round() / 255, torch.Tensor.detach, lambda x: (x * 255).round().byte() / 255],
    ids=["round", "detach", "integers"],
)
def test_surrogates_pass_gradients_through_rounding_and_detaching(net, x, mask_gradient):
    model = advhub.load_model(lambda x: net(mask_gradient(x)), framework="pytorch", device="cpu")
    surrogate = model.get_surrogates(x)[SurrogateKind.UNMASKED]
    assert_same_direction(compute_margin_gradient(surrogate, x), compute_margin_gradient(net, x))


def test_surrogates_are_absent_for_an_ordinary_model_and_follow_a_change(net, x):
    model = advhub.load_model(toy_models.PrePostProcessed(net, before=lambda x: x * 2 - 1), device="cpu")
    assert model.get_surrogates(x) == {}
    model.network.original_module.before = lambda x: (x * 255).round() / 255
    assert SurrogateKind.UNMASKED in model.get_surrogates(x)
