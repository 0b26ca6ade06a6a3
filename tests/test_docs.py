"""The documentation's code blocks run as they stand, and its links, flags and references are current."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image
from typer.main import get_command

import advhub
import toy_models
from advhub.cli import app
from served_helpers import ScriptedServer
from snippet_helpers import ROOT, PageRunner, StandIns, find_snippets

PAGES = [page.relative_to(ROOT).as_posix() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
PAGES.remove("CHANGELOG.md")  # it names flags that were removed
REFERENCE_RENDERERS = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["RENDERERS"]

# The commands and blocks that do not run here, as regular expressions, each with its reason.
SKIPPED_SNIPPETS = {
    r"^python3 -m venv ": "It creates an environment and downloads packages. .ci/run runs the test command.",
    r"^pip (install|wheel) (?!(-e )?\.(/advhub-|$))": "It downloads packages; tox installs the wheel.",
    r"^(.venv/bin/tox|pytest|ruff|mypy|lint-imports)\b": "It is part of the CI run itself.",
    r"^python docs/generate_reference\.py": "It writes into the checkout; see test_reference_is_current.",
    r"^python benchmarks/": "It takes minutes to hours, and needs pretrained models and real photos.",
}
# The gate and `assert_robust` need images that survive the attack.
PAGES_WITH_ROBUST_MODELS = ("docs/hardening.md", "docs/reports.md")


@pytest.fixture
def stand_ins(page):
    return StandIns(gain=1) if page in PAGES_WITH_ROBUST_MODELS else StandIns()


@pytest.fixture
def x(stand_ins):
    return stand_ins.make_images()


@pytest.fixture
def y(stand_ins, x):
    return toy_models.predict_labels(stand_ins.make_torch_model(), x)


@pytest.fixture
def server_url(stand_ins, x):
    """A loopback server for the toy model, in place of the documentation's example.com."""
    module = stand_ins.make_torch_model()
    with ScriptedServer() as server:
        server.metadata["inputs"][0]["shape"] = [-1, *x.shape[1:]]
        server.predict = lambda values: module(torch.tensor(values).view(-1, *x.shape[1:])).detach().numpy()
        yield server.url
        server.shutdown()


@pytest.fixture
def namespace(stand_ins, x, y):
    """The names that Python snippets may use without defining them."""
    module = stand_ins.make_torch_model()
    keras_model = stand_ins.make_keras_model()
    return {
        "advhub": advhub,
        **dict.fromkeys(["model", "a"], advhub.load_model(module, device="cpu")),
        **dict.fromkeys(["module", "torch_module"], module),
        "keras_model": keras_model,
        "b": advhub.load_model(keras_model, input_range=(0, 255), device="cpu"),
        "other": stand_ins.make_torch_model(drift=0.15),
        **{"x": x, "y": y, "benign_images": stand_ins.make_images(40, seed=1)},
        **{"numpy_function": np.sqrt, "hard_function": torch.round, "smooth_function": torch.sigmoid},
    }


