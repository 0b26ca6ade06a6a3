"""SGM, BPA and TGR against torchattack, and across libraries and frameworks."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchattack
import torchvision
from torch import nn

import advhub
import toy_models
from advhub.attacks import make_bpa_rule, make_sgm_rule, make_tgr_rule
from advhub.models import SiteVisitor
from advhub_plugins.pytorch.backward_sites import visit_module_sites

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")

EPS = 8 / 255
IMAGES = toy_models.make_images(2, (64, 64))
LABELS = torch.tensor([1, 2])


def calibrate_batch_norms(net):
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            nn.init.constant_(layer.weight, 0.5)
    with torch.no_grad():
        net.train()(toy_models.make_images(16, (64, 64)))
    return net.eval()


def make_resnet(block_name):
    torch.manual_seed(0)
    block = getattr(torchvision.models.resnet, block_name)
    return calibrate_batch_norms(torchvision.models.ResNet(block, [2, 2, 2, 2], num_classes=5))


def make_vit(is_fused=True):
    torch.manual_seed(0)
    net = timm.models.VisionTransformer(64, num_classes=5, embed_dim=16, depth=12, num_heads=2)
    for block in net.blocks:
        block.attn.fused_attn = is_fused
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2):
            nn.init.normal_(layer.weight, std=0.2)
    return net.eval()


def compute_rule_gradient(net, rule, x=IMAGES, **options):
    model = advhub.load_model(net, device="cpu", **options)
    changed = model.with_backward_rules([rule], x) if rule else model
    torch.testing.assert_close(changed(x.clone().requires_grad_()), model(x), atol=1e-4, rtol=1e-4)
    return toy_models.compute_gradient(lambda x: F.cross_entropy(changed(x), LABELS, reduction="none"), x)


def assert_gradients_equal(actual, expected):
    assert (actual - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    ("block_name", "peer_name"), [("BasicBlock", "resnet18"), ("Bottleneck", "resnet50")]
)
@pytest.mark.parametrize("name", ["sgm", "bpa"])
def test_resnet_attack_equals_torchattack(name, block_name, peer_name):
    net = make_resnet(block_name)
    peer_class = getattr(torchattack, name.upper())
    expected = peer_class(copy.deepcopy(net), device="cpu", hook_cfg=peer_name, steps=2)(IMAGES, LABELS)
    actual, plain = (advhub.attack(spec, steps=2)(net, IMAGES, LABELS, eps=EPS) for spec in (name, "mi-fgsm"))
    assert toy_models.compute_pixel_agreement(actual, expected) > 0.99
    assert toy_models.compute_pixel_agreement(plain, expected) < 0.8


@pytest.mark.parametrize("is_fused", [False, True])
def test_tgr_equals_torchattack_on_each_image_alone(is_fused):
    peer = torchattack.TGR(make_vit(False), device="cpu", hook_cfg="vit_base_patch16_224", steps=2)
    expected = torch.cat([peer(IMAGES[[index]], LABELS[[index]]) for index in range(2)])
    net = make_vit(is_fused)
    actual, plain = (
        advhub.attack(spec, steps=2)(net, IMAGES, LABELS, eps=EPS) for spec in ("tgr", "mi-fgsm")
    )
    assert toy_models.compute_pixel_agreement(actual, expected) > 0.99
    assert toy_models.compute_pixel_agreement(plain, expected) < 0.8


@pytest.mark.parametrize("rule", [make_sgm_rule(), make_bpa_rule()])
def test_timm_and_torchvision_resnets_have_equal_gradients(rule):
    net = make_resnet("BasicBlock")
    timm_net = timm.create_model("resnet18", num_classes=5)
    timm_net.load_state_dict(net.state_dict())
    assert_gradients_equal(compute_rule_gradient(timm_net, rule), compute_rule_gradient(net, rule))


@pytest.mark.parametrize("rule", [make_sgm_rule(0.6), make_tgr_rule()])
def test_timm_and_torchvision_vits_have_equal_gradients(rule):
    timm_net = make_vit()
    net = torchvision.models.VisionTransformer(64, 16, 12, 2, 16, 64, num_classes=5)
    class_token, positions, *patch_weights = list(timm_net.parameters())[:4]
    weights = [class_token, *patch_weights, positions, *list(timm_net.parameters())[4:]]
    net.load_state_dict(dict(zip(net.state_dict(), weights, strict=True)))
    assert_gradients_equal(compute_rule_gradient(net, rule), compute_rule_gradient(timm_net, rule))


@pytest.mark.parametrize("rule", [make_sgm_rule(), make_bpa_rule(), make_tgr_rule()])
def test_rule_stays_on_the_device_and_reads_no_tensor_on_the_host(rule):
    net = MixedNetwork().eval().to("meta")

    def compute_meta_gradient(visitor):
        x = torch.empty(2, 3, 9, 9, device="meta", requires_grad=True)
        with visit_module_sites(net, visitor):
            logits = net(x)
        return torch.autograd.grad(logits.sum(), x)[0]

    visitor = SiteVisitor()
    compute_meta_gradient(visitor)
    selection = rule(visitor.sites)
    assert selection
    assert compute_meta_gradient(SiteVisitor([selection])).is_meta


class MixedNetwork(nn.Module):
    """A stem with max pooling, three residual blocks, and one transformer block."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.branches = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.mlp = nn.Linear(8, 8)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        for branch in self.branches:
            x = (branch(x).relu() + x).relu()
        x = x.flatten(2).mT
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head((x + self.mlp(x)).tanh().mean(1))


