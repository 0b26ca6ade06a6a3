"""Installed plugins, as the registry loads them and runs use them."""

import json
import re
import sys
from pathlib import Path

import pytest

import advhub
import toy_models
from results_helpers import STORED_RUNS

TRANSFER_COMMAND = ["transfer", "--model", "a=toy:a", "--data", "photos", "--eps", "8/255"]
CRASHING_PLUGIN = """
def crash():
    return lambda model, x, y, **_: 1 / 0

advhub_attacks = hookimpl(lambda: [Entry("crash", "crashing:crash")])
"""


def read_documented_module(module_name):
    page = (Path(__file__).parents[1] / "docs/plugins.md").read_text()
    return re.search(rf"`{module_name}.py`:\n\n```python\n(.*?)```", page, re.DOTALL)[1]


def test_documented_defense_and_metric_run(cli, install, photos):
    install("advhub_blur", read_documented_module("advhub_blur"))
    assert (
        cli(
            *TRANSFER_COMMAND, "--attack", "fgsm", "--defense", "blur(size=5)", "--metric", "changed"
        ).exit_code
        == 0
    )
    results = advhub.open_run("runs/transfer").results
    assert results.defense.tolist() == ["none", "blur(size=5)"]
    assert results.changed[0] == results.rate[0] > 0


@pytest.mark.parametrize(
    "source",
    [
        "import absent_module",
        "advhub_atacks = hookimpl(lambda: [])",
        "advhub_attacks = hookimpl(lambda: ['x'])",
    ],
)
def test_failed_plugin_is_listed_and_others_work(cli, install, source):
    install("broken", source)
    rows = json.loads(cli("list", "--json").stdout)
    assert [row["plugin"] for row in rows if "error" in row] == ["broken"]
    assert advhub.attack("pgd").steps == 10


def test_name_conflict_error_names_both_plugins(install):
    install("rival", "advhub_attacks = hookimpl(lambda: [Entry('pgd', 'rival:pgd')])")
    with pytest.raises(advhub.InputError, match=r"'rival'.*'transfer'"):
        advhub.attack("pgd")


def test_missing_requirement_gives_install_command(cli, install):
    install(
        "heavy",
        "advhub_models = hookimpl(lambda: [Entry('big', 'heavy:load', requires=('absent',), extra='gpu')])",
    )
    assert "pip install 'heavy[gpu]'" in cli("list", "models").stdout
    with pytest.raises(advhub.InputError, match=r"pip install 'heavy\[gpu\]'"):
        advhub.load_model("big:one")


def test_crashing_attack_exits_3_and_keeps_other_results(cli, install, photos):
    install("crashing", CRASHING_PLUGIN)
    outcome = cli(*TRANSFER_COMMAND, "--attack", "crash", "--attack", "fgsm")
    assert outcome.exit_code == 3
    assert "ZeroDivisionError" in outcome.stderr
    assert advhub.open_run("runs/transfer").results.errors.tolist() == [40, 0]


def test_progress_hook_receives_reused_counts(cli, install, photos):
    install("listener", "events = []\nadvhub_progress = hookimpl(lambda event: events.append(event))")
    for _ in range(2):
        cli(*TRANSFER_COMMAND, "--attack", "fgsm")
    final_events = [
        event for event in sys.modules["listener"].events if event.finished and event.stage == "Attacking"
    ]
    assert [(event.done, event.total, event.reused) for event in final_events] == [
        (40, 40, 0),
        (40, 40, 40),
    ]


@pytest.mark.parametrize("attack_name", ["pgd(steps=20)", "apgd(steps=20)"])
def test_documented_norm_breaks_exactly_the_images_within_eps(install, attack_name):
    install("advhub_weighted", read_documented_module("advhub_weighted"))
    net, x, *_ = toy_models.make_linear_problem()
    logits = net(x).detach()
    channel_limits = x.new_tensor([1, 0.5, 1]).view(3, 1, 1)
    normal = (net[1].weight[1] - net[1].weight[0]).detach().view(3, 4, 4)
    distances = (logits[:, 1] - logits[:, 0]).abs() / (normal * channel_limits).abs().sum()
    eps = float(distances.sort().values[11:13].mean())
    x_adv = advhub.attack(attack_name)(net, x, logits.argmax(1), eps=eps, norm="weighted")
    assert ((x_adv - x).abs() <= eps * channel_limits + 1e-6).all()
    assert (net(x_adv).argmax(1) != logits.argmax(1)).tolist() == (distances < eps).tolist()


@pytest.mark.parametrize("command", ["transfer", "audit"])
def test_documented_norm_works_in_a_whole_run(cli, install, photos, command):
    install("advhub_weighted", read_documented_module("advhub_weighted"))
    flags = "--model a=toy:a --data photos --limit 8 --norm weighted --eps 8/255 --eps 16/255 --save-images"
    outcome = cli(command, *flags.split(), "--attack", "pgd", "--attack", "apgd(steps=5)")
    assert outcome.exit_code == 0, outcome.output
    run = advhub.open_run(f"runs/{command}")
    assert set(run.results.norm) == {"weighted"}
    assert (run.headline.successes > 0).all()
    assert "under the weighted norm" in (run.output_directory / "report.html").read_text()
    for record in run.records[run.records.eps > 0].itertuples():
        assert record.linf <= record.eps + 1e-6


def test_plugin_exporter_is_available_to_export(install):
    install(
        "counting",
        "advhub_exporters = hookimpl(lambda: [Entry('count', 'counting:count_rows')])\n"
        "count_rows = lambda run: str(len(run.records))",
    )
    assert advhub.open_run(STORED_RUNS / "format-1").export("count") == "16"


def test_documented_attack_class_runs_and_counts_one_gradient(cli, install, photos):
    install("advhub_one_step", read_documented_module("advhub_one_step"))
    assert cli(*TRANSFER_COMMAND, "--attack", "one-step").exit_code == 0
    results = advhub.open_run("runs/transfer").results
    assert results.gradients.tolist() == [1]
    assert results.rate[0] > 0
