"""Finds the fenced code blocks of the documentation, and runs them in the current directory.

A block whose preceding paragraph ends in "`NAME.EXT`:" is written to that file. A YAML block that no command
of its page names is run as an experiment file. Hub models are replaced by toy models.
"""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from markdown_it import MarkdownIt

import advhub
import toy_models
from advhub.registry import get_registry
from advhub.testing.pytest_plugin import RobustnessFixture
from advhub_plugins.pytorch import loaders as torch_loaders

ROOT = Path(__file__).parents[1]
# A YAML fragment gets the settings that it lacks from here.
REQUIRED_SETTINGS = {"models": {"a": "timm:resnet18.a1_in1k"}, "data": "photos", "eps": "8/255"}
# The documentation's placeholder for an inference server. No other remote address may be used.
PLACEHOLDER_SERVER = r"https://[\w.]*example\.com/v2/models/[\w-]+"
REMOTE_ADDRESS = r"\b(?!hf://|file://|http://127\.0\.0\.1:)\w+://|ray[-_]address"


class Snippet(NamedTuple):
    line_number: int
    language: str
    text: str
    file_name: str | None


def find_snippets(page):
    snippets = []
    paragraph = ""
    for token in MarkdownIt().parse((ROOT / page).read_text("utf-8")):
        if token.type == "inline":
            paragraph = token.content
        elif token.type in ("fence", "code_block"):
            file_match = re.search(r"`([\w./-]+\.\w+)`:$", paragraph)
            snippets.append(
                Snippet(token.map[0] + 1, token.info, token.content, file_match and file_match[1])
            )
            paragraph = ""
    return snippets


def split_commands(script):
    lines = (line.strip().removeprefix("$ ") for line in script.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


class StandIns:
    """A toy model in PyTorch and Keras, and images for it.

    The images' contrast is divided by `gain`, and the model multiplies it back, so that every eps acts `gain`
    times as strongly. With the default, an audit breaks all images in its first steps, and is quick.
    """

    def __init__(self, gain=64):
        self._gain = gain
        self._offset = (1 - gain) / 2

    def make_images(self, count=12, seed=0):
        return ((toy_models.make_images(count, seed=seed) - self._offset) / self._gain * 255).round() / 255

    def make_torch_model(self, **options):
        rescaling = torch.nn.Conv2d(3, 3, 1)
        rescaling.weight.data = self._gain * torch.eye(3).view(3, 3, 1, 1)
        rescaling.bias.data.fill_(self._offset)
        return torch.nn.Sequential(rescaling, *toy_models.make_cnn(**options)).eval()

    def make_keras_model(self, activation=None, size=(None, None)):
        from advhub_plugins.tensorflow.runtime import keras

        layers = toy_models.make_keras_equivalent(toy_models.make_cnn(), activation).layers
        rescaling = keras.layers.Rescaling(self._gain, 255 * self._offset)
        return keras.Sequential([keras.Input((*size, 3)), rescaling, *layers])

    def replace_hub_models(self, monkeypatch):
        """Make every `timm:` and `keras-hub:` name load the toy model of its framework."""

        def load_keras_model(_, device):
            return advhub.load_model(self.make_keras_model(), input_range=(0, 255), device=device)

        def load_torch_model(_, device):
            return torch_loaders.from_object(self.make_torch_model(), device)

        monkeypatch.setattr("advhub_plugins.pytorch.hub_models.load_timm_model", load_torch_model)
        monkeypatch.setattr("advhub_plugins.tensorflow.loaders.from_keras_hub", load_keras_model)


class PageRunner:
    """Runs a page's snippets in order. They share `namespace` and the current directory."""

    def __init__(self, cli, monkeypatch, namespace, server_url, skipped_patterns):
        self._cli = cli
        self._monkeypatch = monkeypatch
        self._namespace = namespace
        self._server_url = server_url
        self._skipped_patterns = skipped_patterns

    def run_page(self, page):
        snippets = find_snippets(page)
        scripts = "".join(snippet.text for snippet in snippets if snippet.language in ("sh", "console"))
        for snippet in snippets:
            text = re.sub(PLACEHOLDER_SERVER, self._server_url, snippet.text)
            try:
                if snippet.file_name:
                    Path(snippet.file_name).parent.mkdir(parents=True, exist_ok=True)
                    Path(snippet.file_name).write_text(text, "utf-8")
                if snippet.language in ("sh", "console"):
                    self._run_script(text)
                elif snippet.language == "python":
                    self._run_python(text)
                elif snippet.language == "yaml":
                    self._run_yaml(text, is_used=bool(snippet.file_name) and snippet.file_name in scripts)
                elif snippet.language == "text":  # output or a diagram, but any commands in it still run
                    self._run_script("\n".join(re.findall(r"^(?:advhub|python|pip) .*", text, re.MULTILINE)))
                else:
                    assert snippet.file_name, f"Cannot run {snippet.language!r}. Name a language or a file."
            except Exception as error:
                error.add_note(f"In the snippet at {page}:{snippet.line_number}")
                raise

    def _should_run(self, text):
        if any(re.search(pattern, text) for pattern in self._skipped_patterns):
            return False
        assert not re.search(REMOTE_ADDRESS, text), f"List this in SKIPPED_SNIPPETS, as it is remote: {text}"
        return True

    def _run_python(self, text):
        if not self._should_run(text):
            return
        exec(text, self._namespace)
        for name in re.findall(r"^def (test_\w+)", text, re.MULTILINE):
            assert list(inspect.signature(self._namespace[name]).parameters) == ["robustness"]
            self._namespace[name](RobustnessFixture(Path(name)))

    def _run_yaml(self, text, is_used):
        if not self._should_run(text):
            return
        document = yaml.safe_load(text)
        if "jobs" in document:  # a GitHub Actions workflow
            for job in document["jobs"].values():
                self._run_script("\n".join(step.get("run", "") for step in job["steps"]))
        elif not is_used:
            present_names = {*document, *(["eps"] if document.keys() & {"threats", "sigma"} else [])}
            missing = {name: value for name, value in REQUIRED_SETTINGS.items() if name not in present_names}
            Path("fragment.yaml").write_text(text + (yaml.safe_dump(missing) if missing else ""), "utf-8")
            self._run_script("advhub run fragment.yaml")

    def _run_script(self, script):
        for command in filter(self._should_run, split_commands(script)):
            program, *arguments = shlex.split(os.path.expandvars(command), comments=True)
            if program == "advhub":
                result = self._cli(*arguments)
                assert result.exit_code == 0, f"{command}\n{result.output}"
            elif program == "pip":
                self._install_plugin(arguments)
            elif program == "pdflatex":
                if shutil.which(program):
                    run_process(program, "-interaction=nonstopmode", *arguments)
            else:
                raise AssertionError(
                    f"Cannot run {command!r}. Support it here, or list it in SKIPPED_SNIPPETS."
                )

    def _install_plugin(self, arguments):
        """Run `pip install [-e] DIRECTORY` offline, into a temporary directory on `sys.path`."""
        assert arguments[:-1] in (["install"], ["install", "-e"])
        target = Path(tempfile.mkdtemp(prefix="site-", dir=Path.cwd()))
        options = ["--no-build-isolation", "--no-index", "--target", target]
        run_process(sys.executable, "-m", "pip", "install", *options, arguments[-1])
        self._monkeypatch.syspath_prepend(target)
        self._monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)  # for `advhub check`
        get_registry.cache_clear()


def run_process(*arguments):
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
