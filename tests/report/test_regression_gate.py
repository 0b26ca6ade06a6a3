"""`advhub gate`."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import advhub
import toy_models
from advhub.report.regression_gate import compute_paired_interval


@pytest.fixture
def run_audit(net, x, y, tmp_path):
    settings = {
        "models": {"a": net},
        "data": (x, y),
        "eps": 0.02,
        "attacks": "apgd(steps=5)",
        "progress": False,
        "report_images": False,
    }
    return lambda name, **overrides: advhub.audit(**settings | overrides, out=tmp_path / name)


def test_paired_interval_covers_true_drop_in_95_percent_of_samples():
    # The outcomes: right in both runs, only in the baseline, only in the new run, in neither.
    samples = np.random.default_rng(0).choice(4, (2000, 80), p=[0.5, 0.12, 0.04, 0.34])
    intervals = np.array(
        [
            compute_paired_interval((sample < 2).astype(float), (sample % 2 == 0).astype(float))
            for sample in samples
        ]
    )
    assert ((intervals[:, 0] <= 0.08) & (intervals[:, 1] >= 0.08)).mean() == pytest.approx(0.95, abs=0.02)


def test_gate_fails_on_drop_and_passes_identical_records(cli, run_audit, tmp_path):
    baseline = run_audit("old")
    run = run_audit("new", models={"newer": toy_models.make_cnn(drift=0.3)})
    drop = baseline.headline.robust_accuracy.item() - run.headline.robust_accuracy.item()
    assert cli("gate", "old", "--baseline", "old", "--max-drop", "0").exit_code == 0
    assert cli("gate", "new", "--baseline", "old", "--max-drop", "0.9").exit_code == 0
    outcome = cli("gate", "new", "--baseline", "old", "--junit", "gate.xml")
    assert outcome.exit_code == 1
    assert f"drop {drop:+.1%} (95% interval" in outcome.stdout
    assert len(ElementTree.parse(tmp_path / "gate.xml").findall(".//failure")) == (2 if drop > 0.02 else 1)


def test_gate_refuses_runs_with_different_settings(cli, run_audit):
    run_audit("old")
    for overrides, message in [
        ({"limit": 20}, "their data"),
        ({"eps": 0.01}, "differ in threat"),
        ({"attacks": "apgd(steps=4)"}, "their attacks"),
        ({"targeted": True}, "differ in threat"),
    ]:
        run_audit("new", **overrides)
        outcome = cli("gate", "new", "--baseline", "old")
        assert outcome.exit_code == 2
        assert message in outcome.stderr


def test_gate_refuses_baseline_at_zero(cli, run_audit):
    run_audit("old", eps=0.5)
    outcome = cli("gate", "old", "--baseline", "old")
    assert outcome.exit_code == 2
    assert "already 0%" in outcome.stderr


def test_gate_never_passes_stale_or_incomplete_results(cli, run_audit, tmp_path):
    def interrupt_attack(*_, **__):
        raise KeyboardInterrupt

    run_audit("old")
    run_audit("new")
    with pytest.raises(KeyboardInterrupt):  # the previous results remain in the directory
        run_audit("new", attacks=interrupt_attack)
    assert cli("gate", "new", "--baseline", "old").exit_code == 3
    path = tmp_path / "old/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"errors": ["an attack failed"]}))
    assert cli("gate", "old", "--baseline", "old").exit_code == 3
