import sys
import textwrap

import pytest
import torch
from hypothesis import settings
from PIL import Image
from typer.testing import CliRunner

import advhub
import toy_models
from advhub.cli import app
from advhub.registry import get_registry

pytest_plugins = ["pytester"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def net():
    return toy_models.make_cnn()


@pytest.fixture(scope="session")
def model(net):
    return advhub.load_model(net, device="cpu")


@pytest.fixture(scope="session")
def keras_classifier(net):
    pytest.importorskip("tensorflow")
    return advhub.load_model(toy_models.make_keras_equivalent(net), input_range=(0, 255), device="cpu")


@pytest.fixture(scope="session")
def x():
    return toy_models.make_images()


@pytest.fixture(scope="session")
def y(net, x):
    return toy_models.predict_labels(net, x)


@pytest.fixture
def photos(tmp_path, x, y):
    """A directory of PNG files with a label table."""
    directory = tmp_path / "photos"
    directory.mkdir()
    lines = ["file,label,target"]
    for index, (image, label) in enumerate(zip(x, y.tolist(), strict=True)):
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(
            directory / f"p{index:02}.png"
        )
        lines.append(f"p{index:02}.png,{label},{(label + 1) % toy_models.CLASSES}")
    (directory / "labels.csv").write_text("\n".join(lines) + "\n")
    return directory


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a plugin on the path as pip would: a module, and metadata with an entry point."""
    site = tmp_path / "site"
    names = []

    def install_plugin(name, source):
        info = site / f"{name}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[advhub]\n{name} = {name}\n")
        (site / f"{name}.py").write_text("from advhub import Entry, hookimpl\n" + textwrap.dedent(source))
        monkeypatch.syspath_prepend(site)
        names.append(name)
        get_registry.cache_clear()

    yield install_plugin
    for name in names:
        sys.modules.pop(name, None)
    get_registry.cache_clear()


@pytest.fixture
def cli(install, tmp_path, monkeypatch):
    """Runs the command in a temporary directory, with the `toy:` loader installed."""
    install("toy_plugin", "advhub_models = hookimpl(lambda: [Entry('toy', 'toy_models:load_toy_model')])")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
