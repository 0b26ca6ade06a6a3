"""How a run reads, chunks and saves a dataset's images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import advhub
from advhub.data import open_data
from advhub.evaluation.aggregate.image_writer import ImageWriter
from advhub.evaluation.prepare.image_cache import ImageCache


def test_image_cache_requires_a_size_for_mixed_sizes(photos, model):
    Image.new("L", (9, 9)).save(photos / "p01.png")
    with pytest.raises(advhub.InputError, match=r"p01\.png is 9x9"):
        advhub.transfer({"a": model}, photos, eps=0.1)
    assert ImageCache(open_data(photos), 4, (8, 12), False).read_pixels([0, 1]).shape == (2, 3, 8, 12)


def test_image_cache_chunks_cover_all_images_and_keep_their_bounds():
    cache = ImageCache(open_data((np.zeros((500, 1, 2, 2), np.uint8), [0] * 500)), 500, None, False)
    short_run, long_run = (
        [chunk.sample_indices for chunk in cache.list_chunks(range(count))] for count in (100, 500)
    )
    assert len(short_run) >= 6
    assert short_run[:-1] == long_run[: len(short_run) - 1]
    assert [index for indices in long_run for index in indices] == list(range(500))


def test_image_cache_decodes_again_beyond_the_temporary_file_limit(photos, model, monkeypatch):
    def compute_records():
        return advhub.transfer({"a": model}, photos, attacks="fgsm", eps=0.1, progress=False).records

    expected = compute_records()
    monkeypatch.setattr("advhub.evaluation.prepare.image_cache._MAX_SPILLED_BYTES", 30_000)
    assert compute_records().equals(expected)


@given(st.lists(st.text("aA./\\ 1-", min_size=1, max_size=6), max_size=8))
def test_image_writer_names_are_distinct_and_stay_inside_the_directory(names):
    files = ImageWriter(None, names, is_quantized=True).file_names
    assert len({file.lower() for file in files}) == len(names)
    assert not any(part in ("", ".", "..") for file in files for part in file.split("/"))
