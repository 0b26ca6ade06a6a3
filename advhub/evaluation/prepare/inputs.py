"""Prepares the models and the images that an experiment's settings name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from advhub.data import Dataset, open_data
from advhub.errors import InputError
from advhub.evaluation.config.cases import ModelSpec
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.prepare.calibration import DetectorCalibrator
from advhub.evaluation.prepare.cropping import CenterCrop, Resizing
from advhub.evaluation.prepare.image_cache import ImageCache, as_float
from advhub.evaluation.prepare.labels import ResolvedLabels, list_label_candidates
from advhub.evaluation.prepare.model_pool import ModelPool, find_common_classes
from advhub.models import ClassIndex, Model
from advhub.threats import ThreatModel

_EXAMPLE_IMAGE_COUNT = 8


@dataclass(frozen=True)
class PreparedData:
    """The validated images and labels of a run.

    Attributes:
        images: The images that were read.
        full_image_count: The number of images that the run evaluates without `max_count`.
        classes: The models' classes.
        label_candidates: The possible interpretations of the labels, for `choose_labels`.
        fit_images: Other images, for universal attacks, if they were requested.
    """

    images: ImageCache
    full_image_count: int
    classes: ClassIndex
    label_candidates: list[ResolvedLabels]
    fit_images: Tensor | None = None


def open_dataset(experiment: ExperimentConfig) -> Dataset:
    """Open the data of `experiment`.

    Raises:
        InputError: The data cannot be opened, or has no images.
    """
    dataset = open_data(experiment.data, experiment.labels, experiment.max_image_count)
    if not len(dataset.names):
        raise InputError("The data holds no images.")
    return dataset


def prepare_models(experiment: ExperimentConfig) -> ModelPool:
    """Load the models and defenses of `experiment`.

    Raises:
        InputError: A model or a defense is invalid.
    """
    return ModelPool(
        experiment.models,
        experiment.defenses,
        experiment.device,
        experiment.batch_size,
        computes_cache_keys=experiment.out is not None,
    )


def read_images(
    experiment: ExperimentConfig,
    dataset: Dataset,
    models: Mapping[str, Model],
    count: int,
    show_progress: bool = False,
    choose_resizing: Callable[[Resizing], Resizing] | None = None,
) -> ImageCache:
    """Read images at the size at which they are attacked.

    Args:
        experiment: The settings; `size` and `resize` are read.
        dataset: The dataset.
        models: The models by name. The first one gives the default size and the crop.
        count: The number of images, from the first.
        show_progress: Whether to display progress.
        choose_resizing: Replaces the resizing that the settings and the first model specify.

    Returns:
        The images.

    Raises:
        InputError: `count` is 0, or an image cannot be read.
    """
    if not count:
        raise InputError("The data holds no images.")
    first_model = next(iter(models.values()))
    size = experiment.size or first_model.size
    crop = CenterCrop.from_model(first_model, size) if size and experiment.resize == "crop" else None
    resizing = choose_resizing(Resizing(size, crop)) if choose_resizing else Resizing(size, crop)
    return ImageCache(dataset, count, resizing.size, show_progress, resizing.transform)


def read_example_images(images: ImageCache) -> Tensor:
    """Return the first few of `images` as floats. Models are inspected on them."""
    return as_float(images.read_pixels(range(min(len(images), _EXAMPLE_IMAGE_COUNT))))


def prepare_data(
    experiment: ExperimentConfig,
    dataset: Dataset,
    model_pool: ModelPool,
    target_specs: Sequence[ModelSpec],
    threat_models: Sequence[ThreatModel],
    *,
    show_progress: bool = False,
    max_count: int | None = None,
    choose_resizing: Callable[[Resizing], Resizing] | None = None,
    fits_attack: bool = False,
) -> PreparedData:
    """Read the evaluated images, resolve their labels, and fit the detectors on other images.

    Args:
        experiment: The settings.
        dataset: The dataset.
        model_pool: The run's models.
        target_specs: The models that are scored.
        threat_models: The run's threat models. Detectors train under the one with the largest eps.
        show_progress: Whether to display progress.
        max_count: Read at most this many images, for an estimate.
        choose_resizing: As for `read_images`.
        fits_attack: Whether to set aside and read `fit_images`.

    Returns:
        The images and labels.

    Raises:
        InputError: An image, a label or the calibration data is invalid, or the models' classes differ.
    """
    calibrator = DetectorCalibrator(
        model_pool, target_specs, dataset, experiment.limit, experiment.calibration, fits_attack
    )
    count = min(calibrator.evaluated_count, max_count or calibrator.evaluated_count)
    images = read_images(experiment, dataset, model_pool.models, count, show_progress, choose_resizing)
    classes = find_common_classes(model_pool.models, read_example_images(images), model_pool.oom_policy)
    label_candidates = list_label_candidates(dataset, count, classes)
    widest_threat_model = max(threat_models, key=lambda threat_model: threat_model.eps or 0)
    calibrator.fit_detectors(images, widest_threat_model, experiment.seed)
    fit_images = (
        calibrator.load_calibration_images(images, images.compute_level_digests()) if fits_attack else None
    )
    return PreparedData(images, calibrator.evaluated_count, classes, label_candidates, fit_images)
