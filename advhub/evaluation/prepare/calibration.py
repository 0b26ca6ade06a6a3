"""Sets aside images that a run does not evaluate, and fits its detectors on them."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advhub import keys
from advhub.data import Dataset, open_data
from advhub.defenses import DefendedModel, find_detectors
from advhub.errors import InputError, prefix_errors
from advhub.evaluation.config.cases import NO_DEFENSE, ModelSpec
from advhub.evaluation.config.experiment_config import MAX_CALIBRATION_IMAGES
from advhub.evaluation.prepare.image_cache import ImageCache, as_float
from advhub.evaluation.prepare.model_pool import ModelPool
from advhub.threats import ThreatModel

_MAX_CALIBRATION_VALUES = 2**26  # pixel values in memory
_MIN_SPARE_IMAGES = 100


class _DatasetSuffix(Dataset):
    def __init__(self, dataset: Dataset, start: int) -> None:
        self.names = dataset.names[start:]
        self.threads = dataset.threads
        self._dataset = dataset
        self._start = start

    def read(self, index: int) -> Tensor:
        return self._dataset.read(self._start + index)


class DetectorCalibrator:
    """Divides a dataset between evaluation and calibration, and fits the detectors that need it.

    Args:
        model_pool: The run's models.
        specs: The models whose detectors are fitted.
        dataset: The run's data.
        limit: The `limit` setting.
        calibration_data: The `calibration` setting. With `None`, the images after `limit` are used or, if
            those are few, the second half of the dataset.
        fits_attack: Whether a universal attack needs such images too.

    Attributes:
        evaluated_count: The number of images, from the first, that the run evaluates.
    """

    def __init__(
        self,
        model_pool: ModelPool,
        specs: Sequence[ModelSpec],
        dataset: Dataset,
        limit: int | None,
        calibration_data: Any,
        fits_attack: bool = False,
    ) -> None:
        self._model_pool = model_pool
        self._specs = specs
        self._unfitted_specs = [
            spec
            for spec in specs
            if spec.defense != NO_DEFENSE
            and not all(detector.fitted for detector in find_detectors(model_pool.get_model(spec)))
        ]
        dataset_size = len(dataset.names)
        self.evaluated_count = min(limit or dataset_size, dataset_size)
        if calibration_data is not None:
            self._dataset = open_data(calibration_data, None, MAX_CALIBRATION_IMAGES)
            return
        if (self._unfitted_specs or fits_attack) and dataset_size - self.evaluated_count < _MIN_SPARE_IMAGES:
            max_count = max(dataset_size - MAX_CALIBRATION_IMAGES, math.ceil(dataset_size / 2))
            self.evaluated_count = min(self.evaluated_count, max_count)
            purpose = "calibrate the detectors" if self._unfitted_specs else "fit the universal attacks"
            if self.evaluated_count < min(limit or dataset_size, dataset_size):
                warnings.warn(
                    f"Only the first {self.evaluated_count} images are evaluated; the others {purpose}. "
                    "Give calibration images to evaluate all.",
                    stacklevel=1,
                )
        self._dataset = _DatasetSuffix(dataset, self.evaluated_count)

    def load_calibration_images(self, evaluated_images: ImageCache, evaluated_digests: set[str]) -> Tensor:
        """Read the images that were set aside.

        Args:
            evaluated_images: The images that the run evaluates.
            evaluated_digests: Their `compute_level_digests`. Any duplicates of them are left out.

        Returns:
            Float images of the same size.

        Raises:
            InputError: No image remains.
        """
        shape = evaluated_images.shape
        max_count = min(MAX_CALIBRATION_IMAGES, _MAX_CALIBRATION_VALUES // math.prod(shape))
        count = min(len(self._dataset.names), max_count)
        if not count:
            raise InputError(
                "There are no images left to fit a detector or an attack on. Give calibration images."
            )
        images = evaluated_images.read_other_dataset(self._dataset, count)
        pixels = images.read_pixels(range(count)).expand(-1, *shape)
        is_held_out = [keys.compute_image_digest(image) not in evaluated_digests for image in pixels.numpy()]
        if not any(is_held_out):
            raise InputError("The calibration images are those that are evaluated. Give other ones.")
        return as_float(pixels[torch.tensor(is_held_out)])

    def fit_detectors(self, evaluated_images: ImageCache, threat_model: ThreatModel, seed: int) -> None:
        """Fit the unfitted detectors, and check that no detector was fitted on evaluated images.

        Args:
            evaluated_images: The images that the run evaluates.
            threat_model: The threat model for detectors that train on adversarial images.
            seed: The run's seed.

        Raises:
            InputError: There are no calibration images, or they overlap the evaluated ones.
        """
        models = {spec: self._model_pool.get_model(spec) for spec in self._specs}
        if not any(list(find_detectors(model)) for model in models.values()):
            return
        evaluated_digests = evaluated_images.compute_level_digests()
        x = None
        if self._unfitted_specs:
            x = self.load_calibration_images(evaluated_images, evaluated_digests)
        for spec, model in models.items():
            with prefix_errors(f"Defense {spec.defense!r} of model {spec.name!r}"):
                if spec in self._unfitted_specs and isinstance(model, DefendedModel):
                    fit = partial(model.fit, x, threat_model.eps, threat_model.norm, seed)
                    self._model_pool.oom_policy.run_with_oom_retry(fit, [model], x)
                for detector in find_detectors(model):
                    overlap = evaluated_digests.intersection(detector.state.get("images", ()))
                    if overlap:
                        raise InputError(
                            f"The detector was fitted on {len(overlap)} of the images that it is evaluated "
                            "on, which would overstate its accuracy. Fit it on other images."
                        )
