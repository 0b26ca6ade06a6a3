import json
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import torch

import advhub
import toy_models
from advhub import InputError
from blackbox_helpers import RecordingVictim, is_8_bit, make_surrogates, run_blackbox
from evaluation_helpers import skip_report


@pytest.fixture
def data(x, y):
    return x[:6], y[:6]


def query_forever(model, x, y, **_):
    while True:
        with suppress(Exception):
            model(torch.cat([x + 1e-4 * torch.randn_like(x)] * 3))


@pytest.mark.parametrize(
    ("attack", "access"),
    [
        ("auto-blackbox", "top-2"),
        ("square", "scores"),
        ("gfcs", "scores"),
        ("rays", "labels"),
        ("cgba", "labels"),
        (query_forever, "scores"),
        ("art:HopSkipJump", "labels"),
        ("foolbox:BoundaryAttack", "labels"),
    ],
)
def test_counter_inside_the_victim_agrees_with_the_records(net, data, attack, access):
    if isinstance(attack, str) and ":" in attack:
        pytest.importorskip(attack.partition(":")[0])
    probabilities = toy_models.PrePostProcessed(net, after=lambda logits: logits.softmax(1))
    settings = {"attacks": attack, "access": access, "surrogates": make_surrogates(1), "max_queries": 70}
    idle_victim = RecordingVictim(probabilities)
    run_blackbox(idle_victim.to_model(), data, **settings | {"eps": 0})
    victim = RecordingVictim(probabilities)
    run = run_blackbox(victim.to_model(), data, **settings)

    records = run.records
    assert victim.image_count - idle_victim.image_count == records.queries.sum()
    assert run.manifest["queries"]["victim"] == {
        "attacks": records.queries.sum(),
        "total": victim.image_count,
    }
    assert records.queries.between(1, 70).all()
    assert (records.queries[~records.success] == 70).all()
    assert run.results.queries_mean[0] == records.queries.mean()
    assert run.results.queries_median[0] == records.queries.median()
    assert is_8_bit(torch.cat(victim.batches))


def test_counter_inside_a_torch_module_agrees_with_the_manifest(data):
    net = toy_models.make_cnn()
    batch_sizes = []
    net.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    run = run_blackbox(net, data, defenses="jpeg", batch_size=4)
    assert 0 <= sum(batch_sizes) - run.manifest["queries"]["victim"]["total"] <= 2  # the adapter's own probe
    assert max(batch_sizes) == 4
    assert list(run.results.defense) == ["none", "jpeg"]


def test_function_sees_labels_only_and_pays_for_its_result(net, data):
    outputs = []

    def probe_and_shift(model, x, y, *, eps, **_):
        outputs.append(model(x.requires_grad_()))
        assert not list(model.children())
        return (x + eps).clamp(0, 1)

    run = run_blackbox(net, data, attacks=probe_and_shift, access="labels")
    logits = torch.cat(outputs)
    assert not logits.requires_grad
    assert logits.unique().tolist() == [-10, 0]
    assert torch.equal(logits.argmax(1), data[1])
    assert set(run.records.queries) == {2}


def test_result_outside_eps_is_no_success(net, data):
    with pytest.warns(advhub.attacks.AttackWarning, match="further than eps"):
        run = run_blackbox(net, data, attacks=lambda model, x, y, **_: 1 - x)
    assert not run.records.success.any()


def test_misclassified_images_cost_no_query(net, x, y):
    labels = torch.cat([(y[:2] + 1) % toy_models.CLASSES, y[2:12]])
    run = run_blackbox(net, (x[:12], labels), attacks="square(queries=7)")
    assert run.records.queries[:2].tolist() == [0, 0]
    assert run.results.queries_mean[0] == run.records.queries[2:].mean()
    assert run.results.max_queries[0] == run.records.queries.max() == 7


def test_keras_surrogate_guides_an_attack_on_a_torch_victim(net, keras_classifier, data):
    run = run_blackbox(
        net,
        data,
        surrogates={"keras": keras_classifier},
        eps="32/255",
        access="labels",
        max_queries=1,
    )
    assert run.results.rate[0] >= 0.5
    assert set(run.records.found_by[run.records.success]) == {"transfer"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attacks": "pgd"}, "needs the victim's gradient"),
        ({"attacks": "apgd"}, "needs the victim's gradient"),
        ({"attacks": "square", "access": "labels"}, "needs scores"),
        ({"attacks": "gfcs"}, "needs surrogates"),
        ({"attacks": "rays", "targeted": True}, "cannot be targeted"),
        ({"access": "logits"}, "access must be"),
        ({"max_queries": 0}, "max_queries"),
        ({"max_queries": True}, "boolean"),
        ({"eps": None}, "needs a budget"),
        ({"targets": "least-likely"}, "outside the budget"),
        ({"sources": "victim"}, "Use surrogates"),
        ({"surrogates": {"victim": "toy:b"}}, "both a model and a surrogate"),
    ],
)
def test_invalid_settings_cost_no_query(net, data, settings, message):
    victim = RecordingVictim(net)
    with pytest.raises(InputError, match=message):
        run_blackbox(victim.to_model(), data, **settings)
    assert victim.image_count == 0


