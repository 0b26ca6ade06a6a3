"""The `seeds` setting, and sweeps over parameters."""

import pytest
import torch

import advhub
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.config.yaml_loader import read_settings
from evaluation_helpers import record_attack_calls, run_transfer, skip_report


def list_labels(setting_name, components):
    experiment = ExperimentConfig.from_dict({"models": "a=toy:a", "data": "x", setting_name: components})
    return [label or component for label, component in getattr(experiment, setting_name)]


def test_seeds_repeat_only_random_attacks(model, x, y):
    deterministic = ["fgsm", "bim(steps=2)", "mi-fgsm(steps=2)", "ti-fgsm(steps=2)", "ni-fgsm(steps=2)"]
    random = ["pgd(steps=1)", "di-fgsm(steps=1)", "admix(steps=1)", "vmi-fgsm(steps=2)", "gaussian-noise"]
    run = run_transfer({"a": model}, (x[:4], y[:4]), attacks=deterministic + random, seeds=[3, 4])
    expected = {name: [3] for name in deterministic} | {name: [3, 4] for name in random}
    assert run.results.groupby("attack").seed.agg(list).to_dict() == expected


def test_seeds_repeat_deterministic_attack_on_random_source(model, x, y):
    source = advhub.defend(model, lambda images: images + 0.01 * torch.randn_like(images))
    run = run_transfer({"a": source}, (x[:4], y[:4]), attacks="fgsm", seeds=[0, 1], check_accuracy=False)
    assert run.results.seed.tolist() == [0, 1]


@pytest.mark.parametrize(("is_deterministic", "expected"), [(True, [0]), (False, [0, 1])])
def test_seeds_repeat_function_unless_it_is_declared_deterministic(model, x, y, is_deterministic, expected):
    def keep_images(model, x, y, **_):
        return x

    keep_images.is_deterministic = is_deterministic
    run = run_transfer({"a": model}, (x, y), attacks=keep_images, seeds=[0, 1])
    assert run.results.seed.tolist() == expected


def test_each_seed_equals_a_run_with_that_seed(model, x, y):
    run = run_transfer({"a": model}, (x, y), attacks="pgd(steps=1)", seeds=[0, 7])
    for seed, records in run.records.groupby("seed"):
        expected = run_transfer({"a": model}, (x, y), attacks="pgd(steps=1)", seed=seed).records
        assert records.l2.tolist() == expected.l2.tolist()
    assert run.results.l2.nunique() == 2


def test_added_seed_and_sweep_value_reuse_the_cache(model, x, y, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    arguments = ({"a": model}, (x[:8], y[:8]))
    run_transfer(*arguments, attacks="pgd(steps=1)", out=tmp_path)
    calls = record_attack_calls(monkeypatch)
    run_transfer(*arguments, attacks="pgd(steps=[1, 2])", seeds=[0, 1], out=tmp_path)
    assert len(calls) == 3
    run = run_transfer(
        *arguments, attacks="pgd(steps=[2, 1])", seeds=[1, 0], defenses="jpeg(quality=[50, 90])", out=tmp_path
    )
    assert len(calls) == 3
    assert len(run.results) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("setting_name", "components", "expected"),
    [
        ("attacks", "bim(step_size=[1/255, 2/255])", ["bim(step_size=1/255)", "bim(step_size=2/255)"]),
        ("attacks", {"mine": "bim(steps=[1, 2], step_size=0.1)"}, ["mine(steps=1)", "mine(steps=2)"]),
        ("attacks", "dem(rates=[1.1, 1.2])", ["dem(rates=[1.1, 1.2])"]),
        ("attacks", "dem(rates=[[1.1, 1.2], [1.3]])", ["dem(rates=[1.1, 1.2])", "dem(rates=[1.3])"]),
        (
            "defenses",
            "jpeg(quality=[1, 2])+jpeg(quality=[1, 2])",
            [f"jpeg(quality={first})+jpeg(quality={second})" for first in (1, 2) for second in (1, 2)],
        ),
    ],
)
def test_list_expands_to_one_component_for_each_value(setting_name, components, expected):
    assert list_labels(setting_name, components) == expected


def test_experiment_file_sweeps_a_component_from_a_python_file(tmp_path):
    (tmp_path / "mine.py").write_text("def build(gain=1):\n    return lambda x: x * gain\n")
    (tmp_path / "study.yaml").write_text("seeds: [0, 1]\ndefenses:\n  - mine.py:build(gain=[1, 2])\n")
    settings = read_settings(tmp_path / "study.yaml")
    assert list_labels("defenses", settings["defenses"]) == ["mine.py:build(gain=1)", "mine.py:build(gain=2)"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": [1, 1]}, "repeats a seed"),
        ({"seeds": [-1]}, "seeds"),
        ({"attacks": "bim(steps=[])"}, "empty sweep"),
        ({"attacks": "bim(steps=[1, -1])"}, "steps"),
        ({"baseline": "bin"}, "baseline"),
    ],
)
def test_invalid_setting_is_named(model, x, y, settings, message):
    with pytest.raises(advhub.InputError, match=message):
        run_transfer({"a": model}, (x, y), **settings)
