"""Finds how another tool resized the clean images, since the budget applies to the resized ones."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from advhub.data import Dataset
from advhub.errors import InputError
from advhub.evaluation.prepare.cropping import CenterCrop, Resizing, stretch_image
from advhub.evaluation.prepare.image_cache import ImageTransform, as_float
from advhub.evaluation.supplied.image_set import SuppliedImageSet, conform_image
from advhub.models import Size
from advhub.threats import ThreatModel

_SAMPLE_COUNT = 8
_FILTERS = ("bicubic", "bilinear", "lanczos")
_CROP_FRACTIONS = (0.875, 1.0)  # the first is Resize(256) followed by CenterCrop(224)


class ImagePair(NamedTuple):
    """A clean CHW image at its stored size, and its supplied counterpart."""

    clean: Tensor
    supplied: Tensor


def sample_image_pairs(clean: Dataset, image_sets: Iterable[SuppliedImageSet]) -> list[ImagePair]:
    """Return a few pairs of each of `image_sets`, spread evenly over `clean`."""
    pairs = []
    for image_set in image_sets:
        indices = list(image_set.supplied_indices)
        for index in indices[:: max(len(indices) // _SAMPLE_COUNT, 1)]:
            with suppress(InputError):  # it is reported when all clean images are read
                pairs.append(ImagePair(clean.read(index).cpu(), image_set.read_image(index)))
    return pairs


def find_stored_size(pairs: Sequence[ImagePair]) -> Size | None:
    """Return the size that both images have in at least half of `pairs`, if there is one."""
    size_counts = Counter(
        (clean.shape[1], clean.shape[2]) for clean, supplied in pairs if clean.shape[1:] == supplied.shape[1:]
    )
    return next((size for size, count in size_counts.most_common(1) if 2 * count >= len(pairs)), None)


def _list_transforms(size: Size, mode: str | None) -> dict[str, ImageTransform]:
    transforms: dict[str, ImageTransform] = {}
    for name in _FILTERS:
        if mode != "crop":
            transforms[f"stretched with Pillow's {name} filter"] = CenterCrop(size, size, "squash", name)
        for fraction in _CROP_FRACTIONS if mode != "stretch" else ():
            height, width = (int(length / fraction) for length in size)
            description = f"resized to cover {height}x{width} with Pillow's {name} filter, and center-cropped"
            transforms[description] = CenterCrop(size, (height, width), "center", name)
    return transforms


def _measure_fit(
    pairs: Sequence[ImagePair], transform: ImageTransform, threat_model: ThreatModel
) -> tuple[int, int, float]:
    """Return the counts within the budget, exactly and but for one level, and the negative squared error."""
    exact_count = 0
    approximate_count = 0
    squared_error = 0.0
    for clean, supplied in pairs:
        x = as_float(transform(clean))[None]
        x_adv = conform_image(supplied, x.shape[1:])
        if x_adv is not None:
            delta = (x_adv - x).nan_to_num(1, 1, 1)
            shrunk_delta = delta - delta.clamp(-1 / 255, 1 / 255)
            exact_count += int(threat_model.is_within_budget(x, x + delta))
            approximate_count += int(threat_model.is_within_budget(x, x + shrunk_delta))
            squared_error += float(delta.square().sum())
    return exact_count, approximate_count, -squared_error


def infer_resizing(
    pairs: Sequence[ImagePair], default: Resizing, mode: str | None, threat_model: ThreatModel
) -> tuple[Resizing, str]:
    """Try the common ways of resizing, if the run's own puts supplied images over the budget.

    Args:
        pairs: The result of `sample_image_pairs`.
        default: The run's size, and its resizing.
        mode: The `resize` setting, if the user gave it.
        threat_model: The budget.

    Returns:
        The resizing, and what it does to the clean images; an empty string if they have the size already.
    """
    size = default.size
    if size is None or all(pair.clean.shape[1:] == size for pair in pairs):
        return default, ""
    pairs = [pair for pair in pairs if pair.supplied.shape[1:] == size != pair.clean.shape[1:]]
    description = "cropped as the first model's publisher does" if default.transform else "stretched"
    default_fit = _measure_fit(pairs, default.transform or partial(stretch_image, size=size), threat_model)
    transform = default.transform
    if default_fit[0] < len(pairs):
        transforms = _list_transforms(size, mode)
        fits = {name: _measure_fit(pairs, item, threat_model) for name, item in transforms.items()}
        best_name = max(fits, key=fits.__getitem__)
        if fits[best_name] > default_fit and 2 * fits[best_name][1] > len(pairs):
            description = best_name
            transform = transforms[best_name]
    return Resizing(size, transform), f"brought to {size[0]}x{size[1]}: {description}"
