import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

pytest.importorskip("tensorflow")

import advhub
import toy_models
from advhub.models import expecting
from advhub_plugins.tensorflow.runtime import keras, tf
from tensorflow_helpers import (
    CLASS_COUNT,
    IMAGE_SHAPE,
    call_directly,
    compute_proposal,
    load_unit_model,
    make_images,
    make_linear_model,
)
from toy_models import compute_gradient, compute_relative_error


class Gain(keras.layers.Layer):
    def __init__(self, gain=1.0, **settings):
        super().__init__(**settings)
        self.gain = gain
        self.offsets = np.zeros(CLASS_COUNT, np.float32)

    def call(self, logits):
        return logits * self.gain + self.offsets


class EditedClassifier(keras.Model):
    """A linear classifier with a function before it and another after it."""

    def __init__(self, edit_images, edit_logits, seed):
        super().__init__()
        self.edit_images = edit_images
        self.edit_logits = edit_logits
        self.classifier = make_linear_model(Gain(name="gain"), seed=seed)
        self.built = True

    def call(self, images):
        return self.edit_logits(self.classifier(self.edit_images(images)))


def mirror_bright_images(images):
    return tf.stack([image[:, ::-1] if tf.reduce_mean(image) > 0.5 else image for image in images])


def zero_first_probability_in_place(logits):
    probabilities = tf.nn.softmax(logits).numpy()
    probabilities[:, 0] = 0
    return tf.nn.softmax(logits) * tf.constant(probabilities > 0, tf.float32)


IMAGE_EDITS = [
    lambda images: images,
    mirror_bright_images,
    lambda images: images if images.shape[0] is None else images[:, ::-1],
    lambda images: 1 - images if tf.executing_eagerly() else images,
    lambda images: tf.where(tf.reduce_mean(images, (1, 2, 3), keepdims=True) > 0.5, images, 1 - images),
]
LOGIT_EDITS = [
    lambda logits: logits,
    tf.nn.softmax,
    zero_first_probability_in_place,
    lambda logits: tf.nn.softmax(logits) * [0.01, 1, 3, 1],
    lambda logits: tf.math.log(tf.nn.softmax(logits * 100)),
    lambda logits: tf.sigmoid(logits * 100),  # several classes tie at exactly 1
]


def run_and_collect_images(model, x, y):
    """Return a run's records, and the adversarial images that it scored."""
    batches = []

    def attack_and_record(model, x, y, eps, **_):
        batches.append(advhub.attack("bim", steps=2)(model, x, y, eps=eps))
        return batches[-1]

    run = advhub.transfer(
        {"m": model}, (x, y), attacks=attack_and_record, eps=8 / 255, progress=False, check_accuracy=False
    )
    assert not run.errors
    return run.records, (torch.cat(batches).cpu() * 255).round() / 255


@pytest.mark.parametrize("seed", range(6))
def test_reported_predictions_equal_a_plain_loop(seed):
    generator = random.Random(seed)
    keras_model = EditedClassifier(IMAGE_EDITS[seed % len(IMAGE_EDITS)], LOGIT_EDITS[seed], seed)
    model = load_unit_model(keras_model)
    x = make_images(seed=seed)
    for _ in range(2):
        y = call_directly(keras_model, x).argmax(1)
        records, x_adv = run_and_collect_images(model, x, y)
        assert records.clean_prediction.tolist() == y.tolist()
        assert records.prediction.tolist() == call_directly(keras_model, x_adv).argmax(1).tolist()
        keras_model.classifier.get_layer("gain").gain = generator.uniform(-2, -1)
        keras_model.edit_images = generator.choice(IMAGE_EDITS)


