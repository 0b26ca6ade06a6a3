"""Transforms against ART, SciPy and scikit-image."""

import numpy as np
import pytest
from scipy import ndimage

from defense_helpers import apply_defense, make_noise_images

skimage = pytest.importorskip("skimage")


@pytest.fixture(scope="module")
def art_preprocessors():
    pytest.importorskip("art")
    from advhub_plugins.art._import import art

    return art.defences.preprocessor


@pytest.mark.parametrize(
    ("defense", "art_name", "art_options"),
    [
        ("jpeg(quality=40)", "JpegCompression", {"quality": 40, "channels_first": True}),
        *(
            (f"median(size={size})", "SpatialSmoothing", {"window_size": size, "channels_first": True})
            for size in (2, 3, 5, 7, 9)
        ),
        ("bit-depth(bits=3)", "FeatureSqueezing", {"bit_depth": 3}),
    ],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_transform_matches_art(art_preprocessors, defense, art_name, art_options, channel_count):
    x = make_noise_images((3, channel_count, 17, 21))
    expected, _ = getattr(art_preprocessors, art_name)(clip_values=(0, 1), **art_options)(x.numpy())
    np.testing.assert_allclose(apply_defense(defense, x), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(700, 1, 28, 28), (3, 1, 1, 9), (4, 1, 16, 5), (2, 1, 1100, 8)])
def test_jpeg_of_stacked_gray_images_matches_separate_files(art_preprocessors, shape):
    x = make_noise_images(shape)
    expected, _ = art_preprocessors.JpegCompression((0, 1), channels_first=True)(x.numpy())
    np.testing.assert_allclose(apply_defense("jpeg", x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("defense", "reference"),
    [
        ("rotate(degrees=25)", lambda plane: skimage.transform.rotate(plane, 25, order=1, clip=False)),
        (
            "swirl(strength=2)",
            lambda plane: skimage.transform.swirl(
                plane, (10, 8), 2, 17, order=1, mode="constant", clip=False
            ),
        ),
        ("shift(right=0.1, down=-0.2)", lambda plane: ndimage.shift(plane, (-3, 2), order=0)),
        ("flip(direction=both)", np.flip),
        ("gaussian-blur(sigma=1.5)", lambda plane: ndimage.gaussian_filter(plane, 1.5)),
        ("edges", skimage.filters.sobel),
        ("rank(quantile=0.25)", lambda plane: ndimage.rank_filter(plane, 2, 3)),
        ("rank(size=5, quantile=1)", lambda plane: ndimage.maximum_filter(plane, 5)),
        ("morphology(operation=closing)", lambda plane: ndimage.grey_closing(plane, 3)),
        ("morphology(operation=gradient)", lambda plane: ndimage.morphological_gradient(plane, 3)),
    ],
)
def test_transform_matches_scipy_or_scikit_image(defense, reference):
    x = make_noise_images()
    np.testing.assert_allclose(apply_defense(defense, x)[1, 2], reference(x[1, 2].numpy()), atol=1e-4)


@pytest.mark.parametrize(
    "defense",
    [
        "quantise",
        "cartoon(outline=9)",
        "radon",
        "segment",
        "denoise",
        "denoise(method=wavelet)",
        "denoise(method='non-local-means')",
    ],
)
def test_lossy_transform_changes_a_smooth_image_slightly(x, defense):
    assert 0 < (apply_defense(defense, x[:2]) - x[:2]).abs().mean() < 0.08
