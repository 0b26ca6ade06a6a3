"""The stages of a run other than its attack: reading, loading, predicting and the report."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
import timm
import torch
from torchvision import datasets, transforms

import advhub
from advhub.data import open_data
from advhub.evaluation.prepare.cropping import CenterCrop
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.evaluation.validator import predict_top_k
from common import load_sample_photos
from peers import EPS, create_art_classifier
from rows import Benchmark, Jobs
from rows.workloads import (
    FASHION_CNN,
    RESNET,
    RESNET_WEIGHTS,
    ROW_SUFFIXES,
    create_temporary_directory,
    get_photo_directory,
    load_workload,
)

PHOTO_COUNT = 48
SMALL_IMAGE_COUNT = 10_000


def create_reading_jobs() -> Jobs:
    """Both sides apply ResNet-18's evaluation crop, as a run does by default."""
    directory = get_photo_directory(PHOTO_COUNT)
    crop = CenterCrop.from_model(advhub.load_model(f"timm:{RESNET_WEIGHTS}"), (224, 224))
    resize = transforms.Resize(crop.resize_size[0], transforms.InterpolationMode(crop.interpolation))
    transform = transforms.Compose([resize, transforms.CenterCrop(224), transforms.PILToTensor()])
    return Jobs(
        lambda: ImageCache(open_data(directory), PHOTO_COUNT, (224, 224), resize=crop),
        {"torchvision": lambda: list(datasets.ImageFolder(directory, transform))},
    )


def create_loading_jobs() -> Jobs:
    x = load_sample_photos(1)
    return Jobs(
        torch.no_grad()(lambda: advhub.load_model(f"timm:{RESNET_WEIGHTS}")(x)),
        {"timm": torch.no_grad()(lambda: timm.create_model(RESNET_WEIGHTS, pretrained=True).eval()(x))},
    )


def create_prediction_jobs(network_name: str, image_count: int) -> Jobs:
    network, model, x, _ = load_workload(network_name, image_count)
    peers = {
        "ART": partial(create_art_classifier(network, x).predict, x.numpy()),
        "a torch loop": torch.no_grad()(lambda: list(map(network, x.split(128)))),
    }
    return Jobs(partial(predict_top_k, model, x, 1), peers)


def create_report_jobs() -> Jobs:
    from advhub.report.html import write_report

    _, model, x, y = load_workload(FASHION_CNN, SMALL_IMAGE_COUNT)
    directory = create_temporary_directory()
    run = advhub.transfer({"a": model}, (x, y), attacks="fgsm", eps=EPS, progress=False, out=directory)
    peers = {"pandas reading its records": partial(pd.read_csv, directory / "records.csv")}
    return Jobs(partial(write_report, run), peers)


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    yield Benchmark("reading", "Reading photos", f"640×480, {PHOTO_COUNT}", create_reading_jobs, PHOTO_COUNT)
    yield Benchmark("loading", "Loading, and a first answer", RESNET, create_loading_jobs)
    for network_name, image_count in ((RESNET, 16), (FASHION_CNN, SMALL_IMAGE_COUNT)):
        yield Benchmark(
            f"predicting-{ROW_SUFFIXES[network_name]}",
            "Predicting",
            f"{network_name}, {image_count}",
            partial(create_prediction_jobs, network_name, image_count),
            image_count,
        )
    yield Benchmark("report", "The report", f"{FASHION_CNN}, {SMALL_IMAGE_COUNT}", create_report_jobs)
