"""Each setting's type decides how its YAML scalar is read."""

import pytest

import advhub
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.config.yaml_loader import read_settings


@pytest.fixture
def read_config(tmp_path):
    def write_and_read(text, models="m: timm:resnet18"):
        (tmp_path / "experiment.yaml").write_text(f"models: {{{models}}}\ndata: photos\n{text}\n")
        return ExperimentConfig.from_dict(read_settings(tmp_path / "experiment.yaml"))

    return write_and_read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("targets: no", "no"),
        ("targets: 007", "007"),
        ("targets: 7", 7),
        ("targets: '7'", "7"),
        ("targets: 12:30", "12:30"),
        ("targets: null", None),
        ("limit: 050", 50),
        ("limit: ~", None),
        ("seed: 010", 10),
        ("size: 0224", (224, 224)),
        ("size: [010, 20]", (10, 20)),
        ("eps: [1e-2, 8/255, .5, null]", [0.01, 8 / 255, 0.5, None]),
        ("weights: [010, 1e1]", [10, 10]),
        ("targeted: no", False),
        ("targeted: On", True),
        ("sources: [no, 1.10, 007]", ["no", "1.10", "007"]),
        ("attacks: {no: pgd, 1.10: fgsm}", [("no", "pgd"), ("1.10", "fgsm")]),
        ("device: 0", "0"),
        ("resize: Stretch", "stretch"),
    ],
)
def test_setting_is_read_by_its_type(read_config, line, expected):
    assert getattr(read_config(line), line.partition(":")[0]) == expected


@pytest.mark.parametrize(
    "text", ["1.10", "2027-01-06", "2027-13-45", "050", "no", "1e3", "0x10", "12:30", "="]
)
def test_path_keeps_its_spelling(read_config, tmp_path, text):
    config = read_config(f"out: {text}\nlabels: {text}\ncalibration: {text}")
    assert config.out == config.labels == config.calibration == str(tmp_path / text)


def test_trials_and_merge_keys_are_read_by_type(read_config):
    trials = read_config("trials:\n- &first {targets: no, eps: 1e-2}\n- {<<: *first, norm: l2}").list_trials()
    assert [(trial.targets, trial.eps, trial.norm) for trial in trials] == [
        ("no", [0.01], "linf"),
        ("no", [0.01], "l2"),
    ]


def test_model_names_and_options_are_read_by_type(read_config, tmp_path):
    options = "size: 050, mean: 0.50, std: 1e-1, fixed_size: no, class_map: 1:30, "
    options += "classes: [no, 007, 1.10], weights: 1.10"
    config = read_config("", models=f"no: {{source: 'pytorch:m.py:build', {options}}}, 1.10: timm:resnet18")
    assert list(config.models) == ["no", "1.10"]
    assert config.models["no"] == {
        "source": f"pytorch:{tmp_path / 'm.py'}:build",
        "size": 50,
        "mean": 0.5,
        "std": 0.1,
        "fixed_size": False,
        "class_map": "1:30",
        "classes": ["no", "007", "1.10"],
        "weights": str(tmp_path / "1.10"),
    }


@pytest.mark.parametrize("line", ["limit: yes", "limit: 1:30", "seed: 1.5", "targeted: maybe", "resize: no"])
def test_scalar_of_another_type_is_refused_by_name(read_config, line):
    with pytest.raises(advhub.InputError, match=line.partition(":")[0]):
        read_config(line)


def test_boolean_is_not_taken_for_a_target_class():
    with pytest.raises(advhub.InputError, match="targets"):
        ExperimentConfig.from_dict({"models": "timm:resnet18", "data": "photos", "targets": False})
