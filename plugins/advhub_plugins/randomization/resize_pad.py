"""Random resizing and padding. The default sizes are the paper's for 299 pixels, scaled to the image."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from advhub import InputError
from advhub.defenses import DefendedModel, Guard, PreprocessedModel
from advhub.models import Model, ModelOutput, Size, gather_pixels

Scale = Annotated[float, Field(ge=1, le=4)]

_PADDING_VALUE = 0.5


@dataclass(frozen=True)
class ResizePad(Guard):
    """Enlarge each image by nearest neighbor to a random size, and pad it at a random offset with gray.

    Args:
        least: The minimum enlarged size, as a multiple of the image's size. Default: 310/299.
        padded: The output size in the same unit, and the exclusive maximum of the enlarged size.
            Default: 331/299.
        flip: Whether to mirror each image with probability 0.5. Default: false.
        draws: The number of random patterns whose probabilities are averaged. Default: 1.

    Raises:
        InputError: `least` is not less than `padded`.
    """

    least: Scale = 310 / 299
    padded: Scale = 331 / 299
    flip: bool = False
    draws: Annotated[int, Field(ge=1, le=1000)] = 1

    def __post_init__(self) -> None:
        if self.least >= self.padded:
            raise InputError(
                f"resize-pad: least ({self.least:g}) must be less than padded ({self.padded:g})."
            )

    def wrap(self, model: Model) -> DefendedModel:
        """Put the transform in front of `model`."""
        defended_model = PreprocessedModel(model, self._resize_and_pad)
        return defended_model if self.draws == 1 else _MonteCarloAveragedModel(defended_model, self.draws)

    def _resize_and_pad(self, x: Tensor) -> Tensor:
        size_draw, y_draw, x_draw, flip_draw = torch.rand(4, len(x), 1, device=x.device)
        if self.flip:
            x = x.flip(3).where(flip_draw.view(-1, 1, 1, 1) < 0.5, x)
        height, width = x.shape[2:]
        row_indices = self._compute_source_indices(height, size_draw, y_draw)
        column_indices = self._compute_source_indices(width, size_draw, x_draw)
        pixel_indices = row_indices[:, :, None] * (width + 1) + column_indices[:, None]
        return gather_pixels(F.pad(x, (0, 1, 0, 1), value=_PADDING_VALUE), pixel_indices)

    def _compute_source_indices(self, size: int, size_draw: Tensor, offset_draw: Tensor) -> Tensor:
        """Along one axis, return the input index of each output pixel, or `size` for padding."""
        output_size = max(round(size * self.padded), size + 1)
        min_size = min(round(size * self.least), output_size - 1)
        enlarged_size = min_size + (size_draw * (output_size - min_size)).long()
        offset = (offset_draw * (output_size - enlarged_size + 1)).long()
        positions = torch.arange(output_size, device=size_draw.device) - offset
        return (positions * size // enlarged_size).where((positions >= 0) & (positions < enlarged_size), size)


class _MonteCarloAveragedModel(DefendedModel):
    """Averages the probabilities and the alarms of several calls of a random model."""

    def __init__(self, model: Model, draw_count: int) -> None:
        super().__init__(model)
        self.draw_count = draw_count

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        outputs = [self.model.screen(x, original_size) for _ in range(self.draw_count)]
        logits, alarms = map(torch.stack, zip(*outputs, strict=True))
        return ModelOutput(logits.log_softmax(2).logsumexp(0) - math.log(self.draw_count), alarms.mean(0))
