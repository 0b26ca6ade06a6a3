"""Several chunks in one attack call, as on a GPU."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advhub
import toy_models
from advhub.evaluation.prepare.chunks import Chunk, choose_gpu_batch_size, get_max_group_size, group_chunks
from advhub.results.chunk_cache import ChunkCache
from evaluation_helpers import record_attack_calls, run_transfer, skip_report

PHOTO_SHAPE = (3, 224, 224)


@given(st.lists(st.integers(1, 64), min_size=1, max_size=20), st.integers(0, 200))
def test_groups_partition_the_chunks_and_keep_their_bounds(chunk_sizes, max_group_size):
    chunks = [Chunk(list(range(size)), str(index)) for index, size in enumerate(chunk_sizes)]
    groups = group_chunks(chunks, max_group_size)
    assert [index for group in groups for index in group.chunks] == list(range(len(chunks)))
    assert all(len(group.chunks) == 1 or len(group.sample_indices) <= max_group_size for group in groups)
    complete_groups = group_chunks(chunks[:-1], max_group_size)[:-1]
    assert groups[: len(complete_groups)] == complete_groups


def test_group_and_batch_sizes_follow_the_device():
    assert get_max_group_size(torch.device("cpu"), PHOTO_SHAPE) == 0
    assert get_max_group_size(torch.device("cuda"), PHOTO_SHAPE) >= 256
    batch_sizes = [choose_gpu_batch_size(gibibytes << 30, PHOTO_SHAPE, 1) for gibibytes in (8, 40, 79)]
    assert batch_sizes == sorted(set(batch_sizes))
    assert choose_gpu_batch_size(79 << 30, PHOTO_SHAPE, 3) < batch_sizes[-1]
    assert choose_gpu_batch_size(8 << 30, (3, 8192, 8192), 1) == 1


@pytest.fixture
def run_grouped(monkeypatch):
    """Runs 96 images, which are six chunks, with a given group size."""
    skip_report(monkeypatch)
    models = {"a": toy_models.make_cnn(), "b": toy_models.make_cnn(drift=0.2)}
    x = toy_models.make_images(96)
    data = (x, toy_models.predict_labels(models["a"], x))

    def run_with_group_size(group_size, **settings):
        monkeypatch.setattr("advhub.evaluation.planner.get_max_group_size", lambda device, shape: group_size)
        return run_transfer(models, data, **{"sources": "a", "attacks": "pgd(steps=3)"} | settings)

    return run_with_group_size


def test_grouping_does_not_change_a_deterministic_attack(run_grouped, monkeypatch, tmp_path):
    settings = {"attacks": "fgsm", "save_images": True, "report_images": True, "device": "cpu"}
    expected = run_grouped(0, out=tmp_path / "chunks", **settings)
    attack_calls = record_attack_calls(monkeypatch)
    actual = run_grouped(64, out=tmp_path / "groups", **settings)
    assert attack_calls == [0, 64]
    assert actual.records.equals(expected.records)
    assert actual.manifest["gallery"] == expected.manifest["gallery"]
    assert len(list(tmp_path.glob("groups/chunks/craft/*"))) == 6
    for path in actual.records.file[::10]:
        assert (tmp_path / "groups" / path).read_bytes() == (tmp_path / "chunks" / path).read_bytes()


def test_partly_stored_group_resumes_to_the_same_records(run_grouped, monkeypatch, tmp_path):
    expected = run_grouped(48, defenses="noise")
    put_entry = ChunkCache.put

    def fail_on_fifth_perturbation(cache, section, key, arrays):
        if section == "craft" and len(list(tmp_path.glob("chunks/craft/*"))) == 4:
            raise OSError(28, "No space left on device")
        put_entry(cache, section, key, arrays)

    with monkeypatch.context() as patch:
        patch.setattr(ChunkCache, "put", fail_on_fifth_perturbation)
        with pytest.raises(OSError, match="No space"):
            run_grouped(48, defenses="noise", out=tmp_path)
    attack_calls = record_attack_calls(monkeypatch)
    assert run_grouped(48, defenses="noise", out=tmp_path).records.equals(expected.records)
    assert attack_calls == [48]


def test_shards_divide_whole_groups(run_grouped, monkeypatch, tmp_path):
    expected = run_grouped(32)
    attack_calls = record_attack_calls(monkeypatch)
    assert run_grouped(32, out=tmp_path, shard="0/2").manifest["waiting"] == 2
    assert run_grouped(32, out=tmp_path, shard="1/2").records.equals(expected.records)
    assert attack_calls == [0, 64, 32]


def test_storage_overlaps_the_next_attack(run_grouped, monkeypatch, tmp_path):
    attack_calls = record_attack_calls(monkeypatch)
    has_started_last_attack = threading.Event()
    put_entry = ChunkCache.put

    def block_until_last_attack(*arguments):
        assert has_started_last_attack.wait(30)
        put_entry(*arguments)

    def signal_last_attack(model, x, y, **_):
        if len(attack_calls) == 2:
            has_started_last_attack.set()
        return x

    monkeypatch.setattr(ChunkCache, "put", block_until_last_attack)
    run_grouped(48, attacks=signal_last_attack, out=tmp_path)
    assert advhub.open_run(tmp_path).results.images.tolist() == [96, 96]


@pytest.mark.cuda
def test_gpu_run_attacks_all_chunks_in_one_call(net, x, y, monkeypatch):
    expected = run_transfer({"a": net}, (x, y), attacks="fgsm", device="cpu")
    attack_calls = record_attack_calls(monkeypatch)
    actual = run_transfer({"a": net}, (x, y), attacks="fgsm", device="cuda")
    assert attack_calls == [0]
    assert actual.records.clean_prediction.equals(expected.records.clean_prediction)
    assert (actual.records.prediction == expected.records.prediction).mean() >= 0.95
    assert actual.results.linf.item() == expected.results.linf.item()
