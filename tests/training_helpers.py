"""A quick task on which training has a known effect, and equivalent networks for it."""

import numpy as np
import torch
from torch import nn

import advhub

EPS = 0.1
QUIET = {"progress": False, "eps": EPS}


def make_task(count=256, seed=0):
    """One robust pixel that is right for 90% of the images, and 15 exact ones that eps 0.1 reverses."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=generator)
    signs = 2.0 * y - 1
    x = (
        0.5
        + 0.05 * signs[:, None] * (-1) ** torch.arange(16)
        + 0.02 * torch.randn(count, 16, generator=generator)
    )
    x[:, 0] = 0.5 + 0.35 * signs.where(torch.rand(count, generator=generator) < 0.9, -signs)
    return x.view(-1, 1, 4, 4), y


def make_linear_network(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))


def make_convolutional_network(*middle_layers):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 4, 3), *middle_layers, nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))


def make_keras_equivalent(linear_network, activation=None):
    """The same function of pixels from 0 to 255."""
    from advhub_plugins.tensorflow.runtime import keras

    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(2, activation)]
    keras_classifier = keras.Sequential([keras.Input((4, 4, 1)), *layers])
    keras_classifier.set_weights(
        [np.transpose(weight.detach().numpy()) for weight in linear_network.parameters()]
    )
    return keras_classifier


def compute_exact_robust_accuracy(linear_network, x, y):
    """The closed form under L∞, for images that eps does not push out of range."""
    weight = linear_network[1].weight.detach()
    margins = linear_network(x).detach().diff()[:, 0] * (2 * y - 1)
    return float((margins > EPS * weight.diff(dim=0).abs().sum()).float().mean())


def flatten_weights(network):
    return torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])


def train_in_process(rank, rendezvous_file, output_directory):
    """One of two processes, which meet through a file and communicate on the loopback."""
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=2)
    x, y = make_task(101)
    results = {}
    settings = QUIET | {"epochs": 2, "batch_size": 32, "audit_count": 0}
    method = "pgd-at(attack=fgsm)"
    results["plain"] = advhub.train_model(make_convolutional_network(), (x, y), method=method, **settings)
    network = make_convolutional_network(nn.BatchNorm2d(4))
    results["batch norm"] = advhub.train_model(
        network, (x, y), method="trades(steps=1)", out=output_directory / "run", **settings
    )
    module = nn.parallel.DistributedDataParallel(make_convolutional_network())
    advhub.AdversarialLoss(module, method, eps=EPS)(x[rank:100:2], y[rank:100:2]).backward()
    tensors = {name: flatten_weights(network) for name, network in results.items()}
    torch.save(tensors | {"gradient": module.module[0].weight.grad}, output_directory / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import sys
    from pathlib import Path

    train_in_process(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
