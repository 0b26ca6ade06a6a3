"""The optimized copy, against the module that it was built from."""

import operator
import random
from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import advhub
from advhub.runtime import expecting, use_precision
from advhub_plugins.pytorch.module_state import ModuleSnapshot
from advhub_plugins.pytorch.optimized.cpu_layers import create_cpu_layer
from advhub_plugins.pytorch.optimized.cuda_layers import create_cuda_layer
from advhub_plugins.pytorch.optimized.half_precision import call_with_loss_scale
from advhub_plugins.pytorch.optimized.onednn import is_onednn_supported
from attack_helpers import make_photo_network
from toy_models import compute_gradient, compute_pixel_agreement, compute_relative_error, make_images

SIDES = st.integers(7, 19)


def assert_same_function(actual, expected, x, tolerance=1e-4):
    with expecting():
        assert compute_relative_error(actual(x), expected(x)) < tolerance
        gradients = [compute_gradient(lambda x, f=function: f(x).sin(), x) for function in (actual, expected)]
    assert compute_relative_error(*gradients) < tolerance * 100


def load_on_cpu(module, **options):
    return advhub.load_model(module, device="cpu", **options)


def get_copy(model):
    return model.network.runner.optimized_module


def find_module(model, module_type):
    return next(module for module in model.modules() if isinstance(module, module_type))


@pytest.mark.parametrize(
    "arguments",  # of nn.Conv2d
    [
        (64, 72, 3, 1, 1),
        (64, 64, 3, 1, "same"),
        *[(1, 72, 3, 1, 1), (1, 72, 5, 1, 0), (1, 72, 4, 4, 0), (1, 8, 5, 2, 4)],
        *[(3, 72, 3, 1, 1), (3, 72, 4, 1, 2), (3, 72, 7, 2, 3), (3, 72, 3, 2, 0), (3, 72, 2, 3, 1)],
        *[(8, 24, 1), (512, 512, 1), (8, 24, 1, 2), (8, 24, 1, 1, 2), (8, 24, 3, 2, 1)],
        *[(8, 24, (1, 5), (1, 2), (0, 2)), (8, 24, (3, 1), 1, "same"), (8, 24, 3, 1, 1, 2)],
        *[(24, 24, 5, 1, 2, 1, 24), (24, 24, 3, 2, 1, 1, 24), (8, 24, 3, 1, 1, 1, 4), (8, 16, 3, 3, 2, 2, 8)],
    ],
    ids=str,
)
@given(count=st.integers(1, 5), height=SIDES, width=SIDES)
def test_cpu_convolutions_equal_torch(arguments, count, height, width):
    torch.manual_seed(0)
    conv = nn.Conv2d(*arguments).requires_grad_(False)
    x = torch.randn(count, arguments[0], height, width).contiguous(memory_format=torch.channels_last)
    assert_same_function(create_cpu_layer(conv), conv, x, 1e-5)


@pytest.mark.parametrize(
    ("name", "layer_types"),
    [
        ("resnet18", {"_WinogradConv2d", "_StemConv2d", "SiteReLU"}),
        ("efficientnet_b0", {"SqueezeExciteWrapper"}),
        ("mobilenetv2_050", {"PackedConv2d"}),
        ("mobilenetv3_small_050", {"SqueezeExciteWrapper"}),
        ("densenet121", {"_FrozenBatchNorm2d"}),
        ("test_vit", {"_LinearAsConv"}),
        ("test_convnext", {"PackedConv2d"}),
        ("torchvision resnet18", {"_WinogradConv2d", "SiteReLU"}),
        ("torchvision mobilenet_v3_small", {"SqueezeExciteWrapper"}),
        ("torchvision alexnet", {"_AdaptivePoolBypass"}),
        ("torchvision squeezenet1_1", {"_WinogradConv2d"}),
    ],
)
def test_copy_of_published_architecture_equals_original(name, layer_types):
    original = make_photo_network(name)
    model = load_on_cpu(original)
    assert_same_function(model, original, make_images(4, (64, 64)), 3e-4)
    if "vit" not in name:
        assert_same_function(model, original, make_images(2, (224, 230)), 3e-4)
    assert layer_types <= {type(module).__name__ for module in get_copy(model).modules()}
    assert get_copy(model).options.fuses_operations


