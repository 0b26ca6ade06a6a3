import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("tensorflow")

import advhub
from advhub.models import SurrogateKind, expecting
from advhub_plugins.tensorflow.runtime import keras, tf
from tensorflow_helpers import (
    IMAGE_SHAPE,
    call_directly,
    compute_gradient_directly,
    compute_proposal,
    load_unit_model,
    make_dense_layer,
    make_images,
    make_linear_model,
)
from toy_models import compute_gradient, compute_relative_error

GAIN = 1e4  # every probability is then exactly 0 or 1
softmax = tf.nn.softmax
HEADS = {
    "softmax": softmax,
    "log_softmax": tf.nn.log_softmax,
    "log of softmax": lambda logits: tf.math.log(softmax(logits)),
    "log with epsilon": lambda logits: tf.math.log(tf.clip_by_value(softmax(logits) + 1e-12, 1e-7, 1)),
    "weighted sum": lambda logits: 0.25 * softmax(logits) + softmax(logits) * 3 / 4,
    "mean of a stack": lambda logits: tf.reduce_mean(tf.stack([softmax(logits), softmax(logits)], 1), 1),
    "independent sigmoids": tf.sigmoid,
}


def compute_margin_gradient(model, x):
    with expecting():
        return compute_gradient(lambda x: model(x)[:, :2].diff(), x)


def compute_expected_margin_gradient(classifier, x):
    return compute_gradient_directly(classifier, x, lambda logits: logits[:, 1] - logits[:, 0])


def compute_cosine(actual, expected):
    return float(
        F.cosine_similarity(actual.flatten(1).double(), expected.flatten(1).double(), eps=1e-100).min()
    )


@pytest.mark.parametrize("is_traceable", [True, False])
@pytest.mark.parametrize("head_name", HEADS)
def test_saturated_head_keeps_the_gradient_of_its_logits(head_name, is_traceable):
    classifier = make_linear_model(gain=GAIN)

    def classify_images(images):
        if not is_traceable:
            images.numpy()
        return HEADS[head_name](classifier(images))

    x = make_images()
    actual = compute_margin_gradient(load_unit_model(classify_images), x)
    assert compute_relative_error(actual, compute_expected_margin_gradient(classifier, x)) < 1e-3


@pytest.mark.parametrize("adds_complement", [False, True])
def test_saturated_binary_sigmoid_keeps_the_gradient_of_its_logit(adds_complement):
    classifier = make_linear_model(gain=GAIN, output_count=1)

    def classify_images(images):
        probability = tf.sigmoid(classifier(images))
        return tf.concat([1 - probability, probability], 1) if adds_complement else probability

    x = make_images()
    actual = compute_margin_gradient(load_unit_model(classify_images), x)
    assert (
        compute_relative_error(actual, compute_gradient_directly(classifier, x, lambda logit: logit)) < 1e-3
    )


@pytest.mark.parametrize("batch_size", [None, 5])
def test_saved_model_has_the_real_head_for_predictions_and_logits_for_proposals(tmp_path, batch_size):
    keras.utils.set_random_seed(0)
    convolutions = [keras.layers.Conv2D(4, 1, activation="silu"), keras.layers.Conv2D(4, 1, groups=2)]
    classifier = keras.Sequential(
        [
            keras.Input(IMAGE_SHAPE),
            *convolutions,
            keras.layers.Flatten(),
            keras.layers.Dense(4),
            keras.layers.Rescaling(GAIN),
        ]
    )
    keras_model = keras.Sequential([keras.Input(IMAGE_SHAPE), classifier, keras.layers.Softmax()])
    signature = [tf.TensorSpec((batch_size, *IMAGE_SHAPE))]
    keras_model.export(tmp_path, verbose=False, input_signature=signature)
    model = load_unit_model(str(tmp_path), trusted=True)
    x = make_images()
    torch.testing.assert_close(model(x).exp(), call_directly(keras_model, x), atol=1e-3, rtol=0)
    assert compute_relative_error(compute_proposal(model, x), call_directly(classifier, x)) < 1e-4
    expected = compute_expected_margin_gradient(classifier, x)
    assert compute_relative_error(compute_margin_gradient(model, x), expected) < 1e-3


def test_saved_model_keeps_a_straight_through_estimator(tmp_path):
    @tf.custom_gradient
    def quantize_images(images):
        return tf.round(images * 255) / 255, lambda gradient: gradient

    classifier = make_linear_model(gain=GAIN)
    layers = [
        keras.Input(IMAGE_SHAPE),
        keras.layers.Lambda(quantize_images),
        classifier,
        keras.layers.Softmax(),
    ]
    keras.Sequential(layers).export(tmp_path, verbose=False)
    x = make_images()
    actual = compute_margin_gradient(load_unit_model(str(tmp_path), trusted=True), x)
    assert compute_relative_error(actual, compute_expected_margin_gradient(classifier, x)) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_bfloat16_softmax_is_read_as_probabilities(seed):
    keras_model = make_linear_model(seed=seed, activation="softmax", dtype="mixed_bfloat16")
    x = make_images()
    model = load_unit_model(keras_model)
    for logits in (model(x), compute_proposal(model, x)):
        torch.testing.assert_close(logits.softmax(1), call_directly(keras_model, x), atol=2e-2, rtol=0)


