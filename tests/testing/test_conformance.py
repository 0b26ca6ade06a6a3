"""Every bundled component passes the checks that plugin authors run, and faulty ones do not."""

import pytest

from advhub.registry import get_registry
from advhub.testing import checks

# The adapted attacks have tests of their own.
BUNDLED_CHECKS = [
    check
    for component_type in ("attacks", "defenses", "metrics", "models")
    for component in get_registry().list_components(component_type)
    if component.distribution == "advhub"
    and not component.entry.unusable
    and not (component_type == "attacks" and component.entry.variant)
    for check in checks(component.entry.name, component_type)
]
FAULTY_PLUGIN = """
import numpy as np, torch

class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 0.5)
    backward = staticmethod(lambda ctx, gradient: -gradient)

faults = {
    "shapes-and-range": lambda x: x * 2,
    "input-untouched": lambda x: x.mul_(0.5),
    "seeding": lambda x: x * np.random.default_rng().uniform(0.9999, 1),
    "batch-mates": lambda x: x * x.mean(),
    "gradients": WrongGradient.apply,
}
build = lambda fault: faults[fault]
advhub_defenses = hookimpl(lambda: [Entry("faulty", "faulty:build")])
"""


@pytest.mark.parametrize("check", BUNDLED_CHECKS, ids=str)
def test_bundled_components_conform(check):
    status, description = check.compute_outcome()
    assert status in ("ok", "n/a"), description


@pytest.mark.parametrize(
    "fault", ["shapes-and-range", "input-untouched", "seeding", "batch-mates", "gradients"]
)
def test_faulty_defense_fails_matching_check(cli, install, fault):
    install("faulty", FAULTY_PLUGIN)
    (check,) = (check for check in checks(f"faulty(fault='{fault}')") if check.name == fault)
    with pytest.raises(AssertionError):
        check()


def test_check_command_reports_failures_and_exit_code(cli, install):
    install("faulty", FAULTY_PLUGIN)
    outcome = cli("check", "faulty(fault='batch-mates')")
    assert outcome.exit_code == 1
    assert "FAILED  faulty batch-mates" in outcome.stdout
    assert "FAILED  faulty light-import" in outcome.stdout
    assert cli("check", "median").exit_code == 0
    assert "Did you mean 'median'" in cli("check", "medain").stderr
