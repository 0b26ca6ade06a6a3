"""Clean accuracy decides between the class orders of numeric directories."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import advhub
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.prepare.diagnostic_subject import load_subject
from evaluation_helpers import run_transfer

NUMERIC_ORDER = list(range(12))
TEXT_ORDER = sorted(NUMERIC_ORDER, key=str)


@pytest.fixture(scope="module")
def numeric_directories(tmp_path_factory):
    """Two images in each of the directories 0 to 11. In directory N, pixel N is white."""
    root = tmp_path_factory.mktemp("numeric")
    for number in NUMERIC_ORDER:
        (root / str(number)).mkdir()
        for brightness in (200, 255):
            pixels = np.eye(12, dtype=np.uint8)[number].reshape(3, 4) * np.uint8(brightness)
            Image.fromarray(pixels).save(root / f"{number}/{brightness}.png")
    return root


def create_module(directory_order):
    """Return a module whose output I stands for the directory `directory_order[I]`."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(12, 12, bias=False))
    module[1].weight.data = 5 * torch.eye(12)[directory_order]
    return module


@pytest.mark.parametrize("directory_order", [NUMERIC_ORDER, TEXT_ORDER])
def test_clean_accuracy_selects_the_class_order(numeric_directories, directory_order):
    models = {"a": create_module(directory_order)}
    run = run_transfer(models, numeric_directories, attacks="fgsm")
    assert run.results.clean_accuracy.item() == 1
    assert bool(run.manifest["labeling"]) == (directory_order == TEXT_ORDER)
    subject = load_subject(ExperimentConfig.from_dict({"models": models, "data": numeric_directories}))
    assert subject.images.y.tolist() == run.records.label.tolist()


@pytest.mark.parametrize("directory_orders", [[NUMERIC_ORDER, TEXT_ORDER], [NUMERIC_ORDER[::-1]]])
def test_undecided_class_order_stops_the_run_and_names_both(numeric_directories, directory_orders):
    models = [create_module(order) for order in directory_orders]
    with pytest.raises(advhub.InputError, match=r"(?s)class orders.*classes=.*indices.*%.*text.*%"):
        run_transfer(models, numeric_directories, attacks="fgsm")


def test_stated_class_names_align_models_with_different_orders(numeric_directories):
    models = [
        advhub.load_model(create_module(order), classes=list(map(str, order)))
        for order in (TEXT_ORDER, NUMERIC_ORDER)
    ]
    assert set(run_transfer(models, numeric_directories, attacks="fgsm").results.clean_accuracy) == {1}
