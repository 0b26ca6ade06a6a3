"""Masks and unions of threat models in runs, against the closed forms of a linear model."""

import numpy as np
import pytest
import torch
from PIL import Image

import advhub
import toy_models
from advhub.attacks import AttackWarning


def compute_linear_robustness(net, x, norm, eps, mask=1):
    """Return whether each image of a two-class linear model resists. L1 must not reach the pixel range."""
    logits = net(x).detach()
    normals = (net[1].weight[0] - net[1].weight[1]).detach().view(3, 4, 4) * mask * torch.ones_like(x)
    dual_norms = normals.flatten(1).norm({"linf": 1, "l2": 2, "l1": np.inf}[norm], 1)
    return ((logits[:, 0] - logits[:, 1]).abs() > eps * dual_norms).numpy()


def get_worst_records(run, norm):
    return run.records[run.records.case == run.headline.set_index("norm").case[norm]]


def test_union_is_the_worst_case_of_each_image_under_its_own_mask(tmp_path):
    net, x, y = toy_models.make_linear_problem(count=60)
    masks = torch.rand(60, 1, 4, 4, generator=torch.Generator().manual_seed(0)) < 0.3
    masks[0] = False
    threats = {"linf": 0.012, "l1": 0.07}
    advhub.audit({"a": net}, (x, y), threats=threats, mask=masks, out=tmp_path, progress=False)
    run = advhub.open_run(tmp_path)
    expected = {norm: compute_linear_robustness(net, x, norm, eps, masks) for norm, eps in threats.items()}
    expected["union"] = expected["linf"] & expected["l1"]
    assert 0 < expected["union"].sum() < min(expected["linf"].sum(), expected["l1"].sum())
    for norm, is_robust in expected.items():
        assert get_worst_records(run, norm).robust.tolist() == is_robust.tolist()
    assert set(run.headline.verdict) == {"converged"}
    assert "linf eps 0.012 or l1 eps 0.07" in (tmp_path / "report.html").read_text()


def test_union_excludes_an_image_without_a_result_under_one_norm():
    def return_nan_under_l2(_model, x, _y, *, norm, **_settings):
        return x * torch.nan if norm == "l2" else x

    net, x, y = toy_models.make_linear_problem()
    with pytest.warns(AttackWarning):
        run = advhub.audit(
            {"a": net}, (x, y), attacks=return_nan_under_l2, threats=["linf=1e-4", "l2=1e-4"], progress=False
        )
    union = run.headline.set_index("norm").loc["union"]
    assert union.errors == 24
    assert union.verdict != "converged"


def test_validator_rejects_a_change_outside_the_mask(net, x, y):
    def ignore_mask(_model, x, _y, **_settings):
        return 1 - x

    def respect_mask(_model, x, _y, *, mask, **_settings):
        return (1 - x).where(mask, x)

    with pytest.warns(AttackWarning, match="outside the mask"):
        run = advhub.transfer(
            {"a": net},
            (x, y),
            attacks=[ignore_mask, respect_mask],
            eps=1,
            mask=np.eye(20, 28),
            progress=False,
        )
    assert run.records.groupby("attack").status.agg(set).tolist() == [{"outside-mask"}, {"ok"}]


def test_mask_files_are_matched_resized_and_part_of_the_cache_key(cli, photos, tmp_path):
    (tmp_path / "masks").mkdir()
    arguments = ["transfer", "--model", "a=toy:a", "--data", photos, "--attack", "fgsm", "--eps", "8/255"]
    arguments += ["--limit", 3, "--size", "10x14", "--mask", "masks", "--save-images", "--out", "run"]
    for first_width in (4, 8):
        for index in range(3):
            mask = np.broadcast_to(np.arange(28) < first_width + 2 * index, (20, 28))
            Image.fromarray(mask).save(f"masks/p{index:02}.png")
        assert cli(*arguments).exit_code == 0
        for index, file in enumerate(advhub.open_run("run").records.file):
            is_changed = np.array(Image.open(f"run/{file}")) != np.array(
                Image.open(f"run/clean/p{index:02}.png")
            )
            assert is_changed.any((0, 2)).nonzero()[0].tolist() == list(range(first_width // 2 + index))
    (tmp_path / "masks/p01.png").unlink()
    assert "p01.png: 0 files" in cli(*arguments).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 0.1, "mask": np.ones((5, 5))}, "mask is 5x5"),
        ({"eps": 0.1, "mask": "missing.png"}, "Cannot read mask"),
        (
            {"eps": 0.1, "mask": np.ones((40, 20, 28)), "limit": 20, "attacks": "universal"},
            "one mask for all",
        ),
        ({"eps": 0.1, "threats": "l2=1"}, "either threats or"),
        ({"threats": "l2"}, "a norm and its eps"),
    ],
)
@pytest.mark.filterwarnings("ignore:Only the first")
def test_invalid_setting_is_named(net, x, y, settings, message):
    with pytest.raises(advhub.InputError, match=message):
        advhub.transfer({"a": net}, (x, y), **settings, progress=False)
