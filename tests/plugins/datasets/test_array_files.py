"""Arrays, and the files that hold them: NumPy's, MNIST's and CIFAR's."""

import gzip
import os
import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advhub
from advhub.data import open_data
from dataset_helpers import list_label_options, make_pixels, read_all_images

LABELS = [3, 1, 4, 1, 0, 2]


def encode_idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_mnist(directory, split, pixels, suffix=""):
    compress = gzip.compress if suffix else bytes
    (directory / f"{split}-images-idx3-ubyte{suffix}").write_bytes(compress(encode_idx(pixels)))
    (directory / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(compress(encode_idx(np.uint8(LABELS))))


@given(
    st.sampled_from([1, 3]),
    st.booleans(),
    st.sampled_from(["u1", "f4", ">f4", "f8"]),
    st.sampled_from([LABELS, np.eye(5)[LABELS], np.float32(LABELS)[:, None], np.array(LABELS, object)]),
)
def test_arrays_are_read_in_any_layout_and_dtype(channel_count, is_channels_last, dtype, labels):
    pixels = make_pixels(shape=(channel_count, 4, 5))
    x = pixels if dtype == "u1" else (pixels / 255).astype(dtype)
    dataset = open_data((x.transpose(0, 2, 3, 1) if is_channels_last else x, labels))
    np.testing.assert_array_equal(read_all_images(dataset), pixels)
    assert dataset.labels == LABELS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((torch.linspace(-0.9, 1, 8).view(2, 1, 2, 2), [0, 1]), r"from -0\.9"),
        ((make_pixels(2), [0, 0.5]), "not 0.5"),
        ((make_pixels(2), [0, None]), "not None"),
        ((make_pixels(2), [0, 1, 2]), r"shape \(3,\)"),
        (make_pixels(2), "without labels"),
    ],
)
def test_invalid_arrays_name_the_cause(source, message):
    with pytest.raises(advhub.InputError, match=message):
        open_data(source)


@pytest.mark.parametrize("keys", [("x", "y"), ("X", "Y"), ("x_test", "y_test"), ("images", "labels")])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_memory_mapped_unless_compressed(tmp_path, save, keys):
    save(tmp_path / "data.npz", **{keys[1]: LABELS, keys[0]: make_pixels()})
    dataset = open_data(tmp_path / "data.npz")
    np.testing.assert_array_equal(read_all_images(dataset), make_pixels())
    assert dataset.labels == LABELS
    assert isinstance(dataset.images.base, np.memmap) == (save is np.savez)


def test_idx_files_match_torchvision(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    directory = tmp_path / "MNIST/raw"
    directory.mkdir(parents=True)
    for suffix in ("", ".gz"):
        write_mnist(directory, "train", make_pixels(shape=(5, 7), seed=1), suffix)
        write_mnist(directory, "t10k", make_pixels(shape=(5, 7)), suffix)
    expected = torchvision.datasets.MNIST(tmp_path, train=False)
    for source in (tmp_path, directory / "t10k-images-idx3-ubyte", directory / "t10k-images-idx3-ubyte.gz"):
        dataset = open_data(source)
        np.testing.assert_array_equal(read_all_images(dataset)[:, 0], expected.data)
        assert dataset.labels == expected.targets.tolist()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_cifar_batch_matches_torchvision(tmp_path, monkeypatch, protocol):
    cifar = pytest.importorskip("torchvision.datasets.cifar")
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)  # it accepts only the published files
    directory = tmp_path / cifar.CIFAR10.base_folder
    directory.mkdir()
    batch = {"data": make_pixels(shape=(3072,)), "labels": list(np.int64(LABELS)), "batch_label": "test"}
    (directory / "test_batch").write_bytes(pickle.dumps(batch, protocol))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcde")}, protocol))
    expected = cifar.CIFAR10(tmp_path, train=False)
    for source in (tmp_path, directory / "test_batch"):
        dataset = open_data(source)
        np.testing.assert_array_equal(read_all_images(dataset).transpose(0, 2, 3, 1), expected.data)
        assert list_label_options(dataset, 5) == [LABELS, [expected.classes[label] for label in LABELS]]


def test_cifar_batch_is_read_as_python_2_wrote_it(tmp_path):
    content = (
        b"\x80\2}(U\4datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\1K\x0c\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89U\x0c" + bytes(range(200, 212)) + b"tbU\x0bfine_labels]K\x07au."
    )
    (tmp_path / "test").write_bytes(content)
    dataset = open_data(tmp_path / "test")
    assert dataset.read(0).tolist() == np.arange(200, 212).reshape(3, 2, 2).tolist()
    assert dataset.labels == [7]


@pytest.mark.parametrize("label_bytes", [1, 2])
def test_binary_cifar_batch_has_the_fine_labels(tmp_path, label_bytes):
    pixels = make_pixels(shape=(3, 32, 32))
    labels = np.uint8([[9] * 6, LABELS]).T[:, -label_bytes:]
    np.hstack([labels, pixels.reshape(6, -1)]).tofile(tmp_path / "test_batch.bin")
    dataset = open_data(tmp_path / "test_batch.bin")
    np.testing.assert_array_equal(read_all_images(dataset), pixels)
    assert dataset.labels == LABELS


def test_cifar_reader_runs_no_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": DirectoryCreator(), "labels": [0]}))
    with pytest.raises(advhub.InputError, match="mkdir, and pickled code is never run"):
        open_data(tmp_path / "test_batch")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a-images-idx3-ubyte", encode_idx(make_pixels(shape=(2, 2))), "without labels"),
        ("a-images-idx3-ubyte", encode_idx(make_pixels(shape=(2, 2)))[:-1], "39 bytes"),
        ("a-labels-idx1-ubyte", encode_idx(np.uint8(LABELS)), "Set data to the image file"),
        ("batch.pkl", pickle.dumps({"pixels": 1}), r"keys \['pixels'\]"),
        ("batch.pkl", pickle.dumps({"data": np.array([None])}), "dtype object"),
        ("labels.csv", b"file,label", "pass it as labels"),
        ("cifar.tar.gz", gzip.compress(b"archive", mtime=0), "extract it"),
        ("data.h5", b"\x89HDF", "not in a supported data format"),
        ("data.npy", b"some text", r"not a \.npy or \.npz file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_data_file_is_not_called_missing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(advhub.InputError, match=message) as error:
        open_data(tmp_path / name)
    assert "does not exist" not in str(error.value)
