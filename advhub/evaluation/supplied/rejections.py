"""Names the supplied images that are in no rate, with the likely cause."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from advhub.evaluation.prepare.image_cache import ImageCache, as_float
from advhub.evaluation.supplied.image_set import (
    AMBIGUOUS,
    MISSING,
    RESIZED,
    UNREADABLE,
    SuppliedImageSet,
    conform_image,
)
from advhub.threats import ThreatModel

_MAX_NAMED_COUNT = 20
_LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF", "HEIF", "GIF")
_STATUS_DESCRIPTIONS = {
    MISSING: "are missing",
    AMBIGUOUS: "are ambiguous",
    UNREADABLE: "are unreadable",
    RESIZED: "are resized",
    "over-budget": "are over-budget",
    "outside-mask": "are outside-mask, with changes where the mask is 0",
    "out-of-range": "are out-of-range, with pixels outside [0, 1]",
    "non-finite": "are non-finite, with NaN or infinite pixels",
}


def _format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def _format_distance(distance: float) -> str:
    return f"{distance:.6g} = {distance * 255:.5g}/255"


def _explain_excess(x: Tensor, x_adv: Tensor, storage: str, threat_model: ThreatModel, resizing: str) -> str:
    """Return the likely reason why `x_adv`, stored in the format `storage`, is over the budget."""

    def is_within_budget_after_shift(low_levels: float, high_levels: float) -> bool:
        shift = (x - x_adv).clamp(low_levels / 255, high_levels / 255)
        return bool(threat_model.is_within_budget(x, x_adv + shift))

    if storage.startswith(_LOSSY_FORMATS):
        return "The files are in a lossy format such as JPEG, which changes pixels. Save them as PNG."
    if "float16" in storage and is_within_budget_after_shift(-1, 1):
        return "Rounding to 16-bit floats explains the excess. Save them as float32."
    if threat_model.is_within_budget(x, x_adv.flip(1)):
        return "Their channels are in BGR order. Save them as RGB."
    if "float" not in storage and is_within_budget_after_shift(0, 1):
        return (
            "Truncation to 8 bits, which darkens a pixel by up to one level, explains the excess. "
            "Save them with round(255 * x), or as floats."
        )
    if "float" not in storage and is_within_budget_after_shift(-0.5, 0.5):
        return "Rounding to 8 bits explains the excess. Save them as floats, or raise eps to cover it."
    if resizing:
        return (
            f"The clean images were {resizing}. If the tool resized them in another way, give its resized "
            "clean images as data."
        )
    return "Check eps and norm, and that the images belong to these clean images."


def _describe_image(
    image_set: SuppliedImageSet,
    images: ImageCache,
    index: int,
    status: str,
    threat_model: ThreatModel,
    resizing: str,
) -> tuple[str, str]:
    """Return the details of one rejected image, and advice."""
    if index in image_set.rejections:
        return image_set.rejections[index][1], ""
    image = image_set.read_image(index)
    x_adv = conform_image(image, images.shape)
    if x_adv is None:
        return _format_shape(image.shape), (
            f"The run's images are {_format_shape(images.shape)}, and a supplied image is never resized. "
            "If the tool attacked all images at another size, set size to it."
        )
    if status == "out-of-range":
        advice = "Save whole images, without normalization, and clamp them."
        return f"{float(x_adv.min()):.4g} to {float(x_adv.max()):.4g}", advice
    if status != "over-budget":
        return "", ""
    x = as_float(images.read_pixels([index]))
    distance = float(threat_model.compute_distance(x_adv.double() - x))
    storage = image_set.supplied.describe(image_set.supplied_indices[index])
    return _format_distance(distance), _explain_excess(
        x, x_adv[None], storage, threat_model.unmasked, resizing
    )


def describe_rejections(
    image_set: SuppliedImageSet,
    images: ImageCache,
    status_by_index: dict[int, str],
    threat_model: ThreatModel,
    resizing: str,
) -> dict[str, str]:
    """Describe the supplied images that the run rejected.

    Args:
        image_set: The supplied images.
        images: The clean images.
        status_by_index: The status of each evaluated image, by its index in the dataset.
        threat_model: The budget.
        resizing: How the clean images were resized, or an empty string.

    Returns:
        For each status that concerns the images themselves, a message that names up to 20.
    """
    indices_by_status = defaultdict(list)
    for index, status in status_by_index.items():
        if status in _STATUS_DESCRIPTIONS:
            indices_by_status[status].append(index)
    messages = {}
    for status, indices in indices_by_status.items():
        names = []
        advice = []
        for index in indices[:_MAX_NAMED_COUNT]:
            details, image_advice = _describe_image(image_set, images, index, status, threat_model, resizing)
            names.append(
                f"{images.dataset.names[index]} ({details})" if details else images.dataset.names[index]
            )
            advice.append(image_advice)
        if len(indices) > len(names):
            names.append(f"and {len(indices) - len(names)} more, which the records list")
        description = _STATUS_DESCRIPTIONS[status]
        if status == "over-budget":
            description += f" at {threat_model.norm} eps={_format_distance(threat_model.require_eps())}"
        headline = f"{len(indices)} of {len(status_by_index)} images {description}."
        messages[status] = " ".join(
            [headline, *filter(None, dict.fromkeys(advice)), f"Images: {', '.join(names)}."]
        )
    return messages