@pytest.mark.parametrize("generator_type", ["python", "numpy", "private", "counter"])
def test_python_level_choice_is_not_frozen(generator_type):
    private_generator = np.random.default_rng(0)
    calls = []
    choose_sign = {
        "python": lambda: random.choice([-1, 1]),
        "numpy": lambda: np.random.choice([-1, 1]),  # noqa: NPY002
        "private": lambda: private_generator.choice([-1, 1]),
        "counter": lambda: calls.append(0) or (-1) ** len(calls),
    }[generator_type]
    classifier = make_linear_model()
    model = load_unit_model(lambda images: classifier(images) * float(choose_sign()))
    x = make_images()
    expected = call_directly(classifier, x)
    for scope in (nullcontext, expecting):
        with scope(), advhub.seeding.fork_seeded_rng(0):
            signs = {round(float((model(x) / expected).median())) for _ in range(14)}
        assert signs == {-1, 1}


def test_random_model_predictions_equal_a_plain_loop_with_the_same_seed():
    keras_model = EditedClassifier(lambda images: images[:, :: random.choice([-1, 1])], tf.nn.softmax, 0)
    model = load_unit_model(keras_model)
    x = make_images()
    assert model.is_random(x)
    predictions = []
    for predict in (model, lambda x: call_directly(keras_model, x)):
        with advhub.seeding.fork_seeded_rng(0):
            predictions.append([predict(x).argmax(1).tolist() for _ in range(8)])
    assert predictions[0] == predictions[1]


@pytest.mark.parametrize(
    "edit_images",
    [*IMAGE_EDITS[1:4], lambda images: 1 - images if images.shape[0] == 5 else images],
)
def test_proposals_follow_value_and_shape_branches(edit_images):
    keras_model = EditedClassifier(edit_images, LOGIT_EDITS[0], 0)
    model = load_unit_model(keras_model)
    with expecting():
        for x in (make_images(3), make_images(5), make_images(3, seed=1)):
            torch.testing.assert_close(model(x), call_directly(keras_model, x), atol=1e-4, rtol=0)


def test_changes_after_loading_take_effect_on_the_next_call():
    keras_model = make_linear_model(Gain())
    dense_layer, gain_layer = keras_model.layers[-2:]
    model = load_unit_model(keras_model)
    x = make_images()
    changes = [
        lambda: None,
        lambda: setattr(gain_layer, "gain", 1.0001),  # too small for a comparison of outputs to notice
        lambda: gain_layer.offsets.fill(2e-4),
        lambda: dense_layer.bias.assign_add(np.arange(CLASS_COUNT)),
        lambda: setattr(dense_layer, "activation", keras.activations.relu),
    ]
    fingerprints = set()
    for apply_change in changes:
        apply_change()
        fingerprints.add(model.compute_fingerprint(x.shape[1:]))
        for actual in (model(x), compute_proposal(model, x)):
            torch.testing.assert_close(actual, call_directly(keras_model, x), atol=2e-5, rtol=0)
    assert len(fingerprints - {None}) == len(changes)
    with expecting():
        model(x)
        gain_layer.gain = -1.0
        torch.testing.assert_close(model(x), call_directly(keras_model, x), atol=2e-5, rtol=0)


def test_trace_is_reused_while_only_weights_change(monkeypatch):
    keras_model = make_linear_model(Gain())
    model = load_unit_model(keras_model)
    x = make_images()
    compute_proposal(model, x)
    keras_model.layers[1].bias.assign_add(np.ones(CLASS_COUNT))
    traced_functions = []
    monkeypatch.setattr(tf, "function", lambda function, **_: traced_functions.append(function))
    with expecting():
        logits = model(x.clone().requires_grad_())
        assert model.network.proposal_runner.uses_graphs
    assert not traced_functions
    torch.testing.assert_close(logits.detach(), call_directly(keras_model, x), atol=1e-4, rtol=0)


def test_fingerprint_is_stable_across_loads_and_calls(tmp_path):
    inputs = keras.Input(IMAGE_SHAPE)
    features = keras.layers.Dropout(0.5)(keras.layers.RandomFlip()(inputs) * 2)
    keras.Model(inputs, make_linear_model()(features)).save(tmp_path / "model.keras")
    first, second = (load_unit_model(str(tmp_path / "model.keras")) for _ in range(2))
    compute_proposal(first, make_images())
    assert first.compute_fingerprint(()) == second.compute_fingerprint(()) is not None