def convert_to_keras(net, keras):
    layers = keras.layers
    inputs = keras.Input((9, 9, 3))
    x = layers.MaxPooling2D(3, 2, "same")(layers.Conv2D(8, 3, padding="same", activation="relu")(inputs))
    for _ in net.branches:
        branch = layers.Activation("relu")(layers.Conv2D(8, 3, padding="same")(x))
        x = layers.ReLU()(layers.Add()([branch, x]))
    x = layers.Reshape((-1, 8))(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)])
    x = layers.Activation("tanh")(layers.Add()([x, layers.Dense(8)(x)]))
    model = keras.Model(inputs, layers.Dense(5, "softmax")(layers.GlobalAveragePooling1D()(x)))
    weights = list(net.parameters())
    projections = zip(weights[8].chunk(3), weights[9].chunk(3), strict=True)
    weights[8:10] = [weight for projection in projections for weight in projection]
    model.set_weights(
        [
            (weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight.t())
            .detach()
            .numpy()
            .reshape(target.shape)
            for weight, target in zip(weights, model.weights, strict=True)
        ]
    )
    return model


@pytest.mark.parametrize("package_name", ["keras", "tf_keras"])
@pytest.mark.parametrize("rule", [make_sgm_rule(), make_bpa_rule(), make_tgr_rule()])
def test_keras_and_pytorch_have_equal_gradients(rule, package_name):
    pytest.importorskip("advhub_plugins.tensorflow.runtime")
    torch.manual_seed(0)
    net = MixedNetwork()
    keras_model = convert_to_keras(net, pytest.importorskip(package_name))
    x = torch.rand(2, 3, 9, 9)
    expected = compute_rule_gradient(net, rule, x)
    model = advhub.load_model(keras_model, device="cpu", input_range=(0, 1))
    changed = model.with_backward_rules([rule], x)
    actual, plain = (
        toy_models.compute_gradient(
            lambda x, model=item: F.cross_entropy(model(x), LABELS, reduction="none"), x
        )
        for item in (changed, model)
    )
    assert_gradients_equal(actual, expected)
    assert_gradients_equal(plain, compute_rule_gradient(net, None, x))
    assert (plain - expected).norm() > 0.05 * expected.norm()
