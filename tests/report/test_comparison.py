"""Comparisons within and across runs, and their exports."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

import advhub
import toy_models
from advhub.report.comparison import build_comparisons
from advhub.report.comparison_tables import build_comparison_table
from advhub.report.findings import describe_best_method, describe_lead
from advhub.report.html import render_report
from advhub.report.latex import render_latex
from advhub.report.sweeps import find_sweeps
from advhub.report.table import Table, TableCell
from advhub.report.terminal import print_table
from browser_helpers import read_page_text
from evaluation_helpers import run_transfer
from results_helpers import STORED_RUNS

ATTACKS = ["fgsm", "gaussian-noise", "pgd(steps=[1, 3])"]
AWKWARD_NAME = "[c]_50%&#{é}^~\\模型"


@pytest.fixture(scope="module")
def models(net):
    return {"a": net, "b": toy_models.make_cnn(drift=1), AWKWARD_NAME: toy_models.make_cnn(drift=2)}


@pytest.fixture(scope="module")
def run(models, x, y, tmp_path_factory):
    settings = {"attacks": ATTACKS, "seeds": [0, 1, 2], "baseline": "gaussian-noise", "eps": "2/255"}
    directory = tmp_path_factory.mktemp("runs") / "study"
    return run_transfer(models, (x, y), sources="a", out=directory, check_accuracy=False, **settings)


def list_rows(run):
    return {row["attack"]: row for row in json.loads(run.export("json"))["comparisons"][0]["rows"]}


def compile_latex(directory, text):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    (directory / "paper.tex").write_text(text)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout
    assert "Output written" in process.stdout


def test_means_deviations_and_differences_equal_those_from_the_records(run):
    records = run.records[run.records.eligible & (run.records.target != "a")]
    means = records.groupby(["attack", "seed", "target"]).success.mean().groupby(["attack", "seed"]).mean()
    rows = list_rows(run)
    assert list(rows) == ["fgsm", "gaussian-noise", "pgd(steps=1)", "pgd(steps=3)"]
    for attack in ("pgd(steps=1)", "pgd(steps=3)"):
        assert rows[attack]["mean"] == pytest.approx(means[attack].mean())
        assert rows[attack]["std"] == pytest.approx(means[attack].std())
        assert rows[attack]["difference"] == pytest.approx(
            means[attack].mean() - means["gaussian-noise"].mean()
        )
        assert rows[attack]["white_box"] == ["a"]
    assert (rows["fgsm"]["seeds"], rows["fgsm"]["std"], rows["fgsm"]["gradients"]) == (1, None, 1)
    assert rows["gaussian-noise"]["difference"] is None


def test_table_marks_white_box_cells_and_sets_the_best_in_bold(run):
    table = build_comparison_table(build_comparisons(run)[0])
    assert table.columns[:6] == ["attack", "a", "b", AWKWARD_NAME, "held-out mean", "difference"]
    assert all(row[1].text.startswith("[") and row[1].style != "strong" for row in table.rows)
    means = np.array([row["mean"] for row in list_rows(run).values()])
    assert [row[4].style == "strong" for row in table.rows] == np.isclose(means, means.max()).tolist()


def test_wide_table_is_split_to_fit_a_terminal():
    values = [f"{index}.5%" for index in range(100, 120)]
    console = Console(width=60, force_terminal=True, record=True)
    print_table(
        Table("Wide", ["attack", *["target"] * 20], [list(map(TableCell, ["pgd", *values]))]), console
    )
    text = console.export_text()
    assert max(map(len, text.splitlines())) <= 60
    assert [word for word in text.split() if word.endswith("%")] == values


def test_failed_cell_is_not_averaged_away(run):
    results = run.results.copy()
    results.loc[(results.attack == "fgsm") & (results.target == "b"), ["rate", "errors"]] = [np.nan, 20]
    row = list_rows(replace(run, results=results))["fgsm"]
    assert (row["mean"], row["difference"], row["warnings"]) == (None, None, "incomplete")


def test_sources_are_compared_on_the_targets_that_both_hold_out(models, x, y):
    run = run_transfer(
        models, (x, y), attacks="fgsm", eps="1/255", sources=["b", "a+b"], check_accuracy=False
    )
    rates = run.results[run.results.target == AWKWARD_NAME].set_index("source").rate
    rows = json.loads(run.export("json"))["comparisons"][0]["rows"]
    assert rows[1]["difference"] == pytest.approx(rates["a+b"] - rates["b"])
    assert f"with {rates.max():.0%} on {AWKWARD_NAME}" in describe_best_method(build_comparisons(run)[0])
    assert all(row[4].style != "strong" for row in build_comparison_table(build_comparisons(run)[0]).rows)


def test_leave_one_out_leads_with_one_row_for_each_attack(models, x, y):
    run = run_transfer(models, (x, y), attacks=ATTACKS[:2], leave_one_out=True, check_accuracy=False)
    expected = run.results[~run.results.white_box].groupby("attack").rate.mean()
    assert {name: row["mean"] for name, row in list_rows(run).items()} == pytest.approx(expected.to_dict())


def test_defenses_are_compared_by_robust_accuracy_and_swept(model, x, y):
    run = run_transfer({"a": model}, (x, y), attacks="fgsm", eps="1/255", defenses="jpeg(quality=[20, 90])")
    comparisons = build_comparisons(run)
    assert (comparisons[0].dimension, comparisons[0].baseline) == ("defense", "none")
    means = [comparisons[0].compute_mean(method).value for method in comparisons[0].methods]
    assert means == run.results.robust_accuracy.tolist()
    (sweep,) = find_sweeps(comparisons)
    assert (sweep.parameter, list(sweep.curves["jpeg(quality=…)"])) == ("quality", ["20", "90"])


def test_verdict_does_not_separate_equal_attacks(model, x, y):
    run = run_transfer({"a": model}, (x, y), attacks={"first": "fgsm", "second": "fgsm"})
    assert "do not separate first from the next best, second" in describe_lead(build_comparisons(run)[0])


def test_latex_compiles_alone_and_in_a_document(run, tmp_path):
    text = run.export("latex")
    assert all(command in text for command in (r"\toprule", r"\textbf{", r"\pm"))
    compile_latex(tmp_path, text)
    (tmp_path / "tables.tex").write_text(text)
    wide_table = Table("Wide", ["heading"] * 30, [[TableCell("-1")] * 30])
    (tmp_path / "wide.tex").write_text(render_latex([wide_table]))
    document = r"\documentclass{article}\usepackage{%s}\begin{document}%s\end{document}"
    compile_latex(tmp_path, document % ("booktabs,graphicx", r"\input{tables}\input{wide}\input{tables}"))


def test_report_opens_with_finding_threat_and_verdict(run):
    text = read_page_text(run.output_directory / "report.html")
    offsets = [
        text.index(part) for part in ("is highest", "The threat", "The verdict", "held-out mean", "Sweeps")
    ]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize(("copy_count", "expected"), [(1, False), (12, True)])
def test_class_tables_need_enough_images_of_each_class(model, x, y, copy_count, expected):
    indices = [int((y == label).nonzero()[0]) for label in y.unique()[:2]] * copy_count
    run = run_transfer({"a": model}, (x[indices], y[indices]), attacks="fgsm")
    assert ("By class" in render_report(run)) == expected


@pytest.mark.parametrize(("file_format", "signature"), [("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_report_command_writes_figures(cli, run, tmp_path, file_format, signature):
    assert cli("report", run.output_directory, "--format", file_format).exit_code == 0
    paths = sorted((tmp_path / "figures").iterdir())
    assert [path.stem for path in paths] == ["comparison", "cost", "sweep-steps"]
    assert all(path.read_bytes().startswith(signature) for path in paths)


def test_changed_baseline_replaces_the_stored_report(model, x, y, tmp_path):
    attacks = ["fgsm", "bim(steps=2)"]
    for baseline in attacks:
        run_transfer({"a": model}, (x[:4], y[:4]), attacks=attacks, baseline=baseline, out=tmp_path)
        assert list_rows(advhub.open_run(tmp_path))[baseline]["baseline"] == ""
        assert f"baseline: {baseline}" in (tmp_path / "report.html").read_text()


def test_compare_runs_pairs_images_by_name_and_names_differences(model, photos):
    first = run_transfer({"a": model}, photos, attacks="fgsm", eps="1/255")
    second = run_transfer({"a": model}, photos, attacks="fgsm", eps="4/255")
    frame = advhub.compare_runs({"small": first, "large": second})
    assert frame.run.tolist() == ["small", "large"]
    assert frame.a.tolist() == [first.results.rate[0], second.results.rate[0]]
    assert frame.difference[1] == pytest.approx(frame.a[1] - frame.a[0])
    assert frame.attrs["differences"] == {"eps": {"small": "linf eps 1/255", "large": "linf eps 4/255"}}
    shuffled = replace(second, records=second.records.sample(frac=1, random_state=0))
    shuffled_frame = advhub.compare_runs({"small": first, "large": shuffled})
    assert shuffled_frame.difference_low[1] == pytest.approx(frame.difference_low[1])


def test_compare_runs_names_changed_weights_and_data(net, photos, tmp_path):
    run_transfer({"a": net}, photos, attacks="fgsm", out=tmp_path / "old")
    run_transfer({"a": toy_models.make_cnn(drift=1)}, photos, attacks="fgsm", limit=8, out=tmp_path / "new")
    frame = advhub.compare_runs([tmp_path / "old", tmp_path / "new"])
    assert set(frame.attrs["differences"]) == {"model a weights", "images", "data digest"}


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex", "json", "svg"])
def test_compare_command_reads_audits_of_different_formats(cli, output_format):
    outcome = cli("compare", STORED_RUNS / "format-2", STORED_RUNS / "format-3", "--format", output_format)
    assert outcome.exit_code == 0, outcome.output
    assert ("comparison.svg" if output_format == "svg" else "format-3") in outcome.stdout


@pytest.mark.parametrize(
    ("names", "baseline", "message"),
    [
        (["format-1", "format-2"], None, "differ in kind"),
        (["format-1"] * 2, None, "twice"),
        (["format-1"], "x", "baseline"),
    ],
)
def test_compare_runs_names_invalid_input(names, baseline, message):
    with pytest.raises(advhub.InputError, match=message):
        advhub.compare_runs([STORED_RUNS / name for name in names], baseline)
