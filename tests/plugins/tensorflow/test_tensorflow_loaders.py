import json
import zipfile

import numpy as np
import pytest
import torch

pytest.importorskip("tensorflow")

import advhub
from advhub.models import EvaluationCrop
from advhub_plugins.tensorflow import keras_files
from advhub_plugins.tensorflow.applications import get_application_crop, infer_normalization
from advhub_plugins.tensorflow.loaders import _read_preset_crop
from advhub_plugins.tensorflow.runtime import keras, tf
from tensorflow_helpers import (
    IMAGE_SHAPE,
    call_directly,
    compute_gradient_directly,
    load_unit_model,
    make_dense_layer,
    make_images,
    make_linear_model,
)
from toy_models import compute_gradient, compute_relative_error


class Doubling(keras.layers.Layer):
    def call(self, logits):
        return logits * 2


@pytest.fixture(scope="module")
def keras_2_model():
    """Has each construct that Keras 3 cannot read, or reads differently."""
    tf_keras = pytest.importorskip("tf_keras")
    layers = tf_keras.layers
    base = tf_keras.Sequential(
        [tf_keras.Input(IMAGE_SHAPE), layers.DepthwiseConv2D(2, activation="hard_sigmoid")]
    )
    inputs = tf_keras.Input(IMAGE_SHAPE)
    features = layers.Dropout(0.5)(layers.Flatten()(base(inputs / 0.25)))
    return tf_keras.Model(inputs, layers.Dense(4)(features))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    ("file_name", "save_format"), [("a.h5", "h5"), ("old.keras", "h5"), ("new.keras", "keras")]
)
def test_keras_2_file_equals_tf_keras(tmp_path, keras_2_model, file_name, save_format):
    keras_2_model.save(tmp_path / f"saved.{save_format}")
    path = (tmp_path / f"saved.{save_format}").rename(tmp_path / file_name)
    model = load_unit_model(str(path))
    x = make_images()
    torch.testing.assert_close(model(x), call_directly(keras_2_model, x))
    with advhub.models.expecting():
        actual = compute_gradient(model, x)
        assert model.network.proposal_runner.uses_graphs
    assert (
        compute_relative_error(actual, compute_gradient_directly(keras_2_model, x, lambda logits: logits))
        < 1e-4
    )
    assert model.compute_fingerprint(()) == load_unit_model(str(path)).compute_fingerprint(()) is not None


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_keras_2_file_without_tf_keras_names_the_package(tmp_path, keras_2_model, monkeypatch):
    keras_2_model.save(tmp_path / "model.h5")
    monkeypatch.setattr(keras_files, "find_spec", lambda _: None)
    with pytest.raises(advhub.InputError, match=r"Keras 2 file.*pip install 'tf-keras=="):
        load_unit_model(str(tmp_path / "model.h5"))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_keras_2_lambda_layer_requires_trust(tmp_path):
    tf_keras = pytest.importorskip("tf_keras")
    layers = [tf_keras.Input(IMAGE_SHAPE), tf_keras.layers.Flatten(), tf_keras.layers.Lambda(lambda x: x * 3)]
    tf_keras.Sequential(layers).save(tmp_path / "model.h5")
    with pytest.raises(advhub.InputError, match=r"Lambda layer.*trusted=True"):
        load_unit_model(str(tmp_path / "model.h5"))
    x = make_images()
    actual = load_unit_model(str(tmp_path / "model.h5"), trusted=True)(x)
    torch.testing.assert_close(actual, x.permute(0, 2, 3, 1).flatten(1) * 3)


def test_flat_input_equals_keras(tmp_path):
    keras_model = keras.Sequential([keras.Input((48,)), make_dense_layer()])
    keras_model.save(tmp_path / "flat.keras")
    x = make_images()
    expected = call_directly(lambda images: keras_model(tf.reshape(images, (-1, 48))), x)
    torch.testing.assert_close(load_unit_model(str(tmp_path / "flat.keras"))(x), expected)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_custom_objects_load_a_custom_layer(tmp_path, suffix):
    keras_model = make_linear_model(Doubling())
    path = str(tmp_path / f"custom{suffix}")
    keras_model.save(path)
    with pytest.raises(advhub.InputError, match=r"custom_objects=\{'Doubling': Doubling\}") as error:
        load_unit_model(path)
    assert len(str(error.value)) < 400
    source_path = tmp_path / "layers.py"
    source_path.write_text(
        "import keras\nclass Doubling(keras.Layer):\n    def call(self, x): return x * 2\n"
    )
    x = make_images()
    for custom_objects in ({"Doubling": Doubling}, [Doubling], f"{source_path}:Doubling"):
        actual = load_unit_model(path, custom_objects=custom_objects)(x)
        torch.testing.assert_close(actual, call_directly(keras_model, x))


