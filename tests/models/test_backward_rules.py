"""Backward rules: their sites, their scope, and closed forms of the gradients that they give."""

from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import advhub
import toy_models
from advhub.attacks import Iterative, make_bpa_rule, make_sgm_rule, make_tgr_rule
from advhub.runtime import count_passes, expecting
from attack_helpers import make_photo_network
from toy_models import compute_gradient, compute_relative_error


def negate_gradient(_site, _x, gradient):
    return -gradient


def select_first_output(sites):
    return {sites[0]: negate_gradient}


def list_sites(net, x):
    sites = []
    advhub.load_model(net, device="cpu").with_backward_rules([lambda found: sites.extend(found) or {}], x)
    return sites


class ResidualChain(nn.Module):
    """Three linear residual blocks, each with another form of addition, behind additions that are none."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(3))
        self.offset = nn.Parameter(torch.zeros(1, 12))

    def forward(self, x):
        x = x.flatten(1)
        x = (x + x * 1) / 2 + self.offset
        x = torch.add(x, self.layers[0](x))
        branch = self.layers[1](x)
        branch += x
        output = branch.clone()
        output.add_(self.layers[2](branch))
        return output


@pytest.mark.parametrize("wraps_in_function", [False, True])
def test_sgm_scales_the_jacobian_of_each_branch_after_the_first(wraps_in_function):
    net = ResidualChain()
    x = torch.rand(2, 3, 2, 2)
    source = (lambda x: net(x)) if wraps_in_function else net
    model = advhub.load_model(source, framework="pytorch", device="cpu")
    first, second, third = (
        torch.eye(12) + factor * layer.weight.detach()
        for factor, layer in zip((1, 0.3, 0.3), net.layers, strict=True)
    )
    actual = compute_gradient(model.with_backward_rules([make_sgm_rule(0.3)], x), x)
    torch.testing.assert_close(actual.flatten(1), (third @ second @ first).sum(0).expand(2, -1))


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((3, 2), (2, 3), ceil_mode=True)]
)
def test_sharp_bpa_pooling_has_the_gradient_of_max_pooling(pool):
    x = (1 + torch.randperm(2 * 3 * 8 * 11, generator=torch.Generator().manual_seed(0))).view(
        2, 3, 8, 11
    ) / 528
    net = nn.Sequential(pool, nn.Tanh(), nn.Flatten())
    model = advhub.load_model(net, device="cpu", output="logits").with_backward_rules([make_bpa_rule(1e5)], x)
    torch.testing.assert_close(compute_gradient(model, x), compute_gradient(net, x))


def test_bpa_has_the_derivative_of_silu_when_a_relu_result_is_discarded():
    def apply_relu_in_place(x):
        x = 8 * x - 4
        x.relu_()
        return x.flatten(1)

    x = torch.rand(2, 3, 2, 2)
    model = advhub.load_model(apply_relu_in_place, framework="pytorch", device="cpu", output="logits")
    changed = model.with_backward_rules([make_bpa_rule()], x)
    assert torch.equal(changed(x.clone().requires_grad_()), model(x))
    torch.testing.assert_close(compute_gradient(changed, x), compute_gradient(lambda x: F.silu(8 * x - 4), x))


@pytest.mark.parametrize("is_fused", [False, True])
def test_masked_attention_keeps_its_output_and_has_four_sites(is_fused):
    torch.manual_seed(0)
    net = timm.models.SwinTransformer(
        32, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4, num_classes=5
    )
    for block in net.layers[0].blocks:
        block.attn.fused_attn = is_fused
    x = toy_models.make_images(2, (32, 32))
    block_kinds = [*["attention_input"] * 3, "attention_logits", "residual", "residual"]
    assert sorted(site.kind for site in list_sites(net, x) if site.kind != "output") == sorted(
        block_kinds * 2
    )
    model = advhub.load_model(net, device="cpu")
    changed = model.with_backward_rules([lambda sites: dict.fromkeys(sites, lambda _site, _x, g: g)], x)
    torch.testing.assert_close(changed(x.clone().requires_grad_()), model(x))
    torch.testing.assert_close(compute_gradient(changed, x), compute_gradient(model, x))


def test_a_layer_output_has_the_same_site_in_both_frameworks(model, keras_classifier, x):
    def make_rule(layer):
        def weight_by_input(site, output, gradient):
            assert output.shape == gradient.shape == (len(x), *site.shape)
            return gradient * output * torch.arange(8).view(8, 1, 1)

        return lambda sites: {site: weight_by_input for site in sites if site.layer == layer}

    expected = compute_gradient(model.with_backward_rules([make_rule("3")], x), x)
    actual = compute_gradient(keras_classifier.with_backward_rules([make_rule("middle")], x), x)
    assert toy_models.compute_relative_error(actual, expected) < 1e-4
    assert toy_models.compute_relative_error(compute_gradient(model, x), expected) > 0.5


@pytest.mark.parametrize(
    "defense", [None, "gaussian-blur", "transform-ensemble(transforms=('flip', 'gaussian-blur'))"]
)
def test_rules_reach_mixed_ensembles_and_defenses_and_leave_them_unchanged(
    model, keras_classifier, x, defense
):
    source = advhub.ensemble([model, keras_classifier])
    if defense:
        source = advhub.defend(source, defense).fit(toy_models.make_images(48, seed=1))
    fingerprint = source.compute_fingerprint(x.shape[1:])
    with expecting():
        expected = compute_gradient(source, x)
        changed = source.with_backward_rules([select_first_output], x)
        assert toy_models.compute_relative_error(compute_gradient(changed, x), -expected) < 1e-4
        assert torch.equal(compute_gradient(source, x), expected)
    assert source.compute_fingerprint(x.shape[1:]) == fingerprint is not None


def test_rules_are_chained(model, x):
    changed = model.with_backward_rules([select_first_output] * 2, x)
    assert torch.equal(compute_gradient(changed, x), compute_gradient(model, x))
    changed = changed.with_backward_rules([select_first_output], x)
    assert torch.equal(compute_gradient(changed, x), -compute_gradient(model, x))


@pytest.mark.parametrize("name", ["mi-fgsm", "logit(steps=4)", "cfm(steps=4)"])
def test_any_iterative_attack_takes_a_rule_at_no_extra_passes(model, x, y, name):
    attack = advhub.attack(name)
    with count_passes() as plain_counter:
        expected = attack(model, x, y, eps=0.02)
    with count_passes() as counter:
        actual = replace(attack, backward_rules=[select_first_output])(model, x, y, eps=0.02, targeted=True)
    assert toy_models.compute_pixel_agreement(actual, expected) > 0.99
    assert (counter.forward_count, counter.backward_count) == (
        plain_counter.forward_count,
        plain_counter.backward_count,
    )


def test_early_stop_follows_the_rule(model, net, x, y):
    attack = Iterative(reach=2, early_stop=True)
    plain, negated = (
        toy_models.predict_labels(net, replace(attack, backward_rules=rules)(model, x, y, eps=0.05)) != y
        for rules in ([select_first_output] * 2, [select_first_output])
    )
    assert plain.float().mean() > 0.5
    assert not negated.any()


def test_a_failed_forward_pass_leaves_no_hook(model, net, x, monkeypatch):
    changed = model.with_backward_rules([select_first_output], x)
    module = model.network.original_module
    with monkeypatch.context() as patch:
        patch.setattr(module[4], "forward", lambda x: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            compute_gradient(changed, x)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    torch.testing.assert_close(compute_gradient(model, x), compute_gradient(net, x))


@pytest.mark.parametrize("name", ["sgm", "bpa", "tgr"])
def test_an_attack_whose_rule_selects_nothing_is_an_error(model, x, y, name):
    with pytest.raises(advhub.InputError, match=f"select_{name}_sites selects no operation"):
        advhub.attack(name)(model, x, y, eps=0.05)


def test_one_member_of_an_ensemble_suffices():
    x = torch.rand(2, 3, 2, 2)
    members = [ResidualChain(), nn.Sequential(nn.Flatten(), nn.Linear(12, 12))]
    source = advhub.ensemble([advhub.load_model(member, device="cpu") for member in members])
    assert source.supports_backward_rule(make_sgm_rule(), x)
    assert not source.supports_backward_rule(make_tgr_rule(), x)
    assert source.with_backward_rules([make_sgm_rule()], x).members[1] == source.members[1]


def test_a_rule_is_part_of_the_cache_key():
    attacks = [advhub.attack(spec) for spec in ("sgm", "sgm(gamma=0.5)", "mi-fgsm")]
    assert len({attack.cache_key for attack in attacks} - {None}) == 3
    assert replace(attacks[2], backward_rules=[make_sgm_rule()]).cache_key is None


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_torchscript_module_in_memory_loads_and_has_no_sites(x):
    net = toy_models.make_cnn()
    model = advhub.load_model(torch.jit.script(net), device="cpu")
    torch.testing.assert_close(compute_gradient(model, x), compute_gradient(net, x))
    assert not model.supports_backward_rule(select_first_output, x)


@pytest.mark.parametrize("name", ["resnet26", "torchvision resnet18", "vgg11_bn"])
def test_optimized_copy_follows_a_relu_rule_as_the_original_does(name):
    def select_alternate_relus(sites):
        relus = [site for site in sites if site.kind == "relu"]
        return dict.fromkeys(relus[1::2], lambda _site, x, gradient: gradient * x.sigmoid())

    network = make_photo_network(name)
    if "vgg" in name:
        network = nn.Sequential(network.features, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = toy_models.make_images(2, (64, 64))
    model = advhub.load_model(network, device="cpu")
    changed = model.with_backward_rules([select_alternate_relus], x)
    expected = compute_gradient(changed, x)
    with expecting():
        actual = compute_gradient(changed, x)
        unchanged = compute_gradient(model, x)
    assert model.network.runner.optimized_module is not None
    assert compute_relative_error(actual, expected) < 2e-2
    assert compute_relative_error(unchanged, compute_gradient(network, x)) < 5e-2
    assert compute_relative_error(unchanged, expected) > 0.3
