"""Networks, photos, timers and table output for the benchmarks."""

import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from advhub.data import open_data
from advhub.models import resize_images

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # for fashion.py
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # otherwise Foolbox requires a git executable


class NormalizedNetwork(nn.Module):
    """A timm model that takes pixels in [0, 1], as the peers require."""

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        self.backbone = timm.create_model(name, pretrained=pretrained)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.backbone.pretrained_cfg[key]).view(3, 1, 1))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone((x - self.mean) / self.std)


def load_photos(
    directory: str, labels: str | None, start: int, count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return images at 224×224 on the 8-bit grid, their labels and their targets."""
    dataset = open_data(directory, labels)
    indices = range(len(dataset.names))[start : start + count]
    x = torch.cat([resize_images(dataset.read(index)[None].float(), (224, 224)) for index in indices])
    y, targets = (
        classes and torch.tensor([int(classes[index]) for index in indices])
        for classes in (dataset.labels, dataset.targets)
    )
    return x.round() / 255, y, targets


def _iterate_sample_photos(count: int) -> Iterator[tuple[Image.Image, str]]:
    """Yield Foolbox's twenty labelled photos, with one more border pixel removed in each repetition."""
    paths = sorted((Path(find_spec("foolbox").origin).parent / "data").glob("imagenet_*_*.*"))
    for index in range(count):
        repetition, path_index = divmod(index, len(paths))
        path = paths[path_index]
        yield ImageOps.crop(Image.open(path).convert("RGB"), repetition), path.stem.rpartition("_")[2]


def write_photos(directory: Path, count: int) -> Path:
    for index, (photo, label) in enumerate(_iterate_sample_photos(count)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        photo.resize((640, 480)).save(directory / f"{label}/{index}.jpg", quality=90)
    return directory


def load_sample_photos(count: int) -> Tensor:
    pixels = np.stack([photo.resize((224, 224)) for photo, _ in _iterate_sample_photos(count)])
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 255


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the result of the call, and its wall-clock seconds."""
    start_time = time.perf_counter()
    return function(*arguments), time.perf_counter() - start_time


def print_environment(*packages: str) -> None:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.processor())
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{cpu}, {torch.get_num_threads()} threads; {versions}\n")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(*cells: object) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
