import copy

import pytest
import torch

import advhub
import toy_models
from blackbox_helpers import RecordingVictim, make_surrogates, run_blackbox

QUICK_DEFAULT = "auto-blackbox(transfer='auto-transfer(budget=10)')"


@pytest.mark.parametrize(
    ("attack", "access", "norm", "slack"),
    [
        ("square", "scores", "linf", 1.3),
        ("square", "scores", "l2", 2),
        ("rays", "labels", "linf", 1.5),
        ("cgba", "labels", "l2", 1.5),
        ("auto-blackbox", "scores", "linf", 1.3),
        ("auto-blackbox", "labels", "l2", 1.5),
    ],
)
def test_attack_approaches_the_exact_distance_of_a_linear_model(attack, access, norm, slack):
    net, x, y = toy_models.make_linear_problem(count=12)
    distances = toy_models.compute_linear_distances(net, x, norm)
    eps = float(distances.quantile(0.6))
    run = run_blackbox(net, (x, y), attacks=attack, access=access, norm=norm, eps=eps, max_queries=400)
    is_success = torch.tensor(run.records.success.to_numpy())
    assert (slack * distances < eps).sum() >= 2
    assert is_success[slack * distances < eps].all()
    assert not is_success[distances > eps].any()


@pytest.mark.parametrize("attack", ["gfcs", "bases(steps=4)", QUICK_DEFAULT])
@pytest.mark.parametrize("targeted", [False, True])
def test_surrogates_save_queries(net, x, y, attack, targeted):
    settings = {"surrogates": make_surrogates(), "targeted": targeted, "eps": "24/255", "limit": 8}
    results = run_blackbox(net, (x, y), attacks=[attack, "square"], **settings).results
    assert results.rate[0] >= results.rate[1]
    assert results.queries_mean[0] < results.queries_mean[1]
    assert results.gradients[0] > results.gradients[1] == 0


@pytest.mark.parametrize(("access", "attack"), [("scores", "square"), ("labels", "rays")])
def test_default_without_surrogates_matches_the_best_single_attack(net, x, y, access, attack):
    run = run_blackbox(net, (x, y), attacks=["auto-blackbox", attack], access=access, limit=8, eps="16/255")
    default, single = (records.queries.tolist() for _, records in run.records.groupby("case"))
    assert default == single


@pytest.mark.parametrize("access", ["scores", "top-2", "labels"])
def test_default_recovers_from_a_useless_surrogate(access):
    net, x, y = toy_models.make_linear_problem(classes=3, count=8)
    unrelated = toy_models.make_linear_problem(classes=3, seed=1)[0]
    eps = 2 * float(toy_models.compute_linear_distances(net, x, "linf").max())
    run = run_blackbox(
        net, (x, y), surrogates=[unrelated], attacks=QUICK_DEFAULT, access=access, eps=eps, max_queries=400
    )
    assert run.results.rate[0] == 1


def test_targeted_boundary_search_starts_from_an_image_of_the_target_class():
    net, x, y = toy_models.make_linear_problem(classes=3, count=8)
    settings = {"access": "labels", "norm": "l2", "targets": int(y[0]), "max_queries": 200}
    run = run_blackbox(net, (x, y), eps=0.25, **settings)
    assert run.results.eligible[0] > 0
    assert run.results.rate[0] == 1


def test_unreachable_target_gets_a_status():
    net, x, _ = toy_models.make_linear_problem(classes=3, count=4)
    net[1].bias.data[2] = -1e3
    data = (x, toy_models.predict_labels(net, x))
    with pytest.warns(advhub.attacks.AttackWarning, match="no adversarial image to start from"):
        run = run_blackbox(net, data, attacks="cgba", targets=2, max_queries=150)
    assert set(run.records.status) == {"no-start"}


@pytest.mark.parametrize("name", ["auto-blackbox", "query-square", "rays", "cgba", "gfcs", "bases"])
def test_result_does_not_depend_on_the_other_images(model, x, y, name):
    attack = advhub.attack(name, queries=5)
    alone = attack(model, x[:1], y[:1], eps=0.05)
    assert toy_models.compute_pixel_agreement(attack(model, x[:3], y[:3], eps=0.05)[:1], alone) > 0.95


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_square_query_changes_the_best_image(norm):
    net, x, y = toy_models.make_linear_problem(count=1)
    net[1].weight.data.zero_()  # every margin ties, so the best image is the previous query
    net[1].bias.data = 5.0 * torch.eye(2)[y[0]]
    victim = RecordingVictim(net)
    advhub.attack("query-square", queries=100)(victim.to_model(), x, y, eps=0.1, norm=norm)
    queries = torch.cat(victim.batches)[-100:]
    assert (queries.diff(dim=0).flatten(1).abs().amax(1) > 1e-3).all()


def test_targeted_label_search_keeps_using_the_surrogates_without_a_target_example():
    net, x, y = toy_models.make_linear_problem(classes=3, count=24)
    data = (x[y == 0][:3], y[y == 0][:3])
    attack = "auto-blackbox(transfer='pgd(steps=1, step_size=1e-6)', steps=1, guided_queries=1)"
    settings = {"access": "labels", "targets": 1, "eps": 0.1, "max_queries": 40}
    records = run_blackbox(net, data, surrogates=[copy.deepcopy(net)], attacks=attack, **settings).records
    assert records.success.all()
    assert "surrogates" in set(records.found_by)
