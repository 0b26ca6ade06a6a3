"""Converts NCHW pixels in [0, 1] to the input format of a network."""

import math

import torch
from torch import Tensor

from advhub.errors import InputError
from advhub.models.model_config import ModelConfig

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow


class InputConverter:
    """Applies the channels, range, normalization, layout and input shape of a config, differentiably.

    Args:
        config: The network's input format.
        device: The device of the images, where the constants are kept.

    Attributes:
        input_shape: The shape to which each image is reshaped, or `None`.

    Raises:
        InputError: `input_range` is missing or reversed, or `mean` or `std` has a wrong length.
    """

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        if config.input_range is None:
            raise InputError(
                "State the pixel range that this model expects: input_range=(0, 1), (0, 255) or (-1, 1)."
            )
        black, white = config.input_range
        if black >= white:
            raise InputError(f"input_range must be (lowest, highest), not {config.input_range}.")
        if not {len(config.mean), len(config.std)} <= {1, config.channels or 3}:
            raise InputError(
                f"mean and std must be one number, or one for each channel, not mean={config.mean} and "
                f"std={config.std}."
            )
        std = torch.tensor(config.std).view(-1, 1, 1)
        scale = (white - black) / std
        shift = (black - torch.tensor(config.mean).view(-1, 1, 1)) / std
        self.input_shape = config.input_shape
        self._config = config
        self._is_normalized = bool((scale != 1).any() or shift.any())
        self._scale = scale.to(device)
        self._shift = shift.to(device)
        self._luma_weights = torch.tensor(_LUMA_WEIGHTS, device=device).view(3, 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Convert images that already have the network's size.

        Args:
            x: NCHW pixels in [0, 1].

        Returns:
            The network's input.

        Raises:
            InputError: The images do not have as many values as `input_shape`.
        """
        channels = self._get_channel_count(x)
        if channels == 1 and x.shape[1] == 3:
            x = (x * self._luma_weights).sum(1, keepdim=True)
        elif channels == 3:
            x = x.expand(-1, 3, -1, -1)
        if self._config.channel_order == "bgr":
            x = x.flip(1)
        if self._is_normalized:
            x = torch.addcmul(self._shift, x, self._scale)
        if self._config.layout == "nhwc":
            x = x.permute(0, 2, 3, 1)
        if self.input_shape is None:
            return x
        value_count = math.prod(x.shape[1:])
        if -1 not in self.input_shape and math.prod(self.input_shape) != value_count:
            raise InputError(
                f"The model takes inputs of shape {self.input_shape}, but an image of shape "
                f"{tuple(x.shape[1:])} has {value_count} values. State the model's size= and channels=."
            )
        return x.reshape(len(x), *self.input_shape)

    def _get_channel_count(self, x: Tensor) -> int | None:
        if self._config.channels or self.input_shape is None:
            return self._config.channels
        pixel_count = x.shape[2] * x.shape[3]
        return {pixel_count: 1, 3 * pixel_count: 3}.get(math.prod(self.input_shape))