@pytest.mark.skipif(not is_onednn_supported("bf16"), reason="no bfloat16 in oneDNN on this CPU")
@pytest.mark.parametrize(
    "name", ["resnet10t", "test_efficientnet", "test_convnext", "test_vit", "densenet121"]
)
def test_copy_in_bf16_is_as_accurate_as_autocast(name):
    original = make_photo_network(name)
    x = make_images(4, (64, 64))
    errors = []
    for tune in (False, True):
        model = load_on_cpu(original, tune=tune)
        with use_precision("bf16"), expecting():
            logit_error = compute_relative_error(model(x), original(x))
            gradient_error = compute_relative_error(compute_gradient(model, x), compute_gradient(original, x))
        errors.append((logit_error, gradient_error))
    assert get_copy(model) is not None
    assert all(
        1e-4 < copy_error < 2 * autocast_error for autocast_error, copy_error in zip(*errors, strict=True)
    )
    assert_same_function(model, original, x, 3e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_callers_autocast_uses_original(net, x, dtype):
    model = load_on_cpu(net)
    with expecting(), torch.autocast("cpu", dtype):
        assert torch.equal(model(x), net(x).float())
    assert_same_function(model, net, x)
    assert get_copy(model) is not None


def test_calls_outside_attacks_use_original(net, x):
    model = load_on_cpu(net)
    assert_same_function(model, net, x)
    assert torch.equal(model(x), net(x))


@pytest.mark.parametrize("name", ["layer1", "layer2.0", "layer2.0.downsample", "layer2.0.conv1", "act1"])
def test_tap_on_copy_equals_original(name):
    torch.manual_seed(0)
    original = timm.create_model("resnet10t", num_classes=5, zero_init_last=False)
    results = []
    for tune in (True, False):
        model = load_on_cpu(original, tune=tune)
        x = make_images(4, (32, 32))
        shift = torch.full((1, 1, 1, 1), 0.1, requires_grad=True)
        with expecting():
            logits, _ = model.tap(x, [], {name: (torch.tensor(0.5), shift)})
            _, (features,) = model.tap(x.requires_grad_(), [name])
        feature_gradient = torch.ones_like(features)
        gradients = torch.autograd.grad([logits.sum(), features], [shift, x], [None, feature_gradient])
        results.append([logits, features, *gradients])
        assert feature_gradient.all()
    assert max(map(compute_relative_error, *results)) < 1e-2


class SharedGradientNetwork(nn.Module):
    """A sum passes one gradient to both activations, so neither may overwrite it."""

    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6())
        self.right = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(True))
        self.head = nn.Sequential(nn.Conv2d(8, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, x):
        return self.head(self.left(x) + self.right(x)) * self.head[0].out_channels


def test_shared_gradient_is_preserved_and_graph_is_reusable(x):
    original = SharedGradientNetwork()
    model = load_on_cpu(original)
    assert_same_function(model, original, x)
    assert get_copy(model).module.left[0].fuses_activation
    leaf = x.clone().requires_grad_()
    with expecting():
        total = model(leaf).sum()
    assert torch.equal(*(torch.autograd.grad(total, leaf, retain_graph=True)[0] for _ in range(2)))


class ResidualNetwork(nn.Module):
    """Two convolutions whose outputs `combine` merges. One ReLU is called twice."""

    def __init__(self, combine):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3)
        self.second = nn.Conv2d(8, 8, 3, padding=1)
        self.relu = nn.ReLU()
        self.combine = combine

    def forward(self, x):
        x = self.relu(self.first(x))
        return self.relu(self.combine(self.second(x), x)).mean((2, 3))


