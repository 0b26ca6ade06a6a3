"""Saves adversarial images, and the clean images that they were made from, in lossless formats."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image
from torch import Tensor

from advhub.metrics import Array
from advhub.results.file_names import UniqueNameAllocator, sanitize_path_component


class ImageWriter:
    """Writes `clean/FILE` and `images/CASE/FILE`.

    Args:
        directory: The directory to write in.
        image_names: The name of each image of the dataset.
        is_quantized: Whether the images are 8-bit and saved as PNG; otherwise they are `.npy` files.

    Attributes:
        file_names: Each image's relative path. It keeps the directories and stem of its name, with a number
            added where two would coincide.
    """

    def __init__(self, directory: Path, image_names: Sequence[str], is_quantized: bool) -> None:
        self._directory = directory
        allocator = UniqueNameAllocator()
        suffix = ".png" if is_quantized else ".npy"
        self.file_names = []
        for path in map(PurePosixPath, image_names):
            stem = "/".join(map(sanitize_path_component, [*path.parent.parts, path.stem]))
            self.file_names.append(allocator.make_unique(stem) + suffix)

    def write_images(
        self,
        case_name: str,
        sample_indices: Sequence[int],
        clean: Tensor,
        adversarial: Tensor,
        is_valid: Array,
    ) -> None:
        """Save a batch.

        Args:
            case_name: The case's name.
            sample_indices: The images' dataset indices.
            clean: The clean images, on the CPU.
            adversarial: The adversarial images, on the CPU.
            is_valid: Whether each adversarial image was accepted. The others are not saved.
        """
        for position, sample_index in enumerate(sample_indices):
            file_name = self.file_names[sample_index]
            clean_path = self._directory / "clean" / file_name
            if not clean_path.exists():
                _save_image(clean_path, clean[position])
            if is_valid[position]:
                _save_image(self._directory / "images" / case_name / file_name, adversarial[position])


def to_pil_image(image: Tensor) -> Image.Image:
    """Convert a CHW `image`, uint8 or float in [0, 1], to an 8-bit Pillow image."""
    pixels = (image * 255).round().byte() if image.is_floating_point() else image
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def _save_image(path: Path, image: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if image.is_floating_point():
        np.save(path, image.numpy())
    else:
        to_pil_image(image).save(path, compress_level=1)
