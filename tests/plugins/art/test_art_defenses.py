"""ART's preprocessors and postprocessors as defenses."""

import pytest
import torch

import advhub
from advhub.registry import get_registry
from library_helpers import IGNORE_LIBRARY_WARNINGS, list_concrete_subclasses

art = pytest.importorskip("advhub_plugins.art._import", exc_type=ImportError).art
pytestmark = IGNORE_LIBRARY_WARNINGS


def test_art_catalog_lists_every_defense():
    components = get_registry().list_components("defenses")
    listed = {component.entry.variant for component in components if component.plugin == "art"}
    preprocessors = list_concrete_subclasses(
        art.defences.preprocessor, art.defences.preprocessor.Preprocessor
    )
    postprocessors = list_concrete_subclasses(
        art.defences.postprocessor, art.defences.postprocessor.Postprocessor
    )
    assert listed == preprocessors | postprocessors


def test_art_preprocessor_receives_channels_last(net, x):
    expected = art.defences.preprocessor.SpatialSmoothing(channels_first=True)(x.numpy())[0]
    assert torch.equal(advhub.defend(net, "art:SpatialSmoothing").transform(x), torch.tensor(expected))


def test_high_confidence_rejects_the_rows_that_it_zeroes(net, x):
    alarm = advhub.defend(net, "art:HighConfidence(cutoff=0.6)").screen(x).alarm
    assert (alarm > 0).tolist() == (net(x).softmax(1).amax(1) < 0.6).tolist()
    assert 0 < (alarm > 0).sum() < len(x)
