"""The formats and the gradients of users' image functions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import advhub
from advhub.models import SurrogateKind
from defense_helpers import apply_defense, import_keras, make_noise_images
from toy_models import compute_gradient, compute_relative_error


class VerticalFlip(nn.Module):
    def forward(self, x):
        return x.flip(2)


def flip_in_place(x):
    return x.copy_(x.flip(2))


def is_dark(x):
    return x.mean((1, 2, 3), keepdim=True) < 0.3


@pytest.mark.parametrize(
    ("defense", "options"),
    [
        (lambda x: x.flip(2), {}),
        (flip_in_place, {}),
        (VerticalFlip(), {}),
        ("keras", {}),
        (lambda x: x.astype(np.float64)[:, :, ::-1], {"backward": lambda x: x.flip(2)}),
        (lambda x: x[:, ::-1], {"layout": "nhwc", "backward": lambda x: x.flip(2)}),
    ],
)
def test_every_form_of_defense_has_the_same_output_and_gradient(net, x, defense, options):
    if defense == "keras":
        defense = import_keras().layers.Lambda(lambda x: x[:, ::-1])
    model = advhub.defend(net, defense, **options)
    inputs = x.clone()
    assert compute_relative_error(model(inputs), net(x.flip(2))) < 1e-4
    expected = compute_gradient(lambda x: net(x.flip(2)), x)
    assert compute_relative_error(compute_gradient(model, inputs), expected) < 1e-3
    assert torch.equal(inputs, x)
    assert bool(model.describe_gradient_approximations()) == ("backward" in options)


@pytest.mark.parametrize(
    "defense",
    [
        lambda x: x.round(),
        lambda x: np.round(x.astype(float)),
        lambda x: np.round(x.numpy()),
        lambda x: (x > 0.5).float(),
        lambda x: x.nextafter(x).floor_divide(0.500001),
        "keras",
    ],
)
def test_defense_without_a_gradient_gets_the_identity_and_reports_it(net, x, defense):
    if defense == "keras":
        keras = import_keras()
        defense = keras.layers.Lambda(keras.ops.round)
    model = advhub.defend(net, defense)
    assert compute_relative_error(compute_gradient(model, x), compute_gradient(net, x.round())) < 1e-3
    assert "BPDA" in model.describe_gradient_approximations()[0]
    assert SurrogateKind.IDENTITY not in model.get_surrogates(x)


@given(
    st.lists(st.booleans(), min_size=1, max_size=6), st.sampled_from([torch.round, lambda x: (x * 0).sqrt()])
)
def test_identity_replaces_the_gradient_of_exactly_the_images_that_lack_one(darkness, mask_gradient):
    def defend_images(x):
        return torch.cat([mask_gradient(image) if is_dark(image) else image.square() for image in x.split(1)])

    x = make_noise_images((len(darkness), 3, 6, 6))
    x[darkness] /= 10
    model = advhub.defend(nn.Identity(), defend_images)
    model.transform(make_noise_images())  # no earlier image may decide it
    torch.testing.assert_close(compute_gradient(model.transform, x), torch.where(is_dark(x), 1, 2 * x))
    assert bool(model.describe_gradient_approximations()) == any(darkness)


def test_identity_gradient_follows_a_change_of_size_and_channels():
    x = make_noise_images((2, 3, 8, 8))
    model = advhub.defend(nn.Identity(), lambda x: x[:, :1, ::2, ::2].round())
    expected = compute_gradient(
        lambda x: nn.functional.interpolate(x.mean(1, True), 4, mode="bilinear", antialias=True), x
    )
    torch.testing.assert_close(compute_gradient(model.transform, x), expected)


def test_defense_receives_only_real_images(net, x):
    received = []

    def record_images(images):
        received.extend(images.detach().cpu())
        return images

    model = advhub.defend(net, record_images)
    compute_gradient(model, x)
    model.get_surrogates(x)
    assert all((x == image).flatten(1).all(1).any() for image in received)


def test_format_and_range_are_checked_on_every_batch():
    def halve_dark_images(x):
        return x.astype(np.float32) / 2 if x.mean() < 0.3 else x

    x = make_noise_images()
    model = advhub.defend(nn.Identity(), halve_dark_images)
    assert torch.equal(model.transform(x), x)
    assert torch.equal(model.transform(x / 4), x / 8)
    model = advhub.defend(nn.Identity(), lambda x: x * 255)
    model.transform(x / 100)
    with pytest.raises(advhub.InputError, match="from 0 to 1, not up to 255"):
        model.transform(x)


def test_random_keras_layer_is_active_and_follows_the_seed(net, x, y):
    model = advhub.defend(net, import_keras().layers.GaussianNoise(0.1))
    assert model.is_random(x)
    assert torch.equal(*(advhub.attack("fgsm")(model, x, y, eps=0.1) for _ in range(2)))


@pytest.mark.parametrize(
    ("defense", "message"),
    [(lambda x: x[0], "one image for each"), (3, "A defense is"), ([], "at least one defense")],
)
def test_invalid_defense_names_the_cause(x, defense, message):
    with pytest.raises(advhub.InputError, match=message):
        apply_defense(defense, x)
