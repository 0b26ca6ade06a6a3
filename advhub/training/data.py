"""Divides the images between training, validation and the final audit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advhub import keys
from advhub.data import Dataset
from advhub.errors import InputError
from advhub.evaluation.prepare.image_cache import ImageCache, as_float
from advhub.evaluation.prepare.inputs import open_dataset, read_example_images, read_images
from advhub.evaluation.prepare.labels import choose_labels, list_label_candidates
from advhub.evaluation.validator import compute_outputs
from advhub.metrics import Array
from advhub.models import Model, find_shared_classes
from advhub.training.config import TrainingConfig

MAX_AUDIT_COUNT = 256

_MAX_VALIDATION_COUNT = 512
_HELD_OUT_FRACTION = 0.05  # for validation, and again for the audit
_MIN_HELD_OUT_COUNT = 16
_READ_BATCH_SIZE = 256


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The images of a training. The three sets of indices are disjoint.

    Attributes:
        images: All images.
        class_indices: The class of each.
        training_indices: The images of the weight updates.
        validation_indices: The images that select the best epoch.
        audit_indices: The images of the final audit.
    """

    images: ImageCache
    class_indices: Array
    training_indices: Array
    validation_indices: Array
    audit_indices: Array

    def read_batch(self, indices: Array) -> tuple[Tensor, Tensor]:
        """Return the float images at `indices`, and their classes."""
        return as_float(self.images.read_pixels(indices.tolist())), torch.tensor(self.class_indices[indices])

    def iterate_validation_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the validation images with their classes, in bounded memory."""
        for start in range(0, len(self.validation_indices), _READ_BATCH_SIZE):
            yield self.read_batch(self.validation_indices[start : start + _READ_BATCH_SIZE])

    def count_batches(self, batch_size: int, process_count: int) -> int:
        """Return the number of updates in an epoch. Each of `process_count` gets at least two images."""
        image_count = len(self.training_indices)
        return min(math.ceil(image_count / batch_size), image_count // (2 * process_count))

    def list_batches(self, batch_count: int, seed: int, epoch_index: int) -> list[Array]:
        """Shuffle the training images by `seed` and `epoch_index`, into `batch_count` even batches."""
        order = np.random.default_rng([seed, epoch_index]).permutation(self.training_indices)
        return np.array_split(order, batch_count)

    def compute_digest(self) -> str:
        """Return a digest of the images, their classes and their division."""
        arrays = (self.class_indices, self.validation_indices, self.audit_indices)
        return keys.compute_digest(self.images.digests, *map(keys.compute_array_digest, arrays))


class AuditDataset(Dataset):
    """The images that a training holds out for its audit.

    Args:
        data: The training's images.
    """

    def __init__(self, data: TrainingData) -> None:
        self._images = data.images
        self._indices: Sequence[int] = data.audit_indices.tolist()
        self.names = [data.images.dataset.names[index] for index in self._indices]
        self.labels = data.class_indices[data.audit_indices].tolist()

    def read(self, index: int) -> Tensor:
        """Read the held-out image at `index`, at the size of the training."""
        return self._images.read_pixels([self._indices[index]])[0]


def _resolve_labels(dataset: Dataset, images: ImageCache, model: Model) -> Array:
    class_count = model.get_num_classes(read_example_images(images))
    classes = find_shared_classes({"model": class_count}, {"model": model.classes})
    candidates = list_label_candidates(dataset, len(images), classes)
    predictions = {}
    if len(candidates) > 1:
        indices = range(len(images))
        batches = (
            images.read_pixels(indices[start:][:_READ_BATCH_SIZE]) for start in indices[::_READ_BATCH_SIZE]
        )
        predictions["model"] = np.concatenate(
            [compute_outputs(model, batch)[0].argmax(1).cpu().numpy() for batch in batches]
        )
    # An untrained model prefers no class order.
    return choose_labels(candidates, predictions, expects_accuracy=False).class_indices


def _choose_held_out_count(requested_count: int | None, image_count: int, max_count: int) -> int:
    if requested_count is not None:
        return requested_count
    min_count = min(_MIN_HELD_OUT_COUNT, math.ceil(image_count / 8))
    return min(max_count, max(min_count, round(_HELD_OUT_FRACTION * image_count)))


def prepare_training_data(
    config: TrainingConfig, model: Model, has_audit: bool, process_count: int, show_progress: bool
) -> TrainingData:
    """Read the images, and hold out random ones.

    Args:
        config: The settings.
        model: The model, for its size and classes.
        has_audit: Whether the method ends with an audit or a certification.
        process_count: The number of processes that share each batch.
        show_progress: Whether to display progress.

    Returns:
        The images.

    Raises:
        InputError: An image or a label is invalid, or too few images remain for training.
    """
    settings = config.get_data_settings()
    dataset = open_dataset(settings)
    image_count = min(len(dataset.names), config.limit or len(dataset.names))
    images = read_images(settings, dataset, {"model": model}, image_count, show_progress)
    class_indices = _resolve_labels(dataset, images, model)
    validation_count = _choose_held_out_count(config.validation_count, image_count, _MAX_VALIDATION_COUNT)
    audit_count = 0
    if has_audit and config.test_data is None:
        audit_count = _choose_held_out_count(config.audit_count, image_count, MAX_AUDIT_COUNT)
    if image_count - validation_count - audit_count < 2 * process_count:
        raise InputError(
            f"Training needs at least {2 * process_count} images, but data has {image_count}, of which "
            f"validation_count={validation_count} and audit_count={audit_count} are held out."
        )
    order = np.random.default_rng(config.seed).permutation(image_count)
    validation, audit, training = map(
        np.sort, np.split(order, [validation_count, validation_count + audit_count])
    )
    if len(np.unique(class_indices[training])) < 2:
        raise InputError(
            f"All {len(training)} training images have the class {class_indices[training[0]]}. Check the "
            f"labels, and limit={config.limit}, which keeps the first images."
        )
    return TrainingData(images, class_indices, training, validation, audit)
