"""The networks and images that the rows share. Each is loaded once in a process."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from torch import Tensor, nn

import advhub
from advhub.models import Model
from advhub.runtime import predict_in_batches
from common import NormalizedNetwork, load_sample_photos, write_photos

RESNET = "ResNet-18"
FASHION_CNN = "Fashion CNN"
RESNET_WEIGHTS = "resnet18.a1_in1k"
ROW_SUFFIXES = {RESNET: "resnet18", FASHION_CNN: "fashion"}


class Workload(NamedTuple):
    """A network, the same as advhub's model, and images with their predicted classes."""

    network: nn.Module
    model: Model
    x: Tensor
    y: Tensor


@cache
def _load_network(name: str) -> tuple[nn.Module, Model]:
    import fashion

    network = NormalizedNetwork(RESNET_WEIGHTS) if name == RESNET else fashion.trained("plain")
    return network, advhub.load_model(network, device="cpu")


@cache
def load_workload(name: str, image_count: int) -> Workload:
    """Load `RESNET` with photos, or `FASHION_CNN` with Fashion-MNIST test images."""
    import fashion

    network, model = _load_network(name)
    x = load_sample_photos(image_count) if name == RESNET else fashion.load("t10k")[0][:image_count].clone()
    return Workload(network, model, x, predict_in_batches(model, x).argmax(1))


@cache
def _get_temporary_root() -> TemporaryDirectory:
    return TemporaryDirectory(prefix="advhub-speed-")


def create_temporary_directory() -> Path:
    """Create an empty directory, which is removed when the process exits."""
    return Path(mkdtemp(dir=_get_temporary_root().name))


@cache
def get_photo_directory(photo_count: int) -> Path:
    """Return a directory of 640×480 JPEG files, with a subdirectory for each class."""
    return write_photos(create_temporary_directory(), photo_count)
