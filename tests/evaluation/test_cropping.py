"""Images are resized and cropped as the first model's publisher does."""

import numpy as np
import pytest
import torch
from PIL import Image

import advhub
import toy_models
from advhub.evaluation.prepare.cropping import CenterCrop
from evaluation_helpers import read_image, run_transfer, skip_report

IMAGE_SIZES = [(37, 50), (61, 33), (45, 45), (20, 23), (30, 47)]
MEAN = (0.485, 0.456, 0.406)


def create_image(size):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8))


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@pytest.mark.parametrize("size", [(24, 24), (16, 24)])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("fraction", "interpolation"), [(0.875, "bicubic"), (1.0, "bilinear")])
def test_crop_equals_timms_evaluation_transform(net, size, mode, fraction, interpolation):
    timm = pytest.importorskip("timm")
    transform = timm.data.create_transform(
        (3, *size),
        crop_pct=fraction,
        crop_mode=mode,
        interpolation=interpolation,
        mean=MEAN,
        use_prefetcher=True,
    )
    crop = {"fraction": fraction, "interpolation": interpolation, "mode": mode}
    crop_image = CenterCrop.from_model(advhub.load_model(net, size=size, mean=MEAN, crop=crop), size)
    for image in map(create_image, IMAGE_SIZES):
        assert torch.equal(crop_image(to_tensor(image)), torch.as_tensor(transform(image)))


def test_crop_equals_torchvisions_preset_for_uint8_and_float_images(net):
    transforms = pytest.importorskip("torchvision.transforms")
    transform = transforms.Compose([transforms.Resize(29), transforms.CenterCrop(24)])
    crop_image = CenterCrop.from_model(advhub.load_model(net, size=24, crop={"resize_size": 29}), (24, 24))
    for image in map(create_image, IMAGE_SIZES):
        expected = to_tensor(transform(image))
        assert torch.equal(crop_image(to_tensor(image)), expected)
        torch.testing.assert_close(
            crop_image(to_tensor(image) / 255), expected / 255, atol=1.01 / 255, rtol=0
        )


def test_crop_of_a_very_oblong_image_keeps_its_center():
    image = torch.zeros(1, 1, 2_000_000, dtype=torch.uint8)
    image[..., 999_990:1_000_010] = 200
    assert torch.equal(
        CenterCrop((224, 224), (256, 256), "center", "bicubic")(image), torch.full((1, 224, 224), 200)
    )


@pytest.mark.parametrize(
    ("settings", "create_expected"),
    [
        ({}, lambda image: image.resize((35, 25), Image.BILINEAR).crop((8, 2, 28, 22))),
        ({"resize": "stretch"}, lambda image: image.resize((20, 20), Image.BILINEAR)),
        ({"size": (20, 28)}, lambda image: image),
    ],
)
def test_run_resizes_once_and_applies_eps_to_that_image(
    net, photos, tmp_path, monkeypatch, settings, create_expected
):
    skip_report(monkeypatch)
    models = {"a": advhub.load_model(net, size=20, crop={"fraction": 0.8}), "b": toy_models.make_cnn()}
    run = run_transfer(
        models, photos, attacks="fgsm", limit=2, out=tmp_path / "run", save_images=True, **settings
    )
    clean = read_image(tmp_path / "run/clean/p00.png")
    expected = to_tensor(create_expected(Image.open(photos / "p00.png"))) / 255
    torch.testing.assert_close(clean, expected, atol=1.01 / 255 if "resize" in settings else 0, rtol=0)
    assert (read_image(tmp_path / "run" / run.records.file[0]) - clean).abs().max() == pytest.approx(8 / 255)
