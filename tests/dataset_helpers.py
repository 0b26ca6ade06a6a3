"""Small labeled images in the forms that the data readers accept."""

import io

import numpy as np
from PIL import Image


def make_pixels(count=6, shape=(3, 8, 8), seed=0):
    """Return random uint8 NCHW images."""
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def encode_png(image):
    """Return the PNG file of a CHW image."""
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


def read_all_images(dataset):
    """Return a dataset's images as one NCHW array."""
    return np.stack([dataset.read(index).numpy() for index in range(len(dataset.names))])


def list_label_options(dataset, class_count):
    """Return the labels of each of a dataset's labelings."""
    return [list(labeling.labels) for labeling in dataset.list_labelings(class_count)]