@pytest.fixture
def runner(cli, stand_ins, photos, namespace, server_url, monkeypatch):
    """Any page may use `photos`, `mine.keras`, and the runs `runs/a`, `runs/old` and `runs/new`."""
    stand_ins.replace_hub_models(monkeypatch)
    namespace["keras_model"].save("mine.keras")
    advhub.transfer({"a": namespace["a"]}, photos, attacks="fgsm", eps="1/255", out="runs/a", progress=False)
    for name in ("old", "new"):
        shutil.copytree("runs/a", f"runs/{name}")
    environment = {"MODEL_TOKEN": "token", "GITHUB_STEP_SUMMARY": "summary.md", "SLURM_ARRAY_TASK_ID": "0"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    yield PageRunner(cli, monkeypatch, namespace, server_url, SKIPPED_SNIPPETS)
    for name, module in list(sys.modules.items()):  # the plugins that the page installed
        if name.startswith("advhub_") and Path(module.__file__).is_relative_to(Path.cwd()):
            del sys.modules[name]


def create_own_files(stand_ins, x, y):
    class_names = ["bolt", "nut", "screw", "washer", "rivet"]
    Path("classes.txt").write_text("\n".join(class_names))
    stand_ins.make_keras_model("softmax", x.shape[2:]).save("parts.keras")
    torch.save({"state_dict": stand_ins.make_torch_model().state_dict()}, "parts.pt")
    Path("rewrite.py").write_text(
        "from snippet_helpers import StandIns\nbuild = lambda: StandIns().make_torch_model(seed=5)"
    )
    workbook = openpyxl.Workbook()
    workbook.active.append(("File", "Label"))
    for index, label in enumerate(y):
        workbook.active.append((f"P{index:02}", class_names[label]))
    workbook.save("labels.xlsx")


def create_crafted_images(stand_ins, x, y):
    x_adv = advhub.attack("fgsm")(stand_ins.make_torch_model(), x, y, eps=8 / 255)
    Path("crafted/mi").mkdir(parents=True)
    torch.save(x_adv, "crafted/ours.pt")
    for index, pixels in enumerate((x_adv * 255).round().byte().permute(0, 2, 3, 1).numpy()):
        Image.fromarray(pixels).save(f"crafted/mi/p{index:02}.png")


def create_baseline_audit(stand_ins, x, y):
    Path("audit.yaml").write_text("kind: audit\nmodels: timm:resnet18\ndata: photos\nlimit: 4\neps: 1/255\n")
    advhub.run("audit.yaml", out="baselines/audit", progress=False)


# The further files that a page assumes.
SETUP_BY_PAGE = {
    "docs/your-models.md": create_own_files,
    "docs/scoring.md": create_crafted_images,
    "docs/reports.md": create_baseline_audit,
}


@pytest.mark.parametrize("page", [page for page in PAGES if find_snippets(page)])
def test_snippets_run(page, runner, stand_ins, x, y):
    if page in SETUP_BY_PAGE:
        SETUP_BY_PAGE[page](stand_ins, x, y)
    runner.run_page(page)
    if page == "docs/your-models.md":
        assert set(advhub.open_run("runs/parts").results.clean_accuracy) == {1}


@pytest.mark.parametrize("page", ["page.md"])
@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("```sh\nadvhub audit --data photos\n```", "needs 'models'"),
        ("```console\n$ cat file\n```", "Cannot run 'cat file'"),
        ("```python\nadvhub.attack('absent')\n```", "Unknown attack"),
        ("- item\n\n  ```yaml\n  attacks: absent\n  ```", "Unknown attack"),
        ("```bash\nadvhub list\n```", "Cannot run 'bash'"),
    ],
)
def test_faulty_snippet_fails(cli, photos, stand_ins, monkeypatch, page, markdown, message):
    stand_ins.replace_hub_models(monkeypatch)
    Path(page).write_text(markdown)
    with pytest.raises((AssertionError, advhub.InputError), match=message):
        PageRunner(cli, monkeypatch, {"advhub": advhub}, "", {}).run_page(Path(page).resolve())


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], anchor


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/benchmarks.md"])
def test_commands_and_flags_in_prose_exist(page):
    flags_by_command = {
        name: {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        for name, command in get_command(app).commands.items()
    }
    text = (ROOT / page).read_text()
    assert set(re.findall(r"`(--[a-z-]+)", text)) <= {"--advhub-out", "--help"}.union(
        *flags_by_command.values()
    )
    for command_name, arguments in re.findall(r"`advhub ([a-z][a-z-]+)([^`]*)`", text):
        assert set(re.findall(r"--[a-z-]+", arguments)) <= flags_by_command[command_name] | {"--help"}


@pytest.mark.parametrize("file_name", REFERENCE_RENDERERS)
def test_reference_is_current(file_name):
    expected = REFERENCE_RENDERERS[file_name]()
    assert (ROOT / "docs" / file_name).read_text("utf-8") == expected, (
        "Run: python docs/generate_reference.py"
    )
