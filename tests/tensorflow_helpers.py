"""Small Keras classifiers, and calls of them that bypass advhub."""

import numpy as np
import pytest
import torch

import advhub

pytest.importorskip("tensorflow")

from advhub_plugins.tensorflow.runtime import keras, tf

IMAGE_SHAPE = (4, 4, 3)
CLASS_COUNT = 4


def make_images(count=12, seed=0):
    """Return NCHW images on the 8-bit grid, away from black and white."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(64, 192, (count, 3, 4, 4), generator=generator) / 255


def make_dense_layer(seed=0, gain=1.0, output_count=CLASS_COUNT, **settings):
    """Return a built dense layer for flat images, whose logits are zero for a gray image."""
    layer = keras.layers.Dense(output_count, **settings)
    layer.build((None, np.prod(IMAGE_SHAPE)))
    kernel = gain * np.random.default_rng(seed).normal(size=layer.kernel.shape)
    layer.set_weights([kernel, -0.5 * kernel.sum(0)])
    return layer


def make_linear_model(*head_layers, **settings):
    """Return a linear Keras classifier for pixels in [0, 1], followed by `head_layers`."""
    layers = [keras.Input(IMAGE_SHAPE), keras.layers.Flatten(), make_dense_layer(**settings), *head_layers]
    return keras.Sequential(layers)


def load_unit_model(source, **options):
    """Load a model that takes pixels in [0, 1]."""
    framework = None if isinstance(source, str) else "tensorflow"
    return advhub.load_model(source, framework=framework, input_range=(0, 1), **options)


def call_directly(model, x):
    """Return the float32 output of a TensorFlow model for NCHW images, without advhub."""
    return torch.tensor(tf.cast(model(tf.constant(x.permute(0, 2, 3, 1).numpy())), tf.float32).numpy())


def compute_gradient_directly(model, x, compute_loss):
    """Return TensorFlow's own NCHW gradient of `compute_loss(model(x))`."""
    pixels = tf.constant(x.permute(0, 2, 3, 1).numpy())
    with tf.GradientTape() as tape:
        tape.watch(pixels)
        loss = compute_loss(model(pixels))
    return torch.tensor(tape.gradient(loss, pixels).numpy()).permute(0, 3, 1, 2)


def compute_proposal(model, x):
    """Return the logits that an attack sees for the images `x`."""
    with advhub.models.expecting():
        return model(x.clone().requires_grad_()).detach()
