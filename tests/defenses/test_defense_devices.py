"""Defenses on the meta device, where both a CPU tensor and a read on the host fail."""

import pytest
import torch

import advhub
from advhub.models import Model
from advhub.runtime import compute_input_gradient, expecting


class MetaModel(Model):
    device = torch.device("meta")

    def forward(self, x, original_size=None):
        return x.mean((2, 3)) @ torch.ones(3, 5, device="meta")


@pytest.mark.parametrize(
    "defense",
    [
        "resize-pad(draws=2, flip=true)",
        "median(size=5)+gaussian-blur+bit-depth",
        "transform-ensemble(strategy=random, transforms=('rotate', 'noise'))",
        "vote-detector(transforms=('flip', 'edges'))",
    ],
)
def test_attack_step_through_a_defense_stays_on_the_device(x, defense):
    model = advhub.defend(MetaModel(), defense)
    with expecting():
        gradient = compute_input_gradient(
            x[:2].to("meta"), lambda leaf: sum(map(torch.sum, model.screen(leaf)))
        )
    assert gradient.is_meta
    assert gradient.shape == x[:2].shape
