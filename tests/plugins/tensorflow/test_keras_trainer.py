import numpy as np
import pytest
import torch

import advhub
from advhub import InputError
from training_helpers import EPS, QUIET, make_keras_equivalent, make_linear_network, make_task

pytest.importorskip("tensorflow")
from advhub_plugins.tensorflow.model_copy import copy_keras_model
from advhub_plugins.tensorflow.runtime import keras, tf

X, Y = make_task(128)
SHORT = QUIET | {"epochs": 2, "batch_size": 32, "audit_count": 0}


@pytest.mark.parametrize(
    ("activation", "settings"),
    [
        (None, {"method": "pgd-at"}),
        ("softmax", {"method": "trades(steps=2)", "optimizer": "sgd", "weight_decay": 0.1}),
    ],
)
def test_keras_and_pytorch_models_reach_the_same_function(activation, settings):
    network = make_linear_network()
    keras_classifier = make_keras_equivalent(network, activation)
    initial_weights = keras_classifier.get_weights()
    expected = advhub.train_model(network, (X, Y), **SHORT | settings)
    trained = advhub.train_model(keras_classifier, (X, Y), input_range=(0, 255), **SHORT | settings)
    assert isinstance(trained, keras.Model)
    np.testing.assert_equal(keras_classifier.get_weights(), initial_weights)
    change = expected[1].weight.detach().cpu().numpy().T - initial_weights[0]
    error = np.linalg.norm(trained.get_weights()[0] - initial_weights[0] - change)
    assert error < 0.01 * np.linalg.norm(change)


def test_a_keras_training_resumes_and_saves_a_keras_file(tmp_path, monkeypatch):
    layers = keras.layers
    middle = [layers.Conv2D(2, 3), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *middle, layers.Flatten(), layers.Dense(1, "sigmoid")])
    settings = SHORT | {"input_range": (0, 1), "method": "fast-at", "validation_count": 0}
    expected = advhub.train_model(model, (X, Y), **settings)
    assert not np.array_equal(expected.layers[1].moving_mean, model.layers[1].moving_mean)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("advhub.training.learning_curve.write_table", interrupt)
        with pytest.raises(KeyboardInterrupt):
            advhub.train_model(model, (X, Y), out=tmp_path, **settings)
    advhub.train_model(model, (X, Y), out=tmp_path, **settings)
    np.testing.assert_equal(
        keras.models.load_model(tmp_path / "model.keras").get_weights(), expected.get_weights()
    )


def test_the_one_call_loss_has_the_gradient_of_the_pytorch_model():
    network = make_linear_network()
    keras_classifier = make_keras_equivalent(network, "softmax")
    expected = advhub.AdversarialLoss(network, eps=EPS)(X, Y)
    expected.backward()
    compute_loss = advhub.AdversarialLoss(keras_classifier, eps=EPS, input_range=(0, 255))
    batch = tf.constant(X.permute(0, 2, 3, 1).numpy()), tf.constant(Y.numpy())
    with tf.GradientTape() as tape:
        loss = 2 * compute_loss(*batch)
    gradient = tape.gradient(loss, keras_classifier.trainable_variables)[0]
    assert float(loss) == pytest.approx(2 * expected.item(), rel=1e-5)
    torch.testing.assert_close(torch.tensor(gradient.numpy()).T, 2 * network[1].weight.grad)
    with pytest.raises(InputError, match="eagerly"):
        tf.function(compute_loss, autograph=False)(*batch)


class _Scale(keras.layers.Layer):
    def build(self, input_shape):
        self.factor = self.add_weight(shape=(), initializer="random_normal")

    def call(self, x):
        return x * self.factor


class _SubclassedModel(keras.Model):
    def __init__(self, class_count, **options):
        super().__init__(**options)
        self.head = keras.layers.Dense(class_count)

    def call(self, x):
        return self.head(keras.ops.reshape(x, (-1, 16)))


class _ConfigurableModel(_SubclassedModel):
    def get_config(self):
        return {"class_count": self.head.units}


def _square(x):
    return x * x


def test_a_model_without_a_config_is_refused():
    model = _SubclassedModel(2)
    model(X.numpy())
    with pytest.raises(InputError, match="get_config"):
        advhub.train_model(model, (X, Y), input_range=(0, 1), **SHORT)


def _make_functional_model():
    inner = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(2, 3), _Scale()], trainable=False)
    inputs = keras.Input((4, 4, 1))
    features = inner(keras.layers.Lambda(lambda x: 2 * x)(inputs), training=False)
    return keras.Model(inputs, keras.layers.Dense(2, _square)(keras.layers.Flatten()(features)))


@pytest.mark.parametrize("make_model", [_make_functional_model, lambda: _ConfigurableModel(2)])
def test_a_copy_computes_the_same_and_shares_no_variable(make_model):
    model = make_model()
    x = X.permute(0, 2, 3, 1).numpy()
    expected = model(x).numpy()
    copied_model = copy_keras_model(model)
    np.testing.assert_array_equal(copied_model(x), expected)
    assert len(copied_model.trainable_weights) == len(model.trainable_weights)
    for weight in copied_model.weights:
        weight.assign(weight + 1)
    np.testing.assert_array_equal(model(x), expected)
