"""Random affine windows of an image, at the largest strength that a model tolerates."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.attacks import AttackState, views
from advhub.models import Model, Size, as_tensor_like
from advhub.runtime import predict_in_batches

# Tuned on 224×224 photos.
_MIN_WINDOW_SIDE = 128  # in the model's pixels
_MIN_WINDOW_FRACTION = 4 / 7  # of the image's side
_LOG_ZOOM_RANGE = (math.log(0.9), math.log(2.1))  # image pixels for each pixel of a cropped window
_FULL_SIZE_LOG_ZOOM_RANGE = (math.log(0.75), math.log(1.8))
_MAX_ANGLE = math.radians(20)
_OVERHANG_FRACTION = 0.15
_MAX_LOG_CONTRAST = 0.3

# Transform strengths, each with the minimum cosine similarity that the logits must keep under it.
_PHOTO_STRENGTHS = [(1.0, 0.4)]
_REDUCED_STRENGTHS = [(0.5, 0.95), (0.25, 0.95), (0.1, 0.95)]
_MIN_PHOTO_SIDE = 96


def _select_window_size(model: Model, x: Tensor) -> Size:
    """Return a small window for a model of flexible input size, which then costs a third as much."""
    fraction = min(1, max(_MIN_WINDOW_FRACTION, _MIN_WINDOW_SIDE / min(model.size or x.shape[2:])))
    size = (max(1, round(x.shape[2] * fraction)), max(1, round(x.shape[3] * fraction)))
    return size if fraction < 1 and model.supports_input_size(x, size) else (x.shape[2], x.shape[3])


def sample_windows(images: Tensor, state: AttackState, strength: float) -> Tensor:
    """Zoom, rotate, translate and change the contrast. At `strength` 1, also crop and mirror."""
    image_size = (images.shape[2], images.shape[3])
    window_size = _select_window_size(state.model, images) if strength == 1 else image_size

    def sample_parameter(low: float, high: float, column_count: int = 1) -> Tensor:
        return strength * state.sample_uniform(low, high, len(images), column_count)

    log_zoom_range = _FULL_SIZE_LOG_ZOOM_RANGE if window_size == image_size else _LOG_ZOOM_RANGE
    zoom = sample_parameter(*log_zoom_range).exp()
    angle = sample_parameter(-_MAX_ANGLE, _MAX_ANGLE)
    x_step = zoom * torch.cat([angle.cos(), angle.sin()], 1)
    y_step = zoom * torch.cat([-angle.sin(), angle.cos()], 1)
    if strength == 1:
        x_step = x_step.where(sample_parameter(-1, 1) < 0, -x_step)
    image_extent, window_extent = as_tensor_like(images, [image_size[::-1], window_size[::-1]])
    max_translation = (image_extent - zoom * window_extent).abs() + _OVERHANG_FRACTION * image_extent
    center = sample_parameter(-0.5, 0.5, 2) * max_translation
    windows = views.sample_affine_windows(images, window_size, x_step, y_step, center, "reflection")
    contrast = sample_parameter(-_MAX_LOG_CONTRAST, _MAX_LOG_CONTRAST).exp().view(-1, 1, 1, 1)
    return torch.addcmul(0.5 - 0.5 * contrast, windows, contrast)


def _center_logits(logits: Tensor) -> Tensor:
    """Subtract each image's mean logit."""
    return logits - logits.mean(1, keepdim=True)


@torch.no_grad()
def calibrate_strength(state: AttackState) -> float:
    """Return the largest transform strength under which `state.model` still recognizes the clean images.

    Beyond it the gradients are noise, as when a model of centered digits sees a mirrored corner.
    """
    model = state.model
    x = state.x[:8]
    indices = torch.arange(16, device=x.device) % len(x)
    image_size = (x.shape[2], x.shape[3])
    clean_logits = _center_logits(predict_in_batches(model, x))[indices]
    is_photo = min(model.size or image_size) >= _MIN_PHOTO_SIDE
    for strength, min_similarity in _PHOTO_STRENGTHS + _REDUCED_STRENGTHS if is_photo else _REDUCED_STRENGTHS:
        windows = sample_windows(x[indices], state, strength)
        logits = predict_in_batches(lambda batch: model(batch, image_size), windows)
        if F.cosine_similarity(clean_logits, _center_logits(logits)).nanmean() >= min_similarity:
            return strength
    return 0.0
