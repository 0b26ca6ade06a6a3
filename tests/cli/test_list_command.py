"""`advhub list`, and the commands that need no framework."""

import inspect
import json
import subprocess
import sys

import pytest

from advhub.registry import get_registry


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["audit", "--help"]])
def test_help_and_list_import_no_framework(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "advhub", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "tensorflow", "keras", "numpy", "pandas"}


def test_list_describes_every_component(cli):
    descriptions = json.loads(cli("list", "--json").stdout)
    identities = {(item["kind"], item["name"], item["plugin"]) for item in descriptions}
    assert {("attacks", "pgd", "transfer"), ("models", "toy", "toy_plugin")} <= identities
    for description in descriptions:
        outcome = cli("list", description["kind"], description["name"])
        assert outcome.exit_code == (2 if description["missing"] or description["unusable"] else 0), (
            outcome.stderr
        )


def test_list_shows_the_factorys_docstring_and_defaults(cli):
    docstring = inspect.getdoc(get_registry().find("attacks", "pgd").load_factory())
    output = cli("list", "attacks", "pgd").stdout
    assert "Args:" in docstring
    assert docstring in output
    assert "steps = 10" in output
