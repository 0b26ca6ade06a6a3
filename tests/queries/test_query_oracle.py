import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from advhub import InputError
from advhub.attacks import AttackProblem
from advhub.queries import Access, QueryOracle
from advhub.threats import create_threat_model
from blackbox_helpers import is_8_bit


def create_oracle(model, x, y, norm="linf", eps=8 / 255, max_queries=3):
    problem = AttackProblem.from_inputs(model, x, y, create_threat_model(norm, eps))
    return QueryOracle(problem, max_queries, Access(), is_quantized=True)


@pytest.mark.parametrize("name", ["score", "top-0", "top--1", "top-", "top-5 ", ""])
def test_unknown_access_is_refused(name):
    with pytest.raises(InputError, match="access must be"):
        Access.parse_name(name)


@given(st.integers(0, 1000), st.integers(1, 6))
def test_top_k_reveals_nothing_about_the_hidden_classes(seed, count):
    logits = 3 * torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
    order = logits.argsort(1, descending=True)
    hidden = order[:, count:]
    permuted = logits.scatter(1, hidden, logits.gather(1, hidden.flip(1)))
    access = Access.parse_name(f"top-{count}")
    restricted = access.restrict_logits(logits)
    assert torch.allclose(restricted.exp(), access.restrict_logits(permuted).exp(), atol=1e-6)
    assert torch.equal(restricted.topk(count).indices, order[:, :count])
    assert torch.allclose(restricted.topk(count).values, logits.log_softmax(1).topk(count).values)
    assert (restricted.gather(1, hidden).diff() == 0).all()


def test_labels_reveal_only_the_top_class():
    restricted = Access.parse_name("labels").restrict_logits(torch.tensor([[1.0, 5, 2], [-9, 0.1, 0]]))
    assert restricted.tolist() == [[-10, 0, -10]] * 2


def test_batch_beyond_the_budget_is_not_sent(model, x, y):
    oracle = create_oracle(model, x[:2], y[:2])
    oracle.submit_queries([0, 0, 1], x[[0, 0, 1]], ["a"] * 3)
    with pytest.raises(ValueError, match="max_queries=3"):
        oracle.submit_queries([0, 0], x[[0, 0]], ["a"] * 2)
    assert oracle.query_counts == [2, 1]


def test_adversarial_query_outside_eps_is_no_success(model, x, y):
    other_index = int((y != y[0]).nonzero()[0])
    oracle = create_oracle(model, x[:1], y[:1])
    assert oracle.submit_queries([0], x[[other_index]], ["a"]).is_adversarial.item()
    assert not oracle.has_succeeded(0)
    assert torch.equal(oracle.create_result({}).x_adv, x[:1])


@given(st.integers(0, 1000), st.sampled_from([("linf", 2.6 / 255), ("l2", 0.1), ("l2", 1.0)]))
def test_rounding_keeps_a_query_within_eps(model, x, y, seed, threat):
    threat_model = create_threat_model(*threat)
    noise = torch.randn(x[:3].shape, generator=torch.Generator().manual_seed(seed))
    candidates = threat_model.make_projector(x[:3])(x[:3] + noise)
    images, is_permitted = create_oracle(model, x[:3], y[:3], *threat).prepare_images([0, 1, 2], candidates)
    assert is_8_bit(images)
    assert is_permitted.all()
    assert (images - x[:3]).flatten(1).norm(threat_model.order, 1).max() <= threat[1] + 1e-5


def test_invalid_values_become_a_valid_image(model, x, y):
    candidates = x[:1].clone()
    candidates[0, 0, 0, :4] = torch.tensor([torch.nan, torch.inf, -3, 7])
    assert is_8_bit(create_oracle(model, x[:1], y[:1]).submit_queries([0], candidates, ["a"]).images)
