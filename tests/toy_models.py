"""Small real networks, and images that they tell apart."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 5


def make_images(count=40, size=(20, 28), seed=0):
    """Smooth colour images on the 8-bit grid."""
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return (F.interpolate(coarse, size, mode="bilinear") * 255).round() / 255


def make_cnn(seed=0, drift=0.0, classes=CLASSES):
    """Every class wins on some images. With `drift` it is a relative, which agrees on most."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        net = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(2)),
            *(nn.Conv2d(8, 12, 3, padding=1), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            nn.Linear(12, classes),
        ).eval()
        net[1].running_mean.normal_(0, 0.1)
        net[1].running_var.uniform_(0.02, 0.1)
        for weight in (net[0].weight, net[4].weight):
            weight += drift * weight.std() * torch.randn_like(weight)
        logits = net(make_images(200))
        gain = 2 / logits.std(0)
        net[-1].weight *= gain[:, None]
        net[-1].bias.sub_(logits.mean(0)).mul_(gain)
    return net


def make_keras_equivalent(net, activation=None, size=(None, None)):
    """A Keras model with the weights of `make_cnn`, for pixels from 0 to 255."""
    from advhub_plugins.tensorflow.runtime import keras

    layers = keras.layers
    keras_model = keras.Sequential(
        [
            keras.Input((*size, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(8, 3, padding="same"),
            layers.BatchNormalization(epsilon=1e-5),
            layers.Activation("tanh"),
            layers.AveragePooling2D(2, name="middle"),
            layers.Conv2D(12, 3, padding="same"),
            layers.Activation("silu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(net[-1].out_features, activation=activation),
        ]
    )
    tensors = [tensor.numpy() for tensor in net.state_dict().values() if tensor.ndim]
    keras_model.set_weights([np.transpose(w, (2, 3, 1, 0)) if w.ndim == 4 else w.T for w in tensors])
    return keras_model


@torch.no_grad()
def predict_labels(net, x):
    return net(x).argmax(1)


def compute_gradient(function, x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf).sum(), leaf)[0]


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def compute_pixel_agreement(actual, expected):
    """The share of pixels that are the same."""
    return float(((actual - expected).detach().abs() < 1e-5).float().mean())


class PrePostProcessed(nn.Module):
    """A network with something done before and after it."""

    def __init__(self, net, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.net = net
        self.before = before
        self.after = after

    def forward(self, x):
        return self.after(self.net(self.before(x)))


def make_linear_problem(classes=2, count=24, seed=0):
    """A linear model, and images in the middle of the range, so that nothing is clipped."""
    generator = torch.Generator().manual_seed(seed)
    net = nn.Sequential(nn.Flatten(), nn.Linear(48, classes))
    x = 0.45 + torch.rand(count, 3, 4, 4, generator=generator) / 10
    net[1].weight.data = torch.randn(classes, 48, generator=generator)
    net[1].bias.data = -(x.flatten(1) @ net[1].weight.data.T).mean(0)
    return net, x, predict_labels(net, x)


def compute_linear_distances(net, x, norm):
    """Each image's exact distance to the nearest boundary."""
    logits = net(x).detach()
    weights = net[1].weight.detach()
    top, y = logits.max(1)
    normals = (weights[y][:, None] - weights).norm(1 if norm == "linf" else 2, 2)
    return ((top[:, None] - logits) / normals).nan_to_num(torch.inf).amin(1)


def load_toy_model(name, device):
    """The loader behind `toy:a`, `toy:b` and `toy:seven`."""
    from advhub_plugins.pytorch.loaders import from_object

    return from_object(
        make_cnn(drift=0.15 * (name == "b"), classes=7 if name == "seven" else CLASSES), device
    )


def make_jax_equivalent(net):
    """A JAX function with the weights of `make_cnn`, for channels-last pixels."""
    import jax

    first, norm, second, head = (
        {name: tensor.numpy() for name, tensor in net[n].state_dict().items()} for n in (0, 1, 4, 8)
    )

    def convolve(x, layer):
        return (
            jax.lax.conv_general_dilated(
                x, layer["weight"], (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC")
            )
            + layer["bias"]
        )

    def compute_logits(x):
        x = jax.numpy.tanh((convolve(x, first) - norm["running_mean"]) / (norm["running_var"] + 1e-5) ** 0.5)
        x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean((2, 4))
        return jax.nn.silu(convolve(x, second)).mean((1, 2)) @ head["weight"].T + head["bias"]

    return compute_logits
