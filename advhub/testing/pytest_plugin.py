"""The pytest plugin. It imports no framework until a test requests the fixture."""

from pathlib import Path
from typing import Any

import pytest

import advhub


class RobustnessFixture:
    """The value of the `robustness` fixture.

    Args:
        directory: Contains one output directory for each call, so that the next session reuses its work.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._call_count = 0

    def _add_default_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        self._call_count += 1
        return {"progress": False, "out": self._directory / str(self._call_count)} | settings

    def assert_robust(self, models: Any, data: Any, *, at_least: float, **settings: Any) -> "advhub.Run":
        """Run an audit, and apply `advhub.testing.assert_robust` to it.

        Args:
            models: As for `advhub.audit`.
            data: As for `advhub.audit`.
            at_least: The minimum robust accuracy, as a fraction.
            **settings: The other settings of `advhub.audit`.

        Returns:
            The run.

        Raises:
            AssertionError: An accuracy is lower or unreliable, or the run is incomplete.
        """
        __tracebackhide__ = True
        from advhub.testing.assertions import assert_robust

        run = advhub.audit(models, data, **self._add_default_settings(settings))
        assert_robust(run, at_least)
        return run

    def assert_transfer(self, models: Any, data: Any, *, at_most: float, **settings: Any) -> "advhub.Run":
        """Run a transfer test, and apply `advhub.testing.assert_transfer` to it.

        Args:
            models: As for `advhub.transfer`.
            data: As for `advhub.transfer`.
            at_most: The maximum success rate on a held-out model, as a fraction.
            **settings: The other settings of `advhub.transfer`.

        Returns:
            The run.

        Raises:
            AssertionError: A rate is higher, or the run is incomplete.
        """
        __tracebackhide__ = True
        from advhub.testing.assertions import assert_transfer

        run = advhub.transfer(models, data, **self._add_default_settings(settings))
        assert_transfer(run, at_most)
        return run


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--advhub-out` to `parser`."""
    parser.addoption(
        "--advhub-out", metavar="DIRECTORY", help="where advhub stores its runs (default: pytest's cache)"
    )


@pytest.fixture
def robustness(request: pytest.FixtureRequest) -> RobustnessFixture:
    """Assert a robust accuracy or a bound on transfer. Unchanged work is reused from the last session."""
    from advhub.keys import compute_digest
    from advhub.results.file_names import UniqueNameAllocator

    root_directory = request.config.getoption("--advhub-out")
    if not root_directory:
        cache = getattr(request.config, "cache", None)
        root_directory = cache.mkdir("advhub") if cache else request.getfixturevalue("tmp_path")
    test_name = UniqueNameAllocator().allocate_name(request.node.name)[:80]
    return RobustnessFixture(Path(root_directory, f"{test_name}-{compute_digest(request.node.nodeid)[:6]}"))
