"""Universal attacks in a run: one fit, on other images, that resumes and that shards share."""

import numpy as np
import pytest
import torch
from PIL import Image

import advhub
import toy_models
from advhub.attacks import Artifact, AttackWarning
from advhub.evaluation import fit_stage
from advhub_plugins.universal.fitting import SharedImageOptimizer

EPS = 16 / 255


@pytest.fixture
def run_universal(net, x, y):
    def run_transfer(out=None, **settings):
        calibration = toy_models.make_images(24, seed=1)
        defaults = {"attacks": "universal(steps=6)", "eps": EPS, "calibration": (calibration, y[:24])}
        return advhub.transfer({"a": net}, (x, y), **defaults | settings, out=out, progress=False)

    return run_transfer


@pytest.fixture
def fit_steps(monkeypatch):
    """Has one item for each step of a fit. While its first item is a number, that step is interrupted."""
    steps = [None]
    compute_gradient = SharedImageOptimizer._compute_gradient

    def count_step(*arguments):
        if steps[0] == len(steps):
            raise KeyboardInterrupt
        steps.append(None)
        return compute_gradient(*arguments)

    monkeypatch.setattr(SharedImageOptimizer, "_compute_gradient", count_step)
    return steps


def get_artifact_path(run):
    return run.output_directory / run.manifest["artifacts"][0]["file"]


def read_levels(path):
    return torch.tensor(np.array(Image.open(path))).permute(2, 0, 1).int()


@pytest.mark.parametrize(
    "attack", ["universal(steps=6)", "art:UniversalPerturbation(max_iter=1, attacker='fgsm')"]
)
def test_every_image_gets_the_saved_perturbation(run_universal, tmp_path, net, x, y, attack):
    run = run_universal(tmp_path, attacks=attack, save_images=True)
    offsets = read_levels(get_artifact_path(run)) - 128
    expected = ((x * 255).round() + offsets).clamp(0, 255)
    assert offsets.abs().max() == 16
    assert torch.equal(
        torch.stack([read_levels(tmp_path / file) for file in run.records.file]), expected.int()
    )
    assert run.results.successes.item() == (toy_models.predict_labels(net, expected / 255) != y).sum() > 0
    assert run.results.gradients.item() > 0


def test_fit_images_are_split_from_the_data_and_never_scored(run_universal, tmp_path):
    with pytest.warns(UserWarning, match="Only the first 20 images"):
        run = run_universal(tmp_path, calibration=None)
    assert (run.results.images.item(), run.manifest["artifacts"][0]["fit_images"]) == (20, 20)
    saved_attack = advhub.attack("universal", file=str(get_artifact_path(run)))
    with pytest.raises(advhub.InputError, match="fitted on 20 of the images"):
        run_universal(attacks=saved_attack)
    with pytest.raises(advhub.InputError, match="above eps"):
        run_universal(attacks=saved_attack, limit=20, eps=EPS / 2)
    assert run_universal(attacks=saved_attack, limit=20).records.prediction.equals(run.records.prediction)


def test_interrupted_fit_continues_to_the_same_artifact(run_universal, tmp_path, fit_steps, monkeypatch):
    monkeypatch.setattr(fit_stage, "_CHECKPOINT_SECONDS", 0)
    fit_steps[0] = 5
    with pytest.raises(KeyboardInterrupt):
        run_universal(tmp_path / "resumed")
    fit_steps[:] = [None]
    resumed = run_universal(tmp_path / "resumed")
    run_universal(tmp_path / "resumed")
    assert len(fit_steps) - 1 == 2
    assert resumed.manifest["artifacts"] == run_universal(tmp_path / "whole").manifest["artifacts"]


def test_shards_share_one_fit(run_universal, tmp_path, fit_steps):
    assert run_universal(tmp_path, shard="0/2").results.empty
    merged = run_universal(tmp_path, shard="1/2")
    assert len(fit_steps) - 1 == 6
    assert merged.records.equals(run_universal().records)


def test_chunks_of_another_shards_artifact_are_scored_again(run_universal, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SharedImageOptimizer, "optimize_image", lambda self, *_: self.center)
        run_universal(tmp_path, shard="0/2")
    for path in (tmp_path / "chunks/fit").iterdir():  # as if the second shard had not seen it
        path.unlink()
    assert run_universal(tmp_path, shard="1/2").records.equals(run_universal().records)


def test_failed_fit_is_an_error_and_no_result(run_universal, monkeypatch):
    monkeypatch.setattr(SharedImageOptimizer, "optimize_image", lambda *_: 1 / 0)
    with pytest.warns(AttackWarning, match="ZeroDivisionError"):
        assert run_universal().results.errors.item() == 40


def test_targeted_fit_needs_one_class(run_universal):
    with pytest.raises(advhub.InputError, match="Set targets to one class"):
        run_universal(targeted=True)
    assert run_universal(attacks="universal(steps=20)", targets=2, eps=0.2).results.rate.item() > 0.5


def test_changed_artifact_file_is_scored_again(run_universal, tmp_path):
    path = tmp_path / "offset.png"
    for level in (128, 144):
        Artifact(torch.full((3, 20, 28), level, dtype=torch.uint8)).save_png(path)
        run = run_universal(tmp_path / "run", attacks=f"universal(file='{path}')")
        assert run.records.linf.max() == pytest.approx((level - 128) / 255, abs=1e-6)