def test_other_protocols_refuse_the_settings(net, data):
    with pytest.raises(InputError, match="max_queries is a setting of kind: blackbox"):
        advhub.audit(net, data, eps=0.1, max_queries=5)


def test_resume_repeats_no_answered_query(net, data, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    settings = {"max_queries": 60, "eps": "2/255"}
    uninterrupted = RecordingVictim(net)
    expected = run_blackbox(uninterrupted.to_model(), data, out=tmp_path / "whole", **settings)
    interrupted = RecordingVictim(net, interrupt_count=uninterrupted.image_count - 100)
    with pytest.raises(KeyboardInterrupt):
        run_blackbox(interrupted.to_model(), data, out=tmp_path / "run", **settings)
    resumed = RecordingVictim(net)
    run = run_blackbox(resumed.to_model(), data, out=tmp_path / "run", **settings)

    pd.testing.assert_frame_equal(run.records, expected.records)
    assert resumed.image_count < 100 + 50 < expected.records.queries.sum()  # 50 for the checks
    in_flight_count = (
        run.manifest["queries"]["victim"]["total"] - interrupted.image_count - resumed.image_count
    )
    assert 0 <= in_flight_count <= 6
    assert not list((tmp_path / "run/chunks/answers").iterdir())


def test_changed_victim_or_surrogate_is_attacked_again(net, data, tmp_path, monkeypatch):
    skip_report(monkeypatch)

    def count_attack_queries(net, drift):
        victim = RecordingVictim(net)
        settings = {
            "surrogates": make_surrogates(drift),
            "attacks": "gfcs",
            "eps": "1/255",
            "max_queries": 30,
        }
        run_blackbox(victim.to_model(), data, out=tmp_path, **settings)
        return victim.image_count

    assert count_attack_queries(net, 0.2) > 100
    assert count_attack_queries(net, 0.2) < 50
    assert count_attack_queries(net, 0.3) > 100
    assert count_attack_queries(toy_models.make_cnn(drift=0.01), 0.3) > 100


@pytest.mark.parametrize("defenses", [[], ["resize-pad"]])
def test_dry_run_sends_nothing_and_bounds_the_run(net, data, tmp_path, monkeypatch, defenses):
    skip_report(monkeypatch)
    victim = RecordingVictim(net)
    settings = {"eps": "1/255", "max_queries": 30, "attacks": ["square", "rays"], "defenses": defenses}
    models = {"victim": victim.to_model()}
    estimate = advhub.estimate(models, data, kind="blackbox", out=tmp_path, **settings)
    assert victim.image_count == 0
    run_blackbox(models["victim"], data, out=tmp_path, **settings)
    assert estimate.queries.sum() / 2 < victim.image_count <= estimate.queries.sum()


def test_command_reads_an_experiment_file_and_reports_the_curve(cli, photos):
    Path("study.yaml").write_text(
        f"models: {{a: 'toy:a'}}\nsurrogates: {{b: 'toy:b'}}\ndata: {photos}\neps: 16/255\nmax-queries: 10\n"
    )
    arguments = ["blackbox", "study.yaml", "--limit", 8, "--access", "top-3"]
    estimate = json.loads(cli(*arguments, "--dry-run", "--json").stdout)
    assert estimate["cases"][0]["queries"] == 80
    assert "The most queries for 8 images" in cli(*arguments, "--dry-run").stdout
    assert not Path("runs").exists()

    result = cli(*arguments)
    assert result.exit_code == 0, result.output
    run = advhub.open_run("runs/study")
    assert (run.kind, run.results.access[0], run.results.source[0]) == ("blackbox", "top-3", "b")
    assert f"{run.results.queries_mean[0]:.1f}" in result.stdout
    report = Path("runs/study/report.html").read_text()
    assert "Success against queries" in report
    assert "transfer test" not in report.lower()
