"""The images of a run, at the size at which they are attacked. Only a bounded number is ever in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from advhub import keys
from advhub.data import Dataset, TempFileImageStore
from advhub.errors import InputError, make_aggregate_error
from advhub.evaluation.prepare.chunks import Chunk, ChunkGroup
from advhub.evaluation.prepare.cropping import stretch_image
from advhub.models import Size, validate_images
from advhub.progress import report_progress

T = TypeVar("T")
ImageTransform = Callable[[Tensor], Tensor]

_MAX_SPILLED_BYTES = 2 << 30  # of decoded images in a temporary file; any others are decoded again
_MAX_DECODER_THREADS = 16
_IMAGES_PER_DECODER = 32  # in memory at once
_MIN_CHUNK_SIZE = 16
_MIN_SIZE_CHUNK_COUNT = 6
_MAX_WIDE_CHUNK_SIZE = 512
_MAX_CHUNK_PIXELS = 64 * 224**2


def as_float(pixels: Tensor) -> Tensor:
    """Return uint8 `pixels` as float32 in [0, 1], and float pixels unchanged."""
    if pixels.is_floating_point():
        return pixels
    # CUDA replaces division by a Python number with a multiplication, which rounds differently.
    return pixels / torch.full((), 255.0, dtype=torch.float32, device=pixels.device)


class ImageCache:
    """Reads every image once, so that an invalid one stops the run before any attack.

    Args:
        dataset: The dataset.
        count: The number of images to read, from the first.
        size: The height and width to resize to, or `None` if all images have the same size.
        show_progress: Whether to display progress.
        resize: Converts a CHW image of any other size to `size`, in the same dtype. Default: stretch it.

    Attributes:
        digests: A digest of each image's pixels.
        shape: The CHW shape of an image.
        is_uint8: Whether all images have 8-bit pixels.

    Raises:
        InputError: An image cannot be read, or the sizes differ and `size` is `None`.
    """

    def __init__(
        self,
        dataset: Dataset,
        count: int,
        size: Size | None,
        show_progress: bool = False,
        resize: ImageTransform | None = None,
    ) -> None:
        self.dataset = dataset
        self.digests: list[str] = []
        self._size = size
        self._resize = resize
        self._spill_file = TempFileImageStore()
        self._prefetched: dict[str, Future[Tensor]] = {}
        self._thread_count = min(torch.get_num_threads(), _MAX_DECODER_THREADS)
        names_by_size: dict[Size, str] = {}
        formats = set()
        for index, image in self._read_all_images(count, show_progress):
            names_by_size.setdefault((image.shape[1], image.shape[2]), dataset.names[index])
            formats.add((len(image), image.dtype))
            if len(self._spill_file) == index and self._spill_file.bytes < _MAX_SPILLED_BYTES:
                with suppress(OSError):  # the temporary directory is full
                    self._spill_file.append(image)
        if len(names_by_size) > 1:
            sizes = [f"{name} is {height}x{width}" for (height, width), name in names_by_size.items()]
            raise make_aggregate_error(
                "The images differ in size, and no model states one. Give --size:", sizes, 3
            )
        self.shape = (max(channel_count for channel_count, _ in formats), *next(iter(names_by_size)))
        self._has_one_format = len(formats) == 1
        self.is_uint8 = all(dtype == torch.uint8 for _, dtype in formats)

    def __len__(self) -> int:
        return len(self.digests)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.endswith("_pool")}
        return state | {"_spill_file": TempFileImageStore(), "_prefetched": {}}

    # The pools belong to the instance, as a forked child inherits a global pool without its threads.
    @cached_property
    def _decoder_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._thread_count)

    @cached_property
    def _prefetch_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def _map_indices(self, function: Callable[[int], T], indices: Sequence[int]) -> Iterable[T]:
        return self._decoder_pool.map(function, indices) if self.dataset.threads else map(function, indices)

    def _read_all_images(self, count: int, show_progress: bool) -> Iterator[tuple[int, Tensor]]:
        """Yield each valid image with its index, and record its digest."""
        problems = []
        block_size = _IMAGES_PER_DECODER * self._thread_count
        with report_progress("Reading", count, show_progress) as progress:
            for start in range(0, count, block_size):
                indices = range(start, min(start + block_size, count))
                for index, result in zip(indices, self._map_indices(self._try_decode, indices), strict=True):
                    if isinstance(result, InputError):
                        problems.append(f"{self.dataset.names[index]}: {result}")
                        continue
                    image, digest = result
                    self.digests.append(digest)
                    yield index, image
                progress.advance(len(indices))
        if problems:
            raise make_aggregate_error("Some images cannot be read. Repair or remove them:", problems)

    def _try_decode(self, index: int) -> tuple[Tensor, str] | InputError:
        try:
            return self._decode_image(index)
        except InputError as error:
            return error

    def _decode_again(self, index: int) -> Tensor:
        image, digest = self._decode_image(index)
        if digest != self.digests[index]:
            raise InputError(f"{self.dataset.names[index]} changed during the run. Run it again.")
        return image

    def _decode_image(self, index: int) -> tuple[Tensor, str]:
        """Return the resized image and its digest."""
        image = self.dataset.read(index)
        if not isinstance(image, Tensor) or image.ndim != 3 or len(image) not in (1, 3):
            actual = f"the shape {tuple(image.shape)}" if isinstance(image, Tensor) else type(image).__name__
            raise InputError(f"the reader must give a CHW tensor with 1 or 3 channels, not {actual}")
        image = (image.clone() if image.dtype == torch.uint8 else validate_images(image[None])[0]).cpu()
        image = self.resize_image(image)
        return image, keys.compute_array_digest(image.numpy())

    def resize_image(self, image: Tensor) -> Tensor:
        """Return the CHW `image` resized as the dataset's images are."""
        if self._size is None or image.shape[1:] == self._size:
            return image
        return self._resize(image) if self._resize else stretch_image(image, self._size)

    def compute_level_digests(self) -> set[str]:
        """Return `keys.compute_image_digest` of every image, which detectors and artifacts store."""
        return {
            keys.compute_image_digest(image)
            for chunk in self.list_chunks(range(len(self)))
            for image in self.read_pixels(chunk.sample_indices).numpy()
        }

    def _is_spilled(self, indices: Sequence[int]) -> bool:
        return max(indices) < len(self._spill_file)

    def read_pixels(self, indices: Sequence[int]) -> Tensor:
        """Read a batch.

        Args:
            indices: At least one dataset index.

        Returns:
            NCHW images on the CPU: uint8 if `is_uint8`, else float32.

        Raises:
            InputError: An image has changed since it was first read.
        """
        if self._has_one_format and self._is_spilled(indices):
            return self._spill_file.read_batch(indices)
        images: Iterable[Tensor]
        if self._is_spilled(indices):
            images = map(self._spill_file.read, indices)
        else:
            images = self._map_indices(self._decode_again, indices)
        if not self.is_uint8:
            images = map(as_float, images)
        return torch.stack([image.expand(self.shape) for image in images]).contiguous()

    def read_other_dataset(self, dataset: Dataset, count: int) -> "ImageCache":
        """Return a cache of the first `count` images of `dataset`, resized like these images."""
        return ImageCache(dataset, count, self.shape[1:], resize=self._resize)

    def load_group(self, group: ChunkGroup, next_group: ChunkGroup | None) -> Tensor:
        """Read a group's pixels, and start reading the next group's on another thread.

        Args:
            group: The group to read.
            next_group: The group that will probably be requested next.

        Returns:
            What `read_pixels` returns. The caller must not modify it.
        """
        groups = [group, next_group] if next_group else [group]
        if not (self.dataset.threads or all(self._is_spilled(item.sample_indices) for item in groups)):
            return self.read_pixels(group.sample_indices)
        self._prefetched = {
            item.key: self._prefetched.get(item.key)
            or self._prefetch_pool.submit(self.read_pixels, item.sample_indices)
            for item in groups
        }
        return self._prefetched[group.key].result()

    def list_chunks(self, indices: Sequence[int], wide: bool = False) -> list[Chunk]:
        """Divide images into chunks that grow in size. A chunk's bounds do not depend on later images.

        Args:
            indices: Dataset indices.
            wide: Whether even the first chunks hold as many pixels as eight photos. That suits attacks
                whose batches shrink as samples finish.

        Returns:
            The chunks, in order.
        """
        max_size = max(_MIN_CHUNK_SIZE, _MAX_CHUNK_PIXELS // (self.shape[1] * self.shape[2]))
        min_size = max(_MIN_CHUNK_SIZE, min(max_size // 8, _MAX_WIDE_CHUNK_SIZE)) if wide else _MIN_CHUNK_SIZE
        chunks = []
        start = 0
        while start < len(indices):
            size = min_size
            if start >= _MIN_SIZE_CHUNK_COUNT * _MIN_CHUNK_SIZE:
                size = max(min_size, min(max_size, start // 16 * 8))
            sample_indices = list(indices[start : start + size])
            digests = [self.digests[index] for index in sample_indices]
            chunks.append(Chunk(sample_indices, keys.compute_digest(self.shape, self.is_uint8, digests)))
            start += size
        return chunks
