"""Differentiable input transforms of the form `f(images, batch)`. Each image gets its own random draw."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advhub.attacks.resizing import resize_and_pad
from advhub.attacks.state import AttackState, BatchContext, InputTransform
from advhub.models import Interpolation, Size, as_tensor_like, gather_pixels, sample_grid


def diverse(
    rate: float = 1.1, probability: float = 0.5, interpolation: Interpolation = "bilinear", fill: float = 0.0
) -> InputTransform:
    """Enlarge the image, pad it at a random offset, and resize it back (Xie et al., 2019).

    Args:
        rate: The padded size, and the maximum enlarged size, relative to the image.
        probability: The probability that an image is transformed.
        interpolation: The method of both resizes.
        fill: The value of the padding. Default: black.

    Returns:
        The transform.
    """

    def transform_images(images: Tensor, batch: BatchContext) -> Tensor:
        rng = batch.state.rng
        selected = np.flatnonzero(rng.random(len(images)) < probability)
        if not len(selected):
            return images
        indices = torch.from_numpy(selected).to(images.device, non_blocking=True)
        scales = rng.uniform(1, rate, len(selected))
        transformed = (
            resize_and_pad(images.index_select(0, indices) - fill, scales, rate, rng, interpolation) + fill
        )
        return images.index_copy(0, indices, transformed)

    return transform_images


def chain_randomly(
    transforms: Sequence[tuple[float, InputTransform]], lengths: Sequence[int]
) -> InputTransform:
    """Apply to each image its own random sequence of transforms, which are drawn with replacement.

    Args:
        transforms: The relative frequency of each transform, and the transform. All keep the image size.
        lengths: The equally likely numbers of transforms in a sequence.

    Returns:
        The transform. It calls each of `transforms` at most once for each position in the sequence.
    """
    weights, operations = zip(*transforms, strict=True)
    probabilities = np.array(weights) / sum(weights)

    def apply_sequences(images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        sequence_lengths = state.rng.choice(lengths, len(images))
        for position in range(sequence_lengths.max()):
            choices = state.rng.choice(len(operations), len(images), p=probabilities)
            choices[sequence_lengths <= position] = len(operations)  # the last group is not transformed
            order = choices.argsort(kind="stable")
            indices, inverse_indices = as_tensor_like(batch.sample_index, np.stack([order, order.argsort()]))
            group_sizes = np.bincount(choices, minlength=len(operations) + 1).tolist()
            groups, sample_indices, copy_indices = (
                list(tensor.index_select(0, indices).split(group_sizes))
                for tensor in (images, batch.sample_index, batch.copy_index)
            )
            for index, operation in enumerate(operations):
                if group_sizes[index]:
                    group_batch = BatchContext(state, sample_indices[index], copy_indices[index])
                    groups[index] = operation(groups[index], group_batch)
            images = torch.cat(groups).index_select(0, inverse_indices)
        return images

    return apply_sequences


def halved(levels: int = 5) -> InputTransform:
    """Divide copy i of each image by 2^i (Lin et al., 2020).

    Args:
        levels: The number of scales. Further copies repeat them.

    Returns:
        The transform.
    """
    return lambda images, batch: images * (0.5 ** (batch.copy_index % levels)).view(-1, 1, 1, 1)


def admixed(share: float = 0.2, levels: int = 5) -> InputTransform:
    """Add a fraction of another image of the same call (Wang et al., 2021).

    Args:
        share: The weight of the other image.
        levels: The number of consecutive copies that are mixed with the same image.

    Returns:
        The transform.
    """

    def mix_images(images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        sample_count = len(state.x)
        # One offset is drawn for each image of the step, and a group of copies uses that of its first image.
        offsets = as_tensor_like(state.y, state.rng.integers(1, max(sample_count, 2), len(images)))
        previous_step, previous_offsets = state.cache.get("admix", (None, None))
        if previous_step == state.step:
            offsets = torch.cat([previous_offsets, offsets])
        state.cache["admix"] = (state.step, offsets)
        group_starts = batch.copy_index // levels * levels * sample_count
        partner_indices = (batch.sample_index + offsets[group_starts % len(offsets)]) % sample_count
        return images.add(state.x_adv[partner_indices], alpha=share)

    return mix_images


def sample_affine_windows(
    images: Tensor,
    size: Size,
    x_step: Tensor,
    y_step: Tensor,
    center: Tensor,
    padding_mode: str,
    interpolation: Interpolation = "bilinear",
) -> Tensor:
    """Resample an affine window from each image. Vectors are (x, y) in image pixels, one row per image.

    Args:
        images: NCHW images.
        size: The window's height and width.
        x_step: The offset between horizontally adjacent pixels of the window.
        y_step: The offset between vertically adjacent pixels.
        center: The offset of the window's center from the image's.
        padding_mode: As in `torch.nn.functional.grid_sample`.
        interpolation: The sampling method.

    Returns:
        The windows.
    """
    half_size = as_tensor_like(images, [images.shape[3], images.shape[2]]) / 2
    x_step, y_step, center = ((vector / half_size).view(-1, 1, 1, 2) for vector in (x_step, y_step, center))
    rows, columns = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in size)
    grid = (center + rows.view(-1, 1, 1) * y_step) + columns.view(-1, 1) * x_step
    return sample_grid(images, grid, padding_mode, interpolation)


class _Segments(NamedTuple):
    """For each output pixel on one axis: the segment that it shows, and its position in that segment."""

    segment_index: Tensor
    start: Tensor  # of the segment in the input
    length: Tensor
    offset: Tensor


def _split_axis(weights: Tensor, side: int, order: Tensor | None = None) -> _Segments:
    """Split an axis of `side` pixels in proportion to `weights`, and arrange the segments in `order`."""
    ends = (weights.cumsum(-1) / weights.sum(-1, keepdim=True) * side).round()
    lengths = ends.diff(prepend=torch.zeros_like(ends[..., :1]))
    starts = ends - lengths
    if order is not None:
        starts = starts.gather(-1, order)
        lengths = lengths.gather(-1, order)
    pixels = torch.arange(side, device=weights.device)
    output_ends = lengths.cumsum(-1)
    index = (pixels[:, None] >= output_ends[..., None, :]).sum(-1)
    offsets = pixels - (output_ends - lengths).gather(-1, index)
    return _Segments(index, starts.gather(-1, index), lengths.gather(-1, index), offsets)


def _shuffle_axis(state: AttackState, side: int, *shape: int) -> _Segments:
    return _split_axis(state.sample_uniform(1, 2, *shape), side, state.sample_uniform(0, 1, *shape).argsort())


def shuffled_blocks(blocks: int = 3, degrees: float = 24) -> InputTransform:
    """Shuffle uneven strips, rotate each, and shuffle the blocks within each strip (Wang et al., 2024).

    Args:
        blocks: The number of strips, and of blocks in a strip.
        degrees: The maximum angle of rotation.

    Returns:
        The transform.
    """

    def shuffle_and_rotate(images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        is_transposed = state.rng.random() < 0.5
        if is_transposed:
            images = images.mT
        count, _, height, width = images.shape
        strips = _Segments(*(values[..., None] for values in _shuffle_axis(state, height, count, blocks)))
        columns = _shuffle_axis(state, width, count, blocks, blocks)
        angle = state.sample_uniform(-degrees, degrees, count, blocks, 1).deg2rad()
        angle = angle.gather(1, strips.segment_index)

        # Coordinates relative to the center of each pixel's strip.
        half_height = (strips.length - 1) / 2
        x = (columns.start + columns.offset - (width - 1) / 2).gather(
            1, strips.segment_index.expand(-1, -1, width)
        )
        y = strips.offset - half_height
        rotated_x = angle.cos() * x - angle.sin() * y
        rotated_y = angle.sin() * x + angle.cos() * y
        image_y = rotated_y.clamp(-half_height, half_height) + (strips.start + half_height - (height - 1) / 2)
        grid = torch.stack([rotated_x * (2 / width), image_y * (2 / height)], 3)
        coverage = (half_height + 1 - rotated_y.abs()).clamp_(0, 1)[:, None]  # black outside the strip
        transformed = sample_grid(images, grid) * coverage
        return transformed.mT if is_transposed else transformed

    return shuffle_and_rotate


# Operations of `changed_blocks`. The first two are indexed by axis.
_FLIP = (0, 1)
_ROLL = (2, 3)
_FLIP_BOTH = 4
_SCALE = 5
_ADD_NOISE = 6
_OPERATION_COUNT = 7


def changed_blocks(blocks: int = 3, noise: float = 16 / 255) -> InputTransform:
    """Split the image into uneven blocks, and flip, roll, scale or add noise to each (Wang et al., 2023).

    Args:
        blocks: The number of blocks along each axis.
        noise: The maximum magnitude of the noise, for pixels in [0, 1].

    Returns:
        The transform.
    """

    def transform_blocks(images: Tensor, batch: BatchContext) -> Tensor:
        state = batch.state
        count, _, height, width = images.shape
        axes = [
            _split_axis(-state.sample_uniform(1e-9, 1, count, blocks).log(), side) for side in (height, width)
        ]
        block_index = (axes[0].segment_index[:, :, None] * blocks + axes[1].segment_index[:, None]).flatten(1)

        def sample_per_block(high: float) -> Tensor:
            values = state.sample_uniform(0, high, count, blocks**2)
            return values.gather(1, block_index).view(count, height, width)

        operation = sample_per_block(_OPERATION_COUNT).floor_()
        amount = sample_per_block(1)
        coordinates = []
        for axis, segments in enumerate(axes):
            _, start, length, offset = (values.unsqueeze(2 - axis) for values in segments)
            rolled = ((offset - (amount * length).floor()) % length).where(operation == _ROLL[axis], offset)
            is_flipped = (operation == _FLIP[axis]) | (operation == _FLIP_BOTH)
            coordinates.append((start + (length - 1 - offset).where(is_flipped, rolled)).long())
        moved = gather_pixels(images, coordinates[0] * width + coordinates[1])
        scaled = moved * amount.where(operation == _SCALE, 1)[:, None]
        noisy = (scaled + state.sample_uniform(-noise, noise, *images.shape)).clamp(0, 1)
        return noisy.where((operation == _ADD_NOISE)[:, None], scaled)

    return transform_blocks
