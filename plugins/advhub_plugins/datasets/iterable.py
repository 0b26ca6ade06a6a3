"""Datasets that are iterated. Each is read once, so shuffling and random transforms do no harm."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from advhub import InputError
from advhub.data import Dataset, Label, TempFileImageStore
from advhub.seeding import fork_seeded_rng
from advhub_plugins.datasets.arrays import (
    ArrayDataset,
    convert_labels,
    convert_to_numpy,
    has_channel_axis,
    is_one_hot,
)
from advhub_plugins.datasets.class_names import IndexedDataset
from advhub_plugins.datasets.columns import find_example_fields
from advhub_plugins.datasets.image_decoding import convert_to_8_bit, decode_image, describe_image

_INFINITE_CARDINALITY = -1  # tf.data.INFINITE_CARDINALITY

# Pixels in CHW or an image file's bytes in one dimension, the label, and the target if there is one.
_Example = tuple[Tensor, Sequence[Label]]


def select_field_names(names: Sequence[Any]) -> list[Any]:
    """Select the fields of an example that is a dictionary.

    Args:
        names: Its keys.

    Returns:
        The keys of the image, of the label and, if there is one, of the target.

    Raises:
        InputError: No key names an image, or none names a label.
    """
    columns = find_example_fields(names)
    if columns.image is None or columns.label is None:
        raise InputError(
            f"The dataset has the columns {list(names)[:10]}. Name the images' column 'image', and the "
            "labels' column 'label'."
        )
    return [names[index] for index in columns if index is not None]


def reject_separate_labels(labels: Any) -> None:
    """Raise `InputError` if `labels` is set for a dataset that has its own."""
    if labels is not None:
        raise InputError("This dataset has its own labels. Leave the labels setting out.")


def _get_fields(element: Any) -> Sequence[Any]:
    if isinstance(element, Mapping):
        return [element[name] for name in select_field_names(list(element))]
    if not isinstance(element, tuple | list) or len(element) not in (2, 3):
        raise InputError(
            "A dataset must yield (image, label) or (image, label, target), alone or in batches, not "
            f"this {type(element).__name__}."
        )
    return element


def _read_encoded_image(image: Any) -> Tensor | None:
    """Return the file's bytes if `image` is encoded, as bytes or in Hugging Face's structure."""
    if isinstance(image, Mapping) and {"bytes", "path"} & image.keys():
        try:
            image = image.get("bytes") or Path(image.get("path") or "").read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read an image that the dataset refers to by path: {error}") from None
    if not isinstance(image, bytes):
        return None
    if not image:
        raise InputError("The dataset holds an encoded image of 0 bytes.")
    return torch.frombuffer(bytearray(image), dtype=torch.uint8)


def _is_batch(images: Any, labels: Any) -> bool:
    """Infer from one element whether a source yields batches. Three dimensions may be CHW, HWC or NHW."""
    if images.ndim != 3:
        return bool(images.ndim > 3)
    if labels.ndim == 0 or len(labels) != len(images):
        return False
    return not (labels.ndim == 1 and has_channel_axis(images.shape) and is_one_hot(labels))


def _iterate_examples(elements: Iterable[Any], is_batched: bool | None) -> Iterator[_Example]:
    for element in elements:
        image, *classes = _get_fields(element)
        class_arrays = [convert_to_numpy(value) for value in classes]
        encoded_image = _read_encoded_image(image)
        if encoded_image is not None:
            yield encoded_image, [convert_labels(array[None], 1)[0] for array in class_arrays]
            continue
        images = convert_to_numpy(convert_to_8_bit(image) if isinstance(image, Image.Image) else image)
        if is_batched is None:
            is_batched = _is_batch(images, class_arrays[0])
        batch = ArrayDataset(*(array if is_batched else array[None] for array in (images, *class_arrays)))
        for index, label in enumerate(batch.labels):
            yield batch.read(index), [label] if batch.targets is None else [label, batch.targets[index]]


class CachedIterableDataset(IndexedDataset):
    """A copy of an iterable's examples in a temporary file. Encoded images stay encoded there.

    Args:
        elements: Tuples or dictionaries of an image, a label and optionally a target.
        max_count: The number of examples to copy, or `None` for all.
        class_names: The name of each label index, if the source states them.
        is_batched: Whether each element is a batch. `None` infers it from the first element.

    Raises:
        InputError: An element has another structure, or invalid pixels or labels.
    """

    def __init__(
        self,
        elements: Iterable[Any],
        max_count: int | None,
        class_names: Sequence[str] = (),
        is_batched: bool | None = None,
    ) -> None:
        self._store = TempFileImageStore()
        labels: list[Label] = []
        targets: list[Label] = []
        with fork_seeded_rng("data"):
            for image, (label, *target) in islice(_iterate_examples(elements, is_batched), max_count):
                self._store.append(image)
                self.threads = image.ndim == 1  # only decoding gains from threads
                labels.append(label)
                targets += target
        if len(targets) not in (0, len(labels)):
            raise InputError(f"Only {len(targets)} of the dataset's {len(labels)} examples have a target.")
        self.names = [f"{index:06}" for index in range(len(labels))]
        self.labels = labels
        self.targets = targets or None
        self.class_names = class_names

    def read(self, index: int) -> Tensor:
        """Read one image, and decode it if it is encoded."""
        stored = self._store.read(index)
        return decode_image(io.BytesIO(stored.numpy().tobytes())) if stored.ndim == 1 else stored

    def describe(self, index: int) -> str:
        """Describe an encoded image's format, or an array's dtype and shape."""
        stored = self._store.read(index)
        if stored.ndim == 1:
            return describe_image(io.BytesIO(stored.numpy().tobytes()))
        return super().describe(index)


def _get_class_names(source: Any) -> list[str]:
    """Return the class list that torchvision's and Keras's datasets state."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    names = getattr(dataset, "classes", getattr(dataset, "class_names", None))
    if getattr(dataset, "target_transform", None) or not isinstance(names, list | tuple):
        return []
    return [name[0] if isinstance(name, tuple) else str(name) for name in names]


