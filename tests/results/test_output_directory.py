"""Publishing loses no run, leaks no credential, and touches only advhub's files."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

import advhub
from advhub.results.diagnostic_files import read_diagnostics, write_diagnostic
from advhub.results.paths import list_files, resolve_path
from results_helpers import STORED_RUNS, publish_run, read_files, serve_s3

OLD_FILES = ["images/case/both.png", "images/case/old[1].png", "gallery/0-clean.png"]
NEW_FILES = ["images/case/both.png", "clean/new.png"]


@pytest.fixture(scope="module")
def old_run():
    return advhub.open_run(STORED_RUNS / "format-1")


@pytest.fixture(scope="module")
def new_run(old_run):
    tables = (table.assign(eps=0.5) for table in (old_run.results, old_run.records))
    return advhub.Run(*tables, old_run.manifest | {"key": "new"})


def list_images(directory):
    """A kill during a remote write may leave a temporary file, which is not an image."""
    return {name for name in list_files(directory, ["images", "clean", "gallery"]) if name.endswith(".png")}


def assert_run_is_whole(location, expected_run, expected_files):
    run = advhub.open_run(location)
    assert run.manifest["key"] == expected_run.manifest["key"]
    assert {*run.results.eps, *run.records.eps} == set(expected_run.results.eps)
    for name in expected_files:
        assert (run.output_directory / name).read_text() == run.manifest["key"]


def assert_old_run_is_archived(location, old_run, new_run):
    directory = resolve_path(location)
    assert_run_is_whole(directory, new_run, NEW_FILES)
    assert_run_is_whole(directory / "history/1", old_run, OLD_FILES)
    assert list_images(directory) == set(NEW_FILES)
    assert list_images(directory / "history/1") == set(OLD_FILES)
    assert {name.partition("/")[0] for name in list_files(directory / "history")} == {"1"}


class KillSwitch:
    """Lets `step_count` file operations through, and fails all later ones, so that no cleanup can run."""

    def __init__(self, step_count):
        self.remaining_count = step_count

    def wrap_operation(self, operation):
        def run_operation(*args, **kwargs):
            if self.remaining_count == 0:
                raise SystemExit
            self.remaining_count -= 1
            return operation(*args, **kwargs)

        return run_operation


def publish_until_killed(location, run, operations, step_count):
    """Return whether the run was published before the kill."""
    kill_switch = KillSwitch(step_count)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in operations:
            patch.setattr(owner, name, kill_switch.wrap_operation(getattr(owner, name)))
        try:
            publish_run(location, run, NEW_FILES)
        except SystemExit:
            return False
    return True


def assert_every_kill_keeps_a_run(root, operations, old_run, new_run):
    for step_count in count():
        location = f"{root}/{step_count}"
        publish_run(location, old_run, OLD_FILES)
        is_published = publish_until_killed(location, new_run, operations, step_count)
        if advhub.open_run(location).manifest["key"] == "new":
            assert_old_run_is_archived(location, old_run, new_run)
        else:
            assert_run_is_whole(location, old_run, OLD_FILES)
        publish_run(location, new_run, NEW_FILES)
        assert_old_run_is_archived(location, old_run, new_run)
        if is_published:
            break
    assert step_count > 15


def test_kill_at_every_step_of_publishing_keeps_a_whole_run(tmp_path, old_run, new_run):
    operations = [(Path, name) for name in ("replace", "hardlink_to", "unlink", "rmdir")]
    assert_every_kill_keeps_a_run(tmp_path, operations, old_run, new_run)


def test_kill_at_every_step_of_publishing_remotely_keeps_a_whole_run(tmp_path, old_run, new_run):
    pytest.importorskip("upath")
    file_system = pytest.importorskip("fsspec.implementations.memory").MemoryFileSystem
    operations = [(file_system, "mv"), (file_system, "rm_file")]
    assert_every_kill_keeps_a_run(f"memory://{tmp_path.name}", operations, old_run, new_run)


def test_shards_that_publish_concurrently_archive_the_old_run_once(tmp_path, old_run, new_run):
    publish_run(tmp_path, old_run, OLD_FILES)
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda _: publish_run(tmp_path, new_run, NEW_FILES), range(3)))
    assert_old_run_is_archived(tmp_path, old_run, new_run)


def test_archiving_copies_files_without_hard_links(tmp_path, old_run, new_run, monkeypatch):
    def refuse_link(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    publish_run(tmp_path, old_run, OLD_FILES)
    publish_run(tmp_path, new_run, NEW_FILES)
    assert_old_run_is_archived(tmp_path, old_run, new_run)


def test_second_run_on_s3_archives_images_with_credentials_from_url(tmp_path, monkeypatch, old_run, new_run):
    (tmp_path / "runs").mkdir()
    with serve_s3(tmp_path, monkeypatch):
        publish_run("s3://runs/one", old_run, OLD_FILES)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        url = "s3://key:secret@runs/one"
        publish_run(url, new_run, NEW_FILES)
        assert_old_run_is_archived(url, old_run, new_run)
        assert str(advhub.open_run(url).output_directory) == "s3://runs/one"


def test_file_url_is_a_local_path(tmp_path, net, x, y):
    directory = tmp_path / "my run #1"
    for eps in (0.1, 0.2):
        run = advhub.transfer(
            {"a": net}, (x, y), attacks="fgsm", eps=eps, out=directory.as_uri(), progress=False
        )
    assert run.output_directory == directory
    assert advhub.open_run(f"file://localhost{directory}/history/1").results.eps.tolist() == [0.1]
    with pytest.raises(advhub.InputError, match="names a host"):
        advhub.open_run("file://server/run")


@pytest.mark.parametrize("url", ["memory://user:SECRET/a@b@{}/run", "memory://{}/run?token=SECRET"])
def test_credentials_in_out_reach_no_file_or_message(cli, photos, monkeypatch, tmp_path, url):
    pytest.importorskip("upath")
    url = url.format(tmp_path.name)
    arguments = ["transfer", "--model=a=toy:a", "--data=photos", "--attack=fgsm", "--eps=0.1", f"--out={url}"]
    monkeypatch.setattr(sys, "argv", ["advhub", *arguments])
    outcomes = [
        cli(*arguments),
        cli("report", url),
        cli("status", url.replace("/run", "/absent")),
        cli("gate", url, "--baseline", url.replace("memory", "unknown"), "--junit", "gate.xml"),
    ]
    assert [outcome.exit_code for outcome in outcomes] == [0, 0, 2, 2]
    files = read_files(resolve_path(f"memory://{tmp_path.name}/run"))
    assert "--out=memory://" in json.loads(files["manifest.json"])["command"]
    texts = [*(outcome.output for outcome in outcomes), *files, *files.values(), Path("gate.xml").read_text()]
    assert not [text for text in texts if "SECRET" in str(text)]


def test_credentials_in_an_old_manifest_are_masked_on_reading(tmp_path):
    shutil.copytree(STORED_RUNS / "format-2", tmp_path / "run")
    path = tmp_path / "run/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"command": "--out ftp://me:SECRET@host/run"}))
    assert advhub.open_run(tmp_path / "run").manifest["command"] == "--out ftp://***@host/run"


@pytest.mark.parametrize("has_inventory", [True, False])
def test_publishing_leaves_the_users_files_alone(tmp_path, old_run, new_run, has_inventory):
    publish_run(tmp_path, old_run)
    if not has_inventory:
        (tmp_path / ".files.json").unlink()
    user_files = [
        *["diagnostics/notes.txt", "diagnostics/list.json", "diagnostics/plane.png", "gallery/mine.png"],
        *["images/cats/a.png", "clean/mine.png", "history/1/notes.txt", ".partial-download/a"],
    ]
    for name in user_files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("[]")
        for path in (tmp_path / name, (tmp_path / name).parent):
            os.utime(path, (0, 0))
    write_diagnostic(tmp_path, "plane", "A summary.", False, {}, b"figure")
    publish_run(tmp_path, new_run, NEW_FILES)
    publish_run(tmp_path, old_run)
    assert [(tmp_path / name).read_text() for name in user_files] == ["[]"] * len(user_files)
    assert not list_files(tmp_path / "history/2") & set(user_files)
    assert list(read_diagnostics(tmp_path / "history/2")) == ["diagnostics/plane-2"]
    assert not read_diagnostics(tmp_path)


def test_publishing_refuses_to_overwrite_a_users_file(tmp_path, old_run, new_run):
    publish_run(tmp_path, old_run, OLD_FILES)
    (tmp_path / "clean").mkdir()
    (tmp_path / "clean/new.png").write_text("mine")
    with pytest.raises(advhub.InputError, match=r"did not write(.|\n)*clean/new\.png"):
        publish_run(tmp_path, new_run, NEW_FILES)
    assert (tmp_path / "clean/new.png").read_text() == "mine"
    assert_run_is_whole(tmp_path, old_run, OLD_FILES)


def test_inventory_cannot_name_files_outside_the_outputs(tmp_path, old_run, new_run):
    publish_run(tmp_path / "run", old_run)
    (tmp_path / "mine.txt").write_text("mine")
    inventory = tmp_path / "run/.files.json"
    names = [*json.loads(inventory.read_text()), "images/../../mine.txt", str(tmp_path / "mine.txt")]
    inventory.write_text(json.dumps(names))
    publish_run(tmp_path / "run", new_run, NEW_FILES)
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_images_of_a_run_without_inventory_are_archived(tmp_path, net, x, y):
    settings = {"attacks": "fgsm", "out": tmp_path, "progress": False, "limit": 4}
    advhub.transfer({"a": net}, (x, y), eps=0.1, save_images=True, **settings)
    (tmp_path / ".files.json").unlink()
    expected_names = list_images(tmp_path)
    advhub.transfer({"a": net}, (x, y), eps=0.2, report_images=False, **settings)
    assert list_images(tmp_path / "history/1") == expected_names
    assert not list_images(tmp_path)
