"""Hugging Face datasets and Parquet files, against the library's own decoding."""

import numpy as np
import pandas as pd
import pytest

import advhub
from advhub.data import open_data
from dataset_helpers import encode_png, list_label_options, make_pixels, read_all_images

datasets = pytest.importorskip("datasets")

NAMES = ["dog", "cat", "bird"]
LABELS = [2, 0, 1, 1, 0, 2]


def create_split(labels=LABELS, seed=0):
    features = datasets.Features({"img": datasets.Image(), "fine_label": datasets.ClassLabel(names=NAMES)})
    images = [{"bytes": encode_png(image), "path": "a.png"} for image in make_pixels(seed=seed)]
    return datasets.Dataset.from_dict({"img": images, "fine_label": labels}, features)


def assert_equals_split(dataset, split):
    expected = np.stack([row["img"] for row in split])
    np.testing.assert_array_equal(read_all_images(dataset).transpose(0, 2, 3, 1), expected)
    labels = list(split["fine_label"])
    assert list_label_options(dataset, 3) == [labels, split.features["fine_label"].int2str(labels)]


def test_huggingface_objects_match_their_own_rows():
    split = create_split().select([4, 0, 3, 2])
    splits = datasets.DatasetDict(train=create_split(seed=1), test=split)
    for source in (split, split.with_format("numpy"), split.to_iterable_dataset(), splits):
        assert_equals_split(open_data(source), split)
    assert len(open_data(split, max_count=2).names) == 2


def test_huggingface_transform_is_applied():
    split = create_split().with_transform(
        lambda rows: {"image": [255 - np.array(image) for image in rows["img"]], "label": rows["fine_label"]}
    )
    np.testing.assert_array_equal(read_all_images(open_data(split)), 255 - make_pixels())


def test_huggingface_array_column_keeps_its_dtype():
    features = datasets.Features({"x": datasets.Array3D((3, 8, 8), "uint8"), "y": datasets.Value("string")})
    split = datasets.Dataset.from_dict({"x": make_pixels(), "y": list("abcdef")}, features)
    np.testing.assert_array_equal(read_all_images(open_data(split)), make_pixels())
    assert open_data(split).labels == list("abcdef")


def test_saved_directories_and_parquet_files_match_the_split(tmp_path):
    split = create_split()
    datasets.DatasetDict(train=create_split(seed=1), validation=split).save_to_disk(tmp_path / "saved")
    create_split(seed=1).to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    for index in range(2):
        split.shard(2, index).to_parquet(tmp_path / f"hub/data/test-0000{index}-of-00002.parquet")
    split.to_parquet(tmp_path / "all.parquet")
    for name in ("saved", "saved/validation", "hub", "all.parquet"):
        assert_equals_split(open_data(tmp_path / name), split)
    assert "PNG RGB 8×8" in open_data(tmp_path / "hub").describe(0)


def test_parquet_from_pandas_is_read(tmp_path):
    table = pd.DataFrame({"image": list(map(encode_png, make_pixels())), "label": list("abcdef")})
    table.to_parquet(tmp_path / "data.parquet")
    dataset = open_data(tmp_path / "data.parquet")
    np.testing.assert_array_equal(read_all_images(dataset), make_pixels())
    assert dataset.labels == list("abcdef")


def test_unusable_huggingface_datasets_name_the_cause():
    split = create_split()
    for source, message in (
        (create_split([-1] * 6), "unlabeled rows"),
        (datasets.DatasetDict(first=split, second=split), r"splits \['first', 'second'\]"),
        (split.remove_columns("fine_label"), r"columns \['img'\]"),
    ):
        with pytest.raises(advhub.InputError, match=message):
            open_data(source)
