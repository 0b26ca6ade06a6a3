"""Flags override the experiment file, which overrides the defaults, in every command that takes a file."""

from pathlib import Path

import pytest
from typer.main import get_command

from advhub.cli import app
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.training.config import TrainingConfig

COMMANDS = get_command(app).commands
FILE_COMMAND_NAMES = ["transfer", "audit", "blackbox", "score", "certify", "train", "run"]


@pytest.fixture
def parse_command(cli, monkeypatch):
    """Returns the settings that a command line produces, and runs nothing."""
    captured_settings = []

    def capture_settings(settings):
        captured_settings.append(settings)
        raise KeyboardInterrupt

    for config_class in (ExperimentConfig, TrainingConfig):
        monkeypatch.setattr(config_class, "from_dict", capture_settings)

    def parse_arguments(*arguments):
        cli(*arguments)
        return captured_settings.pop()

    return parse_arguments


@pytest.mark.parametrize("command_name", FILE_COMMAND_NAMES)
def test_flags_override_the_file_and_unset_flags_do_not(parse_command, command_name):
    Path("study.yaml").write_text("limit: 5\nseed: 3\nprogress: false\n")
    settings = parse_command(command_name, "study.yaml", "--limit", 7)
    assert settings.pop("kind", command_name) == command_name
    assert settings == {"out": Path("runs/study"), "limit": 7, "seed": "3", "progress": "false"}


@pytest.mark.parametrize("command_name", sorted(set(FILE_COMMAND_NAMES) - {"run"}))
def test_default_output_directory_is_named_after_the_command(parse_command, command_name):
    assert parse_command(command_name)["out"] == Path("runs", command_name)


def test_output_directory_of_the_file_overrides_the_default(parse_command):
    Path("study.yaml").write_text("out: elsewhere\ncheck_accuracy: true\n")
    settings = parse_command("audit", "study.yaml", "--no-check-accuracy")
    assert settings == {"kind": "audit", "out": "elsewhere", "check_accuracy": False}


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_parameter_has_help_text(command_name):
    assert [parameter.name for parameter in COMMANDS[command_name].params if not parameter.help] == []
