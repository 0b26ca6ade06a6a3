"""Momentum steps along the surrogates' gradients, toward classes that the victim's answers suggest."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.attacks import views
from advhub.models import Model, as_tensor_like
from advhub.queries import OracleAnswers, QueryBatch
from advhub.runtime import compute_input_gradient, get_max_batch_size, predict_in_batches
from advhub.threats import expand_to_image_dims

# Tuned on 224×224 photos.
_STEP_FRACTION = 0.1  # of eps
_MOMENTUM_DECAY = 0.97
_MIN_PERTURBATION_SCALE = 0.3
_MIN_PHOTO_SIDE = 96  # a model of smaller images does not recognize a part of one
_MIN_WINDOW_SIDE = 128  # in the surrogate's pixels
_MIN_WINDOW_FRACTION = 4 / 7  # of the image's side
_LOG_ZOOM_RANGE = (math.log(0.75), math.log(1.8))
_MAX_ANGLE = 0.35  # radians
_OVERHANG_FRACTION = 0.15
_UNIFORM_WEIGHT_FRACTION = 0.2  # of the surrogates' total weight, so that none is excluded


def compute_surrogate_gradient(
    images: Tensor, compute_loss: Callable[[Tensor, slice], Tensor], view_count: int = 1
) -> Tensor:
    """Differentiate a loss in batches that fit the device.

    Args:
        images: The points at which to differentiate.
        compute_loss: Maps some rows of `images`, and the slice that selects them, to values that are summed.
        view_count: The number of images that `compute_loss` passes to a model for each row.

    Returns:
        The gradients, with 0 for values that are not finite.
    """
    row_count = max(1, get_max_batch_size(images) // view_count)

    def compute_rows(start: int) -> Tensor:
        rows = slice(start, start + row_count)
        return compute_input_gradient(images[rows], lambda inputs: compute_loss(inputs, rows))

    return torch.cat(list(map(compute_rows, range(0, len(images), row_count)))).nan_to_num_(0, 0, 0)


def _is_photo_model(surrogate: Model, x: Tensor) -> bool:
    return min(surrogate.size or x.shape[2:]) >= _MIN_PHOTO_SIDE


class SurrogateWalk:
    """Raises a weighted sum of logits, with one surrogate and new random windows in each step.

    Args:
        batch: The samples. It must have surrogates, and its buffers hold the walk's state.
        start: Permitted images. They are not modified.
        step_count: The number of steps in one call of `take_steps`.
        view_count: The number of windows of a photo in one step.
    """

    def __init__(self, batch: QueryBatch, start: Tensor, step_count: int, view_count: int) -> None:
        self._batch = batch
        self._step_count = step_count
        self._view_count = view_count
        self._surrogate_indices = itertools.cycle(range(len(batch.surrogates)))
        batch.buffers.update(
            walk_images=start,
            momentum=torch.zeros_like(start),
            similarity_sums=start.new_zeros(len(start), len(batch.surrogates)),
            surrogate_weights=start.new_ones(len(start), len(batch.surrogates)),
        )

    def update_surrogate_weights(self, answers: OracleAnswers) -> None:
        """Favor each surrogate by how well its logits' change since the last call matches the victim's."""
        state = self._batch.buffers
        surrogate_logits = [predict_in_batches(model, answers.images) for model in self._batch.surrogates]
        logits = torch.stack([answers.logits, *surrogate_logits], 1).nan_to_num(0, 0, 0)
        previous_logits = state.get("previous_logits")
        state["previous_logits"] = logits
        if previous_logits is None:
            return
        # With top-K access, the hidden classes share the lowest value.
        victim_logits = torch.stack([logits[:, :1], previous_logits[:, :1]])
        is_visible = (victim_logits > victim_logits.amin(3, keepdim=True)).all(0)
        changes = (logits - previous_logits) * is_visible
        means = changes.sum(2, keepdim=True) / is_visible.sum(2, keepdim=True).clamp_min(1)
        changes = (changes - means) * is_visible
        state["similarity_sums"] += F.cosine_similarity(changes[:, :1], changes[:, 1:], dim=2)
        weights = state["similarity_sums"].clamp_min(1e-6)
        weights = weights / weights.mean(1, keepdim=True)
        state["surrogate_weights"] = weights.lerp(torch.ones_like(weights), _UNIFORM_WEIGHT_FRACTION)

    def _sample_view(self, surrogate: Model) -> Callable[[Tensor, slice], Tensor]:
        """Return random windows, row by row. Their gradients transfer better, and cost a third as much."""
        x = self._batch.x
        rng = self._batch.rng
        count = self._view_count
        image_size = (x.shape[2], x.shape[3])
        fraction = min(1, max(_MIN_WINDOW_FRACTION, _MIN_WINDOW_SIDE / min(surrogate.size or image_size)))
        size = (round(fraction * image_size[0]), round(fraction * image_size[1]))
        if not surrogate.supports_input_size(x, size):
            size = image_size
        zoom = np.exp(rng.uniform(*_LOG_ZOOM_RANGE, (count, 1)))
        angle = rng.uniform(-_MAX_ANGLE, _MAX_ANGLE, (count, 1))
        x_step = rng.choice([-1, 1], (count, 1)) * zoom * np.hstack([np.cos(angle), np.sin(angle)])
        y_step = zoom * np.hstack([-np.sin(angle), np.cos(angle)])
        extent = np.flip(image_size)
        max_translation = abs(extent - zoom * np.flip(size)) + _OVERHANG_FRACTION * extent
        center = rng.uniform(-0.5, 0.5, (count, 2)) * max_translation
        vectors = as_tensor_like(x, np.stack([x_step, y_step, center]))
        # An untargeted perturbation is scaled down, as a surrogate that is fully fooled gives no guidance.
        min_scale = 1 if self._batch.criterion.targeted else _MIN_PERTURBATION_SCALE
        scales = as_tensor_like(x, rng.uniform(min_scale, 1, (count, 1, 1, 1)))

        def apply_view(images: Tensor, rows: slice) -> Tensor:
            copies = x[rows, None].lerp(images[:, None], scales).flatten(0, 1)
            x_steps, y_steps, centers = vectors.repeat(1, len(images), 1)
            return views.sample_affine_windows(copies, size, x_steps, y_steps, centers, "reflection")

        return apply_view

    def _compute_gradient(self, surrogate: Model, class_weights: Tensor) -> Tensor:
        images = self._batch.buffers["walk_images"]
        if not _is_photo_model(surrogate, images):
            return compute_surrogate_gradient(
                images, lambda inputs, rows: surrogate(inputs) * class_weights[rows]
            )
        apply_view = self._sample_view(surrogate)

        def compute_loss(inputs: Tensor, rows: slice) -> Tensor:
            logits = surrogate(apply_view(inputs, rows), (images.shape[2], images.shape[3]))
            return torch.unflatten(logits, 0, (len(inputs), -1)) * class_weights[rows, None]

        return compute_surrogate_gradient(images, compute_loss, self._view_count)

    def take_steps(self, class_weights: Tensor) -> Tensor:
        """Return the images after further steps. `class_weights` has each row's weight of each logit."""
        batch = self._batch
        state = batch.buffers
        step_size = _STEP_FRACTION * batch.threat_model.require_eps()
        class_weights = class_weights - class_weights.mean(1, keepdim=True)
        for index in itertools.islice(self._surrogate_indices, self._step_count):
            gradient = self._compute_gradient(batch.surrogates[index], class_weights)
            scales = state["surrogate_weights"][:, index] / gradient.abs().mean((1, 2, 3)).clamp_min(1e-30)
            state["momentum"].mul_(_MOMENTUM_DECAY).addcmul_(gradient, expand_to_image_dims(scales))
            direction = batch.threat_model.get_ascent_direction(state["momentum"])
            state["walk_images"] = batch.project_images(state["walk_images"].add(direction, alpha=step_size))
        return state["walk_images"]