@pytest.mark.parametrize("is_traceable", [True, False])
def test_float16_gradient_does_not_underflow(is_traceable):
    classifier = make_linear_model(gain=20, dtype="mixed_float16")
    model = load_unit_model(
        lambda images: classifier(images if is_traceable else images + 0 * images.numpy())
    )
    reference = make_linear_model(gain=20)
    x = make_images()
    weights = torch.logspace(0, -30, len(x))[:, None]  # as cross-entropy weights confident images
    with expecting():
        actual = compute_gradient(lambda x: model(x)[:, :2].diff() * weights, x)
    expected = compute_expected_margin_gradient(reference, x)
    assert compute_relative_error(actual / weights[..., None, None], expected) < 1e-2


def test_tap_edits_a_mixed_precision_layer():
    keras_model = make_linear_model(dtype="mixed_float16", name="dense")
    x = make_images()
    with expecting():
        _, (features,) = load_unit_model(keras_model).tap(
            x, ["dense"], {"dense": (torch.full((1, 4), 2.0), torch.ones(1, 4))}
        )
    torch.testing.assert_close(features, call_directly(keras_model, x) * 2 + 1, atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    "head",
    [
        lambda logits: softmax(softmax(logits) * 10),
        lambda logits: softmax(logits) * 100,
        lambda logits: softmax(logits) @ tf.eye(4),
    ],
)
def test_tempered_surrogate_breaks_a_head_without_recoverable_logits(head):
    classifier = make_linear_model(gain=GAIN)
    model = load_unit_model(lambda images: head(classifier(images)))
    x = make_images()
    y = model(x).argmax(1)
    surrogate = model.get_surrogates(x)[SurrogateKind.TEMPERED]
    assert torch.equal(surrogate(x).argmax(1), y)
    x_adv = advhub.attack("bim")(surrogate, x, y, eps=0.2)
    assert (model(x_adv).argmax(1) != y).all()


@pytest.mark.parametrize(
    "mask_gradient",
    [
        lambda images: tf.round(images * 255) / 255,
        lambda images: tf.cast(tf.cast(images * 255, tf.uint8), tf.float32) / 255,
        tf.function(lambda images: tf.stop_gradient(images)),
    ],
)
def test_straight_through_surrogate_has_the_unmasked_gradient(mask_gradient):
    classifier = make_linear_model()
    model = load_unit_model(lambda images: classifier(mask_gradient(images)))
    x = make_images()
    surrogate = model.get_surrogates(x)[SurrogateKind.UNMASKED]
    torch.testing.assert_close(surrogate(x), model(x), atol=1e-4, rtol=0)
    expected = compute_expected_margin_gradient(classifier, x)
    assert compute_relative_error(compute_margin_gradient(surrogate, x), expected) < 1e-4


class PurifiedClassifier(keras.Model):
    """Rescales bytes, quantizes them in NumPy, and calls an inner classifier."""

    def __init__(self):
        super().__init__()
        self.classifier = keras.Sequential(
            [keras.Input(IMAGE_SHAPE), keras.layers.Flatten(), make_dense_layer()], name="inner"
        )
        self.built = True

    def call(self, images):
        return self.classifier(tf.constant(np.round(images.numpy() / 4) * 4 / 255))


def test_inner_model_is_a_surrogate_with_the_outer_preprocessing():
    keras_model = PurifiedClassifier()
    x = make_images()
    ((name, surrogate),) = advhub.load_model(keras_model, input_range=(0, 255)).get_surrogates(x).items()
    assert name == f"{SurrogateKind.SUBMODULE} inner"
    assert compute_relative_error(surrogate(x), call_directly(keras_model.classifier, x)) < 0.05
    expected = compute_expected_margin_gradient(keras_model.classifier, x)
    assert compute_cosine(compute_margin_gradient(surrogate, x), expected) > 0.999


def test_model_with_a_sound_gradient_has_no_surrogate():
    layers = [
        keras.Input(IMAGE_SHAPE),
        keras.layers.Rescaling(2, -0.5),
        make_linear_model(),
        keras.layers.Softmax(),
    ]
    assert not load_unit_model(keras.Sequential(layers)).get_surrogates(make_images())


class AntiAdversary(keras.Model):
    """Moves each image away from the decision boundary before classifying it."""

    def __init__(self):
        super().__init__()
        self.classifier = make_linear_model()
        self.built = True

    def call(self, images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            confidence = tf.reduce_max(tf.nn.log_softmax(self.classifier(images)), 1)
        return self.classifier(images + 0.1 * tf.sign(tape.gradient(confidence, images)))


def test_inner_model_of_an_anti_adversary_is_a_surrogate():
    keras_model = AntiAdversary()
    x = make_images()
    surrogates = load_unit_model(keras_model).get_surrogates(x)
    surrogate = surrogates[f"{SurrogateKind.SUBMODULE} {keras_model.classifier.name}"]
    torch.testing.assert_close(surrogate(x), call_directly(keras_model.classifier, x))


def test_random_graph_with_a_saturated_head_has_a_tempered_surrogate():
    classifier = make_linear_model(gain=100, activation="softmax")
    function = tf.function(lambda images: classifier(images + tf.random.normal(tf.shape(images), stddev=0.1)))
    x = make_images()
    model = load_unit_model(function)
    gradients = [compute_margin_gradient(item, x) for item in (model, *model.get_surrogates(x).values())]
    assert any(gradient.flatten(1).any(1).all() for gradient in gradients)
