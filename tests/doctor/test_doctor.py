"""`advhub doctor` on models, data and installations."""

from importlib.metadata import PathDistribution

import numpy as np
import pytest
import torch

import toy_models
from advhub.doctor import FAILED, NOTE, OK, gpu_sharing

BYTE_MODEL_SOURCE = """
import toy_models
build = lambda: toy_models.PrePostProcessed(toy_models.make_cnn(), lambda x: x / 255, lambda z: z.softmax(1))
predict = lambda x: build().eval()(toy_models.torch.tensor(x)).detach().numpy()
"""


@pytest.fixture
def byte_model(tmp_path):
    """The file of a model that takes pixels from 0 to 255 and returns probabilities."""
    (tmp_path / "byte_model.py").write_text(BYTE_MODEL_SOURCE)
    return tmp_path / "byte_model.py"


@pytest.mark.parametrize(
    ("options", "label_offset", "advice"),
    [
        ("input_range=(0, 1)", 0, "With input_range=(0, 255), it gets 100%"),
        ("input_range=(0, 255)", 1, "labels counted from 1"),
        ("input_range=(0, 255), channel_order=bgr", 0, "With input_range=(0, 255),"),
    ],
)
def test_doctor_names_the_preprocessing_that_fits(cli, byte_model, x, y, options, label_offset, advice):
    np.savez("data.npz", x=x, y=y + label_offset)
    result = cli("doctor", "--model", f"a=pytorch:{byte_model}:build({options})", "--data", "data.npz")
    assert result.exit_code == 2
    assert advice in result.stdout


def test_doctor_reports_checks_and_decisions(cli, byte_model, net, photos):
    state = toy_models.PrePostProcessed(net).state_dict()
    torch.save({"state_dict": state, "state_dict_ema": state}, "last.pt")
    models = [
        "a=toy:a",
        f"b=pytorch:{byte_model}:build(input_range=(0, 255), weights='last.pt')",
        f"c=numpy:{byte_model}:predict(input_range=(0, 255), classes=(v, w, x, y, z))",
    ]
    result = cli("doctor", *(f"--model={model}" for model in models), "--data", photos)
    assert result.exit_code == 0
    for expected in (
        "40 PNG RGB 20×28",
        "a: size = (20, 28), because the model states none",
        "a: input_range = (0.0, 1.0), because that is the default",
        "a: classes = unnamed",
        "b: input_range = (0.0, 255.0), because the option input_range= states it",
        "b: output = probabilities, because",
        "b: weights_key = state_dict_ema, because timm evaluates",
        "c: classes = 5 names, in the order 'v', 'w', 'x'",
        "b gets 40 of 40",
        "b's gradient is within",
        "c has no gradient",
        "They are equivalent",
    ):
        assert expected in result.stdout


def make_distributions(directory, names):
    """Write the metadata and libraries of installed packages. Their TensorFlow is built for CUDA 12."""
    (directory / "libcudnn.so.9").touch()
    distributions = {}
    for name in names:
        metadata_directory = directory / f"{name}.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(
            'Requires-Dist: nvidia-cudnn-cu12; extra == "and-cuda"\n'
        )
        (metadata_directory / "RECORD").write_text("libcudnn.so.9,,\n")
        distributions[name] = PathDistribution(metadata_directory)
    return distributions


@pytest.mark.parametrize(
    ("cuda_majors", "torch_cuda", "probe_program", "status", "message"),
    [
        ([12], "12.8", "print([1, 1])", OK, "each ran a convolution"),
        ([12], "12.8", "print([1, 0])", FAILED, "TensorFlow sees 0"),
        ([12], "12.8", "raise SystemExit('no DNN support')", FAILED, "no DNN support"),
        ([13], "13.0", "", NOTE, "CUDA 13 and TensorFlow for CUDA 12"),
        ([12, 13], "13.0", "", FAILED, "one has overwritten the other"),
    ],
)
def test_gpu_sharing_check(tmp_path, monkeypatch, cuda_majors, torch_cuda, probe_program, status, message):
    monkeypatch.setattr(gpu_sharing, "_PROBE_PROGRAM", probe_program)
    installed = make_distributions(
        tmp_path, ["tensorflow", *(f"nvidia-cudnn-cu{major}" for major in cuda_majors)]
    )
    findings = gpu_sharing.check_gpu_sharing(installed, torch_cuda, 1)
    assert [finding.status for finding in findings if message in finding.message] == [status]


def test_gpu_sharing_check_notices_removed_cudnn_files(tmp_path):
    installed = make_distributions(tmp_path, ["nvidia-cudnn-cu13"])
    assert not list(gpu_sharing.check_gpu_sharing(installed, "13.0", 1))
    (tmp_path / "libcudnn.so.9").unlink()
    (finding,) = gpu_sharing.check_gpu_sharing(installed, "13.0", 1)
    assert finding.status == FAILED
    assert "lacks files" in finding.message