@pytest.mark.parametrize(
    ("combine", "is_fused"),
    [
        (operator.add, True),
        (operator.iadd, True),
        (lambda branch, skip: skip + branch, True),
        (lambda branch, skip: branch + skip.mean((2, 3), keepdim=True), True),
        (lambda branch, skip: branch + skip[:, : branch.shape[1]], False),
        (lambda branch, skip: torch.add(branch, skip, alpha=2), False),
        (lambda branch, skip: branch + branch, False),
        (lambda branch, skip: branch + 1, False),
    ],
)
def test_residual_sum_is_fused_where_possible(x, combine, is_fused):
    torch.manual_seed(0)
    original = ResidualNetwork(combine)
    model = load_on_cpu(original)
    assert_same_function(model, original, x)
    assert get_copy(model).module.second.fuses_residual == is_fused


class SumBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3)

    def forward(self, left, right):
        return self.conv(left + right).mean((2, 3), keepdim=True)


class TwoConsumerNetwork(nn.Module):
    """The left activation has a second consumer, which a gradient from `sum` does not pass through."""

    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        self.right = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        self.sum = SumBlock()

    def forward(self, x):
        right = self.right(x)
        left = self.left(x)
        return (self.sum(left, right) * left).mean((2, 3))


def test_gradient_from_inner_block_is_preserved(x):
    original = TwoConsumerNetwork()
    models = [load_on_cpu(original, tune=tune) for tune in (True, False)]
    assert_same_function(*(lambda x, model=model: model.tap(x, ["sum"])[1][0] for model in models), x)
    assert get_copy(models[0]).analysis.is_output_preserved("sum")


def test_short_attack_builds_no_copy_and_is_independent_of_history(net, x, y, tmp_path):
    model = load_on_cpu(net)
    settings = {"eps": 0.05, "norm": "l2"}
    advhub.transfer({"a": model}, (x[:1], y[:1]), attacks="fgsm", out=tmp_path, progress=False, **settings)
    expected = advhub.attack("fgsm")(model, x[:2], y[:2], **settings)
    assert get_copy(model) is None
    advhub.attack("pgd", steps=50)(model, x[:2], y[:2], **settings)
    assert get_copy(model) is not None
    assert torch.equal(expected, advhub.attack("fgsm")(model, x[:2], y[:2], **settings))


@pytest.mark.parametrize("arguments", [(8, 16, 3, 2, 1), (8, 8, 5, 1, "same", 1, 8), (3, 8, 3, 1, 2, 2)])
def test_cuda_convolution_without_fusion_equals_torch_on_the_cpu(arguments):
    torch.manual_seed(0)
    conv = nn.Conv2d(*arguments).half().requires_grad_(False)
    assert_same_function(create_cuda_layer(conv), conv, torch.randn(2, arguments[0], 9, 12).half(), 2e-3)


def test_negligible_weights_are_flushed():
    conv = nn.Conv2d(8, 8, 3, bias=False).requires_grad_(False)
    conv.weight[0] = 1e-30
    x = torch.rand(2, 8, 5, 5)
    output = create_cpu_layer(conv)(x)
    assert not output[:, 0].any()
    torch.testing.assert_close(output, conv(x))


def test_relu_moves_after_max_pooling(x):
    original = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(936, 5)
    )
    model = load_on_cpu(original)
    assert_same_function(model, original, x)
    assert isinstance(get_copy(model).module[1], nn.MaxPool2d)


class UnfoldableNetwork(nn.Module):
    """Reads the convolution's output twice, writes to its input, and uses `view`."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(4 * 18 * 26, 5)
        self.norm.running_var.fill_(4)

    def forward(self, x):
        x = self.conv(x.mul_(2))
        return self.head((self.norm(x) + x).view(len(x), -1))


def test_unfoldable_module_equals_original(x):
    original = UnfoldableNetwork().eval()
    assert_same_function(load_on_cpu(original), lambda x: original(x.clone()), x)


class BranchingNetwork(nn.Module):
    """`branch` receives this module, the input and the convolution's output."""

    def __init__(self, branch):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 3)
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8)])
        self.head = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
        self.norms[0].running_var.fill_(0.2)
        self.norms[1].running_mean.fill_(0.5)
        self.branch = branch
        self.eval()

    def forward(self, x):
        return self.head(self.branch(self, x, self.conv(x)))


