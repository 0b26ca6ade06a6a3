"""Runs of every format open whole, and a damaged table gives a message."""

import codecs
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import advhub
from advhub.results.schema import FORMAT_VERSION
from results_helpers import STORED_RUNS


@pytest.fixture
def stored_run(tmp_path):
    return advhub.open_run(shutil.copytree(STORED_RUNS / "format-2", tmp_path / "run"))


@pytest.mark.parametrize("source", sorted(STORED_RUNS.iterdir()), ids=lambda path: path.name)
def test_stored_run_of_each_format_opens_and_passes_report_and_gate(cli, source, tmp_path):
    run = advhub.open_run(shutil.copytree(source, tmp_path / "old"))
    assert source.name == f"format-{run.manifest['format']}"
    success_counts = run.records.groupby(["case", "target", "defense"], sort=False).success.sum()
    assert success_counts.tolist() == run.results.successes.tolist()
    assert set(pd.read_csv(source / "results.csv")) | {"seconds"} == set(run.results)
    for command in ("report old", "report old --format latex", "status old", "gate old --baseline old"):
        assert cli(*command.split()).exit_code == 0


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda content: content.replace(b",", b"|"), "no column 'case'"),
        (lambda content: content.replace(b"True", b"maybe"), "'eligible' is not numeric"),
        (lambda content: content.replace(b",1.0,", b",10,"), "exceeds 1"),
        (lambda content: b"".join(content.splitlines(keepends=True)[:5]), "has 4 rows"),
        (lambda content: b"", "records.csv was modified"),
    ],
)
def test_open_run_names_the_cause_of_an_unreadable_table(stored_run, modify, message):
    path = stored_run.output_directory / "records.csv"
    path.write_bytes(modify(path.read_bytes()))
    with pytest.raises(advhub.InputError, match=message):
        advhub.open_run(stored_run.output_directory)


def test_open_run_reads_tables_that_a_spreadsheet_sorted_and_saved(stored_run):
    path = stored_run.output_directory / "results.csv"
    header, *lines = path.read_bytes().replace(b"True", b"TRUE").splitlines()
    path.write_bytes(codecs.BOM_UTF8 + b"\n".join([header, *reversed(lines)]))
    results = advhub.open_run(stored_run.output_directory).results
    pd.testing.assert_frame_equal(results[::-1].reset_index(drop=True), stored_run.results)


@pytest.mark.parametrize(
    ("separator", "decimal", "words", "encoding"),
    [
        (";", ",", ("WAHR", "FALSCH"), "cp1252"),
        (",", ",", ("VRAI", "FAUX"), "utf-8"),
        ("\t", ".", ("TRUE", "FALSE"), "utf-16"),
        (",", ".", ("1", "0"), "utf-8-sig"),
    ],
)
def test_run_opens_and_passes_the_gate_after_a_spreadsheet_saved_it(
    cli, stored_run, separator, decimal, words, encoding
):
    for path in stored_run.output_directory.glob("*.csv"):
        table = pd.read_csv(path, keep_default_na=False, na_values=[""])[::-1].assign(**{"": ""})
        text = table.to_csv(index=False, sep=separator, decimal=decimal, float_format="%.9G")
        text = text.replace("True", words[0]).replace("False", words[1]) + separator * 5 + "\n"
        path.write_text(text, encoding)
    saved_run = advhub.open_run(stored_run.output_directory)
    for table, expected in ((saved_run.results, stored_run.results), (saved_run.records, stored_run.records)):
        pd.testing.assert_frame_equal(table[::-1].reset_index(drop=True), expected, check_dtype=False)
    assert cli("gate", stored_run.output_directory, "--baseline", STORED_RUNS / "format-2").exit_code == 0
    assert cli("report", stored_run.output_directory).exit_code == 0


def test_stored_run_of_the_current_format_has_verdicts_and_stages():
    run = advhub.open_run(STORED_RUNS / f"format-{FORMAT_VERSION}")
    assert run.headline.verdict.tolist() == ["converged", "converged"]
    assert run.stages.broken.sum() == run.headline.successes.max()


def test_open_run_imports_neither_torch_nor_report():
    program = (
        "import advhub, sys; run = advhub.open_run(sys.argv[1]); assert 'advhub.report' not in sys.modules; "
        "assert '<table>' in run._repr_html_(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, STORED_RUNS / "format-2"], check=True)
