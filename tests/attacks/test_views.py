"""The batched views, against the same changes made to mask image with plain operations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from advhub.attacks import AttackState, BatchContext, resize_and_pad, views

IMAGE = torch.rand(1, 3, 21, 30, generator=torch.Generator().manual_seed(0))


def apply_transform(view, count, image=IMAGE, seed=0):
    generator = torch.Generator().manual_seed(seed)
    state = AttackState(None, image, None, image, None, None, False, generator, np.random.default_rng(seed))
    batch = BatchContext(state, torch.zeros(count, dtype=torch.int64), torch.arange(count))
    return view(image.expand(count, -1, -1, -1), batch)


def test_diverse_is_a_resize_a_pad_and_a_resize():
    candidates = [IMAGE] + [
        F.interpolate(
            F.pad(F.interpolate(IMAGE, (h, w), mode="bilinear"), (left, 33 - w - left, top, 23 - h - top)),
            (21, 30),
            mode="bilinear",
        )
        for h in range(21, 24)
        for w in range(30, 34)
        for top in range(24 - h)
        for left in range(34 - w)
    ]
    errors, nearest_index = torch.cdist(
        apply_transform(views.diverse(), 200).flatten(1), torch.cat(candidates).flatten(1), torch.inf
    ).min(1)
    assert errors.max() < 1e-4
    assert (nearest_index == 0).float().mean() == pytest.approx(0.5, abs=0.1)
    assert len(nearest_index.unique()) > 20


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
@pytest.mark.parametrize(
    ("scale", "rate", "restores_size"), [(1.4, 2.9, True), (0.8, 1, True), (1.1, 1.3, False)]
)
def test_resize_and_pad_equals_interpolate_and_pad(interpolation, scale, rate, restores_size):
    resized = F.interpolate(IMAGE, (int(21 * scale), int(30 * scale)), mode=interpolation)
    padding = np.array([int(21 * rate), int(30 * rate)]) - resized.shape[2:]
    top, left = np.random.default_rng(0).integers(padding + 1)
    expected = F.pad(resized, (left, padding[1] - left, top, padding[0] - top))
    if restores_size:
        expected = F.interpolate(expected, (21, 30), mode=interpolation)
    rng = np.random.default_rng(0)
    actual = resize_and_pad(IMAGE, np.array([scale]), rate, rng, interpolation, restores_size)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_random_chains_have_the_stated_lengths_and_frequencies():
    def add_constant(value):
        return lambda images, batch: images + value + 100 * (batch.copy_index % 2).view(-1, 1, 1, 1)

    view = views.chain_randomly([(3, add_constant(1)), (1, add_constant(10))], [2, 4])
    values = apply_transform(view, 2000, torch.zeros(1, 1, 1, 1)).flatten()
    second_counts = values % 100 // 10
    lengths = values % 10 + second_counts
    assert lengths.unique().tolist() == [2, 4]
    assert float(lengths.mean()) == pytest.approx(3, abs=0.1)
    assert float(second_counts.sum() / lengths.sum()) == pytest.approx(0.25, abs=0.02)
    assert torch.equal(values // 100, lengths * (torch.arange(2000) % 2))


@pytest.mark.parametrize("seed", range(4))
def test_shuffling_without_rotation_keeps_every_pixel(seed):
    transformed = apply_transform(views.shuffled_blocks(degrees=0), 20, seed=seed)
    torch.testing.assert_close(
        transformed.flatten(2).sort().values,
        IMAGE.flatten(2).sort().values.expand(20, -1, -1),
        atol=1e-4,
        rtol=0,
    )
    assert len(transformed.flatten(1).unique(dim=0)) == 20


def test_one_block_is_a_plain_rotation():
    from torchvision.transforms.functional import InterpolationMode, rotate

    rotated = torch.cat(
        [rotate(IMAGE, float(angle), InterpolationMode.BILINEAR) for angle in np.arange(-24, 24, 0.05)]
    )
    assert (
        torch.cdist(apply_transform(views.shuffled_blocks(1), 8).flatten(1), rotated.flatten(1), torch.inf)
        .amin(1)
        .max()
        < 0.02
    )


def test_one_changed_block_is_one_of_seven_changes():
    transformed = apply_transform(views.changed_blocks(1), 700)
    moved = [
        IMAGE.flip(2),
        IMAGE.flip(3),
        IMAGE.flip(2, 3),
        *(IMAGE.roll(n, axis) for axis in (2, 3) for n in range(30)),
    ]
    is_moved = torch.cdist(transformed.flatten(1), torch.cat(moved).flatten(1), torch.inf).amin(1) == 0
    is_scaled = ((transformed / IMAGE).flatten(1).std(1) < 1e-5) & ~is_moved
    is_noisy = ((transformed - IMAGE).abs().flatten(1).amax(1) <= 16 / 255 + 1e-6) & ~is_moved & ~is_scaled
    assert [float(mask.float().mean()) for mask in (is_moved, is_scaled, is_noisy)] == pytest.approx(
        [5 / 7, 1 / 7, 1 / 7], abs=0.05
    )
    assert (is_moved | is_scaled | is_noisy).all()