def _read_tf_dataset(source: Any, max_count: int | None) -> Dataset:
    if source.cardinality() == _INFINITE_CARDINALITY and not max_count:
        raise InputError("This tf.data dataset repeats infinitely. Set limit, or remove .repeat().")
    image_shape, label_shape = (spec.shape for spec in _get_fields(source.element_spec)[:2])
    # `batch` leaves the first dimension of every field unknown; a one-hot label has a known length.
    has_batch_axis = image_shape.rank == 3 and label_shape.rank == 1 and label_shape[0] is None
    is_batched = True if has_batch_axis and image_shape[0] is None and image_shape[2] != 3 else None
    return CachedIterableDataset(source.as_numpy_iterator(), max_count, _get_class_names(source), is_batched)


def read_iterable(source: Any, labels: Any, max_count: int | None = None) -> Dataset:
    """Copy a torch dataset or loader, a `tf.data` dataset or another iterable.

    Args:
        source: It yields `(image, label)`, `(image, label, target)` or dictionaries, alone or in batches.
        labels: Must be `None`.
        max_count: The number of images to copy. Default: all.

    Returns:
        The dataset.

    Raises:
        InputError: `labels` is set, an element is invalid, or the source is infinite and has no limit.
    """
    reject_separate_labels(labels)
    if hasattr(source, "as_numpy_iterator"):
        return _read_tf_dataset(source, max_count)
    is_batched = True if isinstance(source, DataLoader) and source.batch_sampler is not None else None
    elements = source if hasattr(source, "__iter__") else map(source.__getitem__, range(len(source)))
    return CachedIterableDataset(elements, max_count, _get_class_names(source), is_batched)
