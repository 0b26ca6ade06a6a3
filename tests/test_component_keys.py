"""A component's key changes with everything that it reads, and with nothing else."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from advhub import file_digests, keys
from advhub.registry import get_registry

PLUGIN = """
import os
from pathlib import Path

GAIN = 1
advhub_defenses = hookimpl(lambda: [Entry("filter", "filtering:build")])

def build(weights: str = "default.bin"):
    level = os.environ.get("FILTER_LEVEL")

    def apply_filter(x):
        import filter_helper
        Path(__file__).with_name("table.bin").read_bytes()
        return filter_helper.scale_images(x) * GAIN * float(level or 1)

    return apply_filter
"""
FILES = {
    "site/filter_helper.py": "from filter_package.kernels import scale_images\n",
    "site/filter_package/__init__.py": "",
    "site/filter_package/kernels.py": "def scale_images(x):\n    return x\n",
    "site/filter_package/data/kernel.bin": "1",
    "site/table.bin": "1",
    "default.bin": "1",
    "weights.bin": "1",
    "checkpoint/variables/part-0": "1",
}


@pytest.fixture
def compute_key(install, tmp_path, monkeypatch):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    install("filtering", PLUGIN)
    monkeypatch.chdir(tmp_path)
    yield lambda **parameters: get_registry().build("defenses", "filter", parameters)[1]
    for name in ("filter_helper", "filter_package", "filter_package.kernels"):
        sys.modules.pop(name, None)


def append_comment(path):
    with Path(path).open("a") as file:
        file.write("# edited\n")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((name, {}) for name in FILES if name.startswith(("site", "default"))),
        ("site/filtering.py", {}),
        ("weights.bin", {"weights": "weights.bin"}),
        ("checkpoint/variables/part-0", {"weights": "checkpoint"}),
    ],
)
def test_component_key_changes_with_each_file_that_it_uses(compute_key, name, parameters):
    key = compute_key(**parameters)
    assert key is not None
    assert compute_key(**parameters) == key
    append_comment(name)
    assert compute_key(**parameters) not in (key, None)


def test_component_key_changes_with_state_in_memory(compute_key, monkeypatch):
    component_keys = [compute_key()]
    monkeypatch.setenv("FILTER_LEVEL", "2")
    component_keys.append(compute_key())
    sys.modules["filtering"].GAIN = 2
    component_keys.append(compute_key())
    assert len(set(component_keys) - {None}) == 3


def test_component_key_ignores_unrelated_files_and_lazy_imports(compute_key):
    key = compute_key()
    for name in ("weights.bin", "site/unrelated.py", "site/filter_package/run.log"):
        append_comment(name)
    importlib.import_module("filter_helper")
    assert compute_key() == key


def test_find_named_paths_ignores_directories_that_a_value_only_resembles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("build/lib", "resnet/chunks", "resnet/manifest.json", "model.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert list(file_digests.find_named_paths(["model.py:build", "resnet", "/", ".", "\0"])) == [
        Path("model.py")
    ]


def test_source_digest_distinguishes_an_edit_that_is_not_loaded_yet(compute_key):
    module = importlib.import_module("filter_helper")
    digests = [keys.compute_source_digest("filter_helper")]
    append_comment(module.__file__)
    digests.append(keys.compute_source_digest("filter_helper"))
    importlib.reload(module)
    digests.append(keys.compute_source_digest("filter_helper"))
    assert len(set(digests) - {None}) == 3


def test_source_digest_of_the_host_covers_every_subpackage(monkeypatch):
    digest = keys.compute_source_digest("advhub")
    assert keys.compute_source_digest("advhub.results.run") == digest
    for suffix in ("keys.py", "threats/l2.py", "cli/gate.py"):
        monkeypatch.setattr(
            "advhub.source_digests.compute_file_digest",
            lambda file, suffix=suffix: keys.compute_file_digest(file) + str(Path(file).match(suffix)),
        )
        monkeypatch.setattr("advhub.source_digests._imported_versions", {})
        previous_digest = digest
        digest = keys.compute_source_digest("advhub")
        assert digest != previous_digest


def test_source_digest_raises_on_a_stale_module_name():
    with pytest.raises(ModuleNotFoundError, match=r"advhub\.runs"):
        keys.compute_source_digest("advhub.runs")
    assert keys.compute_source_digest("") is None


def test_file_digest_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "_TIMESTAMP_RESOLUTION_NS", 0)
    path = tmp_path / "weights.bin"
    path.write_text("1")
    status = path.stat()
    digest = keys.compute_file_digest(path)
    with monkeypatch.context() as patch:
        patch.delattr(file_digests, "_hash_file")
        assert keys.compute_file_digest(path) == digest
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("2")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` does
    assert keys.compute_file_digest(path) != digest


def test_path_digest_of_an_oversized_directory_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "MAX_FILE_COUNT", 1)
    (tmp_path / "cycle").symlink_to(tmp_path)
    (tmp_path / "a").touch()
    assert keys.compute_path_digest(tmp_path) is not None
    (tmp_path / "b").touch()
    assert keys.compute_path_digest(tmp_path) is None