@pytest.mark.parametrize(
    "branch",
    [
        lambda module, x, features: module.norms[int(x.mean() < 0.3)](features),
        lambda module, x, features: features if x.mean() < 0.3 else module.norms[0](features),
        lambda module, x, features: module.norms[0](features) + (features if x.mean() < 0.3 else 0),
    ],
)
def test_untraced_branch_falls_back_to_original(x, branch):
    original = BranchingNetwork(branch)
    model = load_on_cpu(original)
    for images in (x, x / 3, x):
        assert_same_function(model, original, images)


def test_branch_taken_late_in_an_attack_is_detected(x):
    original = BranchingNetwork(
        lambda module, x, features: module.norms[0](features) + (features if x.mean() < 0.3 else 0)
    )
    model = load_on_cpu(original)
    with expecting():
        model(x)
        assert get_copy(model) is not None
        outputs = [model(x[:2] / 3) for _ in range(70)]
    assert torch.equal(outputs[-1], original(x[:2] / 3))


def test_random_branch_keeps_its_distribution(x):
    model = load_on_cpu(BranchingNetwork(lambda module, x, features: random.choice(module.norms)(features)))
    with expecting():
        assert len({round(float(model(x).sum()), 3) for _ in range(30)}) == 2


def test_stateful_module_keeps_its_side_effects(x):
    def record_input(module, x, features):
        module.last_input = x
        return features

    model = load_on_cpu(BranchingNetwork(record_input))
    with expecting():
        model(x)
        model(x / 2)
    assert torch.equal(find_module(model, BranchingNetwork).last_input, x / 2)


@pytest.mark.parametrize(
    "modify",
    [
        lambda module: module[1].register_forward_hook(lambda _module, _inputs, output: output * 0.5),
        lambda module: module[4].register_forward_pre_hook(lambda _module, inputs: -inputs[0]),
        lambda module: module[4].register_full_backward_hook(lambda _module, inputs, _: (-inputs[0],)),
        lambda module: setattr(module[5], "forward", torch.relu),
        lambda module: setattr(module[1], "eps", 0.5),
        lambda module: module.add_module("2", nn.Sigmoid()),
        lambda module: module[0].weight.detach().neg_(),
        lambda module: module[0].weight.data.neg_(),
    ],
)
def test_change_after_loading_applies_to_next_attack(net, x, y, modify):
    attack = partial(advhub.attack("bim", steps=3), x=x, y=y, eps=0.05)
    model = load_on_cpu(net)
    reference = load_on_cpu(net, tune=False)
    unmodified = attack(model)
    handle = modify(find_module(model, nn.Sequential))
    modify(find_module(reference, nn.Sequential))
    assert compute_pixel_agreement(attack(model), attack(reference)) > 0.999
    assert compute_pixel_agreement(attack(model), unmodified) < 0.99
    if hasattr(handle, "remove"):
        handle.remove()
        assert torch.equal(attack(model), unmodified)


def test_snapshot_ignores_forward_passes(net, x):
    snapshot = ModuleSnapshot(net)
    net(x)
    assert snapshot.is_current()
    assert not snapshot.has_hooks


def test_loss_scale_preserves_tiny_gradients_in_float16():
    weight = torch.randn(5, 12, generator=torch.Generator().manual_seed(0)) / 100
    row_scales = torch.tensor([[1.0], [1e-6], [1e-13]])

    def compute_loss(x):
        return call_with_loss_scale(lambda x: x.half() @ weight.half().T, 256, x) * row_scales

    actual = compute_gradient(compute_loss, torch.rand(3, 12))
    torch.testing.assert_close(actual / row_scales, weight.sum(0).expand(3, -1), atol=1e-4, rtol=1e-2)
