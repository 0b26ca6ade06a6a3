"""An audit's verdict is displayed everywhere, and decides assertions and the gate."""

import io
import math
from dataclasses import replace

import pytest
from rich.console import Console

import advhub
from advhub.report.html import render_report
from advhub.report.terminal import print_run
from advhub.testing import assert_robust
from results_helpers import STORED_RUNS, publish_run

SELECTED_ROWS = "defense == 'none' and eps == 0.02"
REASON = "Square still broke images."


def make_audit(verdict, breakable_estimate=0.0):
    """Return an audit of 8 images with the robust accuracy 25%."""
    run = advhub.open_run(STORED_RUNS / "format-2")
    results = run.results.query(SELECTED_ROWS).copy()
    results.loc[results.attack == "worst-case", ["verdict", "verdict_reason", "breakable_estimate"]] = [
        verdict,
        REASON,
        breakable_estimate,
    ]
    stage = {"target": "a", "defense": "none", "norm": "linf", "eps": 0.02, "targeted": False}
    stage |= {"stage": "square", "attacked": 3, "broken": 1, "queries": 12345, "gradients": 0, "seconds": 1.5}
    records = run.records.query(SELECTED_ROWS)
    run = replace(run, results=results, records=records, manifest=run.manifest | {"stages": [stage]})
    assert set(run.headline.robust_accuracy) == {0.25}
    return run


def render_terminal(run):
    console = Console(file=io.StringIO(), width=200)
    print_run(run, console)
    return console.file.getvalue()


@pytest.mark.parametrize(
    "render",
    [render_terminal, render_report, lambda run: run.export("markdown"), lambda run: run.export("latex")],
    ids=["terminal", "html", "markdown", "latex"],
)
def test_verdict_estimate_and_stage_costs_are_displayed(render, tmp_path):
    publish_run(tmp_path, make_audit("not-converged", 1.7))
    text = render(advhub.open_run(tmp_path))
    for expected in (f"not-converged. {REASON}", "breakable survivors", "1.7", "12,345"):
        assert expected in text


def test_assert_robust_fails_on_unreliable_audit_with_its_reason():
    with pytest.raises(AssertionError, match=f"unreliable. {REASON}"):
        assert_robust(make_audit("unreliable"), at_least=0)


def test_assert_robust_deducts_breakable_survivors_unless_converged(recwarn):
    assert_robust(make_audit("converged", 0.01), at_least=0.25)
    assert not recwarn
    with pytest.raises(AssertionError, match=r"the accuracy is 12\.5%"):
        assert_robust(make_audit("not-converged", 1.0), at_least=0.2)


@pytest.mark.parametrize(("breakable_estimate", "at_least"), [(1.0, 0.125), (math.nan, 0.25)])
def test_assert_robust_warns_when_unconverged_audit_passes(breakable_estimate, at_least):
    with pytest.warns(UserWarning, match=f"not-converged. {REASON}"):
        assert_robust(make_audit("not-converged", breakable_estimate), at_least)


@pytest.mark.parametrize(
    ("verdict", "baseline_verdict", "max_drop", "exit_code"),
    [
        ("unreliable", "converged", 0.9, 1),
        ("converged", "unreliable", 0.9, 1),
        ("not-converged", "converged", 0.1, 1),
        ("not-converged", "converged", 0.125, 0),
        ("converged", "not-converged", 0, 0),
    ],
)
def test_gate_applies_verdicts_and_quotes_the_reason(
    cli, tmp_path, verdict, baseline_verdict, max_drop, exit_code
):
    publish_run(tmp_path / "new", make_audit(verdict, 1.0))
    publish_run(tmp_path / "old", make_audit(baseline_verdict, 1.0))
    outcome = cli("gate", "new", "--baseline", "old", "--max-drop", max_drop, "--junit", "gate.xml")
    assert outcome.exit_code == exit_code
    assert REASON in outcome.stdout
    assert REASON in (tmp_path / "gate.xml").read_text()


def test_gate_refuses_a_baseline_with_another_precision(cli, tmp_path):
    for precision in ("float32", "bf16"):
        run = make_audit("converged")
        publish_run(tmp_path / precision, replace(run, manifest=run.manifest | {"precision": precision}))
    assert cli("gate", "float32", "--baseline", "float32").exit_code == 0
    assert cli("gate", "bf16", "--baseline", "float32").exit_code == 2
