"""Diagnostics through `advhub.diagnose`, with their attacks. A figure is built, but not rendered."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import advhub
from peers import EPS
from rows import Benchmark, Jobs
from rows.workloads import FASHION_CNN, RESNET, ROW_SUFFIXES, load_workload

# The diagnostic, the network, the number of images and the parameters.
ROWS = [
    ("decision-plane", RESNET, 8, {"points": 7}),
    ("gradient-cosines", RESNET, 4, {}),
    ("influence", RESNET, 8, {}),
    ("decision-plane", FASHION_CNN, 500, {}),
    ("linear-combination", FASHION_CNN, 500, {}),
    ("gradient-cosines", FASHION_CNN, 500, {}),
    ("activation-histograms", FASHION_CNN, 500, {}),
    ("layer-perturbation", FASHION_CNN, 500, {}),
    ("influence", FASHION_CNN, 500, {}),
    ("minimal-rmsd", FASHION_CNN, 100, {}),
    ("member-accuracy", FASHION_CNN, 500, {}),
    ("member-distances", FASHION_CNN, 500, {}),
]


def create_diagnostic_jobs(
    name: str, network_name: str, image_count: int, parameters: dict[str, Any]
) -> Jobs:
    _, model, x, y = load_workload(network_name, image_count)
    models = dict.fromkeys("ab" if name == "gradient-cosines" else "a", model)
    return Jobs(partial(advhub.diagnose, name, models, (x, y), limit=image_count, eps=EPS, **parameters))


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    for name, network_name, image_count, parameters in ROWS:
        yield Benchmark(
            f"{name}-{ROW_SUFFIXES[network_name]}",
            f"`{name}`",
            f"{network_name}, {image_count}",
            partial(create_diagnostic_jobs, name, network_name, image_count, parameters),
        )
