"""PGD, per image and step."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import advhub
from advhub.runtime import predict_in_batches, use_precision
from advhub_plugins.pytorch.optimized.onednn import is_onednn_supported
from common import NormalizedNetwork, load_sample_photos
from peers import EPS, Job, create_art_classifier, create_art_pgd, create_foolbox_pgd, create_torch_pgds
from rows import Benchmark, Jobs

SMALL_CNN = "small CNN"
WEIGHTS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.tv_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k",
}
# The network, the variant, the batch size and the number of steps. TensorFlow is imported last.
ROWS = [
    (SMALL_CNN, "PyTorch", 1, 10),
    (SMALL_CNN, "PyTorch", 512, 5),
    ("ResNet-18", "PyTorch", 1, 10),
    ("ResNet-18", "PyTorch", 8, 3),
    ("ResNet-50", "PyTorch", 1, 10),
    ("ResNet-50", "PyTorch", 8, 3),
    ("ResNet-50", "bf16", 8, 3),
    ("MobileNetV2", "PyTorch", 1, 10),
    ("MobileNetV2", "PyTorch", 8, 3),
    ("EfficientNet-B0", "PyTorch", 1, 10),
    ("EfficientNet-B0", "PyTorch", 8, 3),
    ("ViT-S", "PyTorch", 4, 3),
    (SMALL_CNN, "TensorFlow", 128, 10),
    (SMALL_CNN, "both", 128, 10),
    ("ResNet-18", "TensorFlow", 8, 2),
]


def create_small_cnn() -> nn.Module:
    """Two convolutions and two dense layers for 28×28 grayscale images, with random weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 49, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).eval()


@lru_cache(maxsize=1)
def load_network(name: str) -> nn.Module:
    return create_small_cnn() if name == SMALL_CNN else NormalizedNetwork(WEIGHTS[name])


def create_keras_equivalent(name: str, network: Any) -> Any:
    from advhub_plugins.tensorflow.runtime import keras

    if name == SMALL_CNN:
        layers = [keras.Input((28, 28, 1))]
        for width in (32, 64):
            layers += [keras.layers.Conv2D(width, 3, 1, "same", activation="relu"), keras.layers.MaxPool2D()]
        head = [keras.layers.Flatten(), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
        return keras.Sequential(layers + head)
    import keras_hub

    normalization = keras.layers.Normalization(
        mean=network.mean.flatten().tolist(), variance=(network.std**2).flatten().tolist()
    )
    classifier = keras_hub.models.ImageClassifier.from_preset(f"hf://timm/{WEIGHTS[name]}")
    pixels = keras.Input((224, 224, 3))
    return keras.Model(pixels, classifier(normalization(pixels)))


def create_keras_pgds(
    keras_model: Any, network: nn.Module | None, x: Tensor, y: Tensor, steps: int
) -> dict[str, Job]:
    """With `network`, the peers attack the ensemble of both."""
    import foolbox
    from art.estimators import classification

    from advhub_plugins.tensorflow.runtime import keras, tf

    def create_estimator(model: Any, images: Tensor) -> Any:
        return classification.TensorFlowV2Classifier(
            model,
            keras_model.output_shape[-1],
            tuple(images.shape[1:]),
            keras.losses.CategoricalCrossentropy(from_logits=True),
            clip_values=(0, 1),
            channels_first=images is x,
        )

    if network:
        nchw_model = keras.Sequential(
            [keras.Input(x.shape[1:]), keras.layers.Permute((2, 3, 1)), keras_model]
        )
        members = [create_art_classifier(network, x), create_estimator(nchw_model, x)]
        ensemble = classification.EnsembleClassifier(members, channels_first=True, clip_values=(0, 1))
        return {"ART": create_art_pgd(ensemble, x, y, steps)}
    x_nhwc = x.permute(0, 2, 3, 1).contiguous()
    foolbox_model = foolbox.TensorFlowModel(keras_model, (0, 1))
    return {
        "ART": create_art_pgd(create_estimator(keras_model, x_nhwc), x_nhwc, y, steps),
        "Foolbox": create_foolbox_pgd(foolbox_model, tf.constant(x_nhwc), tf.constant(y), steps),
    }


def create_step_jobs(name: str, variant: str, batch_size: int, steps: int) -> Jobs:
    network = load_network(name)
    x = torch.rand(batch_size, 1, 28, 28) if name == SMALL_CNN else load_sample_photos(batch_size)
    model = advhub.load_model(network, device="cpu")
    if variant in ("TensorFlow", "both"):
        keras_network = create_keras_equivalent(name, network)
        keras_model = advhub.load_model(keras_network, input_range=(0, 1), device="cpu")
        model = advhub.ensemble([model, keras_model], "losses") if variant == "both" else keras_model
        y = predict_in_batches(model, x).argmax(1)
        peers = create_keras_pgds(keras_network, network if variant == "both" else None, x, y, steps)
    else:
        y = predict_in_batches(model, x).argmax(1)
        peers = create_torch_pgds(network, x, y, steps)
        if name != SMALL_CNN and (name, batch_size) != ("ResNet-18", 1):  # these rows rank all four peers
            peers = {"torchattacks": peers["torchattacks"]}
    job = partial(advhub.attack("pgd", steps=steps, step_size=EPS / 4), model, x, y, eps=EPS)
    return Jobs(use_precision("bf16")(job) if variant == "bf16" else job, peers)


def list_benchmarks(is_quick: bool) -> Iterator[Benchmark]:
    for name, variant, batch_size, full_steps in ROWS:
        if variant == "bf16" and not is_onednn_supported("bf16"):
            continue
        steps = 1 if is_quick else full_steps
        yield Benchmark(
            f"{name.replace('-', '').replace(' ', '-')}-{variant}-{batch_size}".lower(),
            "A step of `pgd`",
            f"{name}, {variant}, {batch_size}",
            partial(create_step_jobs, name, variant, batch_size, steps),
            steps * batch_size,
        )
