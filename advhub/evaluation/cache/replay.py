"""Records what a model does on a few real images, and checks later whether it still does the same.

A cache key cannot cover everything that a model's code reads. A replay observes the effect instead.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from advhub.errors import NoGradientError
from advhub.evaluation import validator
from advhub.evaluation.prepare.image_cache import ImageCache, as_float
from advhub.evaluation.prepare.model_pool import PreparedModel
from advhub.evaluation.prepare.oom_retry import OomRetryPolicy, is_out_of_memory
from advhub.metrics import Array
from advhub.models import Model, project_to_scalar
from advhub.results.chunk_cache import Arrays
from advhub.runtime import compute_input_gradient, limit_batch_size, use_original_model
from advhub.seeding import fork_seeded_rng

Quantity = Literal["outputs", "gradient"]

# Relative to each image's largest value. Another CPU or GPU changes float32 logits by about 1e-5, and a
# gradient by up to 1e-3, where a ReLU's input changes its sign.
_TOLERANCES = {"outputs": 2e-4, "gradient": 1e-2}
_OUTPUT_PIXELS = 8 * 224**2
_MIN_OUTPUT_IMAGES = 8
MAX_OUTPUT_IMAGES = 256
_MAX_RANDOM_MODEL_IMAGES = 32
_GRADIENT_PIXELS = 2 * 224**2
_MAX_GRADIENT_IMAGES = 8
_GRADIENT_PROJECTION_COUNT = 16


def _project_gradients(model: Model, pixels: Tensor) -> Tensor:
    """Return fixed random projections of each image's gradient. They are NaN where it has none."""

    def compute_loss(x: Tensor) -> Tensor:
        logits, alarm = model.screen(x.clone())
        return project_to_scalar(logits) + alarm.sum()

    try:
        with use_original_model():
            x = as_float(pixels.to(model.device))
            gradients = compute_input_gradient(x, compute_loss).flatten(1).cpu()
    except (NoGradientError, RuntimeError, LookupError) as error:  # the error depends on the framework
        if is_out_of_memory(error):
            raise
        return torch.full((len(pixels), _GRADIENT_PROJECTION_COUNT), math.nan)
    signs = np.random.default_rng(0).integers(0, 2, gradients.shape[1], dtype=np.int8) * 2 - 1
    parts = (gradients * torch.from_numpy(signs)).tensor_split(_GRADIENT_PROJECTION_COUNT, dim=1)
    return torch.stack([part.double().sum(1) for part in parts], 1)


def _are_close(actual: Array, expected: Array, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    scale = np.abs(np.where(np.isfinite(expected), expected, 0)).max(1, keepdims=True)
    return bool(np.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True).all())


class ModelReplayer:
    """Creates and verifies replay records on the images of one run.

    A record holds image digests, an optional perturbation of those images, and the model's response.

    Args:
        images: The run's images.
        oom_policy: The policy for out-of-memory errors.
    """

    def __init__(self, images: ImageCache, oom_policy: OomRetryPolicy) -> None:
        self._images = images
        self._oom_policy = oom_policy
        self._clean_responses: dict[object, Arrays] = {}

    @cached_property
    def _indices_by_digest(self) -> dict[str, int]:
        return {digest: index for index, digest in enumerate(self._images.digests)}

    def _compute_response(self, model: PreparedModel, quantity: Quantity, pixels: Tensor) -> Arrays:
        def compute() -> Arrays:
            # The draws of a random model depend on how its images are batched.
            with fork_seeded_rng("replay"), limit_batch_size(1) if model.draw_count > 1 else nullcontext():
                if quantity == "gradient":
                    return {"gradient": _project_gradients(model.model, pixels).numpy()}
                logits, alarm = validator.compute_outputs(model.model, pixels)
                return {"logits": logits.cpu().numpy(), "alarm": alarm.cpu().numpy()}

        return self._oom_policy.run_with_oom_retry(compute, [model.model], pixels)

    def _get_response(
        self, model: PreparedModel, quantity: Quantity, indices: Sequence[int], perturbation: Array | None
    ) -> Arrays:
        compute = partial(self._compute_response, model, quantity)
        if perturbation is not None:
            return compute(validator.apply_perturbation(self._images.read_pixels(indices), perturbation))
        memo_key = (model.spec, quantity, tuple(indices))
        if memo_key not in self._clean_responses:
            self._clean_responses[memo_key] = compute(self._images.read_pixels(indices))
        return self._clean_responses[memo_key]

    def create_record(
        self,
        model: PreparedModel,
        quantity: Quantity,
        indices: Sequence[int],
        perturbation: Array | None = None,
    ) -> Arrays:
        """Record a model's response to certain images.

        Args:
            model: The model.
            quantity: What to record.
            indices: The images' dataset indices.
            perturbation: What is added to them. Default: nothing.

        Returns:
            The record.
        """
        record = {"digests": np.array([self._images.digests[index] for index in indices])}
        if perturbation is not None:
            record["perturbation"] = perturbation
        return record | self._get_response(model, quantity, indices, perturbation)

    def _spread_indices(self, count: int) -> list[int]:
        count = min(count, len(self._images))
        return [index * len(self._images) // count for index in range(count)]

    def create_clean_record(self, model: PreparedModel, quantity: Quantity) -> Arrays:
        """Record `quantity` of `model` on clean images that are spread evenly over the run."""
        pixel_count = math.prod(self._images.shape[1:])
        if quantity == "gradient":
            count = min(max(_GRADIENT_PIXELS // pixel_count, 1), _MAX_GRADIENT_IMAGES)
            return self.create_record(model, quantity, self._spread_indices(count))
        max_count = _MAX_RANDOM_MODEL_IMAGES if model.draw_count > 1 else MAX_OUTPUT_IMAGES
        count = min(max(_OUTPUT_PIXELS // pixel_count, _MIN_OUTPUT_IMAGES), max_count)
        record = self.create_record(model, quantity, self._spread_indices(count))
        if len(np.unique(record["logits"])) < count:  # labels or votes reveal less about a model than logits
            return self.create_record(model, quantity, self._spread_indices(max_count))
        return record

    def verify_record(self, model: PreparedModel, quantity: Quantity, record: Arrays) -> bool:
        """Replay a record.

        Args:
            model: The model as it is now.
            quantity: What the record holds.
            record: The result of `create_record` or `create_clean_record`, possibly from another machine.

        Returns:
            Whether the model responds as recorded, on those of the images that are still in the run. A
            record of clean images also fails if too few of them are left.
        """
        digests = record["digests"].tolist()
        is_present = np.array([digest in self._indices_by_digest for digest in digests])
        perturbation = record.get("perturbation")
        if perturbation is None and is_present.sum() < min(len(digests), len(self._images)) / 2:
            return False
        if not is_present.any():
            return True
        # A placeholder for each missing image keeps the order of a random model's draws.
        indices = [self._indices_by_digest.get(digest, 0) for digest in digests]
        actual = {
            name: array[is_present]
            for name, array in self._get_response(model, quantity, indices, perturbation).items()
        }
        expected = {name: record[name][is_present] for name in actual}
        tolerance = _TOLERANCES[quantity]
        if quantity == "gradient":
            return _are_close(actual["gradient"], expected["gradient"], tolerance)
        # An alarm is a difference from a threshold, so its rounding error does not shrink with it.
        return _are_close(actual["logits"], expected["logits"], tolerance) and np.allclose(
            actual["alarm"], expected["alarm"], rtol=tolerance, atol=tolerance, equal_nan=True
        )
