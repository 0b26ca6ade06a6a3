"""Local models of timm, torchvision and transformers, against those libraries' own preprocessing."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import advhub
import toy_models
from advhub.models import find_shared_classes
from advhub.models.input_format import InputConverter
from advhub_plugins.pytorch.image_processors import infer_config_from_processor
from advhub_plugins.pytorch.initialization import SkipRandomInitialization

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
PHOTO = torchvision.transforms.functional.to_pil_image(toy_models.make_images(1, (420, 300), seed=3)[0])


def crop_photo(size, crop):
    """Apply an `EvaluationCrop` with torchvision's transforms."""
    functional = torchvision.transforms.functional
    resize_size = crop.get_resize_size(size)
    resample = Image.Resampling[crop.interpolation.upper()]
    resized = functional.resize(PHOTO, resize_size[0] if crop.mode == "center" else resize_size, resample)
    return functional.to_tensor(functional.center_crop(resized, size))[None]


@pytest.mark.parametrize(
    ("name", "arguments", "resize_height"),
    [
        ("ViT", {}, 224),
        ("DeiT", {}, 256),
        ("CLIP", {}, 224),
        ("Levit", {}, 256),
        ("PoolFormer", {}, 248),
        ("Perceiver", {}, 256),
        ("PPLCNet", {}, 256),
        ("MobileNetV2", {}, 256),
        ("ConvNext", {"size": {"shortest_edge": 224}}, 256),
        ("ConvNext", {"size": {"shortest_edge": 384}}, 384),
        ("MobileViT", {"size": {"shortest_edge": 288}}, 288),
        ("EfficientNet", {"size": {"height": 64, "width": 96}}, 64),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}, 346),
    ],
)
def test_config_reproduces_the_image_processor(name, arguments, resize_height):
    processor = getattr(transformers, f"{name}ImageProcessor")(**arguments)
    config = infer_config_from_processor(processor, 3)
    actual = InputConverter(config, torch.device("cpu"))(crop_photo(config.size, config.crop))
    errors_in_levels = (
        (actual - processor(PHOTO, return_tensors="pt")["pixel_values"]).abs() * min(config.std) * 255
    )
    assert config.crop.resize_size[0] == resize_height
    assert errors_in_levels.mean() < 1  # the libraries round an odd margin differently


@pytest.mark.parametrize(
    ("name", "arguments"), [("Siglip2", {}), ("Donut", {"size": {"height": 64, "width": 64}})]
)
def test_irreproducible_image_processor_is_refused(name, arguments):
    with pytest.raises(advhub.InputError, match=f"{name}ImageProcessor.*does not reproduce"):
        infer_config_from_processor(getattr(transformers, f"{name}ImageProcessor")(**arguments), 3)


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def get_fingerprint(source):
    return advhub.load_model(source).compute_fingerprint((3, 8, 8))


