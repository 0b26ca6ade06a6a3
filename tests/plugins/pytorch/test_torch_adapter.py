import copy
import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import advhub
import toy_models
from advhub.runtime import count_passes, expecting, limit_batch_size
from advhub.seeding import fork_seeded_rng

Prediction = namedtuple("Prediction", "embedding logits")


def test_attack_leaves_the_users_module_unchanged(x, y):
    module = nn.Sequential(toy_models.make_cnn(), nn.Dropout(0.5)).train()
    original_state = copy.deepcopy(module.state_dict())
    first, second = (advhub.attack("pgd")(module, x, y, eps=0.05) for _ in range(2))
    assert torch.equal(first, second)
    assert all(submodule.training for submodule in module.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), original_state, rtol=0, atol=0)


def test_module_never_receives_more_than_the_batch_size(net, x, y):
    batch_sizes = []
    model = advhub.load_model(
        lambda x: batch_sizes.append(len(x)) or net(x), framework="pytorch", device="cpu"
    )
    with limit_batch_size(7), count_passes() as counter:
        advhub.attack("bsr", steps=2, copies=3)(model, x, y, eps=0.05)
    assert max(batch_sizes) == 7
    assert counter.backward_count == 2 * 3 * len(x)


class ContainerModule(nn.Module):
    """Passes its features and logits to `pack_outputs`."""

    def __init__(self, net, pack_outputs):
        super().__init__()
        self.body = net[:-1]
        self.head = net[-1]
        self.projection = nn.Linear(12, 7)
        self.pack_outputs = pack_outputs

    def forward(self, x):
        features = self.body(x)
        return self.pack_outputs(self, features, self.head(features))


