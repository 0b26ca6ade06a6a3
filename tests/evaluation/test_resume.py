"""Cached work is reused exactly when its inputs are the same, and a run directory loses nothing."""

import json

import pytest

import advhub
import toy_models
from advhub.results.schema import FORMAT_VERSION
from evaluation_helpers import interrupt_attack_at, record_attack_calls, run_transfer, skip_report
from results_helpers import read_files


@pytest.fixture
def attack_calls(monkeypatch):
    return record_attack_calls(monkeypatch)


@pytest.fixture
def run_cached(net, photos, tmp_path, monkeypatch):
    """Runs on the CPU, where each of the three chunks has its own attack call."""
    skip_report(monkeypatch)
    defaults = {
        "models": {"a": net},
        "data": photos,
        "attacks": "pgd",
        "device": "cpu",
        "out": tmp_path / "run",
    }
    return lambda **overrides: run_transfer(**defaults | overrides)


def test_interrupted_run_resumes_to_the_same_records(run_cached, attack_calls, monkeypatch):
    expected = run_cached(out=None)
    with monkeypatch.context() as patch:
        interrupt_attack_at(patch, 32)
        with pytest.raises(KeyboardInterrupt):
            run_cached()
    attack_calls.clear()
    assert run_cached().records.equals(expected.records)
    assert attack_calls == [32]


def test_unchanged_run_attacks_and_writes_nothing(run_cached, attack_calls):
    directory = run_cached(defenses="noise").output_directory
    expected_files = read_files(directory)
    run_cached(defenses="noise")
    assert attack_calls == [0, 16, 32]
    assert read_files(directory) == expected_files


def test_new_target_or_saving_images_repeats_no_attack(run_cached, attack_calls, net):
    run_cached(attacks=advhub.attack("pgd"))
    models = {"a": net, "b": toy_models.make_cnn(drift=0.1)}
    run = run_cached(models=models, sources="a", defenses="bit-depth", save_images=True)
    assert attack_calls == [0, 16, 32]
    assert all((run.output_directory / path).is_file() for path in run.records.file)


def test_larger_limit_reuses_the_complete_chunks(run_cached, attack_calls):
    run_cached(limit=20)
    run_cached()
    assert attack_calls == [0, 16, 16, 32]


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": 1},
        {"eps": "9/255"},
        {"attacks": "pgd(steps=9)"},
        {"targeted": True},
        {"size": 24},
        {"norm": "l2"},
        {"models": {"a": toy_models.make_cnn(drift=1e-3)}},
    ],
)
def test_config_change_invalidates_cache_and_archives_run(run_cached, attack_calls, overrides):
    first_run = run_cached(save_images=True)
    directory = run_cached(**overrides).output_directory
    assert len(attack_calls) == 6
    assert not list(directory.glob("images/*/*"))  # they would not match the results
    archived_run = advhub.open_run(directory / "history/1")
    assert archived_run.results.successes.equals(first_run.results.successes)
    assert all((archived_run.output_directory / path).is_file() for path in archived_run.records.file)


def test_changed_image_or_damaged_entry_recomputes_only_its_chunk(run_cached, attack_calls, photos):
    directory = run_cached().output_directory
    next((directory / "chunks/craft").iterdir()).write_bytes(b"PK\x03\x04cut")
    run_cached()
    assert len(attack_calls) == 4
    (photos / "p20.png").write_bytes((photos / "p00.png").read_bytes())
    run_cached()
    assert attack_calls[4:] == [16]


def test_result_without_a_cache_key_is_never_reused(run_cached, attack_calls):
    for _ in range(2):
        run_cached(attacks=lambda model, x, y, **_: x)
        run_cached(out=None)
    assert len(attack_calls) == 12


@pytest.mark.parametrize("overrides", [{"eps": 0.001}, {"seed": 1, "targets": "no such class"}])
def test_invalid_input_leaves_the_directory_unchanged(run_cached, overrides):
    directory = run_cached().output_directory
    expected_files = read_files(directory)
    with pytest.raises(advhub.InputError):
        run_cached(**overrides)
    assert read_files(directory) == expected_files


@pytest.mark.parametrize("file_name", ["results.csv", "manifest.json"])
def test_foreign_files_are_not_overwritten(run_cached, tmp_path, file_name):
    (tmp_path / file_name).write_text("mine")
    with pytest.raises(advhub.InputError, match="not an advhub run"):
        run_cached(out=tmp_path)
    assert (tmp_path / file_name).read_text() == "mine"


def test_run_directory_inside_the_data_is_not_read_as_data(run_cached, photos):
    first_run, second_run = (run_cached(out=photos / "run", save_images=True) for _ in range(2))
    assert first_run.results.equals(second_run.results)
    assert not (photos / "run/history").exists()


def test_newer_run_format_is_refused(run_cached):
    run = run_cached()
    manifest = run.manifest | {"format": FORMAT_VERSION + 1}
    (run.output_directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(advhub.InputError, match="Upgrade"):
        run_cached()
