"""Defenses and detectors, per image."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import advhub
from advhub.runtime import predict_in_batches
from peers import EPS, Job
from rows import Benchmark, Jobs
from rows.workloads import FASHION_CNN, RESNET, ROW_SUFFIXES, load_workload

PHOTO_COUNT = 16
SMALL_IMAGE_COUNT = 1000
TRANSFORM_ROWS = {
    (RESNET, PHOTO_COUNT): [
        "jpeg",
        "bit-depth",
        "median",
        "gaussian-blur",
        "morphology",
        "rotate",
        "denoise",
    ],
    (FASHION_CNN, SMALL_IMAGE_COUNT): ["median", "gaussian-blur", "denoise"],
}
MODEL_DEFENSE_ROWS = {
    (RESNET, 4): ["resize-pad", "transform-ensemble"],
    (FASHION_CNN, SMALL_IMAGE_COUNT): [
        "resize-pad",
        "transform-ensemble",
        "vote-detector",
        "distance-detector(false_alarms=0.2)",
        "stacked-detector(false_alarms=0.2)",
    ],
}


def list_transform_peers(x: Tensor) -> dict[str, dict[str, Job]]:
    """Return one transform of each family, with the peers' equivalents."""
    import kornia
    from scipy import ndimage
    from skimage import restoration

    from advhub_plugins.art._import import art

    preprocessors = art.defences.preprocessor
    art_options = {"clip_values": (0, 1), "channels_first": True}
    pixels = x.numpy()
    return {
        "jpeg": {"ART": partial(preprocessors.JpegCompression(**art_options), pixels)},
        "bit-depth": {"ART": partial(preprocessors.FeatureSqueezing((0, 1), 4), pixels)},
        "median": {
            "ART": partial(preprocessors.SpatialSmoothing(**art_options), pixels),
            "kornia": partial(kornia.filters.median_blur, x, 3),
        },
        "gaussian-blur": {
            "SciPy": partial(ndimage.gaussian_filter, pixels, 1, axes=(2, 3)),
            "kornia": partial(kornia.filters.gaussian_blur2d, x, 9, (1.0, 1.0)),
        },
        "morphology": {
            "SciPy": partial(ndimage.grey_opening, pixels, (1, 1, 3, 3)),
            "kornia": partial(kornia.morphology.opening, x, torch.ones(3, 3)),
        },
        "rotate": {"kornia": partial(kornia.geometry.rotate, x, torch.tensor(10.0))},
        "denoise": {
            "scikit-image": lambda: [
                restoration.denoise_tv_chambolle(image, 0.05, channel_axis=2)
                for image in pixels.transpose(0, 2, 3, 1)
            ]
        },
    }


def create_transform_jobs(spec: str, network_name: str, image_count: int) -> Jobs:
    x = load_workload(network_name, image_count).x
    return Jobs(partial(advhub.defend(nn.Identity(), spec).transform, x), list_transform_peers(x)[spec])


def create_screening_jobs(spec: str, network_name: str, image_count: int) -> Jobs:
    _, model, x, _ = load_workload(network_name, image_count)
    fitted_model = advhub.defend(model, spec).fit(x[:100], EPS)
    return Jobs(partial(predict_in_batches, lambda batch: fitted_model.screen(batch)[0], x))


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    for rows, create_jobs in (
        (TRANSFORM_ROWS, create_transform_jobs),
        (MODEL_DEFENSE_ROWS, create_screening_jobs),
    ):
        for (network_name, image_count), specs in rows.items():
            size = "224×224" if network_name == RESNET else "28×28"
            for spec in specs:
                name = spec.partition("(")[0]
                yield Benchmark(
                    f"{name}-{ROW_SUFFIXES[network_name]}",
                    f"`{name}`",
                    f"{size if rows is TRANSFORM_ROWS else network_name}, {image_count}",
                    partial(create_jobs, spec, network_name, image_count),
                    image_count,
                )
