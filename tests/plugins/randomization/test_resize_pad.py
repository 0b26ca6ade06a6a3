"""Random resizing and padding, and its attack scenarios."""

import pytest
import torch
import torch.nn.functional as F

import advhub
import toy_models
from defense_helpers import apply_defense, make_noise_images


def test_resize_pad_draws_the_sizes_and_offsets_of_the_paper():
    x = make_noise_images((1, 1, 299, 299)) * 0.4
    torch.manual_seed(0)
    outputs = apply_defense("resize-pad", x.expand(300, -1, -1, -1))[:, 0]
    assert outputs.shape[1:] == (331, 331)
    sizes = set()
    row_bounds = set()
    for image in outputs:
        is_content = image != 0.5
        top, bottom = is_content.any(1).nonzero()[[0, -1], 0].tolist()
        left, right = is_content.any(0).nonzero()[[0, -1], 0].tolist()
        assert bottom - top == right - left
        sizes.add(bottom - top + 1)
        row_bounds |= {top, bottom}
        expected = F.interpolate(x, bottom - top + 1)[0, 0]
        assert toy_models.compute_pixel_agreement(image[top : bottom + 1, left : right + 1], expected) > 0.9
    assert sizes == set(range(310, 331))
    assert {0, 330} <= row_bounds


@pytest.mark.parametrize(("fixed_size", "expected_size"), [(False, (22, 31)), (True, (20, 28))])
def test_resize_pad_is_undone_only_for_a_model_of_fixed_size(net, x, fixed_size, expected_size):
    sizes = []

    def record_size(images):
        sizes.append(images.shape[2:])
        return net(images)

    model = advhub.load_model(
        record_size, framework="pytorch", size=(20, 28), fixed_size=fixed_size, device="cpu"
    )
    advhub.defend(model, "resize-pad(flip=true, draws=3)")(x)
    assert sizes[-3:] == [expected_size] * 3


@pytest.mark.parametrize(
    ("kind", "gradients_per_step"),
    [("vanilla", 1), ("single-pattern", 1), ("ensemble-pattern", 3), ("eot", 3)],
)
def test_scenario_computes_one_gradient_for_each_pattern(net, x, y, kind, gradients_per_step):
    attack = f"scenario(kind='{kind}', patterns=3, attack='bim(steps=2)')"
    results = advhub.audit(
        {"a": net}, (x[:8], y[:8]), eps=0.1, attacks=attack, defenses="resize-pad", progress=False
    ).results
    row = results[(results.attack == attack) & (results.defense == "resize-pad")].iloc[0]
    assert row.gradients == 2 * gradients_per_step
    assert row.rate > 0.5
