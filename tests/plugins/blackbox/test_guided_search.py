import pytest
import torch

import advhub
import toy_models
from advhub.attacks import AttackProblem
from advhub.queries import Access, QueryBatch, QueryOracle, QueryProblem
from advhub.runtime import limit_batch_size
from advhub.threats import create_threat_model
from advhub_plugins.blackbox.guided_search import ScoreSearch
from advhub_plugins.blackbox.surrogate_walk import SurrogateWalk


def create_batch(victim, surrogates, x, eps, access="scores"):
    problem = AttackProblem.from_inputs(victim, x, victim(x).argmax(1), create_threat_model("linf", eps))
    oracle = QueryOracle(problem, 100, Access.parse_name(access), is_quantized=False)
    return QueryBatch(problem, QueryProblem(oracle, list(map(advhub.load_model, surrogates))), seed=0)


def run_score_search(batch, query_count):
    answers = batch.submit_queries(batch.x, "transfer")
    ScoreSearch(batch, SurrogateWalk(batch, batch.x, 2, 1), answers).run_until(query_count)


def make_linear_nets():
    """Return a victim, a noisy copy of it, an unrelated network, and images."""
    victim, x, _ = toy_models.make_linear_problem(classes=40, count=6)
    related = toy_models.make_linear_problem(classes=40, count=6)[0]
    unrelated = toy_models.make_linear_problem(classes=40, seed=1)[0]
    related[1].weight.data += 0.5 * unrelated[1].weight.data.flip(0)
    return victim, related, unrelated, x


@pytest.mark.parametrize("access", ["scores", "top-10"])
def test_answers_shift_the_weight_to_the_related_surrogate(access):
    victim, related, unrelated, x = make_linear_nets()
    batch = create_batch(victim, [unrelated, related], x, 1e-4, access)
    run_score_search(batch, 10)
    weights = batch.buffers["surrogate_weights"]
    assert len(weights) >= 4
    assert (weights[:, 1] > 1.5 * weights[:, 0]).all()


def test_walk_on_photos_depends_neither_on_other_rows_nor_on_the_batch_size():
    net = toy_models.make_cnn()
    x = torch.rand(3, 3, 96, 112, generator=torch.Generator().manual_seed(0))

    def walk_images(images):
        batch = create_batch(net, [net], images, 0.03)
        class_weights = -torch.eye(toy_models.CLASSES)[batch.criterion.labels]
        return SurrogateWalk(batch, images, 3, 2).take_steps(class_weights)

    with limit_batch_size(4):
        together = walk_images(x)
    assert toy_models.compute_pixel_agreement(together[2:], walk_images(x[2:])) > 0.99
    y = net(x).argmax(1, keepdim=True)
    changes = net(together) - net(x)
    assert (changes.gather(1, y)[:, 0] < changes.mean(1)).all()
