"""Pretrained models, against their own libraries."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import advhub
import toy_models
from advhub.models import ClassIndex
from browser_helpers import read_page_text

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.hub


def load_timm_reference(name):
    module = timm.create_model(name, pretrained=True).eval()
    mean, std = (torch.tensor(module.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return lambda pixels: module((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - mean) / std).detach()


def load_keras_reference(preset):
    import keras_hub

    module = keras_hub.models.ImageClassifier.from_preset(preset)
    return lambda pixels: module.predict(pixels.astype("float32"), verbose=0)


def test_demo_images_reproduce_its_counts_in_timm_and_keras(tmp_path):
    pytest.importorskip("keras_hub")
    process = subprocess.run(
        [sys.executable, "-m", "advhub", "demo", "--save-images"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    expected_prefixes = ("Crafting on", "The first run", "Reading:", "Clean accuracy:", "Attacking:")
    assert [line for line in process.stderr.splitlines() if not line.startswith(expected_prefixes)] == []
    run = advhub.open_run(tmp_path / "runs/demo")
    references = {
        "mobilenet": load_timm_reference("mobilenetv3_large_100.ra_in1k"),
        "efficientnet": load_keras_reference("hf://timm/efficientnet_b0.ra_in1k"),
    }
    for row in run.results.query("source == 'resnet18+efficientnet' and target != 'resnet18'").itertuples():
        files = sorted((run.output_directory / "images" / row.case).glob("*/*.png"))
        labels = np.array([int(file.parent.name) for file in files])
        adversarial = np.stack([Image.open(file) for file in files])
        clean = np.stack(
            [Image.open(run.output_directory / "clean" / file.parent.name / file.name) for file in files]
        )
        assert np.abs(adversarial.astype(int) - clean).max() == 8
        is_correct, remains_correct = (
            np.asarray(references[row.target](pixels)).argmax(1) == labels for pixels in (clean, adversarial)
        )
        assert (row.images, row.eligible, row.successes) == (
            20,
            is_correct.sum(),
            (is_correct & ~remains_correct).sum(),
        )
        assert row.rate > 0.6
    assert "fooled mobilenet on" in read_page_text(run.output_directory / "report.html")


def test_transformers_models_bring_their_preprocessing():
    transformers = pytest.importorskip("transformers")
    name = "microsoft/resnet-50"
    photo = Image.open(Path(find_spec("foolbox").origin).parent / "data/imagenet_00_243.jpg").resize(
        (224, 224)
    )
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(
        photo, do_resize=False, return_tensors="pt"
    )
    expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
    model = advhub.load_model(f"transformers:{name}")
    assert (
        toy_models.compute_relative_error(
            model(torch.tensor(np.array(photo)).permute(2, 0, 1)[None] / 255), expected
        )
        < 1e-4
    )
    assert (model.size, model.classes[243]) == ((224, 224), "bull mastiff")


def test_timm_and_transformers_agree_on_the_imagenet_classes():
    pytest.importorskip("transformers")
    models = [
        advhub.load_model(name) for name in ("timm:resnet18.a1_in1k", "transformers:microsoft/resnet-50")
    ]
    classes = ClassIndex(1000, [model.classes for model in models])
    assert len(advhub.ensemble(models).classes) == 1000
    assert classes.indices(["stingray", "Tinca tinca", "n01443537", "17"]) == [6, 0, 1, 17]
