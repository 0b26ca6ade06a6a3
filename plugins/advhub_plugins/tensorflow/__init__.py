"""TensorFlow and Keras models, which run in TensorFlow, and Keras layers as defenses."""

from advhub import Entry, hookimpl

_REQUIRED_PACKAGES = ("tensorflow", "keras")


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the loaders of TensorFlow and Keras models."""
    return [
        Entry(
            "keras",
            f"{__name__}.checkpoints:from_keras",
            "A .keras or .h5 file: keras:FILE",
            requires=_REQUIRED_PACKAGES,
            extra="tensorflow",
            suffixes=(".keras", ".h5", ".hdf5"),
        ),
        Entry(
            "savedmodel",
            f"{__name__}.checkpoints:from_saved_model",
            "A SavedModel directory, if trusted",
            requires=_REQUIRED_PACKAGES,
            extra="tensorflow",
            suffixes=("saved_model.pb",),
        ),
        Entry(
            "keras-applications",
            f"{__name__}.applications:from_application",
            "A Keras application: keras-applications:ResNet50",
            requires=_REQUIRED_PACKAGES,
            extra="tensorflow",
        ),
        Entry(
            "tensorflow",
            f"{__name__}.loaders:from_object",
            "A Keras model or TensorFlow callable from Python, or "
            "'tensorflow:FILE.py:FUNCTION(weights=\"FILE\")'",
            requires=_REQUIRED_PACKAGES,
            extra="tensorflow",
            wraps=("keras", "tensorflow"),
        ),
        Entry(
            "keras-hub",
            f"{__name__}.loaders:from_keras_hub",
            "A pretrained KerasHub classifier: keras-hub:hf://timm/efficientnet_b0.ra_in1k",
            requires=("tensorflow", "keras_hub"),
            extra="keras-hub",
        ),
    ]


@hookimpl
def advhub_defenses() -> list[Entry]:
    """Return the `keras-layer` defense."""
    return [
        Entry(
            "keras-layer",
            f"{__name__}.keras_layer_defense:from_layer",
            "A Keras layer from images to images: an object, or a name in keras.layers",
            requires=_REQUIRED_PACKAGES,
            extra="tensorflow",
            wraps=("keras",),
            trial="layer='Rescaling', scale=0.9",
        )
    ]


@hookimpl
def advhub_trainers() -> list[Entry]:
    """Return the weight update of Keras models."""
    return [
        Entry(
            "tensorflow",
            f"{__name__}.trainer:KerasTrainer",
            "Keras 3 models",
            requires=_REQUIRED_PACKAGES,
            extra="tensorflow",
        )
    ]
