"""torch and tf.data datasets."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import advhub
from advhub.data import open_data
from dataset_helpers import encode_png, list_label_options, make_pixels, read_all_images

# The first three labels, as a batch, look like one one-hot row.
LABELS = [0, 0, 1, 2, 1, 2]
NAMES = ["cat", "dog", "café"]


@pytest.fixture(scope="module")
def tf():
    pytest.importorskip("tensorflow")
    from advhub_plugins.tensorflow.runtime import tf

    return tf


class ListDataset(torch.utils.data.Dataset):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


@pytest.mark.parametrize("batch_size", [None, 1, 3, 4])
@pytest.mark.parametrize("label_format", ["index", "one-hot", "name"])
@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 3, 3), (8, 8)])
def test_torch_dataset_yields_its_own_examples(shape, label_format, batch_size):
    pixels = make_pixels(shape=shape)
    names = [NAMES[label] for label in LABELS]
    labels = {"index": LABELS, "one-hot": torch.eye(3)[LABELS], "name": names}[label_format]
    source = ListDataset(list(zip(torch.tensor(pixels) / 255, labels, strict=True)))
    dataset = open_data(DataLoader(source, batch_size) if batch_size else source)
    np.testing.assert_array_equal(read_all_images(dataset).reshape(pixels.shape), pixels)
    assert dataset.labels == (names if label_format == "name" else LABELS)


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("label_format", ["index", "one-hot", "name"])
@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8)])
def test_tf_dataset_yields_its_own_examples(tf, shape, label_format, batch_size):
    pixels = make_pixels(shape=shape)
    names = [NAMES[label] for label in LABELS]
    labels = {"index": LABELS, "one-hot": np.eye(3)[LABELS], "name": names}[label_format]
    source = tf.data.Dataset.from_tensor_slices((pixels, labels))
    dataset = open_data(source.batch(batch_size) if batch_size else source)
    np.testing.assert_array_equal(read_all_images(dataset).transpose(0, 2, 3, 1).squeeze(), pixels)
    assert dataset.labels == (names if label_format == "name" else LABELS)


def test_tf_dataset_needs_a_limit_if_infinite_and_floats_within_0_and_1(tf):
    source = tf.data.Dataset.from_tensor_slices({"image": make_pixels(), "label": LABELS})
    assert len(open_data(source.repeat(), max_count=50).names) == 50
    with pytest.raises(advhub.InputError, match="infinitely"):
        open_data(source.repeat())
    with pytest.raises(advhub.InputError, match="float32 from 0 to 2"):
        open_data(source.map(lambda row: (tf.cast(row["image"], "float32"), row["label"])))


def test_lists_and_generators_of_examples_are_read():
    pixels = make_pixels()
    rows = [{"img": encode_png(image), "label": 1, "target": 2} for image in pixels]
    for source in (rows, iter(rows), [(image, 1, 2) for image in pixels]):
        dataset = open_data(source)
        np.testing.assert_array_equal(read_all_images(dataset), pixels)
        assert (dataset.labels, dataset.targets) == ([1] * 6, [2] * 6)


def test_dataset_with_a_class_list_offers_the_names():
    source = TensorDataset(torch.tensor(make_pixels()), torch.tensor(LABELS))
    source.classes = NAMES
    expected = [LABELS, [NAMES[label] for label in LABELS]]
    assert list_label_options(open_data(DataLoader(source, 4)), 3) == expected


@pytest.mark.parametrize("model_classes", [None, list("abcde")])
def test_run_finds_the_class_order_of_a_dataset_with_a_class_list(net, x, y, model_classes):
    source = TensorDataset(x, y if model_classes is None else (y + 1) % 5)
    source.classes = list("eabcd")
    model = advhub.load_model(net, classes=model_classes)
    run = advhub.transfer({"a": model}, source, attacks="fgsm", eps=0.1, progress=False)
    assert run.records.label.tolist() == y.tolist()
