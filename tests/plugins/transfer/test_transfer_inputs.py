"""What the published attacks pass to a model, against plain image operations."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms.functional import rotate

import advhub
from advhub.attacks import AttackState, BatchContext, views
from advhub_plugins.transfer import ops

IMAGE = 0.6 + 0.3 * torch.rand(1, 3, 24, 24, generator=torch.Generator().manual_seed(0))


def record_batches(name, net, x=IMAGE, eps=1e-6):
    """Return the batches on which the attack computes gradients."""
    batches = []

    def record_batch(images):
        if images.requires_grad:
            batches.append(images.detach())
        return net(images)

    model = advhub.load_model(record_batch, framework="pytorch", device="cpu")
    advhub.attack(name)(model, x, [0] * len(x), eps=eps)
    return batches


def test_ops_draws_the_31_operators_with_equal_probability():
    state = AttackState(None, IMAGE, None, IMAGE, None, None, False, None, np.random.default_rng(0))
    indices = torch.zeros(3100, dtype=torch.int64)
    view = views.chain_randomly(ops.OPERATORS, [1])
    transformed = view(IMAGE.expand(3100, -1, -1, -1), BatchContext(state, indices, indices)).flatten(1)
    operators = [
        *([image] for image in (IMAGE, IMAGE.flip(2), IMAGE.flip(3))),
        *([IMAGE.roll(shift, axis) for shift in range(1, 24)] for axis in (2, 3)),
        *([rotate(IMAGE, angle)] for angle in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
        *([IMAGE / divisor] for divisor in range(2, 9)),
    ]
    # At 45 degrees, the pixels on the diagonals lie exactly between two source pixels.
    is_match = torch.stack(
        [torch.cdist(transformed, torch.cat(images).flatten(1), 1).amin(1) < 15 for images in operators]
    )
    assert is_match.sum(1).tolist() == pytest.approx([100] * 21, abs=35)
    padded = transformed[~is_match.any(0)]
    assert len(padded) == pytest.approx(1000, abs=80)
    area_fractions = [(1 + rate + rate**2) / (3 * rate**2) for rate in np.arange(1.1, 3, 0.2)]
    assert float(padded.mean() / IMAGE.mean()) == pytest.approx(np.mean(area_fractions), abs=0.03)


def test_ops_uses_the_plain_image_and_neighbors_at_six_radii(monkeypatch, net):
    monkeypatch.setattr(ops, "_apply_operators", lambda images, batch: images)
    offsets = torch.cat(record_batches("ops(steps=1)", net, eps=0.01)) - IMAGE
    assert len(offsets) == 901
    assert not offsets[0].any()
    neighbor_offsets, copy_counts = offsets[1:].flatten(1).unique(dim=0, return_counts=True)
    assert copy_counts.tolist() == [30] * 30
    radii = (neighbor_offsets.abs().amax(1) / 0.01).round(decimals=1)
    assert radii.unique().tolist() == [0.5, 1, 1.5, 2, 2.5, 3]


def test_everywhere_shows_the_image_and_four_distinct_cells_on_the_mean_color(net):
    candidates = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1).repeat(10, 1, 24, 24)
    candidates[0] = IMAGE[0]
    for cell in range(9):
        window = (..., slice(cell // 3 * 8, cell // 3 * 8 + 8), slice(cell % 3 * 8, cell % 3 * 8 + 8))
        candidates[cell + 1][window] = IMAGE[0][window]
    images = torch.cat(record_batches("everywhere(probability=0)", net))
    errors, regions = torch.cdist(images.flatten(1), candidates.flatten(1), torch.inf).min(1)
    is_shrunk = (images == 0).flatten(1).any(1)
    assert len(images) == 1000
    assert torch.equal(errors < 1e-5, ~is_shrunk)
    assert float(is_shrunk.float().mean()) == pytest.approx(0.7, abs=0.05)
    assert regions[~is_shrunk].unique().tolist() == list(range(10))
    for step_regions, is_step_shrunk in zip(regions.view(-1, 5), is_shrunk.view(-1, 5), strict=True):
        assert is_step_shrunk[0] or step_regions[0] == 0
        assert len(step_regions[~is_step_shrunk].unique()) == (~is_step_shrunk).sum()


def test_everywhere_rejects_more_cells_than_the_grid_has():
    with pytest.raises(advhub.InputError, match="cells=5 exceeds the 4 cells of grid=2"):
        advhub.attack("everywhere(grid=2, cells=5)")


@pytest.mark.parametrize("name", ["cfm(rate=1)", "everywhere"])
def test_mixup_edits_layers_from_a_quarter_of_the_side_with_the_same_region(monkeypatch, name):
    monkeypatch.setattr("advhub_plugins.transfer.everywhere._SHRINK_PROBABILITY", 0)
    torch.manual_seed(0)
    convolutions = (nn.Conv2d(3, 3, 2, 2) for _ in range(3))
    model = advhub.load_model(nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(27, 4)), device="cpu")
    tap = model.tap
    edited_names = set()

    def check_edits(x, read, edits=None):
        for layer_name, (scale, shift) in (edits or {}).items():
            edited_names.add(layer_name)
            assert 0.25 <= scale.min() < 1
            (features,) = tap(x, [layer_name])[1]
            torch.testing.assert_close(features * scale + shift, features, atol=1e-5, rtol=0)
        return tap(x, read, edits)

    monkeypatch.setattr(model, "tap", check_edits)
    advhub.attack(name, steps=2, probability=1)(model, IMAGE, [0], eps=1e-6)
    assert edited_names == {"1", "2", "4"}


def test_logit_pads_299_pixels_to_330_in_70_percent_of_the_steps():
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    heights = [batch.shape[2] for batch in record_batches("logit", net, torch.rand(1, 3, 299, 8))]
    assert len(heights) == 300
    assert set(heights) == {299, 330}
    assert heights.count(330) == pytest.approx(210, abs=25)


def test_cfm_resizes_and_pads_by_up_to_340_over_299_in_every_step():
    x = torch.ones(200, 1, 299, 16)
    state = AttackState(None, x, None, x, None, None, False, None, np.random.default_rng(0))
    (view,) = advhub.attack("cfm").views
    transformed = view(x, BatchContext(state, None, None))
    visible_heights = transformed.amax(3).sum((1, 2))
    assert transformed.unique().tolist() == [0, 1]
    assert visible_heights.min() == pytest.approx(299**2 / 340, abs=2)
    assert visible_heights.mean() == pytest.approx(299 * 319.5 / 340, abs=3)


@pytest.mark.parametrize("name", ["di-fgsm(probability=1)", "dem"])
def test_input_diversity_pads_with_gray_and_blends_no_pixels(net, name):
    x = (IMAGE > 0.75).float()
    assert torch.cat(record_batches(name, net, x)).round(decimals=3).unique().tolist() == [0, 0.5, 1]
