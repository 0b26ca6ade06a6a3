import pytest
import torch
import torch.nn.functional as F

import advhub
import toy_models
from advhub.attacks import Iterative
from advhub.models import EvaluationCrop, ModelOutput, ModelWrapper

LOSS_FORMULAS = {
    "logits": lambda a, b, y: F.cross_entropy(0.25 * a + 0.75 * b, y, reduction="none"),
    "probabilities": lambda a, b, y: F.nll_loss(
        (0.25 * a.softmax(1) + 0.75 * b.softmax(1)).log(), y, reduction="none"
    ),
    "losses": lambda a, b, y: (
        0.25 * F.cross_entropy(a, y, reduction="none") + 0.75 * F.cross_entropy(b, y, reduction="none")
    ),
}


class ChannelDetector(ModelWrapper):
    """Rejects images whose mean in one channel is above 0.5."""

    def __init__(self, model, channel):
        super().__init__(model)
        self.has_detector = True
        self.channel = channel

    def screen(self, x, original_size=None):
        return ModelOutput(self.model(x, original_size), 100 * (x[:, self.channel].mean((1, 2)) - 0.5))


@pytest.mark.parametrize("fusion", LOSS_FORMULAS)
@pytest.mark.parametrize("indices", [slice(None), slice(1, 4), slice(3, None, 5), slice(7, 8)])
def test_mixed_ensemble_gradient_equals_the_formula(request, net, fusion, indices):
    pytest.importorskip("tensorflow")
    torch_member = toy_models.make_cnn(1)
    x = toy_models.make_images(12, (21, 27))[indices]  # 21 × 27 leaves slices unaligned
    y = toy_models.predict_labels(net, x)
    gradients = []
    ensemble = advhub.ensemble([torch_member, request.getfixturevalue("keras_classifier")], fusion, [1, 3])
    attack = Iterative(
        steps=1, updates=[lambda gradient, _state: gradients.append(gradient.cpu()) or gradient]
    )
    attack(ensemble, x, y, eps=0.1)
    expected = toy_models.compute_gradient(lambda x: LOSS_FORMULAS[fusion](torch_member(x), net(x), y), x)
    tolerance = 1e-3 if ensemble.device.type == "cpu" else 3e-2  # a GPU proposes in reduced precision
    assert toy_models.compute_relative_error(gradients[0], expected) < tolerance
    if fusion != "losses":
        actual = toy_models.compute_gradient(lambda x: F.cross_entropy(ensemble(x), y, reduction="none"), x)
        assert toy_models.compute_relative_error(actual, expected) < 1e-3


def test_ensemble_members_keep_their_size_and_normalization(net, x):
    small_model = advhub.load_model(net, size=(12, 16), mean=(0.1, 0.2, 0.3), std=0.5)
    resized = F.interpolate(x, (12, 16), mode="bilinear", antialias=True)
    expected = (net(x) + net((resized - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5)) / 2
    assert toy_models.compute_relative_error(advhub.ensemble([net, small_model])(x), expected) < 1e-4


def test_ensemble_cycling_follows_the_weights(net, x, y):
    ensemble = advhub.ensemble([net, toy_models.make_cnn(1)], weights=[3, 1])
    step_models = []
    attack = Iterative(
        steps=8,
        ensemble_mode="cycle",
        updates=[lambda gradient, state: step_models.append(state.model) or gradient],
    )
    attack(ensemble, x, y, eps=0.1)
    assert [step_models.count(member) for _, member in ensemble.members] == [6, 2]


def test_ensemble_returns_the_highest_alarm_of_its_detectors(model, x):
    members = [ChannelDetector(model, 0), model, ChannelDetector(model, 1), ChannelDetector(model, 2)]
    ensemble = advhub.ensemble(members, weights=[1, 1, 1, 0])
    output = ensemble.screen(x)
    assert ensemble.has_detector
    torch.testing.assert_close(output.alarm, 100 * (x[:, :2].mean((2, 3)).amax(1) - 0.5), atol=1e-4, rtol=0)
    torch.testing.assert_close(output.logits, model(x))
    assert not advhub.ensemble([model, model]).has_detector


def test_ensemble_and_wrapper_take_the_crop_that_belongs_to_their_size(net, model):
    crop = EvaluationCrop(fraction=0.875, interpolation="bicubic")
    cropped_model = advhub.load_model(net, size=224, crop=crop)
    wrapper = ChannelDetector(advhub.ensemble([model, cropped_model]), 0)
    assert wrapper.crop == crop
    assert wrapper.crop.get_resize_size(wrapper.size) == (256, 256)
    assert advhub.ensemble([advhub.load_model(net, size=32), cropped_model]).crop is None


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_ensemble_rejects_invalid_weights(model, weights):
    with pytest.raises(advhub.InputError, match=r"[Ww]eight"):
        advhub.ensemble([model, model], weights=weights)


def test_ensemble_rejects_different_classes(net, x):
    with pytest.raises(advhub.InputError, match="has 5, member 2 has 6"):
        advhub.ensemble([net, toy_models.make_cnn(classes=6)])(x)
    with pytest.raises(advhub.InputError, match="class 0 is 'a'"):
        advhub.ensemble([advhub.load_model(net, classes=list(names)) for names in ("abcde", "vwxyz")])