def test_errors_describe_an_existing_file(tmp_path):
    (tmp_path / "pointer.keras").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "text.keras").write_text("some text")
    with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
        archive.writestr("data.pkl", "")
    make_linear_model().save_weights(tmp_path / "model.weights.h5")
    (tmp_path / "model.weights.h5").rename(tmp_path / "weights.h5")
    (tmp_path / "empty").mkdir()
    expected_messages = {
        "keras:{}/pointer.keras": "LFS pointer",
        "keras:{}/text.keras": "start with b'some text'",
        "keras:{}/other.keras": "ZIP archive without config.json",
        "keras:{}/weights.h5": "weights but no architecture",
        "keras:{}/empty": "neither saved_model.pb nor",
        "savedmodel:{}/weights.h5": "write keras:FILE",
    }
    for source, message in expected_messages.items():
        with pytest.raises(advhub.InputError, match=message) as error:
            load_unit_model(source.format(tmp_path), trusted=True)
        assert not any(word in str(error.value) for word in ("not exist", "not found", "damaged", "network"))


def test_keras_hub_preset_states_its_crop_and_requires_a_trained_head(tmp_path):
    keras_hub = pytest.importorskip("keras_hub")
    converter = keras_hub.layers.ResNetImageConverter(
        image_size=(16, 16), scale=1 / 255, interpolation="bicubic"
    )
    classifier = keras_hub.models.ResNetImageClassifier(
        backbone=keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block"),
        num_classes=5,
        preprocessor=keras_hub.models.ResNetImageClassifierPreprocessor(image_converter=converter),
    )
    classifier.output_dense.bias.assign([0.1, 0, 0, 0, -0.1])
    classifier.save_to_preset(str(tmp_path))
    model = advhub.load_model(f"keras-hub:{tmp_path}")
    x = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(model(x), call_directly(classifier, x), atol=1e-4, rtol=0)
    torch.testing.assert_close(model(x[:1]), model(x)[:1], atol=1e-4, rtol=0)
    assert model.layers(x)[-1].shape == (5,)
    assert model.crop == EvaluationCrop(interpolation="bicubic")
    assert model.compute_fingerprint(()) is not None
    (tmp_path / "task.weights.h5").unlink()
    with pytest.raises(advhub.InputError, match="classifier head"):
        advhub.load_model(f"keras-hub:{tmp_path}")


def test_timm_preset_crop_equals_that_of_timm(tmp_path):
    pytest.importorskip("keras_hub")
    timm = pytest.importorskip("timm")
    for name in ("resnet18.a1_in1k", "efficientnet_b0.ra_in1k", "tf_efficientnetv2_m.in1k"):
        timm_config = timm.get_pretrained_cfg(name).to_dict()
        (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": timm_config}))
        crop = _read_preset_crop(str(tmp_path), None)
        resize = timm.data.create_transform(**timm.data.resolve_data_config(timm_config)).transforms[0]
        assert crop.get_resize_size(timm_config["input_size"][1:]) == tuple(np.broadcast_to(resize.size, 2))
        assert crop.interpolation == resize.interpolation.value
        assert (crop.mode == "center") == isinstance(resize.size, int)


@pytest.mark.parametrize(
    ("name", "timm_name"),
    [
        ("DenseNet121", "densenet121.tv_in1k"),
        ("EfficientNetB3", "tf_efficientnet_b3.in1k"),
        ("EfficientNetV2M", "tf_efficientnetv2_m.in1k"),
    ],
)
def test_application_crop_equals_that_of_the_timm_port(name, timm_name):
    timm_config = pytest.importorskip("timm").get_pretrained_cfg(timm_name)
    size = timm_config.input_size[1:]
    crop = get_application_crop(name, size)
    assert size[0] / crop.get_resize_size(size)[0] == pytest.approx(timm_config.crop_pct, abs=2e-3)
    assert crop.mode == timm_config.crop_mode


@pytest.mark.parametrize("family", ["resnet50", "efficientnet", "mobilenet", "densenet", "convnext"])
def test_inferred_normalization_equals_preprocess_input(family):
    preprocess_input = getattr(keras.applications, family).preprocess_input
    model = advhub.load_model(
        lambda images: images.flatten(1),
        framework="pytorch",
        layout="nhwc",
        **infer_normalization(preprocess_input),
    )
    x = make_images()
    expected = preprocess_input(x.permute(0, 2, 3, 1).numpy() * 255)
    np.testing.assert_allclose(model(x), np.reshape(expected, (len(x), -1)), atol=1e-3)


def test_application_with_weights_from_a_file_equals_keras(tmp_path):
    keras_model = keras.applications.MobileNet(weights=None, classes=3)
    keras_model.save_weights(tmp_path / "model.weights.h5")
    model = advhub.load_model(
        "keras-applications:MobileNet", weights=str(tmp_path / "model.weights.h5"), num_classes=3
    )
    x = torch.rand(1, 3, 224, 224)
    torch.testing.assert_close(model(x).softmax(1), call_directly(keras_model, x * 2 - 1), atol=1e-5, rtol=0)
    assert model.crop.get_resize_size(model.size) == (256, 256)
