"""Labeled images, read one at a time."""

import errno
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from advhub.registry import get_registry

Label = int | str  # a class index, or text that names a class


@dataclass(frozen=True)
class Labeling:
    """One interpretation of a dataset's classes.

    Attributes:
        description: A noun phrase for messages and reports, such as `the directory names as class indices`.
        labels: One label for each image.
        targets: One target class for each image, or `None` if the dataset has no targets.
    """

    description: str
    labels: Sequence[Label]
    targets: Sequence[Label] | None = None


class Dataset(ABC):
    """Base class of what a data reader returns.

    Attributes:
        names: A relative path for each image. Saved adversarial images keep its directories and stem.
        labels: One label for each image.
        targets: One target class for each image, or `None`.
        threads: Whether `read` may be called from several threads at once.
    """

    names: Sequence[str]
    labels: Sequence[Label]
    targets: Sequence[Label] | None = None
    threads = False

    @abstractmethod
    def read(self, index: int) -> Tensor:
        """Read one image.

        Args:
            index: An index into `names`.

        Returns:
            A CHW image with 1 or 3 channels: uint8, or float32 in [0, 1].

        Raises:
            InputError: The image cannot be decoded.
        """

    def describe(self, index: int) -> str:
        """Describe how an image is stored and converted, for `advhub doctor`.

        Args:
            index: An index into `names`.

        Returns:
            One short line.
        """
        image = self.read(index)
        return f"{str(image.dtype).removeprefix('torch.')} {'×'.join(map(str, image.shape))}"

    def list_labelings(self, class_count: int) -> list[Labeling]:
        """List the plausible interpretations of the labels, for data that does not fix its class order.

        A run discards those that match no class of its models, and chooses among the others by clean
        accuracy.

        Args:
            class_count: The number of classes that the models have.

        Returns:
            At least one labeling. The first holds `labels` and `targets`.
        """
        return [Labeling("the labels as written", self.labels, self.targets)]


class TempFileImageStore:
    """A list of images in an anonymous temporary file, which is deleted when the process exits."""

    def __init__(self) -> None:
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._offsets = [0]
        self._formats: list[tuple[torch.Size, torch.dtype]] = []
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._formats)

    def __reduce__(self) -> tuple[Any, ...]:
        return TempFileImageStore, (), None, map(self.read, range(len(self)))

    @property
    def bytes(self) -> int:
        """The size of all stored images, in bytes."""
        return self._offsets[-1]

    def append(self, image: Tensor) -> None:
        """Store an image at the end of the list.

        Args:
            image: A tensor on any device.

        Raises:
            OSError: The temporary directory is full.
        """
        buffer = image.detach().cpu().contiguous().numpy().data.cast("B")
        with self._lock:
            self._file.seek(self.bytes)
            if self._file.write(buffer) != image.nbytes:
                raise OSError(errno.ENOSPC, "The temporary directory is full")
        self._offsets.append(self.bytes + image.nbytes)
        image_format = (image.shape, image.dtype)
        if self._formats and self._formats[-1] == image_format:
            image_format = self._formats[-1]  # images of one format share one tuple
        self._formats.append(image_format)

    def extend(self, images: Iterable[Tensor]) -> None:
        """Store several images.

        Args:
            images: Tensors on any device.
        """
        for image in images:
            self.append(image)

    def read_batch(self, indices: Sequence[int]) -> Tensor:
        """Read stored images of one shape and dtype. Consecutive ones take a single system call.

        Args:
            indices: At least one index.

        Returns:
            A new CPU tensor with one row for each index.
        """
        first = indices[0]
        end = first + len(indices)
        shape, dtype = self._formats[first]
        is_consecutive = list(indices) == list(range(first, end))
        if not (is_consecutive and self._formats[first:end].count((shape, dtype)) == len(indices)):
            return torch.stack([self.read(index) for index in indices])
        return self._read_tensor(first, (len(indices), *shape), dtype)

    def read(self, index: int) -> Tensor:
        """Read a stored image.

        Args:
            index: Its position in the list.

        Returns:
            A new CPU tensor.
        """
        return self._read_tensor(index, *self._formats[index])

    def _read_tensor(self, index: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        image = torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            self._file.seek(self._offsets[index])
            self._file.readinto(image.numpy().data.cast("B"))
        return image


def split_reader_prefix(text: str) -> tuple[str, str]:
    """Split `READER:SOURCE` into its parts.

    Args:
        text: The value of a `data` setting.

    Returns:
        The reader's name and the source. The name is empty if `text` is a path.
    """
    prefix, colon, source = text.partition(":")
    readers = get_registry().list_components("datasets")
    if colon and any(reader.entry.name == prefix for reader in readers):
        return prefix, source
    return "", text


def open_data(source: Any, labels: Any = None, max_count: int | None = None) -> Dataset:
    """Open labeled images.

    Args:
        source: A path, a tuple of arrays, a framework's dataset, a `Dataset`, or `READER:SOURCE` for a
            plugin's reader.
        labels: A label table or an array of labels, for a source that has none.
        max_count: The number of images that the caller needs, or `None` for all. It is passed to a reader
            that has a parameter of this name; other readers may return more images.

    Returns:
        The dataset.

    Raises:
        InputError: The source or the labels cannot be read.
    """
    if isinstance(source, Dataset):
        return source
    adapter = None if isinstance(source, Tensor) else get_registry().find_adapter("datasets", source)
    reader_name = adapter.entry.name if adapter else ""
    if isinstance(source, str | os.PathLike):
        reader_name, source = split_reader_prefix(os.fspath(source))
    reader = get_registry().find("datasets", reader_name or "auto")
    accepts_limit = any(parameter.name == "max_count" for parameter in reader.list_parameters())
    options = {"max_count": max_count} if accepts_limit else {}
    dataset: Dataset = reader.build(source, labels, **options)
    return dataset
