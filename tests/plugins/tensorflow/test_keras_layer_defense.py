import pytest
import torch

pytest.importorskip("tensorflow")

import advhub
from advhub_plugins.tensorflow.keras_layer_defense import from_layer
from advhub_plugins.tensorflow.runtime import keras
from tensorflow_helpers import call_directly, make_images

layers = keras.layers


def apply_to_bytes(layer, x):
    return call_directly(lambda images: layer(images, training=True), x * 255).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RandomBrightness", {"factor": (0.1, 0.1)}),
        ("RandomPosterization", {"factor": (4, 4)}),
        ("AutoContrast", {}),
        ("Equalization", {}),
        ("Solarization", {}),
    ],
)
def test_layer_receives_pixels_in_its_value_range(name, settings):
    layer = getattr(layers, name)(**settings)
    x = make_images(2)
    for defense in (from_layer(name, **settings), from_layer(layer)):
        torch.testing.assert_close(defense(x), apply_to_bytes(layer, x))


@pytest.mark.parametrize(
    "make_stages",
    [
        lambda: [layers.AutoContrast()],
        lambda: [layers.AutoContrast(value_range=(-1, 1))],
        lambda: [layers.Rescaling(255), layers.AutoContrast(), layers.Rescaling(1 / 255)],
        lambda: [layers.Rescaling(1 / 255), layers.AutoContrast(value_range=(0, 1))],
    ],
)
def test_pipeline_range_is_inferred_through_rescaling(make_stages):
    x = make_images(2)
    actual = from_layer(keras.Sequential(make_stages()))(x)
    torch.testing.assert_close(actual, apply_to_bytes(layers.AutoContrast(), x))


def test_input_range_overrides_the_default():
    x = make_images(2)
    torch.testing.assert_close(from_layer("Rescaling", scale=1, offset=0.1)(x), x + 0.1)
    torch.testing.assert_close(from_layer("Rescaling", input_range=(0, 255), scale=1, offset=51)(x), x + 0.2)


def test_conflicting_value_ranges_are_rejected():
    pipeline = keras.Sequential([layers.AutoContrast(), layers.AutoContrast(value_range=(0, 1))])
    with pytest.raises(advhub.InputError, match="different pixel ranges"):
        from_layer(pipeline)


@pytest.mark.parametrize(("name", "setting"), [("GaussianNoise", "stddev"), ("RandomBrightness", "factor")])
def test_fingerprint_depends_on_the_settings_only(model, name, setting):
    x = make_images(2)
    first, second, third = (
        advhub.defend(model, "keras-layer", layer=name, **{setting: value}) for value in (0.1, 0.1, 0.2)
    )
    first(x)
    fingerprints = [defended.compute_fingerprint(x.shape[1:]) for defended in (first, second, third)]
    assert None not in fingerprints
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