def test_fingerprint_covers_topology_code_closures_and_files(tmp_path):
    path = tmp_path / "gain.txt"
    path.write_text("1")
    variable = tf.Variable(1.0)
    classifier = make_linear_model()
    inputs = keras.Input(IMAGE_SHAPE)
    logits = classifier(inputs)
    sources = [
        keras.Model(inputs, logits - keras.ops.tanh(logits)),
        keras.Model(inputs, keras.ops.tanh(logits) - logits),
        make_linear_model(keras.layers.Lambda(lambda logits: logits + 1)),
        make_linear_model(keras.layers.Lambda(lambda logits: logits + 2)),
        tf.function(lambda images: classifier(images) * variable),
        lambda images: classifier(images) * float(path.read_text()),
    ]
    models = list(map(load_unit_model, sources))
    fingerprints = [model.compute_fingerprint(()) for model in models]
    variable.assign(2.0)
    path.write_text("2")
    fingerprints += [model.compute_fingerprint(()) for model in models[-2:]]
    assert len(set(fingerprints) - {None}) == len(fingerprints)


def test_fingerprint_is_none_for_opaque_state():
    gains = (1.0 for _ in range(100))
    classifier = make_linear_model()
    assert load_unit_model(lambda images: classifier(images) * next(gains)).compute_fingerprint(()) is None


@pytest.mark.parametrize("scope", [nullcontext, expecting])
def test_keras_model_equals_its_torch_equivalent_at_any_size(net, keras_classifier, scope):
    with scope():
        for x in (toy_models.make_images(3, (20, 28)), toy_models.make_images(5, (33, 17))[1:]):
            assert compute_relative_error(keras_classifier(x), net(x)) < 1e-4
            actual = compute_gradient(lambda x: keras_classifier(x).sin(), x)
            assert compute_relative_error(actual, compute_gradient(lambda x: net(x).sin(), x)) < 1e-3


def test_input_range_is_required():
    with pytest.raises(advhub.InputError, match="input_range"):
        advhub.load_model(make_linear_model())


def test_integer_input_receives_the_exact_pixels():
    inputs = keras.Input(IMAGE_SHAPE, dtype="uint8")
    keras_model = keras.Model(inputs, make_linear_model()(keras.ops.cast(inputs, "float32") / 255))
    x = make_images()
    actual = advhub.load_model(keras_model, input_range=(0, 255))(x - 1e-6)
    torch.testing.assert_close(actual, call_directly(keras_model, (x * 255).round().byte()))


@pytest.mark.parametrize("scope", [nullcontext, expecting])
def test_tap_equals_that_of_the_torch_equivalent(model, keras_classifier, x, scope):
    edit = (torch.rand(1, 8, 1, 1), torch.rand(4, 8, 10, 14))
    results = []
    for classifier, name in ((model, "3"), (keras_classifier, "middle")):
        assert (name, (8, 10, 14), False) in classifier.layers(x)
        leaf = x[:4].clone().requires_grad_()
        with scope():
            logits, (features,) = classifier.tap(leaf, [name], {name: edit})
        results.append([logits, features, *torch.autograd.grad(logits.square().sum() + features.sum(), leaf)])
    assert max(map(compute_relative_error, *results)) < 1e-3


def test_output_key_selects_one_of_several_outputs():
    inputs = keras.Input(IMAGE_SHAPE)
    heads = [make_linear_model(seed=seed) for seed in range(2)]
    keras_model = keras.Model(inputs, [head(inputs) for head in heads])
    x = make_images()
    with pytest.raises(advhub.InputError, match="output_key="):
        load_unit_model(keras_model)(x)
    torch.testing.assert_close(load_unit_model(keras_model, output_key=1)(x), call_directly(heads[1], x))
