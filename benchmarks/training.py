"""Adversarial training on Fashion-MNIST at eps 0.1, beside ART's AdversarialTrainerMadryPGD.

python training.py [--framework pytorch|keras] [--images N] [--epochs N] [ROW ...]

Times are process CPU seconds. They include advhub's reading and validation, but no audit.
"""

import argparse
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import advhub
from common import print_environment, print_row, print_table_header

import fashion  # isort: skip

EPS = 0.1
BATCH_SIZE = 128


def create_network(framework: str, seed: int) -> Any:
    if framework == "pytorch":
        torch.manual_seed(seed)
        return fashion.network()
    from advhub_plugins.tensorflow.runtime import keras

    keras.utils.set_random_seed(seed)
    convolutions = [keras.layers.Conv2D(count, 4, 2, "same", activation="relu") for count in (16, 32)]
    head = [keras.layers.Flatten(), keras.layers.Dense(100, "relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((28, 28, 1)), *convolutions, *head])


def create_art_classifier(network: Any, learning_rate: float) -> Any:
    from art.estimators.classification import PyTorchClassifier, TensorFlowV2Classifier

    if isinstance(network, torch.nn.Module):
        optimizer = torch.optim.Adam(network.parameters(), learning_rate)
        loss = torch.nn.CrossEntropyLoss()
        return PyTorchClassifier(network, loss, (1, 28, 28), 10, optimizer, clip_values=(0, 1))
    from advhub_plugins.tensorflow.runtime import keras, tf

    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam(learning_rate)

    @tf.function  # ART's own step would be traced again for every batch
    def train_step(model: Any, images: Any, labels: Any) -> None:
        with tf.GradientTape() as tape:
            value = loss(labels, model(images, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)

    return TensorFlowV2Classifier(network, 10, (28, 28, 1), loss, optimizer, train_step, clip_values=(0, 1))


def train_with_art(network: Any, x: Tensor, y: Tensor, epochs: int, seed: int, learning_rate: float) -> Any:
    from art.defences.trainer import AdversarialTrainerMadryPGD

    np.random.seed(seed)  # noqa: NPY002 (ART draws from the global generator)
    classifier = create_art_classifier(network, learning_rate)
    # ART's default of seven steps, each a quarter of eps.
    trainer = AdversarialTrainerMadryPGD(classifier, epochs, BATCH_SIZE, eps=EPS, eps_step=EPS / 4)
    images = x if isinstance(network, torch.nn.Module) else x.permute(0, 2, 3, 1)
    trainer.fit(images.numpy(), np.eye(10, dtype=np.float32)[y])
    return network


def train_with_advhub(network: Any, x: Tensor, y: Tensor, epochs: int, seed: int, **settings: Any) -> Any:
    settings |= {"eps": EPS, "epochs": epochs, "seed": seed, "input_range": (0, 1), "progress": False}
    return advhub.train_model(network, (x, y), **settings)


TRAINERS = {
    "art": partial(train_with_art, learning_rate=1e-3),
    "art-tuned": partial(train_with_art, learning_rate=3e-3),
    "default": train_with_advhub,
    "fast-at": partial(train_with_advhub, method="fast-at"),
    "trades": partial(train_with_advhub, method="trades"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(TRAINERS))
    parser.add_argument("--framework", choices=["pytorch", "keras"], default="pytorch")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--audited", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    x, y = (tensor[: arguments.images].clone() for tensor in fashion.load("train"))
    test_data = fashion.load("t10k")
    print_environment("torch", "keras", "adversarial-robustness-toolbox")
    print_table_header("Trainer", "CPU seconds", "Clean", "Audited", "Verdict")
    for row in arguments.rows:
        train = partial(TRAINERS[row], seed=arguments.seed)
        train(create_network(arguments.framework, 0), x[:32], y[:32], 1)  # imports the libraries
        network = create_network(arguments.framework, arguments.seed)
        start_time = time.process_time()
        network = train(network, x, y, arguments.epochs)
        seconds = time.process_time() - start_time
        model = advhub.load_model(network, input_range=(0, 1))
        run = advhub.audit({row: model}, test_data, eps=EPS, limit=arguments.audited, progress=False)
        result = run.headline.iloc[0]
        accuracies = (f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}")
        print_row(row, f"{seconds:.1f}", *accuracies, result.verdict)


if __name__ == "__main__":
    main()
