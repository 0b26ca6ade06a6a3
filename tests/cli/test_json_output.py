"""`--json` prints one strict JSON document, and the gate writes Markdown."""

import json

import pytest

TRANSFER = "transfer --model a=toy:a --data photos --limit 8 --eps 1/255 --attack pgd(steps=1) --no-images"


def run_json_command(cli, command, exit_code=0):
    outcome = cli(*command.split(), "--json")
    assert outcome.exit_code == exit_code, outcome.output
    return json.loads(outcome.stdout, parse_constant=pytest.fail)


def test_each_command_prints_only_json(cli, photos, tmp_path):
    summary = run_json_command(cli, f"{TRANSFER} --seeds 0,1 --out run")
    assert [row["seed"] for row in summary["results"]] == [0, 1]
    assert run_json_command(cli, "report run")["findings"] == summary["findings"]
    assert run_json_command(cli, "status run")["complete"] is True
    assert run_json_command(cli, "compare run")["comparisons"][0]["rows"][0]["seeds"] == 2
    assert len(run_json_command(cli, "gate run --baseline run")["comparisons"]) == 3  # clean, and each seed
    assert run_json_command(cli, f"{TRANSFER} --dry-run")["cases"][0]["gradients"] == 8
    assert run_json_command(cli, f"{TRANSFER} --shard 0/2 --seeds 0,1 --out shards")["waiting"] == 1
    assert run_json_command(cli, "check rmsd")["passed"] is True
    diagnoses = run_json_command(
        cli, "diagnose gradient-cosines --model a=toy:a --model b=toy:b --data photos"
    )
    assert diagnoses["diagnostics"][0]["numbers"]


def test_model_that_prints_does_not_corrupt_json(cli, photos, tmp_path):
    (tmp_path / "noisy.py").write_text("import toy_models\nprint('loading')\nbuild = toy_models.make_cnn\n")
    command = TRANSFER.replace("toy:a", "pytorch:noisy.py:build(input_range=(0,1))")
    assert run_json_command(cli, command)["complete"] is True


def test_gate_writes_markdown_and_json_also_when_it_cannot_compare(cli, photos, tmp_path):
    assert cli(*TRANSFER.split(), "--out", "run").exit_code == 0
    assert cli("gate", "run", "--baseline", "run", "--markdown", "gate.md").exit_code == 0
    text = (tmp_path / "gate.md").read_text()
    assert text.startswith("### advhub: The gate passed.")
    assert "| passed | clean accuracy of a | 100.0% | 100.0% | +0.0% (" in text
    outcome = run_json_command(cli, "gate run --baseline missing --markdown gate.md", exit_code=2)
    assert outcome["passed"] is False
    assert "missing is not a run directory" in (tmp_path / "gate.md").read_text()