CONTAINERS = {
    "logits first": lambda _, features, logits: (logits, features),
    "features first": lambda _, features, logits: (features, logits),
    "features of equal width": lambda _, features, logits: (features[:, :5], logits),
    "list": lambda _, features, logits: [logits],
    "nested": lambda _, features, logits: (None, [features], {"head": logits}, logits.sum()),
    "labels and confidence": lambda _, features, logits: (*logits.softmax(1).max(1), logits),
    "auxiliary head": lambda module, features, logits: (logits, module.head(features.flip(1))),
    "dict": lambda module, features, logits: {"aux": module.projection(features), "out": logits},
    "named tuple": lambda module, features, logits: Prediction(module.projection(features), logits),
    "squeezed": lambda _, features, logits: logits.squeeze(),
    "unit axes": lambda _, features, logits: logits[:, :, None, None],
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_adapter_finds_the_logits_in_a_container(net, x, container):
    model = advhub.load_model(ContainerModule(net, CONTAINERS[container]), device="cpu")
    for images in (x[:1], x):
        torch.testing.assert_close(model(images), net(images))
        with expecting():
            gradient = toy_models.compute_gradient(model, images)
        assert toy_models.compute_relative_error(gradient, toy_models.compute_gradient(net, images)) < 1e-3


def test_adapter_asks_for_output_key_when_two_heads_qualify(net, x):
    module = ContainerModule(net, lambda module, features, logits: (module.projection(features), logits))
    with pytest.raises(advhub.InputError, match=r"'0' of shape \(2, 7\), '1' of shape \(2, 5\).*output_key="):
        advhub.load_model(module)(x)
    with pytest.raises(advhub.InputError, match="output_key='2' names no output"):
        advhub.load_model(module, output_key=2)(x)
    for output_key in (1, -1):
        torch.testing.assert_close(advhub.load_model(module, output_key=output_key, device="cpu")(x), net(x))


@pytest.mark.parametrize("input_size", [(4, 4), (1, 16)])
def test_adapter_flattens_images_for_a_dense_network(input_size):
    module = nn.Linear(48, 5)
    x = torch.rand(6, 3, *input_size)
    torch.testing.assert_close(advhub.load_model(module, device="cpu")(x), module(x.flatten(1)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("casts_input", [False, True])
def test_adapter_predicts_in_the_modules_own_dtype(net, x, dtype, casts_input):
    converted = copy.deepcopy(net).to(dtype)
    module = (
        toy_models.PrePostProcessed(converted, before=lambda x: x.to(dtype)) if casts_input else converted
    )
    model = advhub.load_model(module, device="cpu")
    assert torch.equal(model(x[:8]), converted(x[:8].to(dtype)).float())
    with expecting():
        gradient = toy_models.compute_gradient(lambda x: model(x)[:, 0] * 1e-12, x[:8]) * 1e12
    expected = toy_models.compute_gradient(lambda x: net(x)[:, 0], x[:8])
    assert toy_models.compute_relative_error(gradient, expected) < 0.2


def test_adapter_recovers_logits_and_has_a_fingerprint_for_a_compiled_module(net, x):
    module = torch.compile(nn.Sequential(net, nn.Softmax(1)), backend="eager")
    model = advhub.load_model(module, device="cpu")
    with expecting(1):
        torch.testing.assert_close(model(x[:2]), net(x[:2]))
    assert model.compute_fingerprint(x.shape[1:]) is not None


def test_fingerprint_follows_changes_to_the_loaded_module(net):
    model = advhub.load_model(net)
    module = model.network.original_module
    fingerprints = [model.compute_fingerprint((3, 20, 28))]
    for change_module in (
        lambda: module[0].weight.data.mul_(2),
        lambda: setattr(module[1], "eps", 0.1),
        lambda: module[1].train(),
        lambda: module[2].register_full_backward_hook(lambda *_: None),
    ):
        change_module()
        fingerprints.append(model.compute_fingerprint((3, 20, 28)))
    assert len(set(fingerprints) - {None}) == 5
    assert advhub.load_model(net).compute_fingerprint((3, 20, 28)) == fingerprints[0]


def disable_classes(logits):
    probabilities = logits.softmax(1)
    probabilities[:, [1, 3]] = 0
    return probabilities


def scale_by_priors(logits):
    probabilities = logits.softmax(1)
    probabilities.data *= torch.tensor([5, 1, 0.1, 1, 3])
    return probabilities


def overwrite_logits(logits):
    probabilities = logits.clone().softmax(1)
    logits.neg_()
    return probabilities


HEADS = {
    "logits": lambda logits: logits,
    "softmax": lambda logits: (logits * 50).softmax(1),
    "log of softmax": lambda logits: (logits * 50).softmax(1).log(),
    "sigmoid": lambda logits: logits.sigmoid(),
    "reordered softmax": lambda logits: logits.softmax(1)[:, [4, 2, 0, 1, 3]],
    "disabled classes": disable_classes,
    "priors": scale_by_priors,
    "overwritten logits": overwrite_logits,
}


class IrregularModule(nn.Module):
    """A classifier with a batch-dependent branch, an in-place edit of its input and a random choice."""

    def __init__(self, seed, head, has_branch, edits_input, is_random):
        super().__init__()
        self.net = toy_models.make_cnn(seed)
        self.norms = nn.ModuleList([self.net[1], nn.BatchNorm2d(8)])
        self.head = head
        self.has_branch = has_branch
        self.edits_input = edits_input
        self.is_random = is_random

    def forward(self, x):
        features = self.net[0](x.mul_(0.9) if self.edits_input else x)
        if self.has_branch:  # noise has neighboring pixels that differ, and the test images do not
            is_smooth = bool(x.diff().abs().mean() < 0.15)
            features = self.norms[is_smooth](features) + self.norms[0](features)
        else:
            features = self.norms[0](features)
        logits = self.net[2:](features)
        if self.is_random:
            logits = logits.roll(random.randrange(5), 1)
        return HEADS[self.head](logits)


module_strategy = st.builds(
    lambda *arguments: IrregularModule(*arguments).eval(),
    st.integers(0, 3),
    st.sampled_from(list(HEADS)),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)


@settings(max_examples=20)
@given(module=module_strategy, hooked_index=st.sampled_from([0, 4, 8]))
def test_predictions_equal_a_plain_loop_while_hooks_come_and_go(module, hooked_index):
    x = toy_models.make_images(12, (10, 12))
    model = advhub.load_model(module, device="cpu")

    def assert_same_predictions():
        x_adv = advhub.attack("bim", steps=2)(model, x, torch.zeros(len(x), dtype=torch.long), eps=0.03)
        for images in (x, x_adv, x_adv.clone().requires_grad_()):
            with fork_seeded_rng("choice"):
                expected = toy_models.predict_labels(module, images.detach().clone())
            with fork_seeded_rng("choice"):
                assert torch.equal(model(images).argmax(1), expected)

    def negate_output(_layer, _inputs, output):
        return -output

    assert_same_predictions()
    with (
        module.net[hooked_index].register_forward_hook(negate_output),
        model.network.original_module.net[hooked_index].register_forward_hook(negate_output),
    ):
        assert_same_predictions()
    assert_same_predictions()
    assert model.is_random(x) == module.is_random


@pytest.mark.parametrize("head", ["softmax", "disabled classes", "priors"])
def test_run_reports_the_predictions_of_a_plain_loop(head, x, y):
    module = IrregularModule(0, head, has_branch=True, edits_input=True, is_random=False).eval()
    images = []

    def run_bim(model, x, y, **threat):
        images.append(advhub.attack("bim", steps=8)(model, x, y, **threat))
        return images[-1]

    run = advhub.transfer(
        {"m": module},
        (x, y),
        attacks=run_bim,
        eps=8 / 255,
        device="cpu",
        check_accuracy=False,
        progress=False,
    )
    x_adv = (torch.cat(images) * 255).round() / 255
    assert run.records.clean_prediction.tolist() == toy_models.predict_labels(module, x.clone()).tolist()
    assert run.records.prediction.tolist() == toy_models.predict_labels(module, x_adv).tolist()


def test_one_sigmoid_output_is_attacked_like_two_logits(x):
    module = toy_models.make_cnn(classes=1)
    two_logit_model = advhub.load_model(lambda x: F.pad(module(x), (1, 0)), framework="pytorch", device="cpu")
    sigmoid_model = advhub.load_model(nn.Sequential(module, nn.Sigmoid(), nn.Flatten(0)), device="cpu")
    y = toy_models.predict_labels(two_logit_model, x)
    actual, expected = (
        advhub.attack("bim")(model, x, y, eps=0.05) for model in (sigmoid_model, two_logit_model)
    )
    assert toy_models.compute_pixel_agreement(actual, expected) > 0.999
