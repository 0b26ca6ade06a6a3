"""Resizes and center-crops an image as a model's publisher does for evaluation.

It uses Pillow's filters, as publishers do, and rounds sizes and offsets as torchvision does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advhub.models import EvaluationCrop, Model, Size, resize_images
from advhub.models.classifier import Classifier

# A very oblong image is first cut to this multiple of the resize size, which bounds the memory.
_MAX_RESIZED_RATIO = 16


class Resizing(NamedTuple):
    """How a run brings its images to one size. Images that have that size are left unchanged.

    Attributes:
        size: The height and width, or `None` if all images must have the same size already.
        transform: Converts a CHW image to `size`, or `None` for `stretch_image`.
    """

    size: Size | None
    transform: Callable[[Tensor], Tensor] | None


def stretch_image(image: Tensor, size: Size) -> Tensor:
    """Resize a whole CHW `image` to `size` with an antialiased bilinear filter, keeping its dtype."""
    resized = resize_images(image[None].float(), size)[0]
    return resized.round_().byte() if image.dtype == torch.uint8 else resized.clamp_(0, 1)


def _resize_with_pillow(image: Tensor, size: Size, interpolation: str) -> Tensor:
    resampling = Image.Resampling[interpolation.upper()]
    if image.dtype == torch.uint8 and len(image) == 3:  # the same values as for each channel, in one call
        rgb_image = Image.fromarray(image.permute(1, 2, 0).numpy()).resize(size[::-1], resampling)
        return torch.from_numpy(np.array(rgb_image)).permute(2, 0, 1)
    channels = [Image.fromarray(channel).resize(size[::-1], resampling) for channel in image.numpy()]
    resized = torch.from_numpy(np.stack([np.asarray(channel) for channel in channels]))
    return resized.clamp_(0, 1) if resized.is_floating_point() else resized


def _crop_center(image: Tensor, size: Size) -> Tensor:
    """Cut each axis that is longer than in `size`."""
    top, left = (
        max(round((length - kept) / 2), 0) for length, kept in zip(image.shape[1:], size, strict=True)
    )
    return image[:, top : top + size[0], left : left + size[1]]


@dataclass(frozen=True)
class CenterCrop:
    """Converts a CHW image, uint8 or float, to a fixed size without distorting it.

    Attributes:
        size: The resulting height and width.
        resize_size: The height and width before the crop.
        mode: See `EvaluationCrop.mode`.
        interpolation: The name of Pillow's filter, or `None` for that of `stretch_image`.
        fill_color: The color of any padding, in [0, 1]; one value, or one for each channel.
    """

    size: Size
    resize_size: Size
    mode: str = "center"
    interpolation: str | None = None
    fill_color: tuple[float, ...] = (0.0,)

    @classmethod
    def from_model(cls, model: Model, size: Size) -> Self:
        """Create the crop that a model's publisher evaluates with.

        Args:
            model: The model. If it states no crop, the largest central region is kept.
            size: The resulting height and width. If it is not the model's, the same fraction is kept.

        Returns:
            The crop.
        """
        crop: EvaluationCrop | None = model.crop
        if crop is None:
            return cls(size, size)
        model_size = model.size or size
        height, width = (
            length * resized // model_length
            for length, resized, model_length in zip(
                size, crop.get_resize_size(model_size), model_size, strict=True
            )
        )
        configs = [module.config for module in model.modules() if isinstance(module, Classifier)]
        mean_color = configs[0].mean if configs and configs[0].input_range == (0, 1) else (0.0,)
        return cls(size, (height, width), crop.mode, crop.interpolation, mean_color)

    def _compute_resized_size(self, height: int, width: int) -> Size:
        target_height, target_width = self.resize_size
        if self.mode == "squash":
            return self.resize_size
        if self.mode == "center" and target_height == target_width:
            short_side = min(height, width)
            return target_height * height // short_side, target_width * width // short_side
        choose_ratio = min if self.mode == "center" else max
        ratio = choose_ratio(height / target_height, width / target_width)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)

    def _pad_image(self, image: Tensor) -> Tensor:
        if image.shape[1:] == self.size:
            return image
        color = torch.tensor(self.fill_color).view(-1, 1, 1)
        if len(color) > len(image):
            image = image.expand(len(color), -1, -1)
        color = color if image.is_floating_point() else (color * 255).round().byte()
        padded = color.expand(len(image), *self.size).clone()
        height, width = image.shape[1:]
        top = (self.size[0] - height) // 2
        left = (self.size[1] - width) // 2
        padded[:, top : top + height, left : left + width] = image
        return padded

    def __call__(self, image: Tensor) -> Tensor:
        """Return `image` resized and cropped to `size`, in its dtype."""
        if self.mode == "center":
            scale = _MAX_RESIZED_RATIO * min(
                image.shape[1] / self.resize_size[0], image.shape[2] / self.resize_size[1]
            )
            image = _crop_center(
                image, (round(self.resize_size[0] * scale), round(self.resize_size[1] * scale))
            )
        resized_size = self._compute_resized_size(image.shape[1], image.shape[2])
        if self.interpolation is None:
            resized = stretch_image(image, resized_size)
        else:
            resized = _resize_with_pillow(image, resized_size, self.interpolation)
        return self._pad_image(_crop_center(resized, self.size)).contiguous()
