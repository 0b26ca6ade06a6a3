"""The HTML report and the exports."""

import subprocess
import sys
from dataclasses import replace

import pytest

import advhub
import toy_models
from advhub.report.formatting import describe_threat
from advhub.report.html import render_report
from browser_helpers import read_page_text
from results_helpers import STORED_RUNS

MARKUP = r"<img src=//x onerror=alert(1)>$\frac$ _&|[/b]"


@pytest.fixture(scope="module")
def markup_run(tmp_path_factory, net):
    """An audit whose model, defense and classes have markup in their names."""
    x = toy_models.make_images(120)
    return advhub.audit(
        {MARKUP: advhub.load_model(net, classes=[f"{MARKUP}{index}" for index in range(5)])},
        (x, toy_models.predict_labels(net, x)),
        eps=[0.02, 0.05],
        attacks="apgd(steps=5)",
        defenses={MARKUP: "distance-detector(transforms='bit-depth')"},
        limit=4,
        out=tmp_path_factory.mktemp("run"),
        progress=False,
    )


def test_report_has_every_section_and_shows_names_as_text(markup_run):
    text = read_page_text(markup_run.output_directory / "report.html")
    assert f"{MARKUP} keeps {markup_run.headline.robust_accuracy.iloc[1]:.0%} accuracy" in text
    headings = ["The threat", "Robustness curves", "The verdict", "Examples", "ROC", "Sanity checks"]
    for heading in (*headings, "What failed", "To repeat it"):
        assert heading in text
    assert markup_run.manifest["data_digest"][:16] in text
    assert "<img src=//" not in markup_run._repr_html_()


def test_exports_escape_names(markup_run):
    assert (
        r"\textless{}img src=//x onerror=alert(1)\textgreater{}"
        r"\$\textbackslash{}frac\$ \_\&\textbar{}{[}/b{]}" in markup_run.export("latex")
    )
    assert r"\<img src=//x onerror=alert(1)\>\$\\frac\$ \_\&\|\[/b\]" in markup_run.export("markdown")
    assert markup_run.export("csv").encode() == (markup_run.output_directory / "records.csv").read_bytes()


def test_report_command_rebuilds_identical_report_without_torch(markup_run, tmp_path):
    program = (
        "import sys; from advhub.cli import app; app(sys.argv[1:], standalone_mode=False); "
        "assert 'torch' not in sys.modules"
    )
    path = tmp_path / "rebuilt.html"
    command = [sys.executable, "-c", program, "report", markup_run.output_directory, "--out", path]
    subprocess.run(command, check=True)
    assert path.read_text() == (markup_run.output_directory / "report.html").read_text()


def test_report_command_refuses_to_overwrite_a_table(cli, markup_run):
    directory = markup_run.output_directory
    outcome = cli("report", directory, "--format", "csv", "--out", directory / "timings.csv")
    assert outcome.exit_code == 2
    assert "part of a run" in outcome.stderr


def test_no_images_flag_leaves_no_image_in_output_directory(cli, photos, tmp_path):
    command = "transfer --model a=toy:a --data photos --eps 8/255 --attack fgsm --out run"
    for flag, has_images in (("--images", True), ("--no-images", False)):
        assert cli(*command.split(), flag).exit_code == 0
        assert ("image/png" in (tmp_path / "run/report.html").read_text()) == has_images
        assert any((tmp_path / "run").rglob("*.png")) == has_images


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        ("linf", "each pixel by up to 8/255 of its range"),
        ("l2", "an L2 distance of up to 0.03137"),
        ("l1", "an L1 distance of up to 0.03137"),
        ("wasserstein", "up to 0.03137 under the wasserstein norm"),
    ],
)
def test_describe_threat_names_the_norm(norm, expected):
    run = advhub.open_run(STORED_RUNS / "format-1")
    assert expected in describe_threat(replace(run, results=run.results.assign(norm=norm)))


def test_report_shows_the_loaders_decisions():
    run = advhub.open_run(STORED_RUNS / "format-1")
    decision = {"setting": "weights_key", "value": "state_dict_ema", "reason": "the only one that fits"}
    run.manifest["models"]["a"]["decisions"] = [decision]
    assert "weights_key: state_dict_ema (the only one that fits)" in render_report(run)
