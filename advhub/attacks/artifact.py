"""The image that a universal attack fits, and its file format."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from advhub import keys
from advhub.errors import InputError

_FIT_IMAGES_KEYWORD = "advhub-fit-images"


def compute_image_digests(x: Tensor) -> list[str]:
    """Return `keys.compute_image_digest` of each image of the NCHW tensor `x`."""
    return list(map(keys.compute_image_digest, x.cpu().numpy()))


@dataclass(frozen=True, eq=False)
class Artifact:
    """A patch or a universal perturbation. It is 8-bit, so that a saved file scores exactly the same.

    Attributes:
        pixels: A CHW uint8 tensor on the CPU. A perturbation is stored as its offset from level 128.
        fit_image_digests: Identify the images that it was fitted on, so that a run never scores those.
    """

    pixels: Tensor
    fit_image_digests: tuple[str, ...] = ()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read the 8-bit gray or RGB image at `path`.

        Raises:
            InputError: It cannot be read, or has another mode.
        """
        try:
            with Image.open(Path(path).expanduser()) as image:
                mode = image.mode
                pixels = np.atleast_3d(np.array(image))
                digests = tuple(image.info.get(_FIT_IMAGES_KEYWORD, "").split())
        except OSError as error:
            raise InputError(f"Cannot read file={str(path)!r} as an image: {error}") from None
        if mode not in ("L", "RGB"):
            raise InputError(f"file={str(path)!r} has the mode {mode}, but must be 8-bit gray or RGB.")
        return cls(torch.from_numpy(pixels).permute(2, 0, 1).contiguous(), digests)

    def save_png(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG file to `path`, with `fit_image_digests` in a text chunk."""
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(_FIT_IMAGES_KEYWORD, " ".join(self.fit_image_digests), zip=True)
        Image.fromarray(self.pixels.permute(1, 2, 0).squeeze(2).numpy()).save(path, "PNG", pnginfo=metadata)

    def compute_digest(self) -> str:
        """Return a digest of `pixels`."""
        return keys.compute_array_digest(self.pixels.numpy())

    def count_fitted_images(self, image_digests: Iterable[str]) -> int:
        """Return how many of the distinct `image_digests` belong to images that it was fitted on."""
        return len(set(self.fit_image_digests).intersection(image_digests))