def test_local_transformers_model_equals_its_pipeline_and_keys_its_config(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=32
    )
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained(tmp_path)
    source = f"transformers:{tmp_path}"
    with pytest.raises(advhub.InputError, match=r"no preprocessor_config\.json"):
        advhub.load_model(source)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path)
    model = advhub.load_model(source)
    x = crop_photo(model.size, model.crop)
    expected = module(**processor(x, do_rescale=False, return_tensors="pt")).logits
    assert toy_models.compute_relative_error(model(x), expected) < 1e-4
    fingerprint = get_fingerprint(source)
    assert fingerprint == get_fingerprint(source) is not None
    edit_config(tmp_path, num_attention_heads=2)
    assert get_fingerprint(source) != fingerprint


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_local_timm_model_equals_its_evaluation(tmp_path, crop_mode):
    overlay = {"crop_pct": 0.8, "crop_mode": crop_mode}
    module = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=overlay).eval()
    timm.models._hub.save_for_hf(module, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    model = advhub.load_model(f"timm:{tmp_path}")
    actual = model(crop_photo(model.size, model.crop))
    assert toy_models.compute_relative_error(actual, module(transform(PHOTO)[None])) < 1e-4


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_timm_model_has_the_saved_tensors_and_draws_no_random_weights(tmp_path, name):
    module = timm.create_model(name)
    timm.models._hub.save_for_hf(module, tmp_path, safe_serialization=True)
    generator_state = torch.get_rng_state()
    loaded = advhub.load_model(f"timm:{tmp_path}", device="cpu").network.original_module
    assert torch.equal(torch.get_rng_state(), generator_state)
    for method in ("named_parameters", "named_buffers"):
        actual, expected = (dict(getattr(network, method)()) for network in (loaded, module))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_skipped_initialization_still_draws_buffers():
    with SkipRandomInitialization():
        layer = torch.nn.Linear(8, 8)
        buffer = torch.nn.init.normal_(torch.zeros(8))
    assert buffer.all()
    assert not layer.weight.any()


def test_local_timm_config_is_part_of_the_key(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    fingerprint = get_fingerprint(f"timm:{tmp_path}")
    edit_config(tmp_path, model_args={"num_heads": 1})
    assert get_fingerprint(f"timm:{tmp_path}") != fingerprint


def test_timm_architecture_loads_a_training_checkpoint(tmp_path):
    raw, averaged = (timm.create_model("test_resnet", num_classes=3).eval() for _ in range(2))
    torch.save(
        {"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}, tmp_path / "last.pth.tar"
    )
    model = advhub.load_model("timm:test_resnet", weights=tmp_path / "last.pth.tar", num_classes=3)
    x = toy_models.make_images(2, model.size)
    assert toy_models.compute_relative_error(model(x), averaged(x * 2 - 1)) < 1e-4


def test_published_torchvision_weights_equal_their_evaluation(tmp_path, monkeypatch):
    weights = torchvision.models.MobileNet_V3_Small_Weights.DEFAULT
    module = torchvision.models.mobilenet_v3_small().eval()
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: module.state_dict())
    model = advhub.load_model("torchvision:mobilenet_v3_small")
    actual = model(crop_photo(model.size, model.crop))
    assert toy_models.compute_relative_error(actual, module(weights.transforms()(PHOTO)[None])) < 1e-4
    assert advhub.load_model("torchvision:mobilenet_v3_small", size=112).crop.resize_size == (128, 128)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("squeezenet1_1", {}),
        ("mnasnet0_5", {}),
        ("googlenet", {"transform_input": True, "aux_logits": True, "init_weights": False}),
    ],
)
def test_torchvision_architecture_loads_a_weights_file(tmp_path, name, arguments):
    module = torchvision.models.get_model(name, num_classes=12, **arguments)
    x = toy_models.make_images(2, (64, 64))
    torch.optim.swa_utils.update_bn([x * 2 - 1], module)  # or the output barely depends on the input
    torch.save(module.eval().state_dict(), tmp_path / "tuned.pth")
    options = {"weights": tmp_path / "tuned.pth", "num_classes": 12, "input_range": (-1, 1)}
    np.testing.assert_allclose(
        advhub.load_model(f"torchvision:{name}", **options)(x), module(x * 2 - 1).detach(), atol=1e-3
    )
    if arguments:
        model = advhub.load_model(f"torchvision:{name}", transform_input=False, **options)
        assert toy_models.compute_relative_error(model(x), module(x * 2 - 1)) > 0.01


def test_torchvision_and_timm_name_the_same_imagenet_classes():
    imagenet = timm.data.ImageNetInfo()
    names = {
        "torchvision": torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"],
        "timm": [
            f"{imagenet.index_to_description(index)}, {synset}"
            for index, synset in enumerate(imagenet.label_names())
        ],
    }
    classes = find_shared_classes(dict.fromkeys(names, 1000), names)
    assert classes.indices(["crane bird", "n02012849", "maillot tank suit"]) == [134, 134, 639]
