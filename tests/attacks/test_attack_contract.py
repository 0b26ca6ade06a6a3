"""`Attack.generate`, and its short form."""

import pytest
import torch
import torch.nn.functional as F

import advhub
import toy_models
from advhub.attacks import AttackProblem, AttackWarning, losses
from advhub.runtime import ExecutionContext, count_passes
from advhub.threats import create_threat_model
from attack_helpers import is_misclassified


@pytest.fixture
def problem(model, x, y):
    return AttackProblem.from_inputs(model, x, y, create_threat_model("linf", "8/255"))


def test_generate_equals_short_form_and_counts_passes(model, x, y, problem):
    attack = advhub.attack("pgd", steps=4)
    context = ExecutionContext(seed=7)
    result = attack.generate(problem, context)
    assert torch.equal(result.x_adv, attack(model, x, y, eps=8 / 255, seed=7))
    assert result.status == ["ok"] * len(x)
    assert result.query_count.tolist() == result.gradient_count.tolist() == [4] * len(x)
    assert context.counter.forward_count == context.counter.backward_count == 4 * len(x)


def test_tracked_attack_reports_stage_and_cost_of_each_sample(net, y, problem):
    context = ExecutionContext()
    result = advhub.attack("square", queries=60).generate(problem, context)
    is_success = is_misclassified(net, result.x_adv, y)
    assert 0 < is_success.sum() < len(y)
    assert [stage == "square" for stage in result.stage] == is_success.tolist()
    assert result.query_count[~is_success].tolist() == pytest.approx([61] * int((~is_success).sum()))
    assert result.query_count[is_success].mean() < 40
    assert float(result.query_count.sum()) == pytest.approx(context.counter.forward_count)
    assert not result.gradient_count.any()


def test_function_attack_is_counted_with_its_nested_attacks(problem):
    def attack_twice(model, x, y, **threat):
        advhub.attack("fgsm")(model, x, y, **threat)
        return advhub.attack("bim", steps=2)(model, x, y, **threat)

    with count_passes() as counter:
        result = advhub.attack(attack_twice).generate(problem, ExecutionContext(counter=counter))
    assert result.gradient_count.tolist() == [3] * len(problem)
    assert counter.backward_count == 3 * len(problem)


def test_select_samples_keeps_ids_and_labels(x, y, problem):
    subset = problem.select_samples(torch.tensor([5, 2, 9])).select_samples(torch.tensor([True, False, True]))
    assert subset.sample_ids.tolist() == [5, 9]
    assert torch.equal(subset.inputs, x[[5, 9]])
    assert torch.equal(subset.criterion.labels, y[[5, 9]])


def test_losses_match_their_definitions():
    logits = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    y = torch.arange(6) % 5
    probability = logits.softmax(1)[range(6), y]
    torch.testing.assert_close(
        losses.cross_entropy(logits, y, False), F.cross_entropy(logits, y, reduction="none")
    )
    torch.testing.assert_close(losses.log_success(logits, y, False), (1 - probability).log())
    torch.testing.assert_close(losses.log_success(logits, y, True), probability.log())


def test_pixels_out_of_range_by_a_rounding_error_are_accepted(model, x, y):
    assert advhub.attack("fgsm")(model, x.round() * (1 + 2e-7), y, eps=0.1).max() == 1


def test_zero_eps_returns_inputs(model, x, y):
    assert torch.equal(advhub.attack("pgd")(model, x, y, eps=0), x)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_attack_ignores_callers_grad_mode(x, y, grad_mode):
    attack = advhub.attack("pgd")
    with grad_mode():
        x_adv = attack(toy_models.make_cnn(), x.clone(), y.clone(), eps=0.05)
    assert torch.equal(x_adv, attack(toy_models.make_cnn(), x, y, eps=0.05))


@pytest.mark.parametrize(
    ("status", "break_gradient"),
    [("nan-gradient", lambda x: (x - x).sqrt() + x), ("zero-gradient", torch.Tensor.detach)],
)
def test_bad_gradient_affects_only_its_sample(net, model, x, y, status, break_gradient):
    def compute_logits(images):
        return net(torch.cat([break_gradient(images[:1]), images[1:]]))

    attack = advhub.attack("mi-fgsm")
    with pytest.warns(AttackWarning, match=rf"{status} on images \[0\]"):
        x_adv = attack(advhub.load_model(compute_logits, framework="pytorch", device="cpu"), x, y, eps=0.05)
    assert torch.equal(x_adv[0], x[0])
    assert toy_models.compute_pixel_agreement(x_adv[1:], attack(model, x, y, eps=0.05)[1:]) > 0.999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "from 0 up"),
        ({"eps": None}, "needs a budget"),
        ({"norm": "l3"}, "Choices: l0, l0-pixels, l1, l2, linf"),
        ({"x": toy_models.make_images() * 255}, "to 25"),
        ({"x": toy_models.make_images().permute(0, 2, 3, 1)}, "channels, height, width"),
        ({"y": [0]}, "each of the 40"),
        ({"y": [5] * 40}, "0 to 4"),
    ],
)
def test_invalid_arguments_are_named(model, x, y, arguments, message):
    with pytest.raises(advhub.InputError, match=message):
        advhub.attack("pgd")(model, **{"x": x, "y": y, "eps": 0.1} | arguments)
