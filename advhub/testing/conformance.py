"""Selects and runs the conformance checks of a component."""

from dataclasses import dataclass
from unittest import SkipTest

from advhub.errors import InputError, make_unknown_name_error
from advhub.registry import Component, get_registry
from advhub.testing.suites import SUITES, ConformanceSuite


@dataclass(frozen=True)
class ConformanceCheck:
    """One check of one component. Calling it runs it.

    Attributes:
        suite: The component's suite.
        name: The check's name, such as `seeding`.
    """

    suite: ConformanceSuite
    name: str

    def __str__(self) -> str:
        return f"{self.suite.component.entry.name} {self.name}"

    def __call__(self) -> None:
        """Run the check.

        Raises:
            AssertionError: It fails.
            unittest.SkipTest: It does not apply.
        """
        exemption = dict(self.suite.component.entry.exempt).get(self.name)
        if exemption:
            raise SkipTest(exemption)
        getattr(self.suite, f"check_{self.name.replace('-', '_')}")()

    def compute_outcome(self) -> tuple[str, str]:
        """Run the check, and return its status (`ok`, `n/a` or `FAILED`) and a description."""
        try:
            self()
        except SkipTest as reason:
            return "n/a", f"{self}: {reason}"
        except (AssertionError, InputError) as error:
            return "FAILED", f"{self}: {error}"
        except Exception as error:
            return "FAILED", f"{self}: {error!r}"
        return "ok", str(self)


def checks(name: str, kind: str | None = None) -> list[ConformanceCheck]:
    """List the conformance checks of a component.

    Args:
        name: The component's name, optionally with parameters; or `LOADER:NAME` for a model.
        kind: `attacks`, `defenses`, `metrics` or `models`. Default: each type that has this name.

    Returns:
        The checks, which have not run yet.

    Raises:
        InputError: No plugin offers the component, or `kind` has no checks.
    """
    if kind and kind not in SUITES:
        raise make_unknown_name_error("kind", kind, SUITES)
    registry = get_registry()
    bare_name = name.partition("(")[0].strip()
    candidates = [
        component
        for component_type in ([kind] if kind else SUITES)
        for component in registry.list_components(component_type)
    ]
    matches = [component for component in candidates if component.entry.name == bare_name] or [
        component
        for component in candidates
        if component.component_type == "models" and bare_name.startswith(f"{component.entry.name}:")
    ]
    if not matches:
        error = make_unknown_name_error("component", bare_name, [item.entry.name for item in candidates])
        raise InputError(f"{error}{registry.describe_failed_plugins()}")
    suites = [SUITES[match.component_type](match, _add_trial_parameters(match, name)) for match in matches]
    return [ConformanceCheck(suite, check_name) for suite in suites for check_name in suite.check_names]


def _add_trial_parameters(component: Component, spec: str) -> str:
    trial = component.entry.trial
    if spec != component.entry.name or not trial:
        return spec
    return f"{spec}:{trial}" if component.component_type == "models" else f"{spec}({trial})"
